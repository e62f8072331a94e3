"""Q(s, a) of a policy that improves on the behavior policy while staying near it.

This is TD3+BC (Fujimoto and Gu 2021) with n-step targets, and with layer norm as in ReBRAC (Tarasov et al. 2023).
"""

from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from ...planner.model import ComponentConfig, Model
from ...planner.networks import Float32Linear, build_mlp
from ..config import ActorCriticConfig, TrainConfig
from ..segment_dataset import SegmentDataset
from .critic import Critic, TemporalDifferenceStage, create_target_network, initialize_output

TYPICAL_OUTPUT = 8  # Q for receiving the mean absolute reward forever; this sets the unit of `bc_weight`
TARGET_NOISE_STD, TARGET_NOISE_CLIP = 0.2, 0.5  # TD3's target policy smoothing
MAX_LOG_BC_WEIGHT_STEP = 0.01
MIN_BC_WEIGHT, MAX_BC_WEIGHT = 1e-4, 10.0  # under a trust region, whose multiplicative update cannot leave 0
PERTURBATION_COUNT, PERTURBATION_STD = 3, 0.3  # of the actions that measure Q's sensitivity
LABEL_ACTION_NOISE_STD = 0.2  # of the actions at which one-step advantages are labeled
FOLD_BLOCK_LENGTH = 100  # consecutive transitions train the same Q network, because neighbors are nearly duplicates
ACTOR_BATCH_STRIDE = 4  # a quarter of the batch is enough for the actor
SENSITIVITY_OFFSET = 1 / 3  # of the median, so that states where Q is flat do not amplify its errors without bound


class ActorCriticStage(TemporalDifferenceStage):
    """One member of the ensemble. The actor's output maps the range of the dataset's actions to [−1, 1]."""

    config: ActorCriticConfig

    def __init__(self, critic: Critic, member_index: int) -> None:
        model, segments, config = critic.model, critic.segments, critic.config.actor_critic
        feature_dim, action_dim = model.condition_encoder.output_dim, model.spec.action_dim
        actor_dims = model.config.components["actor"].hidden_dims
        q_networks = nn.ModuleList(
            build_mlp(feature_dim + action_dim, config.hidden_dims, 1, layer_norm=True)
            for _ in range(1 + config.use_double_q)
        )
        return_scale = segments.reward_scale / (1 - config.discount) / TYPICAL_OUTPUT
        for q_network in q_networks:
            initialize_output(q_network, segments, config.discount, return_scale)
        stored_actor = cast(nn.Sequential, model.components["actor"])
        actor = build_mlp(feature_dim, actor_dims, action_dim) if member_index else stored_actor
        super().__init__(nn.ModuleList([q_networks, actor]), segments.transition_indices, config)
        self.name = f"actor-critic {member_index + 1}" if member_index else "actor-critic"
        self.targets, self._update_targets = create_target_network(q_networks, config.tau)
        self.bc_weight = nn.Buffer(torch.tensor(config.bc_weight))
        if config.trust_region:  # a second head on the actor's features learns the behavior policy's mean action μ(s)
            self.network.add_module("behavior", Float32Linear(actor_dims[-1], action_dim))
        self._networks = q_networks, actor, actor[:-1]  # in a tuple, so that the state dict lists them once
        self._segments, self._encode_conditions = segments, critic.encode_conditions
        low, high = model.spec.get_actions(model.normalizer.data_range)
        self._action_center, self._action_half_range = (high + low) / 2, ((high - low) / 2).clamp(min=1e-6)
        self.tau, self._return_scale = config.tau, return_scale
        self.to(segments.device)

    def prepare(self) -> None:
        self._get_n_step_return = self._segments.tabulate_n_step_returns(self.config.n_step, self.config.discount)
        indices, fold_count = self.indices.training, len(self._networks[0])
        block_length = max(1, min(FOLD_BLOCK_LENGTH, len(indices) // fold_count))
        fold_indices = torch.arange(len(indices), device=indices.device) // block_length % fold_count
        self._folds = [indices[fold_indices == fold % len(indices)] for fold in range(fold_count)]

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        q_networks, actor, _ = self._networks
        if self.training:  # each network's part of the batch moves to its fold
            folds = zip(self._folds, indices.tensor_split(len(q_networks)), strict=True)
            indices = torch.cat([fold[part % len(fold)] for fold, part in folds])
        conditions, dataset_actions = self._encode_conditions(indices), self._segments.get_actions(indices)
        with torch.no_grad():
            returns, next_indices, bootstrap_weights = self._get_n_step_return(indices)
            next_conditions = self._encode_conditions(indices, next_indices)
            next_actions = actor(next_conditions).tanh()
            noise = torch.empty_like(next_actions).normal_(0, TARGET_NOISE_STD, generator=generator)
            next_actions = (next_actions + noise.clamp(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)).clamp(-1, 1)
            next_inputs = self._build_q_inputs(next_conditions, next_actions)
            next_values = torch.cat([q(next_inputs) for q in self.targets], dim=1)
            next_values = next_values.mean(dim=1).lerp(next_values.amin(dim=1), self.config.pessimism)
            td_targets = returns / self._return_scale + bootstrap_weights * next_values
        inputs = torch.cat([conditions, dataset_actions], dim=1)
        values = torch.cat([q(part) for q, part in zip(q_networks, inputs.tensor_split(len(q_networks)), strict=True)])
        q_loss = len(q_networks) * (values[:, 0] - td_targets).square().mean()
        scaled_actions = (dataset_actions[::ACTOR_BATCH_STRIDE] - self._action_center) / self._action_half_range
        return torch.stack([q_loss, self._compute_actor_loss(conditions[::ACTOR_BATCH_STRIDE], scaled_actions)])

    def _compute_actor_loss(self, conditions: Tensor, dataset_actions: Tensor) -> Tensor:
        """Return β ‖π(s) − a‖² − Q′(s, π(s)), and update β if there is a trust region."""
        _, actor, trunk = self._networks
        features = trunk(conditions)
        actions = actor[-1](features).tanh()
        bc_loss = self.bc_weight.clone() * _compute_squared_distance(actions, dataset_actions)
        loss: Tensor = bc_loss - self.targets[0](self._build_q_inputs(conditions, actions)).mean()
        if self.config.trust_region:
            behavior_actions = self.network.get_submodule("behavior")(features).tanh()
            behavior_variance = _compute_squared_distance(behavior_actions, dataset_actions)
            loss = loss + self.bc_weight.clone() * behavior_variance
            # β is the Lagrange multiplier of E‖π(s) − μ(s)‖² ≤ κ² E‖a − μ(s)‖². Validation must not change it.
            if loss.requires_grad:
                with torch.no_grad():
                    bound = self.config.trust_region**2 * behavior_variance + 1e-12
                    violation = _compute_squared_distance(actions, behavior_actions) / bound - 1
                    self.bc_weight.mul_((MAX_LOG_BC_WEIGHT_STEP * violation.clamp(max=1)).exp())
                    self.bc_weight.clamp_(max(self.config.bc_weight, MIN_BC_WEIGHT), MAX_BC_WEIGHT)
        return loss

    def update_targets(self) -> None:
        self._update_targets()

    def sample_guided_actions(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        """Return normalized actions around the line from the dataset's to the actor's, where guided plans lie."""
        actor_actions = self._networks[1](self._encode_conditions(indices)).tanh().float()
        dataset_actions = (self._segments.get_actions(indices) - self._action_center) / self._action_half_range
        actions = dataset_actions.lerp(
            actor_actions, actor_actions.new_empty(len(indices), 1).uniform_(generator=generator)
        )
        actions += torch.empty_like(actions).normal_(0, LABEL_ACTION_NOISE_STD, generator=generator)
        return self._action_center + self._action_half_range * actions.clamp(-1, 1)  # type: ignore[no-any-return]

    def compute_advantages(self, actions: Tensor) -> Tensor:
        """Return Q(s, a) − Q(s, π(s)) for a normalized action a in each state, with shape (transition_count,).

        Under `normalize_advantage`, it is divided by Q's sensitivity to the action in that state.
        """
        batches = self._segments.split_all_indices()
        inputs = (torch.cat([self._encode_conditions(indices), actions[indices]], dim=1) for indices in batches)
        values = torch.cat([self._predict_values(batch).mean(dim=1) for batch in inputs])
        actor_values, divisors = self._baselines
        return (values - actor_values) / divisors

    def compute_policy_values(self, indices: Tensor) -> Tensor:
        """Return Q(s, π(s)) and Q(s, μ(s)) under the last Q network, (2, batch_size). Requires a trust region.

        The actor exploits the errors of the first network, which a second one does not share.
        """
        _, actor, trunk = self._networks
        conditions = self._encode_conditions(indices)
        features, heads = trunk(conditions), (actor[-1], self.network.get_submodule("behavior"))
        inputs = [self._build_q_inputs(conditions, head(features).tanh()) for head in heads]
        return torch.stack([self._predict_values(batch)[:, -1] for batch in inputs])

    @cached_property
    def _baselines(self) -> tuple[Tensor, Tensor | float]:
        """Q(s, π(s)) in each state, and the divisor of its advantages."""
        generator, values, sensitivities = torch.Generator(self._segments.device).manual_seed(0), [], []
        for indices in self._segments.split_all_indices():
            conditions = self._encode_conditions(indices)
            actions = self._networks[1](conditions).tanh()
            values.append(self._predict_values(self._build_q_inputs(conditions, actions)))
            if self.config.normalize_advantage:
                sensitivities.append(self._estimate_sensitivity(conditions, actions, values[-1][:, :1], generator))
        actor_values = torch.cat(values).mean(dim=1)
        if not sensitivities:
            return actor_values, 1.0
        sensitivity = torch.cat(sensitivities)
        return actor_values, (sensitivity + SENSITIVITY_OFFSET * sensitivity.median()).clamp(min=1e-12)

    def _estimate_sensitivity(
        self, conditions: Tensor, actions: Tensor, values: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Return the RMS change of the first network's Q from `values` when the actor's `actions` are perturbed."""
        q = self._networks[0][0]
        noises = actions.new_empty(PERTURBATION_COUNT, *actions.shape).normal_(0, PERTURBATION_STD, generator=generator)
        perturbed = [q(self._build_q_inputs(conditions, (actions + noise).clamp(-1, 1))) for noise in noises]
        return (torch.cat(perturbed, dim=1) * self._return_scale - values).square().mean(dim=1).sqrt()

    def _predict_values(self, inputs: Tensor) -> Tensor:
        """Return the discounted return under each Q network, with shape (batch_size, network_count)."""
        return torch.cat([q(inputs) for q in self._networks[0]], dim=1) * self._return_scale

    def _build_q_inputs(self, conditions: Tensor, scaled_actions: Tensor) -> Tensor:
        return torch.cat([conditions, self._action_center + self._action_half_range * scaled_actions], dim=1)


class ActorCritic(Critic):
    """Labels a segment with the ensemble's mean advantage of its first action. The first actor is stored."""

    stages: list[ActorCriticStage]

    def __init__(self, model: Model, segments: SegmentDataset, config: TrainConfig) -> None:
        super().__init__(model, segments, config)
        self.stages = [ActorCriticStage(self, index) for index in range(config.actor_critic.ensemble_size)]

    @staticmethod
    def get_component_configs(config: TrainConfig) -> dict[str, ComponentConfig]:
        return {"actor": ComponentConfig(hidden_dims=config.actor_critic.hidden_dims[:2])}

    def compute_labels(self) -> Tensor:
        return self._label_actions(self.segments.spec.get_actions(self.segments.transitions))

    def compute_step_labels(self) -> tuple[Tensor, Tensor]:
        generator, batches = torch.Generator(self.segments.device).manual_seed(1), self.segments.split_all_indices()
        actions = torch.cat([self.stages[0].sample_guided_actions(indices, generator) for indices in batches])
        return actions, self._label_actions(actions)

    def estimate_improvement(self, indices: Tensor) -> float:
        """Return the actor's gain per step: the median for a single action, or its mean over all future actions."""
        if not self.config.actor_critic.trust_region:  # then μ(s) was not learned
            return super().estimate_improvement(indices)
        values = torch.stack([member.compute_policy_values(indices) for member in self.stages])
        actor_values, behavior_values = values.mean(dim=0)
        reward_rate = actor_values.mean() * (1 - self.config.actor_critic.discount)
        long_run_gain = reward_rate - self.segments.rewards[indices].mean()
        gain = (actor_values - behavior_values).median().maximum(long_run_gain).clamp(min=0)
        return self.normalize_reward_gain(gain, indices)

    def _label_actions(self, actions: Tensor) -> Tensor:
        return torch.stack([member.compute_advantages(actions) for member in self.stages]).mean(dim=0)


def _compute_squared_distance(actions: Tensor, other_actions: Tensor) -> Tensor:
    return (actions - other_actions).square().sum(dim=1).mean()
