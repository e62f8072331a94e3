"""The policy network that was trained with the actor-critic."""

from torch import Tensor

from ..checkpoint import Checkpoint
from ..model import Model
from .baseline import Baseline


class ActorBaseline(Baseline):
    name = "actor"
    requirement = "actor: its critics do not include actor_critic, or it was trained before 0.3.0"

    @staticmethod
    def is_available(checkpoint: Checkpoint) -> bool:
        return checkpoint.model.has_actor

    @staticmethod
    def compute_actions(model: Model, condition: Tensor) -> Tensor:
        return model.compute_actor_action(model.normalize_condition(condition))
