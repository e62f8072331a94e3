"""The structure of a planner's observations: their goal, their dict keys and their offset. Does not import torch."""

from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, model_validator

from .dict_observations import ObservationKeys
from .validation import FrozenModel

Size = Annotated[int, Field(ge=1, le=10_000)]
type Floats = NDArray[np.floating[Any]]


class ObservationSpec(FrozenModel):
    """The layout of a flat observation, and its conversion to the float32 condition that the networks read."""

    observation_dim: Size
    goal_indices: tuple[NonNegativeInt, ...] = ()
    """The observation dimensions that a goal specifies. They are fixed to the goal in a segment's last step."""
    observation_offset: tuple[float, ...] = ()
    """Subtracted from observations in float64, before the cast to float32. Empty if no dimension needs it."""
    observation_keys: ObservationKeys = Field(default=(), exclude_if=lambda keys: not keys)
    """The name and size of each vector in a dict observation, in the order in which they are concatenated."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        if any(index >= self.observation_dim for index in self.goal_indices):
            raise ValueError(f"goal_indices must be below {self.observation_dim}, got {list(self.goal_indices)}")
        if len(self.observation_offset) not in (0, self.observation_dim):
            raise ValueError(f"observation_offset must be empty or have length {self.observation_dim}")
        if sum(size for _, size in self.observation_keys) not in (0, self.observation_dim):
            raise ValueError(f"the sizes in observation_keys must sum to {self.observation_dim}")
        return self

    @property
    def has_goal(self) -> bool:
        return bool(self.goal_indices)

    @property
    def goal_dim(self) -> int:
        return len(self.goal_indices)

    @property
    def condition_dim(self) -> int:
        """The length of a condition: the observation, followed by the goal if there is one."""
        return self.observation_dim + self.goal_dim

    @property
    def input_dtype(self) -> type[np.floating[Any]]:
        """The precision in which observations, goals and plans are exchanged with the caller."""
        return np.float64 if self.observation_offset else np.float32

    def get_observations[Array: Any](self, transitions: Array) -> Array:
        """Return the observation part of the last axis of a numpy array or tensor."""
        return transitions[..., : self.observation_dim]  # type: ignore[no-any-return]

    def extract_goal[Array: Any](self, observations: Array) -> Array:
        """Return the goals, shape (..., goal_dim), that the observations in a numpy array or tensor achieve."""
        return observations[..., list(self.goal_indices)]  # type: ignore[no-any-return]

    def build_goal_selector(self) -> NDArray[np.float32]:
        """Return the (observation_dim, goal_dim) matrix that extracts a goal from an observation."""
        return np.equal.outer(np.arange(self.observation_dim), self.goal_indices).astype(np.float32)

    def center(self, values: Floats) -> NDArray[np.float32]:
        """Subtract `observation_offset` from observations or transitions, then cast them to float32."""
        if self.observation_offset:
            values = values - self._pad_offset(values.shape[-1])
        return np.asarray(values, np.float32)

    def uncenter(self, values: Floats) -> Floats:
        """Invert `center`. The result is float64 if there is an offset."""
        return values + self._pad_offset(values.shape[-1]) if self.observation_offset else values

    def center_condition(self, observations: Floats, goals: Floats | None) -> NDArray[np.float32]:
        """Center `observations` and append the centered `goals`, which a spec without goal indices ignores."""
        if goals is None or not self.has_goal:
            return self.center(observations)
        if self.observation_offset:
            goals = goals - np.take(self.observation_offset, self.goal_indices)
        condition = np.empty((len(observations), self.condition_dim), np.float32)
        condition[:, : self.observation_dim], condition[:, self.observation_dim :] = self.center(observations), goals
        return condition

    def _pad_offset(self, length: int) -> NDArray[np.float64]:
        return np.array(self.observation_offset + (0.0,) * (length - self.observation_dim))
