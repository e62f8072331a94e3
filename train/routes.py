"""The training data of a route planner, and the stages of its denoiser and its value."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data.dataset import Dataset
from ..planner.model import Model, ValueStatistics
from ..planner.normalizer import Normalizer
from ..planner.routes import MAX_COST, RouteDenoiser, RouteValue, SineBasis, compute_route_advantages
from ..planner.trajectory_spec import TrajectorySpec
from ..utils.errors import DiffplanError
from .config import StageConfig, TrainConfig
from .diffusion import GRADIENT_NORM_SIGMA, measure_gradient_norms
from .segment_dataset import SegmentDataset
from .stage import IndexSplit, Stage
from .stitching import PositionGraph

MAX_ROUTE_COUNT, MAX_COST_SAMPLE_COUNT, VALIDATION_COUNT = 100_000, 200_000, 512
COST_SAMPLE_STD_RANGE = (0.5, 16.0)  # in voxels around the data
SPEED_QUANTILE = 0.9
ADVANTAGE_FRACTION = 0.5  # of the routes, whose advantage the denoiser sees
GUIDANCE_STEP_NORM = 0.1  # at scale 1, in standard deviations of the data; corridors are about that wide
MIN_COEFFICIENT_STD, LOSS_OFFSET = 1e-4, 1e-3


def compute_route_speed(dataset: Dataset, stride: int) -> float:
    """Return the distance per step that the faster parts of `dataset` cover over `stride` steps."""
    positions = dataset.observations[:, dataset.task.goal_indices]
    episodes = np.repeat(np.arange(len(dataset.episode_lengths)), dataset.episode_lengths)
    distances = np.linalg.norm(positions[stride:] - positions[:-stride], axis=1)[
        episodes[stride:] == episodes[:-stride]
    ]
    if not distances.any():
        raise DiffplanError(f"no episode of {dataset.name} changes its goal dimensions over stride = {stride} steps")
    return float(np.quantile(distances[distances > 0], SPEED_QUANTILE)) / stride


def _split_samples(config: StageConfig, max_count: int, device: torch.device) -> IndexSplit:
    count = min(max_count, config.gradient_steps * config.batch_size)
    return IndexSplit(*torch.arange(count + VALIDATION_COUNT, device=device).split([count, VALIDATION_COUNT]))


class RouteDataset(SegmentDataset):
    """The transitions of a dataset, and routes that are stitched from them. The dataset's rewards are ignored.

    Attributes:
        routes: Normalized positions, (route_count, horizon, goal_dim).
        advantages: See `compute_route_advantages`, (route_count,).
    """

    def __init__(
        self,
        dataset: Dataset,
        spec: TrajectorySpec,
        device: torch.device,
        frozen_normalizer: Normalizer | None,
        config: TrainConfig,
    ) -> None:
        super().__init__(dataset, spec, device, frozen_normalizer)
        self.position_std = spec.extract_goal(self.normalizer.std)
        positions = spec.extract_goal(spec.center(dataset.observations)).astype(np.float64)
        self.graph = PositionGraph(positions, self.remaining_steps.cpu().numpy() > 1)
        self.route_indices = _split_samples(config.denoiser, MAX_ROUTE_COUNT, device)
        routes, detours = self.graph.sample_routes(
            sum(map(len, self.route_indices)), spec.horizon, np.random.default_rng(config.seed)
        )
        self.routes = self.normalize_positions(routes)
        self.advantages = compute_route_advantages(self.routes.new_tensor(detours))
        coefficients = SineBasis(spec.horizon).to(device).encode_routes(self.routes)
        self.coefficient_std = coefficients.std(dim=(0, 2)).clamp(min=MIN_COEFFICIENT_STD).unsqueeze(1)

    @property
    def min_episode_length(self) -> int:
        """One stride, for the controller."""
        return self.spec.stride + 1

    def normalize_positions(self, positions: np.ndarray) -> Tensor:
        """Convert centered positions in the environment's units."""
        return (
            self.position_std.new_tensor(positions) - self.spec.extract_goal(self.normalizer.mean)
        ) / self.position_std


class RouteDenoiserStage(Stage):
    """Denoise stitched routes. The loss is each route's RMS error, so that precise estimates keep improving."""

    name = "denoiser"
    network: RouteDenoiser

    def __init__(self, model: Model, routes: RouteDataset, config: TrainConfig) -> None:
        super().__init__(model.components["denoiser"], routes.route_indices, config.denoiser)
        self.network.basis.std.copy_(routes.coefficient_std)
        self._routes, self._log_sigma_range = routes, [math.log(sigma) for sigma in config.noise_range]

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        routes, variance = self._routes.routes[indices], self._routes.coefficient_std.square()
        routes[::2] = routes[::2].flip(1)
        sigma = routes.new_empty(len(indices), 1, 1).uniform_(*self._log_sigma_range, generator=generator).exp()
        noise = functional.pad(torch.empty_like(routes[:, 2:]).normal_(generator=generator), (0, 0, 1, 1))
        is_present = routes.new_empty(len(indices), 1).bernoulli_(ADVANTAGE_FRACTION, generator=generator)
        advantage_condition = torch.cat([is_present, is_present * self._routes.advantages[indices, None]], dim=1)
        denoised = self.network.denoise_routes(routes.addcmul(sigma, noise), sigma, advantage_condition)
        gaussian_errors = (variance * sigma.square() / (variance + sigma.square())).mean(dim=(1, 2))
        return ((denoised - routes).square().mean(dim=(1, 2)) / gaussian_errors + LOSS_OFFSET).sqrt().mean().reshape(1)


class RouteValueStage(Stage):
    """Regress `PositionGraph.compute_costs` at positions in and around the data."""

    name = "value"
    network: RouteValue

    def __init__(self, model: Model, routes: RouteDataset, config: TrainConfig) -> None:
        indices = _split_samples(config.value, MAX_COST_SAMPLE_COUNT, routes.device)
        super().__init__(model.components["value"], indices, config.value)
        assert model.spec.route_speed is not None
        self.network.basis.std.copy_(routes.coefficient_std)
        self.network.steps_per_unit.copy_(routes.position_std / model.spec.route_speed)
        generator, count = np.random.default_rng(config.seed), sum(map(len, indices))
        low, high = np.log(COST_SAMPLE_STD_RANGE)
        std = np.exp(generator.uniform(low, high, (count, 1)))
        positions = routes.graph.sample_positions(count, std, generator)
        self._positions = routes.normalize_positions(positions)
        self._labels = self._positions.new_tensor(np.log(routes.graph.compute_costs(positions)) / math.log(MAX_COST))
        self._routes, self._free_mask = routes, ~model.condition_mask

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        logits = self.network.compute_logits(self._positions[indices])
        return functional.binary_cross_entropy_with_logits(logits, self._labels[indices]).reshape(1)

    def compute_statistics(self, return_scale: float) -> ValueStatistics:
        """Return the median gradient norm of the trained network, in units of `GUIDANCE_STEP_NORM`."""
        x = self._routes.routes[self._routes.route_indices.validation] @ self.network.selector.T
        noise = torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(0))
        x = x + GRADIENT_NORM_SIGMA * noise * self._free_mask
        sigma, one = x.new_full((1, 1, 1), GRADIENT_NORM_SIGMA), x.new_ones(1)
        gradient_norms = measure_gradient_norms(lambda x: self.network(x, sigma, x), x, self._free_mask)
        return ValueStatistics(one * return_scale, one * 0, one, gradient_norms / GUIDANCE_STEP_NORM)
