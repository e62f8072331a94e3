"""Migrate the `Task` and `DataSummary` records that releases up to 0.3.0 embedded in every stored format."""

from collections.abc import Mapping
from typing import Any


def rename_keys(stored: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """Return a copy of `stored` in which each key of `new_names` is replaced by its value."""
    return {new_names.get(key, key): value for key, value in stored.items()}


def migrate_task(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the current fields of a stored `Task`. A current record is returned unchanged."""
    return rename_keys(stored, {"goal_entries": "goal_indices"})


def migrate_data_summary(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the current fields of a stored `DataSummary`. A current record is returned unchanged."""
    return rename_keys(stored, {"origin": "provenance", "steps": "transition_count", "episodes": "episode_count"})
