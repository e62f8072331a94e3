"""The dimensions and axes of a plan. All slicing of plans goes through this module, which does not import torch."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator

from ..utils.observation_spec import Floats as Floats
from ..utils.observation_spec import ObservationSpec
from ..utils.observation_spec import Size as Size

# At this ratio of |mean| to standard deviation, float32 resolves about 1e-4 standard deviations.
MAX_MEAN_TO_STD_RATIO = 1000
OFFSET_SAMPLE_SIZE = 65_536
MAX_ROUTE_DIM = 2


class TrajectorySpec(ObservationSpec):
    """The layout of segments and plans.

    A *segment* is what the denoiser sees: a normalized array of shape (batch_size, horizon, channel_count).
    A *plan* is a finished segment in the environment's units, with shape (batch_size, horizon, transition_dim).
    """

    action_dim: Size
    horizon: Size
    """The number of steps in a plan."""
    stride: Size = 1
    """The number of environment steps between consecutive steps of a plan."""
    inverse_dynamics: bool = False
    """Whether segments contain only states, from which an inverse dynamics model predicts the actions."""
    route_speed: PositiveFloat | None = Field(default=None, exclude_if=lambda speed: speed is None)
    """If plans are routes, the distance per environment step that the controller aims for. `stride` is then its own."""

    @model_validator(mode="after")
    def _check_horizon(self) -> Self:
        if self.horizon < 2 and (self.uses_inverse_dynamics or self.has_goal):
            raise ValueError(f"a stride, inverse dynamics or a goal needs a horizon of 2 or more, got {self.horizon}")
        if self.is_route and not (self.inverse_dynamics and self.horizon > 2 and 0 < self.goal_dim <= MAX_ROUTE_DIM):
            raise ValueError(
                f"routes need inverse_dynamics, a horizon of 3 or more, and a goal of 1 to {MAX_ROUTE_DIM} dimensions, "
                f"got {self.inverse_dynamics}, {self.horizon} and {self.goal_dim}"
            )
        return self

    @property
    def is_route(self) -> bool:
        """Whether the steps of a plan are equally spaced positions up to the goal, not a stride apart in time."""
        return self.route_speed is not None

    @property
    def transition_dim(self) -> int:
        return self.observation_dim + self.action_dim

    @property
    def channel_count(self) -> int:
        return self.observation_dim if self.inverse_dynamics else self.transition_dim

    @property
    def span(self) -> int:
        """The number of environment steps from a plan's first step to its last, inclusive."""
        return (self.horizon - 1) * self.stride + 1

    @property
    def uses_inverse_dynamics(self) -> bool:
        """Whether a plan lacks some actions, so that inverse dynamics tracks its states after the first step."""
        return self.inverse_dynamics or self.stride > 1

    def get_actions[Array: Any](self, transitions: Array) -> Array:
        """Return the action part of the last axis of a numpy array or tensor."""
        return transitions[..., self.observation_dim :]  # type: ignore[no-any-return]

    def get_waypoints(self, plans: Floats, elapsed_steps: int) -> Floats:
        """Interpolate the state that each plan expects one stride after `elapsed_steps` environment steps.

        Routes are followed by position, not by time, so all of their states are returned.
        """
        if self.is_route:
            return np.ascontiguousarray(self.get_observations(plans))
        step, remainder = divmod(elapsed_steps + self.stride, self.stride)
        before, after = (self.get_observations(plans[:, min(index, self.horizon - 1)]) for index in (step, step + 1))
        return before + (after - before) * (remainder / self.stride)

    def measure_route_deviations(self, plans: Floats, observations: Floats, observation_std: Floats) -> Floats:
        """Return the RMS distance, (batch_size,), of `observations` (batch_size, count, ...) from the routes `plans`.

        The mean is over the observations and the goal dimensions, each in units of its `observation_std`.
        """
        routes, positions = (
            self.extract_goal(part) / self.extract_goal(observation_std) for part in (plans, observations)
        )
        edges, offsets = np.diff(routes, axis=1)[:, None], positions[:, :, None] - routes[:, None, :-1]
        fractions = (offsets * edges).sum(axis=3) / np.square(edges).sum(axis=3).clip(min=np.finfo(np.float32).tiny)
        squares = np.square(offsets - fractions.clip(0, 1)[..., None] * edges).mean(axis=3)
        return np.sqrt(squares.min(axis=2).mean(axis=1))  # type: ignore[no-any-return]

    def build_condition_mask(self) -> NDArray[np.bool_]:
        """Return the (horizon, channel_count) mask of the first observation and of the goal in the last step."""
        mask = np.zeros((self.horizon, self.channel_count), bool)
        mask[0, : self.observation_dim] = mask[-1, list(self.goal_indices)] = True
        return mask


def compute_observation_offset(observations: Floats) -> tuple[float, ...]:
    """Return the `TrajectorySpec.observation_offset` for observations of shape (count, observation_dim).

    The offset is the mean in each dimension whose variation float32 would not resolve, and 0 in the others.
    """
    sample = observations[:: max(1, len(observations) // OFFSET_SAMPLE_SIZE)].astype(np.float64)
    mean, std = sample.mean(axis=0), sample.std(axis=0)
    is_constant = std <= np.finfo(np.float32).eps * np.abs(mean).clip(max=1)  # the normalizer divides these by 1
    needs_offset = np.abs(mean) > MAX_MEAN_TO_STD_RATIO * np.where(is_constant, 1.0, std)
    return tuple(np.where(needs_offset, mean, 0.0).tolist()) if needs_offset.any() else ()
