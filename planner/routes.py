"""The networks and the geometry of routes: plans of equally spaced positions from the observation to the goal.

A route has no time axis. A controller follows it from its nearest point, at whatever speed the agent can reach.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .model_config import ModelConfig
from .networks import NOISE_FEATURE_DIM, Float32Linear, build_mlp, encode_noise_level
from .trajectory_spec import TrajectorySpec

MAX_COST = 100.0  # of a unit length far from the data, relative to 1 well inside it
# Frequencies are in radians per standard deviation of the data.
ENDPOINT_FREQUENCY_COUNT, ENDPOINT_MAX_FREQUENCY = 64, 12.0
POINT_FREQUENCY_COUNT, POINT_MAX_FREQUENCY = 24, 16.0
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
REFINEMENT_DIM, REFINEMENT_SCALE = 32, 0.1
# Long routes have far more high-frequency content than the mean route, so the value smooths its input less.
VALUE_STD_FACTOR = 4.0
VIOLATION_FRACTIONS = (0.25, 0.5, 0.75)  # of the way from one step to the next
STEP_OFFSET = 100.0  # bounds the gradient of a short route
LOG_RATIO_PER_ADVANTAGE, DETOUR_RATIO_RANGE = 0.3, (1.3, 3.5)
EPSILON = 1e-12


def _create_constant(values: np.ndarray) -> Tensor:
    return nn.Buffer(torch.from_numpy(values.astype(np.float32)), persistent=False)


def measure_lengths(vectors: Tensor) -> Tensor:
    """Return the norms along the last axis, with a finite gradient at zero."""
    return (vectors.square().sum(dim=-1) + EPSILON).sqrt()


def measure_violations(project: Callable[[Tensor], Tensor], segments: Tensor, spec: TrajectorySpec) -> Tensor:
    """Return the largest distance, (batch_size,), by which `project` moves the points between the steps of `segments`.

    A route whose steps all satisfy a constraint can still cross an obstacle between two of them.
    """
    position_mask = segments.new_tensor(spec.build_goal_selector().sum(axis=1))
    edges, violations = functional.pad(segments[:, 1:] - segments[:, :-1], (0, 0, 0, 1)), []
    for fraction in VIOLATION_FRACTIONS:
        points = segments + fraction * edges
        violations.append(measure_lengths((project(points) - points) * position_mask))
    return torch.cat(violations, dim=1).amax(dim=1)


def compute_route_advantages(log_length_ratios: Tensor) -> Tensor:
    """Return the denoiser's advantage for the log ratio of a route's length to the shortest, which has 1."""
    return 1 - log_length_ratios / LOG_RATIO_PER_ADVANTAGE


def build_detour_conditions(condition: Tensor, candidate_count: int) -> Tensor | None:
    """Return advantage conditions, (len(condition), 2), that make half of each episode's candidates detours.

    The prior alone samples too few detours for a small number of candidates to contain one when a route is closed.
    """
    if not (detour_count := candidate_count // 2):
        return None
    low, high = map(math.log, DETOUR_RATIO_RANGE)
    log_ratios = torch.linspace(low, high, detour_count, device=condition.device).unsqueeze(1)
    conditions = functional.pad(compute_route_advantages(log_ratios), (1, 0), value=1.0)
    zeros: Tensor = (0 * condition[:, :1]).unflatten(0, (-1, candidate_count))
    return (zeros + functional.pad(conditions, (0, 0, candidate_count - detour_count, 0))).flatten(0, 1)


class RemainingRoutes:
    """The parts of `routes`, (batch_size, horizon, goal_dim), beyond their nearest points to `positions`.

    Attributes:
        lengths: The arc length of each part, (batch_size, 1).
    """

    def __init__(self, routes: Tensor, positions: Tensor) -> None:
        self._starts, self._edges = routes[:, :1], routes[:, 1:] - routes[:, :-1]
        offsets, self._edge_lengths = positions.unsqueeze(1) - routes[:, :-1], measure_lengths(self._edges)
        fractions = ((offsets * self._edges).sum(dim=2) / self._edge_lengths.square()).clamp(0, 1)
        nearest = (offsets - fractions.unsqueeze(2) * self._edges).square().sum(dim=2).argmin(dim=1, keepdim=True)
        arcs = self._edge_lengths.cumsum(dim=1)
        self._edge_ends = arcs - (arcs - (1 - fractions) * self._edge_lengths).gather(1, nearest)
        self.lengths = self._edge_ends[:, -1:]

    def interpolate_points(self, distances: Tensor) -> Tensor:
        """Return the points, (batch_size, count, goal_dim), at arc lengths `distances`, (batch_size or 1, count)."""
        fractions = (distances.unsqueeze(2) - self._edge_ends.unsqueeze(1)) / self._edge_lengths.unsqueeze(1) + 1
        return self._starts + fractions.clamp(0, 1) @ self._edges


class SpiralFeatures(nn.Module):
    """Sines and cosines of positions of one or two dimensions, at frequencies that cover all directions."""

    def __init__(self, position_dim: int, frequency_count: int, max_frequency: float) -> None:
        super().__init__()
        ranks = np.arange(frequency_count) + 0.5
        directions = np.stack([np.cos(GOLDEN_ANGLE * ranks), np.sin(GOLDEN_ANGLE * ranks)])[:position_dim]
        self.frequencies = _create_constant(directions * max_frequency * ranks / frequency_count)

    def forward(self, positions: Tensor) -> Tensor:
        with torch.autocast(positions.device.type, enabled=False):
            angles = positions @ self.frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=-1)


class SineBasis(nn.Module):
    """A route as the line between its endpoints plus a sine series, whose coefficients are nearly uncorrelated.

    Attributes:
        std: The standard deviation of each coefficient over the training routes, (horizon - 2, 1).
    """

    def __init__(self, horizon: int) -> None:
        super().__init__()
        times = np.linspace(0, 1, horizon)
        self.times = _create_constant(times[:, None])
        self.sines = _create_constant(np.sin(np.pi * np.outer(range(1, horizon - 1), times)) * (2 * times[1]) ** 0.5)
        self.std = nn.Buffer(torch.ones(horizon - 2, 1))

    def get_line(self, routes: Tensor) -> Tensor:
        """Return the straight routes with the endpoints of `routes`."""
        return routes[:, :1] + (routes[:, -1:] - routes[:, :1]) * self.times

    def encode_routes(self, routes: Tensor) -> Tensor:
        """Return the coefficients, (batch_size, horizon - 2, goal_dim). The basis is orthonormal."""
        with torch.autocast(routes.device.type, enabled=False):
            return self.sines @ (routes - self.get_line(routes))

    def decode_deviations(self, coefficients: Tensor) -> Tensor:
        """Return the deviations from the line, (batch_size, horizon, goal_dim)."""
        with torch.autocast(coefficients.device.type, enabled=False):
            return self.sines.T @ coefficients


class RouteDenoiser(nn.Module):
    """D(x, σ) for routes. A residual MLP chooses the corridors, and a small MLP then corrects each position.

    The first MLP is preconditioned as in EDM, separately for each sine coefficient. The endpoints of `x` are the
    condition. Dimensions that are not positions are denoised to the dataset's mean.
    """

    def __init__(self, config: ModelConfig, hidden_dims: Sequence[int]) -> None:
        super().__init__()
        goal_dim, width = config.goal_dim, hidden_dims[0]
        self.selector, self.basis = _create_constant(config.build_goal_selector()), SineBasis(config.horizon)
        self.endpoint_features = SpiralFeatures(goal_dim, ENDPOINT_FREQUENCY_COUNT, ENDPOINT_MAX_FREQUENCY)
        self.point_features = SpiralFeatures(goal_dim, POINT_FREQUENCY_COUNT, POINT_MAX_FREQUENCY)
        self.input_layer = nn.Linear(config.horizon * goal_dim + 4 * ENDPOINT_FREQUENCY_COUNT, width)
        self.noise_embedding = nn.Linear(NOISE_FEATURE_DIM, width + REFINEMENT_DIM, bias=False)
        self.advantage_embedding = nn.Linear(2, width, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, dim), nn.SiLU(), nn.Linear(dim, width))
            for dim in hidden_dims[1:]
        )
        self.output_layer = Float32Linear(width, (config.horizon - 2) * goal_dim)
        nn.init.zeros_(self.output_layer.weight)
        self.point_layer = nn.Linear(2 * POINT_FREQUENCY_COUNT, REFINEMENT_DIM)
        self.correction_layer = Float32Linear(REFINEMENT_DIM, goal_dim)

    def forward(
        self,
        x: Tensor,
        sigma: Tensor,
        condition: Tensor,
        advantage_condition: Tensor | None = None,
        moments: None = None,
    ) -> Tensor:
        """Take the arguments of `Denoiser.forward`."""
        return self.denoise_routes(x @ self.selector, sigma, advantage_condition) @ self.selector.T

    def denoise_routes(self, routes: Tensor, sigma: Tensor, advantage_condition: Tensor | None) -> Tensor:
        """Denoise positions alone, (batch_size, horizon, goal_dim)."""
        basis, endpoints = self.basis, torch.cat([routes[:, :1], routes[:, -1:]], dim=1)
        gain = basis.std * (basis.std.square() + sigma.square()).rsqrt()
        estimate = gain.square() * basis.encode_routes(routes)  # the posterior mean of a Gaussian prior
        inputs = 2 * estimate / basis.std, endpoints, self.endpoint_features(endpoints) / 2
        noise_embedding = self.noise_embedding(encode_noise_level(sigma))
        hidden = self.input_layer(torch.cat([part.flatten(1) for part in inputs], dim=1))
        hidden = hidden + noise_embedding[:, REFINEMENT_DIM:]
        if advantage_condition is not None:
            hidden = hidden + self.advantage_embedding(advantage_condition)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        residual = self.output_layer(hidden).unflatten(1, estimate.shape[1:])
        routes = basis.get_line(routes) + basis.decode_deviations(estimate + gain * sigma * residual)
        points = self.point_layer(self.point_features(routes[:, 1:-1])) + noise_embedding[:, None, :REFINEMENT_DIM]
        return routes + functional.pad(REFINEMENT_SCALE * self.correction_layer(functional.silu(points)), (0, 0, 1, 1))


class RouteValue(nn.Module):
    """J(x, σ): −log(T + STEP_OFFSET), where T is the integral of a learned cost along the route, in environment steps.

    The logarithm keeps the gradient of a route through a wall as small as that of any other.

    Attributes:
        steps_per_unit: The steps that a normalized unit length takes at a cost of 1, on each axis, (goal_dim,).
    """

    def __init__(self, config: ModelConfig, hidden_dims: Sequence[int]) -> None:
        super().__init__()
        self.selector, self.basis = _create_constant(config.build_goal_selector()), SineBasis(config.horizon)
        self.features = SpiralFeatures(config.goal_dim, POINT_FREQUENCY_COUNT, POINT_MAX_FREQUENCY)
        self.layers = build_mlp(2 * POINT_FREQUENCY_COUNT, hidden_dims, 1)
        self.steps_per_unit = nn.Buffer(torch.ones(config.goal_dim))

    def compute_logits(self, positions: Tensor) -> Tensor:
        """Return the logit of log(cost) / log(MAX_COST) at normalized `positions`."""
        return self.layers(self.features(positions))[..., 0]  # type: ignore[no-any-return]

    def compute_costs(self, positions: Tensor) -> Tensor:
        """Return the cost of a unit length at normalized `positions`. A sigmoid could overflow in the graph."""
        return (math.log(MAX_COST) / 2 * (1 + (self.compute_logits(positions) / 2).tanh())).exp()

    def forward(self, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        routes, variance = x @ self.selector, (VALUE_STD_FACTOR * self.basis.std).square()
        noise = self.basis.encode_routes(routes) * (sigma.square() / (variance + sigma.square()))
        routes = routes - self.basis.decode_deviations(noise)
        lengths = measure_lengths((routes[:, 1:] - routes[:, :-1]) * self.steps_per_unit)
        costs = self.compute_costs(torch.cat([(routes[:, 1:] + routes[:, :-1]) / 2, routes[:, 1:]], dim=1))
        return -((costs * torch.cat([lengths, lengths], dim=1)).sum(dim=1, keepdim=True) / 2 + STEP_OFFSET).log()
