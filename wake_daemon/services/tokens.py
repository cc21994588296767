"""Issuing, authentication and revocation of HTTP bearer tokens."""

import secrets
from hashlib import sha256

from wake_daemon.core import limits, names
from wake_daemon.core.errors import NotFound, Unauthorized
from wake_daemon.core.json_models import JsonModel
from wake_daemon.store.graph import routes, subscriptions
from wake_daemon.store.graph.agents import resolve_agent
from wake_daemon.store.ledger import tokens
from wake_daemon.store.stores import Stores

OPERATOR, AGENT, METRICS = "operator", "agent", "metrics"
LINK = "link"  # can only be exchanged, once, for a console token
CONSOLE = "console"  # a person at the dashboard: reads all mail, and acts under the token's name
BROWSER = "browser"  # the dashboard's token in earlier releases: it has no access to mail
LIFETIMES = {LINK: 300, CONSOLE: 14 * 86400, BROWSER: 14 * 86400}
DEFAULT_PERSON = "@operator"


class IssuedToken(JsonModel):
    id: str
    token: str


class RevocationResult(JsonModel):
    revoked: list[str]  # token ids
    remaining_routes: list[routes.RouteSummary]  # they need no token, and still receive wakes


def _hash_secret(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()  # 256 random bits need no slow hash


async def issue_token(stores: Stores, role: str, agent: str | None = None) -> IssuedToken:
    """Create a token and return its secret. Only the secret's hash is stored."""
    if role == AGENT:
        agent = await stores.graph.run_short_read(resolve_agent, agent or "")
    elif agent is not None:  # a person's name need not be an agent yet
        agent = names.validate_new_agent(agent)
    issued = IssuedToken(f"{role}-{secrets.token_hex(4)}", f"wake_{secrets.token_hex(32)}")
    now = stores.clock.get_time()
    expires_at = now + LIFETIMES[role] if role in LIFETIMES else None
    await stores.ledger.run_write(
        tokens.add_token, issued.id, _hash_secret(issued.token), agent, now, expires_at
    )
    return issued


async def authenticate_token(stores: Stores, secret: str) -> tokens.Token | None:
    return await stores.ledger.run_short_read(
        tokens.find_token, _hash_secret(secret), stores.clock.get_time()
    )


async def redeem_link(stores: Stores, link: tokens.Token) -> IssuedToken:
    if not await stores.ledger.run_write(tokens.remove_tokens, link.id):
        raise Unauthorized("this link has been used; run `wake-daemon dashboard` for a new one")
    # A link of an earlier release names no person, and must not gain access to mail.
    return await issue_token(stores, CONSOLE if link.agent else BROWSER, link.agent)


async def list_tokens(stores: Stores) -> list[tokens.Token]:
    return await stores.ledger.run_read(tokens.list_valid_tokens, stores.clock.get_time())


async def revoke_tokens(stores: Stores, selector: str) -> RevocationResult:
    """Revoke the tokens that `selector`, which is an id, a secret or an agent, names."""
    selector = limits.validate_name("token id", selector.strip())
    if token := await authenticate_token(stores, selector):
        selector = token.id
    valid_tokens = await list_tokens(stores)
    if not (revoked_ids := await stores.ledger.run_write(tokens.remove_tokens, selector)):
        raise NotFound("no such token; expected an id from `wake-daemon token list`, or @NAME")
    result = RevocationResult(revoked_ids, [])
    agents = {each.agent for each in valid_tokens if each.id in revoked_ids and each.role == AGENT}
    for agent in filter(None, agents):
        owned = await stores.graph.run_read(subscriptions.list_owned, agent)
        result.remaining_routes += routes.summarize_routes(owned)
    return result
