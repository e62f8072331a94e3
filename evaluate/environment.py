"""A checkpoint's task under an evaluation config."""

import math
from functools import cached_property

from gymnasium.envs.registration import EnvSpec

from ..envs.rollout import is_reproducible
from ..envs.tasks import apply_options, apply_physics, confirm_task, get_spaces, make_env_spec
from ..planner.backend.devices import select_device
from ..planner.checkpoint import Checkpoint
from ..utils.errors import DiffplanError
from ..utils.provenance import Task
from .config import RolloutConfig
from .rollout.cache_key import compute_digest, compute_environment_hash, embed_user_code


def apply_config(stored_task: Task, config: RolloutConfig) -> Task:
    """Return a checkpoint's task with the `task`, `physics` and `any_goal` of `config`."""
    task = apply_physics(confirm_task(stored_task, config.task), config.physics)
    if config.any_goal and not task.goal_indices:
        raise DiffplanError(f"any_goal applies to mazes, but task {task.name!r} has no goal")
    return apply_options(task, arguments={"any_goal": True}) if config.any_goal else task


class Environment:
    """The checkpoint, task and config that the methods of one planner share."""

    def __init__(self, checkpoint: Checkpoint, config: RolloutConfig) -> None:
        self.checkpoint, self.config = checkpoint, config.load_functions()
        self.device = str(select_device(config.device or "cpu"))
        self.task = apply_config(checkpoint.metadata.task, config)
        spec = checkpoint.model.spec
        observation_dim, action_dim = (math.prod(space.shape) for space in get_spaces(self.task))
        if (observation_dim, action_dim) != (spec.observation_dim, spec.action_dim):
            raise DiffplanError(
                f"checkpoint expects observation_dim={spec.observation_dim} and action_dim={spec.action_dim}, "
                f"but task {self.task.name!r} has {observation_dim=} and {action_dim=}"
            )

    @cached_property
    def spec(self) -> EnvSpec:
        return embed_user_code(make_env_spec(self.task))

    @cached_property
    def is_reproducible(self) -> bool:
        return is_reproducible(make_env_spec(self.task))

    @cached_property
    def content_hash(self) -> str | None:
        """A hash of the task and the checkpoint, or None if episodes must not be reused."""
        if not self.is_reproducible:
            return None
        return compute_digest(
            compute_environment_hash(make_env_spec(self.task)),
            self.task.model_dump(mode="json"),
            self.checkpoint.weights_hash,
            self.checkpoint.model.config.model_dump(mode="json"),
            self.checkpoint.metadata.has_custom_reward,
        )
