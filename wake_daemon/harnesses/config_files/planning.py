"""Plans the file changes of `connect` and `disconnect` without writing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from wake_daemon.core.errors import Refused
from wake_daemon.harnesses.base import SERVER_NAME, ConfigFile
from wake_daemon.harnesses.config_files import entries, git_exclude
from wake_daemon.harnesses.config_files.file_changes import (
    Change,
    list_missing_directories,
    read_file,
    resolve_path,
)
from wake_daemon.harnesses.registry import HARNESSES
from wake_daemon.store.ledger.sessions import FileOrigin, HarnessBinding


class Plan(Struct):
    config_changes: list[Change] = []
    exclude_changes: dict[Path, Change] = {}  # several files can share one exclude file
    origins: dict[str, FileOrigin] = {}  # by resolved path
    unignored_paths: list[Path] = []  # edited files that `git status` reports

    @property
    def changes(self) -> list[Change]:
        changes = [*self.config_changes, *self.exclude_changes.values()]
        return [change for change in changes if change.after != change.before]

    def get_exclude_change(self, path: Path) -> Change:
        content = read_file(path)
        return self.exclude_changes.setdefault(path, Change(path, content, content))


def plan_connect(
    binding: HarnessBinding, bindings: Sequence[HarnessBinding], store_flags: Sequence[str]
) -> Plan:
    """`bindings` are those stored for this host, and `store_flags` locate the stores."""
    plan = Plan()
    for config in HARNESSES[binding.harness].config_files:
        path = select_path(binding, config)
        target = resolve_path(path)
        for other in _list_dependents(target, binding, bindings):
            if other.harness != binding.harness:
                raise Refused(
                    f"{path} is also the configuration of {other.agent} in"
                    f" {HARNESSES[other.harness].title}; replace the symlink with a separate file"
                )
        with _edit_file(path, config) as editor:
            change, origin = editor.add_entries(
                _find_origin(target, bindings), binding.harness, store_flags
            )
        plan.config_changes.append(change)
        plan.origins[str(target)] = origin
        if not (rule := git_exclude.build_rule(target)):
            continue
        belongs_to_user = origin.existed or git_exclude.is_tracked(target)
        if not belongs_to_user and git_exclude.is_writable(rule.exclude_path):
            change = plan.get_exclude_change(rule.exclude_path)
            change.after = rule.add_lines(change.after or b"")
            change.summary.append(f"+ ignore {target.name}")
            plan.origins[str(change.path)] = _find_origin(change.path, bindings) or FileOrigin(
                existed=change.before is not None,
                created_directories=list_missing_directories(change.path),
            )
        elif not git_exclude.is_ignored(target):
            plan.unignored_paths.append(path)
    return plan


def plan_disconnect(binding: HarnessBinding, bindings: Sequence[HarnessBinding]) -> Plan:
    """A file that another of `bindings` depends on is not changed."""
    plan = Plan()
    for config in HARNESSES[binding.harness].config_files:
        for path in _list_paths(binding, config):
            target = resolve_path(path)
            if _list_dependents(target, binding, bindings):
                continue
            if b"wake_daemon" in (read_file(path) or b""):  # any other file need not parse
                with _edit_file(path, config) as editor:
                    plan.config_changes.append(
                        editor.remove_entries(_find_origin(target, [binding, *bindings]))
                    )
            if str(target) in binding.file_origins and (rule := git_exclude.build_rule(target)):
                change = plan.get_exclude_change(rule.exclude_path)
                change.after = change.after and change.after.replace(rule.lines, b"")
                change.summary.append(f"- ignore {target.name}")
                origin = _find_origin(rule.exclude_path, [binding, *bindings])
                if not change.after and origin and not origin.existed:
                    change.after, change.created_directories = None, origin.created_directories
    return plan


def select_path(binding: HarnessBinding, config: ConfigFile) -> Path:
    """Among `config.names`, prefer a file that mentions `SERVER_NAME`, then one that exists."""
    paths = _list_paths(binding, config)
    for required_text in (f'"{SERVER_NAME}"'.encode(), b""):
        for path in paths:
            if (content := read_file(path)) is not None and required_text in content:
                return path
    return paths[-1]


def _list_paths(binding: HarnessBinding, config: ConfigFile) -> list[Path]:
    directory = Path(binding.directory)
    if config.is_in_main_checkout:
        directory = git_exclude.map_to_main_checkout(directory)
    return [directory / name for name in config.names]


def _list_dependents(
    target: Path, binding: HarnessBinding, bindings: Sequence[HarnessBinding]
) -> list[HarnessBinding]:
    """Return the other bindings whose harness reads `target`, directly or through a symlink."""
    return [
        other
        for other in bindings
        if other.agent != binding.agent
        for config in HARNESSES[other.harness].config_files
        if target in map(resolve_path, _list_paths(other, config))
    ]


def _find_origin(target: Path, bindings: Sequence[HarnessBinding]) -> FileOrigin | None:
    return next(filter(None, (each.file_origins.get(str(target)) for each in bindings)), None)


@contextmanager
def _edit_file(path: Path, config: ConfigFile) -> Iterator[entries.Editor]:
    """Yield an editor of `path`, and convert its errors to `Refused`."""
    try:
        yield entries.Editor(path, config, read_file(path))
    except (ValueError, RecursionError) as error:
        raise Refused(f"cannot edit {path}: {error}; nothing was changed") from None
