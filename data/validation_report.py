"""The result of validating a dataset against its task."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ValidationReport:
    """What validation found.

    Attributes:
        errors: Clauses that each name a contradiction between the data and the task.
        notes: Sentences about properties that are legitimate, but affect how a score is read.
        replay_errors: The largest absolute error of each sampled one-step replay, in the environment's units.
        dynamics_match: Whether the simulator reproduces the next observations.
        has_reward_mismatch: Whether the stored rewards differ from the task's.
    """

    errors: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    replay_errors: NDArray[np.floating] = field(default_factory=lambda: np.empty(0))
    dynamics_match: bool = False
    has_reward_mismatch: bool = False

    @property
    def is_reproduced(self) -> bool:
        """Whether the simulator reproduces the data, and no check contradicts it."""
        return self.dynamics_match and not (self.errors or self.has_reward_mismatch)

    def add_notes(self, *notes: str) -> Self:
        """Return a copy with `notes` appended."""
        return replace(self, notes=(*self.notes, *notes))


def format_reward_mismatch(task_name: str) -> str:
    """Return the note that accompanies `has_reward_mismatch`."""
    return f"The rewards are not those of {task_name}, so the dataset's return is not a score of that task."
