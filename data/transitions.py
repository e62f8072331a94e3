"""Transitions as a source stores them, before they are split into episodes."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..utils.dict_observations import ObservationKeys

type Floats = NDArray[np.floating[Any]]
type Indices = NDArray[np.int64]
type Mask = NDArray[np.bool_]


class Repair(NamedTuple):
    """A defect that is normal in the log of a real system, but indicates a faulty recording of a simulator."""

    error: str  # if the task has a simulator
    note: str  # otherwise


@dataclass(frozen=True)
class Transitions:
    """Arrays with one row for each transition.

    Attributes:
        discontinuities: Whether the next row does not follow from this one. None if the source does not specify it.
        has_rewards: Whether the source stores rewards. If not, `rewards` is zero.
        has_terminals: Whether the source stores terminal flags. If not, `terminals` is inferred from episode lengths.
        goal_indices: The columns of `achieved_goal`, if the source's observations have that key.
        observation_keys: The layout of any other dict observations.
        repairs: The defects that reading has worked around.
    """

    observations: Floats
    actions: NDArray[np.float32]
    rewards: NDArray[np.float32]
    terminals: Mask
    timeouts: Mask
    discontinuities: Mask | None = None
    has_rewards: bool = True
    has_terminals: bool = True
    goal_indices: tuple[int, ...] = ()
    observation_keys: ObservationKeys = ()
    repairs: tuple[Repair, ...] = ()

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def is_flagged(self) -> Mask:
        return self.terminals | self.timeouts

    @property
    def is_last(self) -> Mask:
        """Whether a flag or a discontinuity follows each row. The array is a new one."""
        return self.is_flagged if self.discontinuities is None else self.is_flagged | self.discontinuities

    def remove_rows(self, is_removed: Mask, move_flags: bool) -> Self:
        """Return the other rows. If `move_flags`, the flags of a removed row move to the preceding row."""
        is_kept, precedes_gap = ~is_removed, np.append(is_removed[1:], False)
        terminals, timeouts = (
            (flags | (move_flags & precedes_gap & np.roll(flags, -1)))[is_kept]
            for flags in (self.terminals, self.timeouts)
        )
        return replace(
            self,
            observations=self.observations[is_kept],
            actions=self.actions[is_kept],
            rewards=self.rewards[is_kept],
            terminals=terminals,
            timeouts=timeouts,
            discontinuities=None if self.discontinuities is None else (self.discontinuities | precedes_gap)[is_kept],
        )

    def compute_deltas(self, indices: Indices) -> Floats:
        """Return the change of the observation from each of `indices` to the next row."""
        return self.observations[indices + 1] - self.observations[indices]
