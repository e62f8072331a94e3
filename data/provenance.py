"""Decide which provenance label a source is entitled to."""

from ..utils.provenance import Task
from .catalog import find_entry_by_filename
from .raw_dataset import RawDataset

UNVERIFIED_ORIGINAL_NOTE = (
    "It is labeled original because it has an official name and replays in the benchmark's physics. "
    "No published checksum confirms that."
)


def has_official_name(raw: RawDataset, task: Task) -> bool:
    """Return whether the source is named like an official dataset of `task`."""
    entry = find_entry_by_filename(raw.name)
    return entry is not None and entry.task_name == task.name


def classify_provenance(raw: RawDataset, is_contradicted: bool, replays_as_official: bool) -> str:
    """Return the provenance label of `raw`.

    Args:
        raw: The source, with the label that it claims.
        is_contradicted: Whether its transitions or rewards failed validation.
        replays_as_official: Whether it has an official name, and replays in that benchmark's physics.
    """
    claim = raw.claimed_provenance
    if claim in ("minari", "stand-in") or (claim in ("regenerated", "collected") and not is_contradicted):
        return claim
    return "original" if raw.is_published or replays_as_official else "external"
