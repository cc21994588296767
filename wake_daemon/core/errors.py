"""Expected errors, which the interfaces report as one line without a traceback."""

from collections.abc import Collection


class WakeError(Exception):
    """The base class of every expected error."""


class Refused(WakeError):
    """The request is invalid. Nothing was written."""


class NotFound(Refused):
    """The request refers to an object that does not exist."""


class Unauthorized(Refused):
    """The caller lacks permission for the operation."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Unauthorized: {reason}")


class InvalidTransition(Unauthorized):
    """No rule permits this move of a Task. Neo's clients expect the prefix of `Unauthorized`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class IdempotencyConflict(Refused):
    """The sender has already used the idempotency key with other arguments."""


class Unavailable(WakeError):
    """A store is temporarily unavailable. A retry may succeed."""


class Broken(WakeError):
    """A store is unusable until it is repaired."""


class StoreReplaced(Broken):
    """A store's file was replaced or deleted after it was opened. Reopening it may work."""


def build_unknown_name_error(
    kind: str, name: str, choices: Collection[str], fallback_hint: str = ""
) -> NotFound:
    """Return the error for a `name` not in `choices`. It suggests the closest match, if any."""
    from difflib import get_close_matches

    choices_by_key = {candidate.casefold(): candidate for candidate in choices}
    name = name[:100]
    if closest := get_close_matches(name.casefold(), choices_by_key, n=1, cutoff=0.5):
        hint = f"did you mean {choices_by_key[closest[0]]!r}?"
    else:
        hint = fallback_hint or f"choose from {', '.join(choices)}"
    return NotFound(f"unknown {kind} {name!r}; {hint}")


def fold_name(name: str) -> str:
    """Return `name` without letter case and word separators, for comparison."""
    return name.strip().casefold().replace("_", "").replace("-", "").replace(" ", "")


def parse_choice(kind: str, name: str, choices: Collection[str]) -> str:
    """Return the entry of `choices` that `name` spells, ignoring letter case and word separators.

    Callers must use the result in place of `name`.
    """
    if name in choices:
        return name
    matches = [candidate for candidate in choices if fold_name(candidate) == fold_name(name)]
    if len(matches) != 1:
        raise Refused(str(build_unknown_name_error(kind, name, choices)))
    return matches[0]
