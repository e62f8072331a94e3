"""Fit the conditional mean and standard deviation of segments, by which the denoiser is preconditioned."""

import torch
from torch import Tensor

from ..planner.model import Model
from .config import TrainConfig
from .diffusion import compute_element_weights
from .segment_dataset import SegmentDataset
from .stage import Stage


class MomentsStage(Stage):
    """Minimize the Gaussian negative log-likelihood of the segments that the denoiser is trained on.

    Each term is weighted by its standard deviation (β-NLL with β = 0.5, Seitzer et al. 2022), so that the network does
    not explain a poorly fitted mean as noise.
    """

    name = "moments"

    def __init__(self, model: Model, segments: SegmentDataset, config: TrainConfig) -> None:
        indices = segments.resample_by_return(config.denoiser.return_weighting_beta)
        super().__init__(model.components["moments"], indices, config.moments)
        self._segments, self._loss_weights = segments, compute_element_weights(model, config)
        self._extract_condition = model.condition_encoder.extract_condition
        self._encode_condition = model.condition_encoder.forward

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        clean = self._segments.get_segments(indices)
        mean, std = self.network(self._encode_condition(self._extract_condition(clean)))
        losses: Tensor = (((clean - mean) / std).square() / 2 + std.log()) * std.detach()
        return (losses * self._loss_weights).mean().reshape(1)
