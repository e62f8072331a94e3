"""A diagonal Gaussian approximation of the segments that follow a condition."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .networks import build_mlp

MIN_STD, STD_RANGE = 0.02, 2.0  # in standard deviations of the dataset
STD_RANK = 32  # the standard deviations need less capacity than the means


class Moments(NamedTuple):
    """The mean and standard deviation of each element, both of shape (batch_size, horizon, channel_count)."""

    mean: Tensor
    std: Tensor


class MomentsNetwork(nn.Module):
    """Map an encoded condition, (batch_size, condition_dim), to the `Moments` of its segments.

    It runs once for each plan, so it can be wider than the backbone, which runs at every sampling step.
    """

    def __init__(self, condition_dim: int, hidden_dims: Sequence[int], horizon: int, channel_count: int) -> None:
        super().__init__()
        self._segment_shape, element_count = (horizon, channel_count), horizon * channel_count
        self.trunk = build_mlp(condition_dim, hidden_dims, 1)[:-1]
        self.mean = nn.Linear(hidden_dims[-1], element_count)
        self.std = nn.Sequential(nn.Linear(hidden_dims[-1], STD_RANK, bias=False), nn.Linear(STD_RANK, element_count))

    def forward(self, condition: Tensor) -> Moments:
        features = self.trunk(condition)
        mean, std = (head(features).float().unflatten(1, self._segment_shape) for head in (self.mean, self.std))
        return Moments(mean, MIN_STD + STD_RANGE * std.sigmoid())
