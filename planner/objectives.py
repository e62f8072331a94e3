"""User-defined objectives and constraints, which receive plans in the environment's units."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..guidance.autodiff import compute_vjp
from ..guidance.config import SamplerConfig
from ..guidance.problem import SamplingProblem, SigmaFunction
from ..utils.errors import DiffplanError
from ..utils.user_code import load_function
from .episode_map import map_over_axis
from .model import Model
from .networks import repeat_batch
from .trajectory_spec import TrajectorySpec

# An objective's gradient norm is measured at a fixed random segment and at its negative. A penalty that is flat
# there, such as a ceiling, is measured at this multiple of their distance from the data's mean.
FAR_PROBE_FACTOR = 4.0


class Trajectories(NamedTuple):
    """The plans that an objective or a constraint receives, in the environment's units."""

    observations: Tensor
    """Shape (batch_size, horizon, observation_dim). Float64 if the data has a large offset, otherwise float32."""
    actions: Tensor
    """Shape (batch_size, horizon, action_dim)."""


type Objective = Callable[..., Tensor]  # of `Trajectories`, and optionally of the noise level
type Constraint = Callable[[Trajectories], tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class ObjectiveSpec:
    """What a user requires of plans, in addition to their value or instead of it."""

    objective: Objective | None = None
    value_weight: float = 0.0
    constraint: Constraint | None = None

    @property
    def has_user_code(self) -> bool:
        return self.objective is not None or self.constraint is not None

    @property
    def replaces_value(self) -> bool:
        return self.objective is not None and not self.value_weight

    def override(
        self, objective: Objective | str | None, value_weight: float | None, constraint: Constraint | str | None
    ) -> Self:
        """Return a validated copy with the arguments that are not None. A string names a function to load."""
        weight = self.value_weight if value_weight is None else value_weight
        if not isinstance(weight, Real) or isinstance(weight, bool) or not 0 <= float(weight) < math.inf:
            raise DiffplanError(f"value_weight must be a finite number of at least 0, got {weight!r:.40}")
        return type(self)(
            _resolve_function("objective", objective, self.objective),
            float(weight),
            _resolve_function("constraint", constraint, self.constraint),
        )

    def select_batch_element(self, index: Tensor, batch_size: int) -> Self:
        """Return a spec for one episode whose functions still see `batch_size` plans, and can have a target for each.

        The functions get copies of the episode's plan, and element `index`, of shape (1,), of their result is kept.
        """

        def repeat_plan(plan: Trajectories) -> Trajectories:
            return Trajectories(*(part.expand(batch_size, -1, -1) for part in plan))

        def objective(plan: Trajectories, sigma: float) -> Tensor:
            return _call_objective(self.objective, repeat_plan(plan), sigma).index_select(0, index)

        def constraint(plan: Trajectories) -> tuple[Tensor, Tensor]:
            observations, actions = _call_constraint(self.constraint, repeat_plan(plan))
            return observations.index_select(0, index), actions.index_select(0, index)

        return type(self)(
            None if self.objective is None else objective,
            self.value_weight,
            None if self.constraint is None else constraint,
        )

    def apply_to_problem(self, problem: SamplingProblem, model: Model, config: SamplerConfig) -> SamplingProblem:
        """Return `problem` with the objective and the constraint. An episode's candidates must be adjacent."""
        if self.objective is not None:
            problem = replace(problem, objective=self._make_guidance_objective(problem, model, config))
        if self.constraint is not None:

            def project(segments: Tensor) -> Tensor:
                return model.to_segments(self.project_plans(model.to_plans(segments), model.spec, config.candidates))

            problem = replace(problem, project=project)
        return problem

    def project_plans(self, plans: Tensor, spec: TrajectorySpec, candidate_count: int = 1) -> Tensor:
        """Apply the constraint to centered plans."""

        def project(observations: Tensor, actions: Tensor) -> Tensor:
            projected = _call_constraint(self.constraint, Trajectories(_add_offset(observations, spec), actions))
            return torch.cat([_add_offset(projected.observations, spec, sign=-1), projected.actions], dim=2).float()

        return _map_over_candidates(project, spec.get_observations(plans), spec.get_actions(plans), candidate_count)

    def _make_guidance_objective(self, problem: SamplingProblem, model: Model, config: SamplerConfig) -> SigmaFunction:
        """Return J = (objective + w value) / max(1, w). Both terms have a gradient norm of about 1, unless flat."""
        assert problem.conditioning is not None
        mask, compute_value, weight = problem.conditioning[0], problem.objective, self.value_weight
        gradient_norm = self._estimate_gradient_norm(problem, model, config)
        objective_scale = gradient_norm.where(gradient_norm > 0, 1.0)
        divisor = (gradient_norm > 0).float().clamp(min=weight)
        predict_states = model.make_state_predictor(problem.mean)

        def compute_objective(x: Tensor, sigma: float) -> Tensor:
            # E[x₀ | x] under a Gaussian prior of variance 1 estimates the clean segment without a network call.
            shrinkage = torch.where(mask, 1.0, 1 / (1 + sigma**2))
            estimate = x * shrinkage if problem.mean is None else problem.mean + (x - problem.mean) * shrinkage
            scores = self._score_segments(model, config.candidates, sigma, predict_states(estimate))
            if compute_value is None or not weight:
                return scores / objective_scale
            return scores / (objective_scale * divisor) + compute_value(x, sigma) * (weight / divisor)

        return compute_objective

    def _estimate_gradient_norm(self, problem: SamplingProblem, model: Model, config: SamplerConfig) -> Tensor:
        assert problem.conditioning is not None
        probe = np.random.default_rng(0).standard_normal(model.condition_mask.shape, np.float32)
        factors = [-1, 1, -FAR_PROBE_FACTOR, FAR_PROBE_FACTOR]
        probes = model.normalizer.mean.new_tensor(np.multiply.outer(factors, probe))
        batch_size = len(problem.conditioning[1])
        mask, values = (part.expand(batch_size, *probe.shape).unsqueeze(1) for part in problem.conditioning)
        score = partial(self._score_segments, model, config.candidates * len(probes), config.sigma_min)
        gradients = compute_vjp(score, values.where(mask, probes).flatten(0, 1))
        gradients = gradients.where(repeat_batch(mask[:, 0], len(probes)).logical_not(), 0.0)
        near_norm, far_norm = gradients.square().reshape(-1, 2, 2 * probe.size).sum(dim=2).div(2).sqrt().unbind(1)
        return near_norm.where(near_norm > 0, far_norm)

    def _score_segments(self, model: Model, candidate_count: int, sigma: float, segments: Tensor) -> Tensor:
        spec = model.spec

        def score(observations: Tensor, actions: Tensor) -> Tensor:
            return _call_objective(
                self.objective, Trajectories(_add_offset(observations, spec), actions), sigma
            ).float()

        # Computed apart from the actions, so that the graph of an objective on states omits the inverse dynamics.
        observations = model.normalizer.unnormalize(spec.get_observations(segments))
        scores = _map_over_candidates(score, observations, spec.get_actions(model.to_plans(segments)), candidate_count)
        if segments.requires_grad and not scores.requires_grad:
            if bool(scores.eq(scores[0]).all()):  # autograd cannot differentiate a constant
                return scores + segments.sum(dim=(1, 2)) * 0
            raise DiffplanError("the objective is not differentiable; compute it from the plan with torch operations")
        return scores


def _resolve_function(kind: str, function: Any, default: Any) -> Any:
    if isinstance(function, str):
        return load_function(function, kind)
    if function is not None and not callable(function):
        raise DiffplanError(f"{kind} must be a function of a plan, got {function!r:.40}")
    return default if function is None else function


def _add_offset(observations: Tensor, spec: TrajectorySpec, sign: int = 1) -> Tensor:
    if not spec.observation_offset:
        return observations
    return observations.double() + sign * observations.new_tensor(spec.observation_offset, dtype=torch.float64)


def _bind_sigma(objective: Objective, sigma: float) -> Objective:
    """Pass `sigma` to a parameter of that name which `partial` has not bound, or to a required second parameter."""
    try:
        parameters = inspect.signature(objective.forward if isinstance(objective, nn.Module) else objective).parameters
    except ValueError:  # a built-in function
        return objective
    for index, (name, parameter) in enumerate(parameters.items()):
        is_required_second = index == 1 and parameter.default is parameter.empty
        is_sigma = index > 0 and name == "sigma" and name not in getattr(objective, "keywords", ())
        if parameter.kind is parameter.POSITIONAL_ONLY and is_required_second:
            return lambda plans: objective(plans, sigma)
        if is_sigma or (is_required_second and parameter.kind is parameter.POSITIONAL_OR_KEYWORD):
            return partial(objective, **{name: sigma})
    return objective


def _call_objective(objective: Objective | None, plans: Trajectories, sigma: float) -> Tensor:
    assert objective is not None
    scores, batch_size = _bind_sigma(objective, sigma)(plans), len(plans.actions)
    if not isinstance(scores, Tensor) or scores.shape != (batch_size,):
        actual = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise DiffplanError(
            f"an objective must return a tensor with one number per plan, ({batch_size},), got {actual}"
        )
    return scores


def _call_constraint(constraint: Constraint | None, plans: Trajectories) -> Trajectories:
    assert constraint is not None
    match constraint(Trajectories(*(part.clone() for part in plans))):  # it may write into its argument
        case (Tensor() as observations, Tensor() as actions):
            if observations.shape == plans.observations.shape and actions.shape == plans.actions.shape:
                return Trajectories(observations, actions)
    shapes = " and ".join(str(tuple(part.shape)) for part in plans)
    raise DiffplanError(f"a constraint must return the plan's observations and actions, with shapes {shapes}")


def _map_over_candidates(
    function: Callable[[Tensor, Tensor], Tensor], observations: Tensor, actions: Tensor, candidate_count: int
) -> Tensor:
    """Call `function` with one plan for each episode, however many candidates there are."""
    if candidate_count == 1:
        return function(observations, actions)
    inputs = [part.unflatten(0, (-1, candidate_count)) for part in (observations, actions)]
    return map_over_axis(function, inputs, axis=1).flatten(0, 1)
