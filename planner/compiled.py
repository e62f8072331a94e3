"""A planner as stateless functions of numpy arrays. Does not import torch, so that rollout workers start quickly."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..utils.errors import DiffplanError
from ..utils.validation import check_integer
from .backend.runtime import ArrayFunction
from .inputs import convert_to_array, is_finite, parse_noise, parse_observations
from .trajectory_spec import Floats, TrajectorySpec


class NonFinitePlanError(DiffplanError):
    """Sampling diverged."""


class EvaluationCount(NamedTuple):
    """The cost of planning. One evaluation is one forward or one backward pass of one candidate plan."""

    denoiser: int = 0
    value: int = 0
    """Of the objective J: the value network, a user's objective, or their sum."""

    @property
    def total(self) -> int:
        return self.denoiser + self.value


def check_finite(plans: Floats) -> Floats:
    """Return `plans`, or raise `NonFinitePlanError`."""
    if not is_finite(plans):
        raise NonFinitePlanError("the plan is not finite; lower the guidance scale, or turn on clip")
    return plans


def convert_runtime_parameters(rows: ArrayLike) -> Floats:
    """Convert rows of `SamplerConfig.get_runtime_parameters` to float32, without overflow."""
    largest = np.finfo(np.float32).max
    return np.asarray(rows, np.float64).clip(-largest, largest).astype(np.float32)


@dataclass(frozen=True)
class CompiledPlanner:
    """Maps observations and explicit noise to plans, and plans to the actions that execute them."""

    spec: TrajectorySpec
    noise_shape: tuple[int, ...]
    """The shape of the noise for one observation: (draws, candidates, horizon, channel_count)."""
    runtime_parameters: Floats
    """`SamplerConfig.get_runtime_parameters`, with shape (1, parameter_count)."""
    chunk_size: int
    """The maximum number of observations in one call of `plan_function`."""
    plan_function: ArrayFunction
    """`PlanningFunction.sample_plans`."""
    tracking_function: ArrayFunction | None
    """`Model.track_waypoints`, if the spec uses inverse dynamics."""
    constraint_function: ArrayFunction | None
    """`PlanningFunction.constrain_first_actions`, if there is a constraint."""

    def __call__(self, observations: ArrayLike, noise: ArrayLike, goals: ArrayLike | None = None) -> Floats:
        """Return plans of shape (batch_size, horizon, transition_dim), in the environment's units."""
        condition = parse_observations(self.spec, observations, goals).condition
        return self.spec.uncenter(self.sample(condition, parse_noise(noise, (len(condition), *self.noise_shape))))

    def actions(self, plans: ArrayLike, observations: ArrayLike, offset: int) -> Floats:
        """Return the actions that execute `plans`, `offset` environment steps after they were made.

        Args:
            plans: Shape (batch_size, horizon, transition_dim): each step's observation followed by its action.
            observations: The current observations, with shape (batch_size, observation_dim).
            offset: Below the horizon, unless the plans are strided or contain only states.

        Returns:
            Shape (batch_size, action_dim). All arrays are in the environment's units.
        """
        spec = self.spec
        offset = check_integer("offset", offset, maximum=None if spec.uses_inverse_dynamics else spec.horizon - 1)
        plans = convert_to_array("plans", plans, spec.input_dtype)
        observations = convert_to_array("observations", observations, spec.input_dtype)
        expected = (*plans.shape[:1], spec.horizon, spec.transition_dim), (*plans.shape[:1], spec.observation_dim)
        if (plans.shape, observations.shape) != expected:
            raise DiffplanError(
                f"plans and observations must have shapes (batch_size, {spec.horizon}, {spec.transition_dim}) and "
                f"(batch_size, {spec.observation_dim}), got {plans.shape} and {observations.shape}"
            )
        return self.execute(spec.center(plans), spec.center(observations), offset)

    def sample(
        self, condition: Floats, noise: Floats, *extra_inputs: Floats, runtime_parameters: Floats | None = None
    ) -> Floats:
        """Return centered plans for validated, centered inputs. `runtime_parameters` has a row for each of them."""
        batch_size = len(condition)
        if runtime_parameters is None:
            shared = self.runtime_parameters
            runtime_parameters = shared if batch_size == 1 else shared.repeat(batch_size, axis=0)
        return check_finite(self._run_chunked(self.plan_function, condition, noise, runtime_parameters, *extra_inputs))

    def execute(self, plans: Floats, observations: Floats, elapsed_steps: int) -> Floats:
        """Like `actions`, for validated, centered inputs."""
        spec = self.spec
        actions: Floats
        if elapsed_steps and self.tracking_function is not None:
            actions = self.tracking_function(observations, spec.get_waypoints(plans, elapsed_steps))
        else:
            actions = spec.get_actions(plans[:, elapsed_steps]).copy()
        if elapsed_steps and self.constraint_function is not None:
            # The constraint has seen neither the actual observation nor an action from inverse dynamics.
            current_plans = plans.copy()
            current_plans[:, 0] = np.concatenate([observations, actions], axis=1)
            return check_finite(self._run_chunked(self.constraint_function, current_plans))
        return actions

    def _run_chunked(self, function: ArrayFunction, *inputs: Floats) -> Floats:
        batch_size, chunk_size = len(inputs[0]), self.chunk_size
        if batch_size <= chunk_size:
            return function(*inputs)
        chunks = (slice(start, start + chunk_size) for start in range(0, batch_size, chunk_size))
        return np.concatenate([function(*(array[chunk] for array in inputs)) for chunk in chunks])


@dataclass(frozen=True)
class ReturnPredictor:
    """Maps plans of shape (batch_size, horizon, transition_dim) to their predicted returns, (batch_size,)."""

    spec: TrajectorySpec
    function: ArrayFunction | None
    """`Model.predict_return`. Without a value network, all returns are NaN."""

    def __call__(self, plans: Floats) -> Floats:
        if self.function is None or not len(plans):
            return np.full(len(plans), np.nan, np.float32)
        return self.function(self.spec.center(plans))
