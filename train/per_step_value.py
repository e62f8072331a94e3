"""Train the per-step value network on single transitions."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ..planner.model import Model, ValueStatistics
from ..planner.value_networks.per_step import PerStepValue
from ..utils.errors import DiffplanError
from .config import TrainConfig
from .critics.critic import Critic
from .diffusion import GRADIENT_NORM_SAMPLE_COUNT, measure_gradient_norms, normalize_labels
from .segment_dataset import SegmentDataset
from .stage import Stage

INPUT_NOISE_STD = 0.03  # in standard deviations of the data; smooths the gradient


class PerStepValueStage(Stage):
    """Regress each critic's one-step advantage on the state and on the action that the critic chose to label."""

    name = "value"
    network: PerStepValue

    def __init__(self, model: Model, segments: SegmentDataset, critics: Sequence[Critic], config: TrainConfig) -> None:
        spec = model.spec
        if spec.uses_inverse_dynamics or spec.goal_indices:
            raise DiffplanError("value.network = 'per-step' needs plans with actions, stride = 1 and no goal")
        for name, critic in zip(config.critics, critics, strict=True):
            if type(critic).compute_step_labels is Critic.compute_step_labels:
                raise DiffplanError(f"value.network = 'per-step' needs one-step advantages, which {name!r} lacks")
        super().__init__(model.components["value"], segments.transition_indices, config.value)
        self._segments, self._critics, self._free_mask = segments, critics, ~model.condition_mask

    @torch.no_grad()
    def prepare(self) -> None:
        actions, labels = zip(*(critic.compute_step_labels() for critic in self._critics), strict=True)
        self._actions = torch.stack(actions, dim=1)
        self._labels = normalize_labels(torch.stack(labels, dim=1), self.indices.training)

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        actions = self._actions[indices]  # (batch_size, head_count, action_dim)
        states = self._segments.get_conditions(indices).unsqueeze(1).expand(-1, actions.shape[1], -1)
        inputs = torch.cat([states, actions], dim=2)
        inputs = inputs + torch.empty_like(inputs).normal_(0, INPUT_NOISE_STD, generator=generator)
        predictions = cast(Tensor, self.network.step_network(inputs)).diagonal(dim1=1, dim2=2)
        return (predictions - self._labels.values[indices]).square().mean().reshape(1)

    def compute_statistics(self, return_scale: float) -> ValueStatistics:
        """Return the statistics that convert the network's discounted mean of advantages to their discounted sum."""
        indices = self._segments.segment_indices.training
        segments = self._segments.get_segments(indices[:: max(1, len(indices) // GRADIENT_NORM_SAMPLE_COUNT)])
        unused = segments.new_zeros(())
        gradient_norms = measure_gradient_norms(lambda x: self.network(x, unused, unused), segments, self._free_mask)
        _, mean, std = self._labels
        factor = self.network.discount_sum
        return ValueStatistics(mean.new_full((1,), return_scale), factor * mean, factor * std, gradient_norms)
