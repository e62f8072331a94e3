"""Train denoisers without a value model, for the tracking and geometry experiments."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.loading import load_dataset
from ..envs.vehicles import HORIZON, VEHICLES
from ..guidance.problem import SigmaFunction
from ..planner.backbones.unet import TemporalUNet
from ..planner.networks import PARAMETERIZATION, Denoiser
from ..train.config import StageConfig
from ..train.stage import IndexSplit, Stage
from ..train.trainer import Trainer, seed_initialization
from ..train.training import train
from ..utils.progress import show_progress

VEHICLE_CONFIG: dict[str, Any] = {
    "prior_only": True,
    "horizon": HORIZON,
    "noise_range": (0.005, 20.0),
    "first_action_weight": 1.0,
    "denoiser": {
        "batch": 96,
        "learning_rate": 4e-3,
        "widths": (32, 48, 64),
        "weight_decay": 0.01,
        "selectivity": 0,
        "stray_share": 0,
    },
}
POINT_NOISE_RANGE, POINT_EMBEDDING_DIM = (1e-3, 4.0), 64


def train_vehicle_prior(name: str, output_directory: Path, gradient_steps: int = 8000) -> Path:
    """Train or resume the prior of the vehicle `name` on random actions, and return its run directory."""
    vehicle = VEHICLES[name]
    dataset = load_dataset(vehicle.generate_dataset(), vehicle.env_id)
    dataset = replace(dataset, name=f"{name} random actions", provenance="collected")
    config = VEHICLE_CONFIG | {"denoiser": VEHICLE_CONFIG["denoiser"] | {"steps": gradient_steps}}
    return train(dataset, output_directory, seeds=None, **config)


class _PointDenoiserStage(Stage):
    """Treats each point as a segment of one step, with a constant condition."""

    name = "denoiser"

    def __init__(self, points: Tensor, gradient_steps: int) -> None:
        config = StageConfig(steps=gradient_steps, batch=512, learning_rate=4e-3, widths=(128, 128))
        backbone = TemporalUNet(points.shape[1], 1, config.hidden_dims, POINT_EMBEDDING_DIM)
        indices = torch.arange(len(points))
        super().__init__(Denoiser(backbone, 1, POINT_EMBEDDING_DIM), IndexSplit(indices, indices[:0]), config)
        self._segments = points.float().unsqueeze(1)

    def denoise(self, x: Tensor, sigma: Tensor) -> Tensor:
        return self.network(x, sigma, x.new_zeros(1, 1))  # type: ignore[no-any-return]

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        clean = self._segments[indices]
        sigma = torch.empty(len(indices), 1, 1).uniform_(*map(math.log, POINT_NOISE_RANGE), generator=generator).exp()
        noisy = clean + sigma * torch.randn(clean.shape, generator=generator)
        return PARAMETERIZATION.compute_loss(self.denoise(noisy, sigma), clean, sigma).reshape(1)


def train_point_denoiser(points: Tensor, gradient_steps: int = 3000) -> SigmaFunction:
    """Fit the planner's denoiser network to `points`, (count, dimension), and return it as a float64 D(x, σ)."""
    with seed_initialization(0):
        stage = _PointDenoiserStage(points, gradient_steps)
    take_step = Trainer([[stage]], seed=0).make_update_function(stage)
    with show_progress("denoiser", gradient_steps) as advance:
        for step in range(gradient_steps):
            take_step(step)
            advance(1)
    stage.requires_grad_(False).double()
    return lambda x, sigma: stage.denoise(x.unsqueeze(1), x.new_full((1, 1, 1), sigma)).squeeze(1)
