"""The features through which every network reads the current observation and the goal."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .model_config import ModelConfig
from .networks import FourierFeatures


class ConditionEncoder(nn.Module):
    """Map a normalized condition, (batch_size, condition_dim), to features, (batch_size, output_dim)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._spec = config.to_spec()
        indices = [*config.position_indices, *range(config.observation_dim, config.condition_dim)]
        self.features = FourierFeatures(
            config.condition_dim,
            indices,
            config.fourier_frequency_count,
            drop_others=config.condition_on_positions_only,
        )
        self.output_dim = self.features.output_dim
        is_position = np.isin(np.arange(config.observation_dim), config.position_indices)
        self.position_mask = nn.Buffer(torch.from_numpy(is_position).float(), persistent=False)
        self.goal_selector = nn.Buffer(torch.from_numpy(config.build_goal_selector()), persistent=False)
        # The observation dimension whose units each dimension of a condition has.
        source_indices = np.array([*range(config.observation_dim), *config.goal_indices])
        self.source_indices = nn.Buffer(torch.from_numpy(source_indices), persistent=False)

    def forward(self, condition: Tensor) -> Tensor:
        return self.features.forward(condition)

    def extract_condition(self, segments: Tensor) -> Tensor:
        """Return the first observation of each segment, followed by the goal dimensions of its last."""
        first, last = (self._spec.get_observations(segments[:, step]) for step in (0, -1))
        return torch.cat([first, last @ self.goal_selector], dim=1) if self._spec.goal_indices else first

    def embed_condition(self, condition: Tensor) -> Tensor:
        """Return segments that contain `condition` under the condition mask. Other elements are arbitrary."""
        spec = self._spec
        states = condition.unsqueeze(1)
        if spec.goal_indices:
            goals = (condition[:, spec.observation_dim :] @ self.goal_selector.T).unsqueeze(1)
            is_first = torch.arange(spec.horizon, device=condition.device).unsqueeze(1) == 0
            states = torch.where(is_first, spec.get_observations(states), goals)
        return functional.pad(states, (0, spec.channel_count - spec.observation_dim)).expand(-1, spec.horizon, -1)
