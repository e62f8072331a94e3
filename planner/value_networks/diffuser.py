"""Value networks made of the blocks of Diffuser's U-Net (Janner et al. 2022).

Both ignore the condition: they read the current observation from the segment.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...utils.errors import DiffplanError
from ..backbones.diffuser import Encoder, Level, ResidualBlock, build_downsampling_layer
from ..model_config import ModelConfig
from ..networks import NOISE_FEATURE_DIM, PARAMETERIZATION, Float32Linear, build_mlp, encode_noise_level

MIN_LAST_DIM = 64  # a quarter of it must leave more than one element in each normalization group


class ReleasedDiffuserValue(nn.Module):
    """The value function of the released code: every level, and then two narrowing blocks, halve the time axis."""

    def __init__(self, config: ModelConfig, hidden_dims: Sequence[int], condition_dim: int) -> None:
        super().__init__()
        if hidden_dims[-1] < MIN_LAST_DIM:
            raise DiffplanError(
                f"the last width of a diffuser value network must be at least {MIN_LAST_DIM}, got {hidden_dims[-1]}"
            )
        embedding_dim = hidden_dims[0]
        narrowing_dims = [math.ceil(hidden_dims[-1] / divisor) for divisor in (2, 4)]
        dims = [config.channel_count, *hidden_dims, *narrowing_dims]
        self.noise_embedding = nn.Sequential(
            nn.Linear(NOISE_FEATURE_DIM, 4 * embedding_dim), nn.Mish(), nn.Linear(4 * embedding_dim, embedding_dim)
        )
        self.blocks = nn.ModuleList(
            (Level if index < len(hidden_dims) else ResidualBlock)(*pair, embedding_dim)
            for index, pair in enumerate(itertools.pairwise(dims))
        )
        self.downsample = nn.ModuleList(map(build_downsampling_layer, dims[1:]))
        feature_dim = dims[-1] * math.ceil(config.horizon / 2 ** len(self.blocks))
        head_dim = math.ceil(feature_dim / 2)
        self.output = nn.Sequential(
            nn.Linear(feature_dim + embedding_dim, head_dim),
            nn.Mish(),
            Float32Linear(head_dim, len(config.value_heads)),
        )
        self.condition_mask = nn.Buffer(torch.from_numpy(config.build_condition_mask()), persistent=False)

    def forward(self, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        embedding = self.noise_embedding(encode_noise_level(sigma))
        hidden = (x * PARAMETERIZATION.get_input_scale(sigma).where(~self.condition_mask, 1.0)).mT
        for block, downsample in zip(self.blocks, self.downsample, strict=True):
            hidden = downsample(block(hidden, functional.mish(embedding)))
        return self.output(torch.cat([hidden.flatten(1), embedding.expand(len(x), -1)], dim=1))  # type: ignore[no-any-return]


class DiffuserValue(nn.Module):
    """The descending half of the denoiser's U-Net, with an MLP head."""

    def __init__(self, config: ModelConfig, hidden_dims: Sequence[int], condition_dim: int) -> None:
        super().__init__()
        self.noise_embedding = nn.Sequential(nn.Linear(NOISE_FEATURE_DIM, hidden_dims[0]), nn.Mish())
        self.encoder = Encoder(config.channel_count, config.horizon, hidden_dims, hidden_dims[0])
        self.output = build_mlp(hidden_dims[-1] * self.encoder.output_length, hidden_dims[-1:], len(config.value_heads))

    def forward(self, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        embedding = self.noise_embedding(encode_noise_level(sigma))
        features = self.encoder(x * PARAMETERIZATION.get_input_scale(sigma), embedding)[-1]
        return self.output(features.flatten(1))  # type: ignore[no-any-return]
