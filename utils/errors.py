"""The exception that invalid input raises, and factories for common messages."""

import difflib
from collections.abc import Iterable

MAX_LISTED_NAMES = 12


class DiffplanError(ValueError):
    """Invalid input from the user. The message is one line that names the cause."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> DiffplanError:
    """Return an error for a `name` that is not in `known_names`, with the closest match regardless of case."""
    names = list(known_names)
    by_lowercase = {known.casefold(): known for known in reversed(names)}
    matches = difflib.get_close_matches(name.casefold(), by_lowercase, n=1, cutoff=0)
    suggestion = f"; did you mean {by_lowercase[matches[0]]!r}?" if matches else ""
    listing = f" Choose from {', '.join(names)}." if 1 < len(names) <= MAX_LISTED_NAMES else ""
    return DiffplanError(f"unknown {kind} {name!r}{suggestion}{listing}")


def make_missing_extra_error(feature: str, extra: str) -> DiffplanError:
    """Return an error for a `feature` whose optional dependency group `extra` is not installed."""
    return DiffplanError(f"{feature} needs the {extra!r} extra: run pip install '.[{extra}]' in the diffplan checkout")
