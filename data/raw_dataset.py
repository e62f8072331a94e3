"""A source as it is stored: its transitions, and its own unverified claims about them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..utils.errors import DiffplanError
from ..utils.migrations.data import migrate_attributes
from ..utils.provenance import Task
from .array_io import open_array_file
from .catalog import has_published_checksum
from .layouts import read_transitions
from .transitions import Floats, Transitions
from .validation_report import ValidationReport

FORMAT_VERSION = 2
CLAIMABLE_PROVENANCES = ("regenerated", "stand-in", "collected")


@dataclass(frozen=True)
class RawDataset:
    """The content of one source.

    Attributes:
        task: The task that the source names.
        is_published: Whether the source has the published checksum of a D4RL file.
        validate_metadata: Extends a report with the result of comparing the source's metadata with the final task.
        action_bounds: Shape (2, action_dim), if the source stores its action space.
    """

    name: str
    transitions: Transitions
    task: Task | None = None
    claimed_provenance: str | None = None
    is_published: bool = False
    validate_metadata: Callable[[Task, ValidationReport], ValidationReport] = lambda task, report: report
    action_bounds: Floats | None = None


def make_attributes(task: Task, provenance: str) -> dict[str, int | str]:
    """Return the attributes with which a written file names its `task` and `provenance`."""
    return {
        "diffplan_format": FORMAT_VERSION,
        "diffplan_provenance": provenance,
        "diffplan_task": task.model_dump_json(),
    }


def read_dataset_file(path: Path) -> RawDataset:
    """Read an HDF5 or npz file."""
    with open_array_file(path) as (arrays, stored_attributes):
        try:
            if stored_attributes.get("diffplan_format", FORMAT_VERSION) > FORMAT_VERSION:
                raise DiffplanError("a newer diffplan wrote this file; upgrade to read it")
            attributes = migrate_attributes(stored_attributes)
            task = Task.parse(json.loads(attributes["diffplan_task"])) if "diffplan_task" in attributes else None
        except TypeError, AttributeError, RecursionError, json.JSONDecodeError:
            raise DiffplanError("its diffplan attributes are corrupt") from None
        claim = str(attributes.get("diffplan_provenance"))
        transitions = read_transitions(arrays)
    provenance = claim if claim in CLAIMABLE_PROVENANCES else None
    return RawDataset(path.name, transitions, task, provenance, has_published_checksum(path))
