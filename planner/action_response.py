"""The effect of a plan's first action on its later states, by which an objective on states steers that action."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .networks import build_mlp
from .trajectory_spec import TrajectorySpec

MAX_KNOT_COUNT = 8
SLOPE_SCALE = 0.3  # one action explains little of a later state, so the slopes learn more slowly than the offsets


class ActionResponse(nn.Module):
    """A linear regression of later states on the first action, whose coefficients depend on the first state.

    The behavior policy's action noise is independent of the state, so the slopes are causal effects. They include that
    policy's later reactions. The regression is fitted at `knots`, which are denser early in a plan, and interpolated.
    """

    def __init__(self, spec: TrajectorySpec, condition_dim: int, hidden_dims: Sequence[int]) -> None:
        super().__init__()
        knots = np.unique(np.square(np.linspace(1, np.sqrt(spec.horizon - 1), MAX_KNOT_COUNT)).round()).astype(int)
        weights = [np.interp(np.arange(spec.horizon), [0, *knots], row) for row in np.eye(1 + len(knots))[1:]]
        self.knots = nn.Buffer(torch.from_numpy(knots), persistent=False)
        self.interpolation = nn.Buffer(torch.from_numpy(np.stack(weights, axis=1)).float(), persistent=False)
        self._shape = len(knots), spec.observation_dim
        self.layers = build_mlp(condition_dim, hidden_dims, (1 + spec.action_dim) * len(knots) * spec.observation_dim)

    def forward(self, condition: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets, (batch_size, knot_count, observation_dim), and the slopes that `apply_slopes` takes."""
        coefficients: Tensor = self.layers(condition).unflatten(1, (-1, self._shape[0] * self._shape[1]))
        return coefficients[:, 0].unflatten(1, self._shape), SLOPE_SCALE * coefficients[:, 1:]

    def apply_slopes(self, slopes: Tensor, action_changes: Tensor) -> Tensor:
        """Return the changes of the states at the knots for `action_changes`, (batch_size, action_dim)."""
        return (action_changes.unsqueeze(1) @ slopes).reshape(-1, *self._shape)
