"""The registry of critics, and the checks of a user-defined one. To add one, list its class in `CRITICS`."""

import torch
from torch import Tensor

from ...planner.model import Model
from ...utils.errors import DiffplanError
from ...utils.parts import Part, check_shape, find_part, translate_part_errors
from ..config import StageConfig, TrainConfig
from ..segment_dataset import SegmentDataset
from ..stage import Stage
from .actor_critic import ActorCritic
from .critic import Critic
from .first_stride_advantage import FirstStrideAdvantageCritic
from .returns import ReturnToGoCritic
from .state_value import StateValueCritic

CRITICS: dict[str, type[Critic]] = {
    "critic": StateValueCritic,
    "actor_critic": ActorCritic,
    "progress": FirstStrideAdvantageCritic,
    "return": ReturnToGoCritic,
}


def find_critic(name: str) -> type[Critic]:
    """Return the class of the critic that is registered or loaded as `name`, or raise `DiffplanError`."""
    critic_class = find_part(name, "critic", CRITICS, keyword="critics")
    if not (isinstance(critic_class, type) and issubclass(critic_class, Critic)):
        raise DiffplanError(f"the critic {getattr(name, 'source', name)} must be a subclass of diffplan.train.Critic")
    return critic_class


def build_critic(name: str, model: Model, segments: SegmentDataset, config: TrainConfig) -> Critic:
    """Build the critic `name` on the device of `segments`. A user-defined one is first checked, on another instance."""

    def build() -> Critic:
        critic = find_critic(name)(model, segments, config)
        for stage in critic.stages:
            if not (isinstance(stage, Stage) and isinstance(stage.config, StageConfig) and hasattr(stage, "name")):
                raise DiffplanError("each of stages must be a diffplan.train.Stage with a name and a StageConfig")
            stage.to(segments.device)
        return critic

    if isinstance(name, Part):
        with translate_part_errors("critic", name, "__init__(model, segments, config)"):
            critic = build()
        _check_critic(name, critic)
    return build()


def _check_critic(name: Part, critic: Critic) -> None:
    """Call every method that training will call, on the untrained networks."""
    segments, count = critic.segments, critic.segments.transition_count
    for stage in critic.stages:
        with translate_part_errors("critic", name, f"{type(stage).__name__}.compute_losses(indices, generator)"):
            stage.prepare()
            losses = stage.compute_losses(stage.indices.training[:8], torch.Generator(segments.device))
            check_shape(losses, (losses.numel() if isinstance(losses, Tensor) else 1,), "(term_count,)")
            losses.sum().backward(inputs=stage.get_trainable_parameters())
            stage.update_targets()
    with torch.no_grad():
        if critic.config.value.network != "per-step":
            with translate_part_errors("critic", name, "compute_labels()"):
                check_shape(critic.compute_labels(), (count,), "(transition_count,)")
        elif type(critic).compute_step_labels is not Critic.compute_step_labels:
            with translate_part_errors("critic", name, "compute_step_labels()"):
                actions, labels = critic.compute_step_labels()
                check_shape(actions, (count, segments.spec.action_dim), "(transition_count, action_dim)")
                check_shape(labels, (count,), "(transition_count,)")
        with translate_part_errors("critic", name, "estimate_improvement(indices)"):
            float(critic.estimate_improvement(segments.segment_indices.training[:8]))
