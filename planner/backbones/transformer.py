"""A small pre-norm transformer with one token for each step of the plan."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...utils.errors import DiffplanError
from ..networks import build_mlp

MAX_HEAD_DIM = 16
FEED_FORWARD_FACTOR = 2


class TransformerBlock(nn.Module):
    def __init__(self, hidden_dim: int, embedding_dim: int) -> None:
        super().__init__()
        self.head_dim = math.gcd(hidden_dim, MAX_HEAD_DIM)
        self.context = nn.Linear(embedding_dim, hidden_dim, bias=False)
        self.attention_norm = nn.LayerNorm(hidden_dim)
        self.query, self.key, self.value, self.output = (nn.Linear(hidden_dim, hidden_dim) for _ in range(4))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden_dim), build_mlp(hidden_dim, [FEED_FORWARD_FACTOR * hidden_dim], hidden_dim)
        )

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        x = x + self.context(embedding).unsqueeze(1)
        normalized = self.attention_norm(x)
        query, key, value = (
            layer(normalized).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # Torch's fused attention would be one opaque operation to the tracer.
        weights = (query @ key.mT / math.sqrt(self.head_dim)).softmax(dim=3)
        x = x + self.output((weights @ value).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)  # type: ignore[no-any-return]


class Transformer(nn.Module):
    """One block for each element of `hidden_dims`, which must all be equal."""

    def __init__(self, channel_count: int, horizon: int, hidden_dims: Sequence[int], embedding_dim: int) -> None:
        super().__init__()
        if len(set(hidden_dims)) > 1:
            raise DiffplanError(f"a transformer's widths must all be equal, got {list(hidden_dims)}")
        self.input, self.output = nn.Linear(channel_count, hidden_dims[0]), nn.Linear(hidden_dims[0], channel_count)
        self.positions = nn.Parameter(torch.randn(horizon, hidden_dims[0]))
        self.blocks = nn.ModuleList(TransformerBlock(hidden_dim, embedding_dim) for hidden_dim in hidden_dims)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        x = self.input(x) + self.positions
        for block in self.blocks:
            x = block(x, embedding)
        return self.output(x)  # type: ignore[no-any-return]
