"""Planning as pure functions of tensors, which the backend runs eagerly, traces or exports."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..guidance.config import SamplerConfig
from ..guidance.counting import EvaluationCounter
from ..guidance.problem import SamplingProblem
from ..guidance.rule import Rule
from ..guidance.sampler import get_initial_sample, iterate_sampling_steps, sample
from ..utils.errors import DiffplanError
from ..utils.parts import Part
from .episode_map import EpisodeSeeder, map_over_axis
from .model import Model
from .networks import repeat_batch
from .objectives import ObjectiveSpec
from .routes import measure_violations
from .trajectory_spec import TrajectorySpec

DIVERGENCE_THRESHOLD = 1e18  # a larger value counts as not finite, even if clipping to the limits would hide it
MAX_REPEATED_PLANS = 2**16  # bounds the memory of `ObjectiveSpec.select_batch_element`, which is quadratic
ROUTE_RANKING_SIGMA = 1e-3  # the value smooths a route according to its noise level, which would cut corners
ROUTE_VIOLATION_WEIGHT = 2.0


@dataclass(frozen=True, eq=False)
class PlanningFunction:
    """A rule, the structure of a sampler config, and a user's objective and constraint.

    The methods take the model, so that it can be on any device. Their tensors have a leading batch axis with one
    element for each episode, and are centered and in the environment's units:

    - `condition`: the observation, followed by the goal if there is one.
    - `noise`: standard normal, with `noise_shape`.
    - `runtime_parameters`: see `SamplerConfig.get_runtime_parameters`.
    - `extra_inputs`: none, or the fixed values, shaped like a segment and with NaN at the free elements. For a warm
      start, the previous plans and the environment steps since each was made, with shape (batch_size, 1).
    """

    spec: TrajectorySpec
    rule: Rule
    config: SamplerConfig
    objective_spec: ObjectiveSpec
    shares_batch: bool = False
    """Whether the objective and the constraint see a plan for each episode of the batch, instead of one at a time."""
    is_warm_start: bool = False
    _seeder: EpisodeSeeder = field(default_factory=EpisodeSeeder)

    @cached_property
    def noise_shape(self) -> tuple[int, ...]:
        return (
            self.rule.count_noise_draws(self.config),
            self.config.candidates,
            self.spec.horizon,
            self.spec.channel_count,
        )

    @cached_property
    def user_code(self) -> tuple[Any, ...]:
        functions = (
            None if self.rule.is_builtin else self.rule,
            self.config.solver if isinstance(self.config.solver, Part) else None,
            self.objective_spec.objective,
            self.objective_spec.constraint,
        )
        return functions if any(function is not None for function in functions) else ()

    @property
    def needs_whole_batch(self) -> bool:
        """Whether an objective or a constraint sees the caller's batch, and so may have a target for each element."""
        return self.shares_batch and self.objective_spec.has_user_code

    @property
    def isolates_episodes(self) -> bool:
        """Whether some of the code could mix batch elements, and so has to see one episode at a time."""
        may_mix_particles = not self.rule.is_elementwise or isinstance(self.config.solver, Part)
        return may_mix_particles or (self.objective_spec.has_user_code and not self.shares_batch)

    def sample_plans(
        self, model: Model, condition: Tensor, noise: Tensor, runtime_parameters: Tensor, *extra_inputs: Tensor
    ) -> Tensor:
        """Return the best candidate of each episode, with shape (batch_size, horizon, transition_dim)."""
        return self._map_episodes(self._sample_plans, model, noise, condition, runtime_parameters, *extra_inputs)

    def count_evaluations(self, model: Model, condition: Tensor, noise: Tensor, *inputs: Tensor) -> Tensor:
        """Return the denoiser and objective evaluations of `sample_plans` for a batch of one, with shape (1, 2)."""

        def count_episode(model: Model, objective_spec: ObjectiveSpec, *inputs: Tensor) -> Tensor:
            problem, draws, guidance_weights = self._build_sampler_inputs(model, objective_spec, *inputs)
            with EvaluationCounter() as counter:
                self._sample_segments(counter.wrap_problem(problem), draws, guidance_weights)
            return torch.tensor([counter.get_counts()])

        return self._map_episodes(count_episode, model, noise, condition, *inputs)

    def explain_plans(
        self, model: Model, condition: Tensor, noise: Tensor, runtime_parameters: Tensor, *fixed_values: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the ranked candidates, the best one's noisy samples, and its denoised samples.

        Each has shape (batch_size, count, horizon, transition_dim). The noisy samples include the initial one.
        """
        plans = self._map_episodes(self._explain_plans, model, noise, condition, runtime_parameters, *fixed_values)
        step_count = len(self.config.get_sigma_pairs())
        return plans.split([self.config.candidates, step_count + 1, step_count], dim=1)  # type: ignore[no-any-return]

    def constrain_first_actions(self, model: Model, plans: Tensor) -> Tensor:
        """Project `plans` onto the constraint, and return their first actions within the action limits."""

        def constrain(model: Model, objective_spec: ObjectiveSpec, plans: Tensor) -> Tensor:
            return model.normalizer.clip(self.spec.get_actions(objective_spec.project_plans(plans, self.spec)[:, 0]))

        return self._map_episodes(constrain, model, plans)

    def _map_episodes(self, method: Callable[..., Tensor], model: Model, *inputs: Tensor) -> Tensor:
        """Return `method(model, objective_spec, *inputs)`, isolating the episodes. `inputs[0]` seeds user code."""
        batch_size, objective_spec = len(inputs[0]), self.objective_spec
        repeats_plans = self.needs_whole_batch and batch_size > 1

        def run_slices(index: Tensor, *slices: Tensor) -> Tensor:
            episode_spec = objective_spec.select_batch_element(index, batch_size) if repeats_plans else objective_spec
            return method(model, episode_spec, *(tensor.unsqueeze(0) for tensor in slices)).squeeze(0)

        def get_indexed_inputs() -> list[Tensor]:
            return [torch.arange(batch_size, device=inputs[0].device).unsqueeze(1), *inputs]

        def run_batch() -> Tensor:
            if batch_size == 1 or not self.isolates_episodes:
                return method(model, objective_spec, *inputs)
            chunk_size = max(1, MAX_REPEATED_PLANS // (batch_size * self.config.candidates)) if repeats_plans else None
            return map_over_axis(run_slices, get_indexed_inputs(), axis=0, chunk_size=chunk_size)

        def run_episode(index: int) -> Tensor:
            return run_slices(*(tensor[index] for tensor in get_indexed_inputs()))

        return self._seeder.run(run_batch, run_episode, inputs[0]) if self.user_code else run_batch()

    def _sample_plans(self, model: Model, objective_spec: ObjectiveSpec, noise: Tensor, *inputs: Tensor) -> Tensor:
        segments = self._sample_segments(*self._build_sampler_inputs(model, objective_spec, noise, *inputs))
        return self._postprocess_plans(model, objective_spec, segments, *() if self.is_warm_start else inputs[2:])

    def _sample_segments(self, problem: SamplingProblem, draws: list[Tensor], guidance_weights: list[Tensor]) -> Tensor:
        segments = sample(problem, self.rule, self.config, draws, guidance_weights)
        if self.config.candidates == 1:
            return segments
        if self.spec.is_route and problem.warm_start is not None:  # replace the last candidate by the previous route
            count = self.config.candidates
            is_last = torch.arange(count, device=segments.device).reshape(-1, 1, 1) == count - 1
            previous, sampled = (
                part.unflatten(0, (-1, count)) for part in (problem.apply_conditioning(problem.warm_start), segments)
            )
            segments = previous.where(is_last, sampled).flatten(0, 1)
        scores = self._score_candidates(problem, segments, guidance_weights[0])
        return self._gather_candidates(segments, scores.argmax(dim=1, keepdim=True))[:, 0]

    def _explain_plans(self, model: Model, objective_spec: ObjectiveSpec, noise: Tensor, *inputs: Tensor) -> Tensor:
        problem, draws, guidance_weights = self._build_sampler_inputs(model, objective_spec, noise, *inputs)
        steps = iterate_sampling_steps(problem, self.rule, self.config, draws, guidance_weights)
        samples, denoised_samples = zip(*steps, strict=True)
        scores = noise[:, 0, :, 0, 0]
        if self.config.candidates > 1:
            scores = self._score_candidates(problem, samples[-1], guidance_weights[0])
        order = scores.argsort(dim=1, descending=True, stable=True)
        plans = [
            self._postprocess_plans(model, objective_spec, segments, *inputs[2:])
            for segments in self._gather_candidates(samples[-1], order).unbind(1)
        ]
        for segments in (get_initial_sample(problem, self.config, draws[0]), *samples, *denoised_samples):
            plans.append(
                model.to_plans(self._gather_candidates(problem.apply_conditioning(segments), order[:, :1])[:, 0])
            )
        return torch.stack(plans, dim=1)

    def _build_sampler_inputs(
        self,
        model: Model,
        objective_spec: ObjectiveSpec,
        noise: Tensor,
        condition: Tensor,
        runtime_parameters: Tensor,
        *extra_inputs: Tensor,
    ) -> tuple[SamplingProblem, list[Tensor], list[Tensor]]:
        """Return the problem, the noise draws and the guidance weights, with a batch element for each candidate."""
        candidate_count = self.config.candidates
        *weights, target, blend, mixing_weight = repeat_batch(runtime_parameters, candidate_count).split(1, dim=1)
        observations = self.spec.get_observations(condition)
        condition = repeat_batch(model.normalize_condition(condition), candidate_count)
        problem = model.build_sampling_problem(condition, target, blend, candidate_count)
        if self.config.proposal:
            problem = replace(problem, before_step=model.make_actor_mixer(condition, mixing_weight.unsqueeze(2)))
        if self.is_warm_start and self.spec.is_route:
            routes = model.trim_routes(observations, extra_inputs[0])
            problem = replace(problem, warm_start=repeat_batch(routes, candidate_count))
        elif self.is_warm_start:
            problem = replace(problem, warm_start=self._shift_plans(model, problem.mean, *extra_inputs))
        elif extra_inputs:
            assert problem.conditioning is not None
            mask, values = problem.conditioning
            fixed_values = repeat_batch(model.normalizer.normalize(extra_inputs[0]), candidate_count)
            is_free = fixed_values.isnan()
            problem = replace(
                problem, conditioning=(mask.logical_or(is_free.logical_not()), values.where(is_free, fixed_values))
            )
        problem = objective_spec.apply_to_problem(problem, model, self.config)
        return problem, [draw.flatten(0, 1) for draw in noise.unbind(1)], [weight.unsqueeze(2) for weight in weights]

    def _shift_plans(self, model: Model, mean: Tensor | None, plans: Tensor, elapsed_steps: Tensor) -> Tensor:
        """Return what remains of `plans` as a segment for each candidate, interpolated between strided steps.

        Past its end, a plan remains at its last step. Without a goal, the conditional `mean` is a better estimate.
        """
        last_index = self.spec.horizon - 1
        indices = torch.arange(self.spec.horizon, dtype=plans.dtype, device=plans.device)
        positions = (indices + elapsed_steps / self.spec.stride).unsqueeze(2)
        weights = (1 - (positions.clamp(max=last_index) - indices).abs()).relu()
        segments = repeat_batch(weights @ model.to_segments(plans), self.config.candidates)
        if mean is None or self.spec.goal_indices:
            return segments
        return segments.where(repeat_batch(positions, self.config.candidates) <= last_index, mean)

    def _score_candidates(self, problem: SamplingProblem, segments: Tensor, guidance_weight: Tensor) -> Tensor:
        if problem.objective is None:
            raise DiffplanError(f"ranking {self.config.candidates} candidates needs a value model or an objective")
        scores = problem.objective(segments, ROUTE_RANKING_SIGMA if self.spec.is_route else self.config.sigma_min)
        if self.spec.is_route and problem.project is not None:
            scores = scores - ROUTE_VIOLATION_WEIGHT * measure_violations(problem.project, segments, self.spec)
        if not self.rule.ranks_at_zero_scale:
            scores = scores.where(guidance_weight.flatten() > 0, 0.0)  # the first of equal scores is kept
        return scores.reshape(-1, self.config.candidates)

    def _gather_candidates(self, segments: Tensor, indices: Tensor) -> Tensor:
        """Select the candidates `indices`, (batch_size, count), of each episode."""
        candidates: Tensor = segments.unflatten(0, (-1, self.config.candidates))
        return candidates.gather(1, indices[:, :, None, None].expand(-1, -1, *candidates.shape[2:]))

    def _postprocess_plans(
        self, model: Model, objective_spec: ObjectiveSpec, segments: Tensor, fixed_values: Tensor | None = None
    ) -> Tensor:
        plans = unconstrained = model.to_plans(segments)
        if objective_spec.constraint is not None:  # again, for normalization's rounding and inverse dynamics' actions
            mask: Tensor = model.condition_mask
            if fixed_values is not None:
                mask = mask.logical_or(fixed_values.isnan().logical_not())
            mask = functional.pad(mask, (0, self.spec.transition_dim - self.spec.channel_count))
            plans = plans.where(mask, objective_spec.project_plans(plans, self.spec))
        return model.normalizer.clip(plans).where(unconstrained.abs() < DIVERGENCE_THRESHOLD, torch.nan)
