"""The dashboard: one HTML page, and the style and ES modules in `assets/`. None holds any data."""

from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from wake_daemon.core.errors import NotFound
from wake_daemon.http.responses import AUTH_CHALLENGE_HEADERS

_DIRECTORY = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".html": "text/html"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:;"
    " base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'"
)


@cache
def _load_files() -> dict[str, bytes]:
    """Read once, so that an upgrade of the package cannot mix two versions under a daemon."""
    return {
        path.relative_to(_DIRECTORY).as_posix(): path.read_bytes()
        for path in _DIRECTORY.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }


async def get_page(request: Request) -> HTMLResponse:
    """The page is also the body of a 401. Its script then signs in."""
    html = _load_files()["index.html"]
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
    if request.auth:
        return HTMLResponse(html, 200, headers)
    return HTMLResponse(html, 401, headers | AUTH_CHALLENGE_HEADERS)


async def get_asset(request: Request) -> Response:
    name = f"assets/{request.path_params['name']}"
    if name not in _load_files():
        raise NotFound(f"no such file: {name[:100]!r}")
    return Response(_load_files()[name], media_type=_MEDIA_TYPES[Path(name).suffix])
