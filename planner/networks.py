"""The denoiser around a backbone, and the layers that all networks share."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..guidance.parameterization import EDM

PARAMETERIZATION = EDM()  # the default of a denoiser, and the input scaling of every value network
NOISE_FREQUENCY_COUNT, MIN_NOISE_OCTAVE = 4, -2
NOISE_FEATURE_DIM = 2 * NOISE_FREQUENCY_COUNT


def encode_noise_level(sigma: Tensor) -> Tensor:
    """Return Fourier features of log σ, with shape (sigma.numel(), NOISE_FEATURE_DIM)."""
    octaves = torch.arange(NOISE_FREQUENCY_COUNT, device=sigma.device) + MIN_NOISE_OCTAVE
    angles = sigma.log().reshape(-1, 1) * 2.0**octaves
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Float32Linear(nn.Linear):
    """An output layer that stays in float32 under autocast: bfloat16 cannot resolve an advantage beside a return."""

    def forward(self, input: Tensor) -> Tensor:
        # The input's dtype does not reveal autocast: on CUDA it is float32 after a layer norm, and is then rounded.
        device_type = input.device.type
        if not torch.is_autocast_enabled(device_type):
            return super().forward(input)
        with torch.autocast(device_type, enabled=False), torch.no_grad():
            exact = super().forward(input.float())
        if not torch.is_grad_enabled():
            return exact
        # The gradient needs less precision, and narrow float32 products are slow, so it uses the rounded layer.
        rounded = super().forward(input).float()
        return exact + (rounded - rounded.detach())


def build_mlp(
    input_dim: int, hidden_dims: Sequence[int], output_dim: int, *, layer_norm: bool = False
) -> nn.Sequential:
    """Return an MLP with SiLU activations and a `Float32Linear` output layer."""
    layers: list[nn.Module] = []
    for previous_dim, dim in itertools.pairwise([input_dim, *hidden_dims]):
        layers += [nn.Linear(previous_dim, dim), *([nn.LayerNorm(dim)] if layer_norm else []), nn.SiLU()]
    return nn.Sequential(*layers, Float32Linear(hidden_dims[-1], output_dim))


class FourierFeatures(nn.Module):
    """Append sines and cosines of some dimensions. A small network cannot represent walls from raw coordinates.

    Args:
        input_dim: The length of the input's last axis.
        indices: The dimensions to encode.
        frequency_count: The number of octaves.
        drop_others: Whether to omit the dimensions that are not in `indices`.
    """

    def __init__(
        self, input_dim: int, indices: Sequence[int], frequency_count: int, *, drop_others: bool = False
    ) -> None:
        super().__init__()
        selector = np.equal.outer(np.arange(input_dim), indices)
        self.selector = nn.Buffer(torch.from_numpy(selector).float(), persistent=False) if drop_others else None
        frequencies = np.kron(selector, 2.0 ** np.arange(frequency_count))
        self.frequencies = nn.Buffer(torch.from_numpy(frequencies).float(), persistent=False)
        self.output_dim: int = (len(indices) if drop_others else input_dim) + 2 * frequencies.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        if self.selector is None and not self.frequencies.numel():
            return x
        with torch.autocast(x.device.type, enabled=False):
            selected, angles = x if self.selector is None else x @ self.selector, x @ self.frequencies
        return torch.cat([selected, angles.sin(), angles.cos()], dim=-1)


class Denoiser(nn.Module):
    """D(x, σ): a preconditioned backbone, with an embedding of the condition, σ and the advantage.

    Args:
        backbone: See `BACKBONES`.
        condition_dim: The length of the encoded condition.
        embedding_dim: The length of the backbone's embedding.
        input_features: Appends channels to the backbone's input. They are dropped from its output.
        padded_horizon: The length of the backbone's time axis, if it exceeds the horizon.
        parameterization: Scales the backbone's input and output.
    """

    def __init__(
        self,
        backbone: nn.Module,
        condition_dim: int,
        embedding_dim: int,
        input_features: nn.Module | None = None,
        padded_horizon: int | None = None,
        parameterization: EDM = PARAMETERIZATION,
    ) -> None:
        super().__init__()
        self.input_features, self.padded_horizon = input_features or nn.Identity(), padded_horizon
        self.parameterization = parameterization
        # Stored optimizer states depend on the order of these attributes.
        self.condition_embedding = nn.Linear(condition_dim, embedding_dim)
        self.noise_embedding = nn.Linear(NOISE_FEATURE_DIM, embedding_dim, bias=False)
        self.advantage_embedding = nn.Linear(2, embedding_dim, bias=False)
        self.backbone = backbone

    def forward(
        self,
        x: Tensor,
        sigma: Tensor,
        condition: Tensor,
        advantage_condition: Tensor | None = None,
        moments: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Denoise the segments `x`, of shape (batch_size, horizon, channel_count).

        Args:
            x: The noisy segments.
            sigma: Their noise levels, of shape (batch_size or 1, 1, 1).
            condition: The encoded conditions.
            advantage_condition: (1, advantage) for each segment, or (0, 0) where it is dropped.
            moments: The mean and std of each element given the condition, in place of the dataset's 0 and 1. Under
                EDM, a backbone that outputs zero then gives the exact denoiser of that Gaussian.
        """
        embedding = self.condition_embedding(condition) + self.noise_embedding(encode_noise_level(sigma))
        if advantage_condition is not None:
            embedding = embedding + self.advantage_embedding(advantage_condition)
        _, horizon, channel_count = x.shape

        def run_backbone(scaled: Tensor) -> Tensor:
            features = (
                self.input_features(scaled) if moments is None else torch.cat([scaled, self.input_features(x)], dim=2)
            )
            if padding := (self.padded_horizon or horizon) - horizon:
                features = functional.pad(features, (0, 0, 0, padding))
            return self.backbone(features, functional.silu(embedding))[:, :horizon, :channel_count]  # type: ignore[no-any-return]

        if moments is None:
            return self.parameterization.denoise(run_backbone, x, sigma)
        mean, std = moments
        return mean + std * self.parameterization.denoise(run_backbone, (x - mean) / std, sigma / std)


def repeat_batch(values: Tensor, count: int) -> Tensor:
    """Repeat each batch element `count` times in a row, as `repeat_interleave` does, using only traceable views."""
    return values if count == 1 else values.unsqueeze(1).expand(-1, count, *values.shape[1:]).flatten(0, 1)
