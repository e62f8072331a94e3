"""A normalizer, a condition encoder and named networks, and the sampling problem that they define."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..guidance.problem import SamplingProblem
from .action_response import ActionResponse
from .components import build_components
from .condition_encoder import ConditionEncoder
from .model_config import ComponentConfig, ModelConfig
from .moments import Moments
from .networks import repeat_batch
from .normalizer import Normalizer, create_identity_normalizer
from .routes import STEP_OFFSET, RemainingRoutes, RouteDenoiser, RouteValue, build_detour_conditions, measure_lengths

__all__ = ["ComponentConfig", "Model", "ModelConfig", "ValueStatistics"]

MAX_ROUTE_SPEED_RATIO = 1.1  # to `route_speed`; the controller has seen few larger displacements
COST_PROBE_RANGE, COST_PROBE_COUNT = (0.5, 2.0), 4  # in lookaheads
MAX_FULL_SPEED_COST, MIN_SPEED_FACTOR = 20.0, 0.4


class ValueStatistics(nn.Module):
    """The units of the value networks' outputs, as measured in training.

    Args:
        return_scale: The return that one unit of the state value's output represents, with shape (1,).
        label_mean: The mean label of each value head, with shape (head_count,).
        label_std: The standard deviation of each head's labels.
        gradient_norm: The median gradient norm of each head. Dividing by it makes a scale comparable across datasets.
    """

    def __init__(self, return_scale: Tensor, label_mean: Tensor, label_std: Tensor, gradient_norm: Tensor) -> None:
        super().__init__()
        self.return_scale, self.gradient_norm = nn.Buffer(return_scale), nn.Buffer(gradient_norm)
        self.label_mean, self.label_std = nn.Buffer(label_mean), nn.Buffer(label_std)


class Model(nn.Module):
    """Everything that a checkpoint's tensors define. `TrajectorySpec` describes segments and plans.

    Values in the environment's units are centered by `TrajectorySpec.center`. A `condition` argument has shape
    (batch_size, condition_dim) and is normalized, as `build_condition` returns it.
    """

    def __init__(self, config: ModelConfig, normalizer: Normalizer | None = None) -> None:
        super().__init__()
        self.config, self.spec = config, config.to_spec()
        self.normalizer = normalizer or create_identity_normalizer(config.transition_dim)
        self.condition_encoder = ConditionEncoder(config)
        self.components = build_components(config, self.condition_encoder.output_dim)
        self.condition_mask = nn.Buffer(torch.from_numpy(config.build_condition_mask()), persistent=False)
        self.value_statistics: ValueStatistics | None = None
        if head_count := len(config.value_heads):
            self.value_statistics = ValueStatistics(torch.ones(1), *(torch.ones(head_count) for _ in range(3)))

    @property
    def has_value(self) -> bool:
        return "value" in self.components

    @property
    def has_actor(self) -> bool:
        return "actor" in self.components

    @property
    def can_mix_actor(self) -> bool:
        """Whether there is an actor, and segments contain an action to mix it into."""
        return self.has_actor and not self.spec.inverse_dynamics

    def build_condition(self, observations: Tensor, goals: Tensor | None = None) -> Tensor:
        """Normalize `observations` (batch_size, observation_dim) and append the normalized `goals`, if any."""
        return self.normalize_condition(observations if goals is None else torch.cat([observations, goals], dim=1))

    def normalize_condition(self, condition: Tensor) -> Tensor:
        """Normalize observations that are already concatenated with their goals."""
        indices = self.condition_encoder.source_indices
        return (condition - self.normalizer.mean[indices]) / self.normalizer.std[indices]

    def to_segments(self, plans: Tensor) -> Tensor:
        """Normalize plans, without their actions if segments contain only states."""
        return self.normalizer.normalize(self.spec.get_observations(plans) if self.spec.inverse_dynamics else plans)

    def to_plans(self, segments: Tensor) -> Tensor:
        """Unnormalize segments, and predict their actions if they contain only states. Does not clip to the limits."""
        if self.spec.is_route:  # only the first state is complete, so every step repeats its action
            routes = self.normalizer.unnormalize(segments)
            actions = self.predict_action(segments[:, 0], self._find_route_target(routes[:, 0], routes))
            segments = torch.cat([segments, actions.unsqueeze(1).expand(-1, self.spec.horizon, -1)], dim=2)
        elif self.spec.inverse_dynamics:
            next_states = torch.cat([segments[:, 1:], segments[:, -1:]], dim=1)  # a plan remains at its last state
            segments = torch.cat([segments, self.predict_action(segments, next_states)], dim=2)
        return self.normalizer.unnormalize(segments)

    def predict_action(self, states: Tensor, next_states: Tensor) -> Tensor:
        """Return the first action toward the state one stride later. Arguments and result are normalized."""
        change = next_states - states
        if self.spec.route_speed is not None:  # in units of a fast stride
            change = change * (self.spec.get_observations(self.normalizer.std) / self._stride_length)
        if self.config.translation_invariant_inverse_dynamics:
            position_mask = self.condition_encoder.position_mask
            states, change = states * (1 - position_mask), change * position_mask
        return self.components["inverse_dynamics"](torch.cat([states, change], dim=-1))  # type: ignore[no-any-return]

    def track_waypoints(self, observations: Tensor, waypoints: Tensor) -> Tensor:
        """Return the actions toward `TrajectorySpec.get_waypoints`. All are in the environment's units."""
        normalize = self.normalizer.normalize
        targets = self._find_route_target(observations, waypoints) if self.spec.is_route else normalize(waypoints)
        return self.normalizer.unnormalize_actions(self.predict_action(normalize(observations), targets))

    def trim_routes(self, observations: Tensor, plans: Tensor) -> Tensor:
        """Return as segments the parts of the routes `plans` that lie ahead of `observations`."""
        selector = self.condition_encoder.goal_selector
        remaining = RemainingRoutes(self.spec.get_observations(plans) @ selector, observations @ selector)
        fractions = torch.arange(self.spec.horizon, device=plans.device) / (self.spec.horizon - 1)
        routes = remaining.interpolate_points(remaining.lengths * fractions)
        return self.normalizer.normalize(routes @ selector.T) * self.condition_encoder.position_mask

    def compute_actor_action(self, condition: Tensor) -> Tensor:
        """Return the actor's actions in the environment's units."""
        return self.normalizer.unnormalize_actions(self._run_actor(condition))

    def make_actor_mixer(self, condition: Tensor, weight: float | Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that interpolates the first action of segments toward the actor's.

        Args:
            condition: Shape (batch_size, condition_dim).
            weight: The weight of the actor's action: a number, or shape (batch_size, 1, 1).
        """
        weights = functional.pad(~self.condition_mask[:1], (0, 0, 0, self.spec.horizon - 1)) * weight
        actor_term = weights * functional.pad(self._run_actor(condition), (self.spec.observation_dim, 0)).unsqueeze(1)
        segment_weights = 1 - weights
        return lambda segments: segment_weights * segments + actor_term

    def compute_head_weights(self, auxiliary_weight: float | Tensor) -> Tensor:
        """Return weights that sum to 1, in which the other heads together count `auxiliary_weight` times the first."""
        head_count = len(self.config.value_heads)
        is_first = (torch.arange(head_count, device=self.condition_mask.device) == 0).float()
        if head_count == 1:
            return is_first
        return (is_first + (1 - is_first) / (head_count - 1) * auxiliary_weight) / (1 + auxiliary_weight)

    def compute_moments(self, condition: Tensor) -> Moments | None:
        """Return the moments of the segments that follow `condition`, or None if the model has no network for them."""
        if "moments" not in self.components:
            return None
        mean, std = self.components["moments"](self.condition_encoder(condition))
        return Moments(torch.where(self.condition_mask, self.condition_encoder.embed_condition(condition), mean), std)

    def make_state_predictor(self, mean: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Return a function that makes the states of segments depend on their first action, and on nothing else.

        The gradient of an objective on states then changes the action that leads to them. Without a "response"
        component, the function is the identity. `mean` is the conditional mean of the segments.
        """
        if mean is None or "response" not in self.components:
            return lambda segments: segments
        spec, response = self.spec, cast(ActionResponse, self.components["response"])
        _, slopes = response(self.condition_encoder(self.condition_encoder.extract_condition(mean)))

        def predict_states(segments: Tensor) -> Tensor:
            changes = response.apply_slopes(slopes, spec.get_actions(segments[:, 0] - mean[:, 0]))
            states = spec.get_observations(segments).detach() + response.interpolation @ changes
            return torch.cat([states, spec.get_actions(segments)], dim=2)

        return predict_states

    def build_sampling_problem(
        self, condition: Tensor, target: float | Tensor, blend: float | Tensor, candidate_count: int = 1
    ) -> SamplingProblem:
        """Return the problem of sampling one segment for each condition.

        Args:
            condition: Shape (batch_size, condition_dim).
            target: The advantage that classifier-free guidance requests: a number, or shape (batch_size, 1).
            blend: The `auxiliary_weight` of the value heads: a number, or shape (batch_size, 1).
            candidate_count: The number of consecutive conditions that belong to one episode.
        """
        features, denoiser = self.condition_encoder(condition), self.components["denoiser"]
        moments = self.compute_moments(condition)

        def compute_value(x: Tensor, sigma: float) -> Tensor:
            assert self.value_statistics is not None
            values: Tensor = self.components["value"](x, self._expand_sigma(sigma), features)
            return (values * (self.compute_head_weights(blend) / self.value_statistics.gradient_norm)).sum(dim=1)

        def denoise_pair(x: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
            ones = torch.ones_like(condition[:, :1])
            # (1, target) and (0, 0) alternate, so that splitting the result does not depend on the batch size.
            advantages = functional.pad(torch.cat([ones, ones * target], dim=1), (0, 2)).reshape(-1, 2)
            paired_moments = moments and tuple(repeat_batch(moment, 2) for moment in moments)
            pairs = denoiser(
                repeat_batch(x, 2), self._expand_sigma(sigma), repeat_batch(features, 2), advantages, paired_moments
            )
            pairs = pairs.unflatten(0, (-1, 2))
            return pairs[:, 0], pairs[:, 1]

        low, high = self.normalizer.data_range[:, : self.spec.channel_count]
        fixed_values, mean = self.condition_encoder.embed_condition(condition), moments.mean if moments else None
        advantages = None
        if isinstance(denoiser, RouteDenoiser):
            advantages = build_detour_conditions(condition, candidate_count)
            mean = denoiser.basis.get_line(fixed_values) * self.condition_encoder.position_mask
        return SamplingProblem(
            denoiser=lambda x, sigma: denoiser(x, self._expand_sigma(sigma), features, advantages, moments),
            objective=compute_value if self.has_value else None,
            paired_denoiser=denoise_pair if self.has_value and self.config.has_advantage_condition else None,
            conditioning=(self.condition_mask, fixed_values),
            bounds=(low, high),
            mean=mean,
        )

    def predict_return(self, plans: Tensor, sigma: float) -> Tensor:
        """Return the discounted return, (batch_size,), that the first value head expects at noise level `sigma`."""
        statistics, segments = self.value_statistics, self.to_segments(plans)
        assert statistics is not None
        features = self.condition_encoder(self.condition_encoder.extract_condition(segments))
        returns: Tensor = self.components["value"](segments, self._expand_sigma(sigma), features)
        if self.spec.is_route:  # -1 for each step until the goal
            discount, step_counts = self.config.discount, (-returns[:, 0]).exp() - STEP_OFFSET
            return ((math.log(discount) * step_counts).exp() - 1) / (1 - discount)
        returns = returns * statistics.label_std + statistics.label_mean
        if "state_value" in self.components:  # then the head's label is an advantage over it
            returns = returns + self.components["state_value"](features) * statistics.return_scale
        return returns[:, 0]

    @property
    def _stride_length(self) -> float:
        return self.spec.stride * (self.spec.route_speed or 0)

    def _find_route_target(self, observations: Tensor, routes: Tensor) -> Tensor:
        """Return the normalized state to reach within a stride, toward the lookahead point of each of `routes`."""
        selector, lookahead = self.condition_encoder.goal_selector, self.config.route_lookahead
        positions, speed_factors = observations @ selector, observations.new_ones(1, 1)
        remaining = RemainingRoutes(routes @ selector, positions)
        assert lookahead is not None
        if self.has_value and isinstance(value := self.components["value"], RouteValue):
            # Where the route leaves the data, as it does around an obstacle, there is little clearance: slow down.
            distances = lookahead * torch.linspace(*COST_PROBE_RANGE, COST_PROBE_COUNT, device=positions.device)
            points = remaining.interpolate_points(distances.unsqueeze(0))
            costs = value.compute_costs(self.normalizer.normalize(points @ selector.T) @ selector)
            speed_factors = (MAX_FULL_SPEED_COST / costs.amax(dim=1, keepdim=True)).clamp(MIN_SPEED_FACTOR, 1)
        offsets = remaining.interpolate_points(lookahead * speed_factors)[:, 0] - positions
        max_lengths = MAX_ROUTE_SPEED_RATIO * self._stride_length * speed_factors
        offsets = offsets * (max_lengths / measure_lengths(offsets).unsqueeze(1)).clamp(max=1)
        return self.normalizer.normalize(observations + offsets @ selector.T)

    def _run_actor(self, condition: Tensor) -> Tensor:
        """Return normalized actions. The actor's tanh spans the range of the data's actions."""
        low, high = self.spec.get_actions(self.normalizer.data_range)
        output: Tensor = self.components["actor"](self.condition_encoder(condition))
        return (high + low) / 2 + (high - low) / 2 * output.tanh()  # type: ignore[no-any-return]

    def _expand_sigma(self, sigma: float) -> Tensor:
        return self.normalizer.mean.new_full((1, 1, 1), sigma)
