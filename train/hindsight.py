"""Hindsight relabeling (Andrychowicz et al. 2017): each transition gets a goal that its episode reached later."""

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..planner.normalizer import Normalizer
from ..planner.trajectory_spec import TrajectorySpec
from .segment_dataset import SegmentDataset
from .stage import IndexSplit

DEFAULT_ARRIVAL_RADIUS = 0.05  # in standard deviations, for a task that has no goal radius


class GoalConditionedDataset(SegmentDataset):
    """Each step has a reward of −1 until the goal terminates the episode. The dataset's rewards are ignored.

    A trajectory has reached its goal once it is within `arrival_fraction` of the task's goal radius.
    """

    def __init__(
        self,
        dataset: Dataset,
        spec: TrajectorySpec,
        device: torch.device,
        frozen_normalizer: Normalizer | None,
        arrival_fraction: float,
    ) -> None:
        super().__init__(dataset, spec, device, frozen_normalizer)
        goal_radius = dataset.task.goal_radius
        self._positions = spec.extract_goal(self.transitions)
        self._goal_mask = torch.from_numpy(spec.build_condition_mask()[-1]).to(device)
        radius: Tensor | float = DEFAULT_ARRIVAL_RADIUS
        if goal_radius:
            radius = arrival_fraction * goal_radius / spec.extract_goal(self.normalizer.std)

        # The goals are drawn in numpy, because MPS has no float64.
        max_offsets = self.remaining_steps.clamp(max=spec.span).cpu().numpy() - 1
        uniform = np.random.default_rng(0).random(self.transition_count)
        goal_offsets = torch.from_numpy(np.minimum(1 + (uniform * max_offsets).astype(np.int64), max_offsets)).to(
            device
        )
        arrival_steps = torch.cat(
            [self._find_first_arrivals(indices, goal_offsets[indices], radius) for indices in self.split_all_indices()]
        )
        self.rewards, self.reward_scale = -torch.ones_like(self.rewards), 1.0
        self.remaining_steps = self.remaining_rewards = arrival_steps
        self._goals = self._positions[torch.arange(self.transition_count, device=device) + arrival_steps]
        self.segment_indices = self.transition_indices = IndexSplit(
            *(indices[arrival_steps[indices] > 0] for indices in self.transition_indices)
        )
        self.return_gaps = torch.zeros_like(self.return_gaps)

    def _find_first_arrivals(self, indices: Tensor, goal_offsets: Tensor, radius: Tensor | float) -> Tensor:
        """Return the number of steps until each trajectory first comes within `radius` of its goal."""
        offsets = torch.arange(1, self.spec.span, max(1, self.spec.stride // 4), device=self.device)
        offsets = offsets.minimum(goal_offsets.unsqueeze(1))
        goals = self._positions[indices + goal_offsets].unsqueeze(1)
        has_arrived = ((self._positions[indices.unsqueeze(1) + offsets] - goals) / radius).square().sum(dim=2) < 1
        return torch.where(has_arrived, offsets, goal_offsets.unsqueeze(1)).amin(dim=1)

    @property
    def min_episode_length(self) -> int:
        """One stride, because a segment is padded with its goal."""
        return self.spec.stride + 1

    def get_conditions(self, indices: Tensor, next_indices: Tensor | None = None) -> Tensor:
        """Append the goals of `indices` to the observations."""
        return torch.cat([super().get_conditions(indices, next_indices), self._goals.index_select(0, indices)], dim=1)

    def get_segments(self, indices: Tensor) -> Tensor:
        """Return segments that remain at their goal after reaching it, with other dimensions at the dataset's mean."""
        offsets, arrival_steps = self._get_step_offsets(), self.remaining_steps[indices].unsqueeze(1)
        segments = self._gather_channels(indices.unsqueeze(1) + offsets.minimum(arrival_steps))
        return segments * ((offsets < arrival_steps).unsqueeze(2) | self._goal_mask)

    def update_sampling_weights(self, advantages: Tensor, discount: float) -> None:
        """Set each return gap to the fraction of the segment's cost that the critic attributes to a detour."""
        costs = (1 - discount ** self.remaining_steps.clamp(min=1)) / (1 - discount)
        self.return_gaps = (-advantages / costs).clamp(min=0)
