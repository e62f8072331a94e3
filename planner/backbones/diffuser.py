"""Diffuser's convolutional U-Net (Janner et al. 2022, appendix C)."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

KERNEL_SIZE, MAX_GROUP_COUNT = 5, 8


def build_convolution_block(input_dim: int, output_dim: int) -> nn.Sequential:
    convolution = nn.Conv1d(input_dim, output_dim, KERNEL_SIZE, padding=KERNEL_SIZE // 2)
    return nn.Sequential(convolution, nn.GroupNorm(math.gcd(MAX_GROUP_COUNT, output_dim), output_dim), nn.Mish())


def build_downsampling_layer(hidden_dim: int) -> nn.Conv1d:
    return nn.Conv1d(hidden_dim, hidden_dim, 3, stride=2, padding=1)


class ResidualBlock(nn.Module):
    def __init__(self, input_dim: int, output_dim: int, embedding_dim: int) -> None:
        super().__init__()
        self.first = build_convolution_block(input_dim, output_dim)
        self.second = build_convolution_block(output_dim, output_dim)
        self.context = nn.Linear(embedding_dim, output_dim)
        self.skip = nn.Identity() if input_dim == output_dim else nn.Conv1d(input_dim, output_dim, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.first(x) + self.context(embedding).unsqueeze(2)
        return self.second(hidden) + self.skip(x)  # type: ignore[no-any-return]


class Level(nn.Module):
    def __init__(self, input_dim: int, output_dim: int, embedding_dim: int) -> None:
        super().__init__()
        self.first = ResidualBlock(input_dim, output_dim, embedding_dim)
        self.second = ResidualBlock(output_dim, output_dim, embedding_dim)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.second(self.first(x, embedding), embedding)  # type: ignore[no-any-return]


class Encoder(nn.Module):
    """The descending half of the U-Net, which halves the time axis between levels."""

    def __init__(self, channel_count: int, horizon: int, hidden_dims: Sequence[int], embedding_dim: int) -> None:
        super().__init__()
        total_stride = 2 ** (len(hidden_dims) - 1)
        self.padding, self.output_length = -horizon % total_stride, math.ceil(horizon / total_stride)
        dim_pairs = itertools.pairwise([channel_count, *hidden_dims])
        self.levels = nn.ModuleList(Level(*pair, embedding_dim) for pair in dim_pairs)
        self.downsample = nn.ModuleList(map(build_downsampling_layer, hidden_dims[:-1]))
        self.downsample.append(nn.Identity())
        self.bottleneck = Level(hidden_dims[-1], hidden_dims[-1], embedding_dim)

    def forward(self, segments: Tensor, embedding: Tensor) -> list[Tensor]:
        """Return the output of each level and then of the bottleneck, with shapes (batch_size, hidden_dim, length)."""
        x, outputs = functional.pad(segments.mT, (0, self.padding)), []
        for level, downsample in zip(self.levels, self.downsample, strict=True):
            outputs.append(level(x, embedding))
            x = downsample(outputs[-1])
        return [*outputs, self.bottleneck(x, embedding)]


class DiffuserUNet(nn.Module):
    """As in the released code, the finest skip connection is unused."""

    def __init__(self, channel_count: int, horizon: int, hidden_dims: Sequence[int], embedding_dim: int) -> None:
        super().__init__()
        self.encoder = Encoder(channel_count, horizon, hidden_dims, embedding_dim)
        dim_pairs = list(itertools.pairwise(reversed(hidden_dims)))
        self.levels = nn.ModuleList(Level(2 * coarse, fine, embedding_dim) for coarse, fine in dim_pairs)
        self.upsample = nn.ModuleList(nn.ConvTranspose1d(fine, fine, 4, 2, 1) for _, fine in dim_pairs)
        self.output = nn.Sequential(
            build_convolution_block(hidden_dims[0], hidden_dims[0]), nn.Conv1d(hidden_dims[0], channel_count, 1)
        )

    def forward(self, segments: Tensor, embedding: Tensor) -> Tensor:
        *skips, x = self.encoder(segments, embedding)
        for level, upsample in zip(self.levels, self.upsample, strict=True):
            x = upsample(level(torch.cat([x, skips.pop()], dim=1), embedding))
        return self.output(x).mT[:, : segments.shape[1]]  # type: ignore[no-any-return]
