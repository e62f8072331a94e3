"""The default backbone: a channels-last temporal U-Net, in which every layer is one matrix product."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class ResidualBlock(nn.Module):
    def __init__(self, hidden_dim: int, length: int, embedding_dim: int) -> None:
        super().__init__()
        # At a length of 2 or less, the strided layers around this block already connect all steps.
        self.kernel_size = 3 if length > 2 else 1
        self.convolution = nn.Linear(self.kernel_size * hidden_dim, hidden_dim)
        self.context = nn.Linear(embedding_dim, hidden_dim, bias=False)
        self.output = nn.Linear(hidden_dim, hidden_dim)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        patches = x
        if self.kernel_size == 3:
            padded = functional.pad(x, (0, 0, 1, 1))
            patches = torch.cat([padded[:, :-2], x, padded[:, 2:]], dim=2)
        hidden = self.convolution(patches) + self.context(embedding).unsqueeze(1)
        return x + self.output(functional.silu(hidden))  # type: ignore[no-any-return]


class TemporalUNet(nn.Module):
    """Halve the time axis at each level with a stride-2 convolution, and double it back with skip connections."""

    def __init__(self, channel_count: int, horizon: int, hidden_dims: Sequence[int], embedding_dim: int) -> None:
        super().__init__()
        # There is one level for each halving of the horizon. The last of `hidden_dims` applies to all deeper levels.
        levels = range(math.ceil(math.log2(horizon)) + 1)
        dims = [hidden_dims[min(level, len(hidden_dims) - 1)] for level in levels]

        def build_blocks() -> nn.ModuleList:
            return nn.ModuleList(
                ResidualBlock(dims[level], math.ceil(horizon / 2**level), embedding_dim) for level in levels
            )

        self.input = nn.Linear(channel_count, dims[0])
        self.descending, self.ascending = build_blocks(), build_blocks()
        self.downsample = nn.ModuleList(nn.Linear(2 * fine, coarse) for fine, coarse in itertools.pairwise(dims))
        self.upsample = nn.ModuleList(nn.Linear(coarse, 2 * fine) for fine, coarse in itertools.pairwise(dims))
        self.output = nn.Linear(dims[0], channel_count)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.output(self._run_level(0, self.input(x), embedding))  # type: ignore[no-any-return]

    def _run_level(self, level: int, x: Tensor, embedding: Tensor) -> Tensor:
        x = self.descending[level](x, embedding)
        if level < len(self.downsample):
            _, length, hidden_dim = x.shape
            padded = functional.pad(x, (0, 0, 0, 1)) if length % 2 else x
            coarse = self.downsample[level](padded.reshape(-1, padded.shape[1] // 2, 2 * hidden_dim))
            fine = self.upsample[level](self._run_level(level + 1, coarse, embedding)).reshape(-1, *padded.shape[1:])
            x = x + (fine[:, :-1] if length % 2 else fine)
        return self.ascending[level](x, embedding)  # type: ignore[no-any-return]
