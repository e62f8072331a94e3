"""The interface of a critic, which labels each segment for one head of the value model."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from ...planner.model import ComponentConfig, Model
from ..config import TemporalDifferenceConfig, TrainConfig
from ..segment_dataset import SegmentDataset
from ..stage import Stage

MIN_REWARD_SCALE_FRACTION = 0.1


class TemporalDifferenceStage(Stage):
    """A stage that bootstraps from a target network, whose Polyak averaging coefficient is `tau`."""

    config: TemporalDifferenceConfig
    tau: float

    def estimate_convergence(self) -> float:
        """Return the fraction of the discounted future that bootstrapping has reached when training ends."""
        return float(1 - self.config.discount ** (self.config.n_step * self.tau * self.config.gradient_steps))


class Critic(ABC):
    """A source of labels. Its `stages` finish training before `compute_labels` is called."""

    required_critics: ClassVar[tuple[str, ...]] = ()
    """The names of other critics whose networks this one reads."""
    stages: Sequence[Stage] = ()

    def __init__(self, model: Model, segments: SegmentDataset, config: TrainConfig) -> None:
        self.model, self.segments, self.config = model, segments, config

    @staticmethod
    def get_component_configs(config: TrainConfig) -> dict[str, ComponentConfig]:
        """Return the networks of this critic that the checkpoint stores, by component name."""
        return {}

    @abstractmethod
    def compute_labels(self) -> Tensor:
        """Return the quality of the segment at each index, with shape (transition_count,), in any unit."""

    def compute_step_labels(self) -> tuple[Tensor, Tensor]:
        """Return a normalized action for each state of the dataset, and its one-step advantage in any unit.

        Only the per-step value network needs this. The shapes are (transition_count, action_dim) and
        (transition_count,).
        """
        raise NotImplementedError

    def estimate_improvement(self, indices: Tensor) -> float:
        """Return the relative gain in return that better actions offer at `indices`, or infinity if it is unknown."""
        return math.inf

    def encode_conditions(self, indices: Tensor, next_indices: Tensor | None = None) -> Tensor:
        """Return `SegmentDataset.get_conditions` as the features that the networks read."""
        return self.model.condition_encoder.forward(self.segments.get_conditions(indices, next_indices))

    def normalize_reward_gain(self, gain: Tensor, indices: Tensor) -> float:
        """Divide a gain per step by the mean absolute reward at `indices`.

        That mean is near 0 for sparse rewards, or for the costs of good episodes, so the dataset's bounds it below.
        """
        min_scale = MIN_REWARD_SCALE_FRACTION * self.segments.reward_scale
        return gain.item() / max(self.segments.rewards[indices].abs().mean().item(), min_scale)


def initialize_output(network: nn.Module, segments: SegmentDataset, discount: float, return_scale: float) -> None:
    """Start the MLP `network` near the dataset's mean value, which bootstrapping approaches slowly."""
    terminates = segments.remaining_rewards == segments.remaining_steps
    effective_horizon = (1 - terminates * discount**segments.remaining_steps).mean() / (1 - discount)
    *_, output_bias = network.parameters()
    nn.init.constant_(output_bias, (segments.rewards.mean() * effective_horizon).item() / return_scale)


def create_target_network[Network: nn.Module](network: Network, tau: float) -> tuple[Network, Callable[[], None]]:
    """Return a frozen copy of `network`, and a function that applies the Polyak update θ′ ← θ′ + τ (θ − θ′)."""
    target = copy.deepcopy(network).requires_grad_(False)
    target_parameters, online_parameters = tuple(target.parameters()), tuple(network.parameters())

    def update_target() -> None:
        with torch.no_grad():
            torch._foreach_lerp_(target_parameters, online_parameters, tau)

    return target, update_target
