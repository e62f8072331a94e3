"""V(s) of the behavior policy, by n-step expectile regression (the value loss of IQL, Kostrikov et al. 2021).

With a discount near 1, it predicts a termination many steps ahead.
"""

import torch
from torch import Tensor

from ...planner.model import ComponentConfig, Model
from ..config import StateValueConfig, TrainConfig
from ..segment_dataset import SegmentDataset
from .critic import Critic, TemporalDifferenceStage, create_target_network, initialize_output

TYPICAL_OUTPUT = 4  # V for receiving the mean absolute reward forever; networks with layer norm reach it quickly


def compute_return_scale(segments: SegmentDataset, config: TrainConfig) -> float:
    """Return the discounted return that one unit of the output of V represents."""
    return segments.reward_scale / (1 - config.critic.discount) / TYPICAL_OUTPUT


class StateValueStage(TemporalDifferenceStage):
    """Minimize |τ − 1(δ < 0)| δ², where δ = Σ γᵗ rₜ + γⁿ V′(sₙ) − V(s₀) and τ is the expectile."""

    name, tau = "critic", 0.03
    config: StateValueConfig

    def __init__(self, critic: Critic) -> None:
        network = critic.model.components["state_value"]
        super().__init__(network, critic.segments.transition_indices, critic.config.critic)
        self._critic, self._return_scale = critic, compute_return_scale(critic.segments, critic.config)
        initialize_output(network, critic.segments, self.config.discount, self._return_scale)
        self.target, self._update_target = create_target_network(network, self.tau)

    def prepare(self) -> None:
        self._get_n_step_return = self._critic.segments.tabulate_n_step_returns(
            self.config.n_step, self.config.discount
        )

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        returns, next_indices, bootstrap_weights = self._get_n_step_return(indices)
        next_values = self.target(self._critic.encode_conditions(indices, next_indices))[:, 0]
        td_targets = returns / self._return_scale + bootstrap_weights * next_values
        td_errors: Tensor = td_targets - self.network(self._critic.encode_conditions(indices))[:, 0]
        weights = torch.where(td_errors > 0, self.config.expectile, 1 - self.config.expectile)
        return (td_errors.square() * weights).mean().reshape(1)

    def update_targets(self) -> None:
        self._update_target()


class StateValueCritic(Critic):
    """Labels a segment with its advantage under V."""

    def __init__(self, model: Model, segments: SegmentDataset, config: TrainConfig) -> None:
        super().__init__(model, segments, config)
        self.stages = [StateValueStage(self)]

    @staticmethod
    def get_component_configs(config: TrainConfig) -> dict[str, ComponentConfig]:
        return {"state_value": ComponentConfig(hidden_dims=config.critic.hidden_dims)}

    def compute_labels(self) -> Tensor:
        return compute_advantages(self, self.segments.spec.span)

    def compute_step_labels(self) -> tuple[Tensor, Tensor]:
        return self.segments.spec.get_actions(self.segments.transitions), compute_advantages(self, 1)

    def estimate_improvement(self, indices: Tensor) -> float:
        """Return the cost of terminations, 1 − V / (r / (1 − γ)), where r is the mean reward."""
        reward_rate = _predict_values(self, indices).mean() * (1 - self.config.critic.discount)
        return max(0.0, self.normalize_reward_gain(self.segments.rewards[indices].mean() - reward_rate, indices))


def compute_advantages(critic: Critic, n_step: int) -> Tensor:
    """Return Σ γᵗ rₜ + γⁿ V(sₙ) − V(s₀) for n = `n_step`, at every index of the dataset of `critic`."""
    batches, discount = [], critic.config.critic.discount
    for indices in critic.segments.split_all_indices():
        returns, next_indices, bootstrap_weights = critic.segments.compute_n_step_return(indices, n_step, discount)
        next_values = _predict_values(critic, indices, next_indices)
        batches.append(returns + bootstrap_weights * next_values - _predict_values(critic, indices))
    return torch.cat(batches)


def _predict_values(critic: Critic, indices: Tensor, next_indices: Tensor | None = None) -> Tensor:
    outputs: Tensor = critic.model.components["state_value"](critic.encode_conditions(indices, next_indices))
    return outputs[:, 0] * compute_return_scale(critic.segments, critic.config)
