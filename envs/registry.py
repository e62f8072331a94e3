"""The registries of built-in tasks and dataset generators.

A task family is one module that calls `register_task`, and one import in `envs/__init__.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import gymnasium
import numpy as np
from gymnasium.envs.registration import WrapperSpec
from numpy.typing import ArrayLike, NDArray

from ..utils.provenance import Physics, Task
from .maze import Maze

Env = gymnasium.Env[Any, Any]
type TransitionChunk = dict[str, NDArray[Any]]
# Maps a batch of inputs and standard normal noise, of shape (batch_size, action_dim), to a batch of actions.
type StochasticPolicy = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class TaskFamily:
    """The conventions that a family of tasks shares. Other packages read these instead of task names.

    Attributes:
        name: The name of the family.
        data_layout: How the family's datasets are divided.
            "episodic": into episodes that terminate or are truncated as the environment's are.
            "continuous": not at all; a flag marks only a change of the scripted policy's goal.
            "truncated": into episodes of a fixed length, which continue where the environment terminates.
        make_wrappers: Returns the wrappers that give a task flat observations and a `desired_goal` attribute.
    """

    name: str
    data_layout: Literal["episodic", "continuous", "truncated"] = "episodic"
    make_wrappers: Callable[[Task], tuple[WrapperSpec, ...]] = lambda task: ()


@dataclass(frozen=True)
class TaskSpec:
    """A built-in task. Its environment has a method `restore(observation)`, so its data is validated by replay."""

    task: Task
    family: TaskFamily
    env_id: str
    entry_point: str
    observation_dim: int
    action_dim: int
    arguments: dict[str, Any] = field(default_factory=dict)
    alternative_physics: tuple[Physics, ...] = ()  # if not empty, the environment takes the keyword `physics`
    maze: Maze | None = None

    @property
    def physics_choices(self) -> tuple[Physics, ...]:
        return (self.task.physics, *self.alternative_physics)


class GenerateFunction(Protocol):
    def __call__(
        self, seed: int, transition_count: int, policy: StochasticPolicy | None, workers: int | None = 1
    ) -> Iterator[TransitionChunk]:
        """Yield an unbounded sequence of chunks under D4RL's keys.

        Args:
            seed: Determines the chunks.
            transition_count: The number of transitions that the caller needs. It only limits the chunk size.
            policy: A picklable policy if `DatasetGenerator.policy_dims` is set, and otherwise None.
            workers: The most processes to use, or None for one per core. The chunks do not depend on it.
        """


@dataclass(frozen=True)
class DatasetGenerator:
    """The procedure that collected a published dataset.

    Attributes:
        name: The name that `diffplan data regenerate` takes.
        task_name: The key of its task in `TASK_REGISTRY`.
        generate: Produces the transitions.
        transition_count: The default number of transitions.
        provenance: "regenerated" if the procedure is the published one, and otherwise "stand-in".
        policy_dims: The input and output dimensions of the `policy` that `generate` requires, or None.
    """

    name: str
    task_name: str
    generate: GenerateFunction
    transition_count: int
    provenance: Literal["regenerated", "stand-in"] = "regenerated"
    policy_dims: tuple[int, int] | None = None


TASK_REGISTRY: dict[str, TaskSpec] = {}
GENERATORS: dict[str, DatasetGenerator] = {}


def register_task(spec: TaskSpec) -> None:
    """Add `spec` to `TASK_REGISTRY`, and register its environment with Gymnasium."""
    TASK_REGISTRY[spec.task.name] = spec
    gymnasium.register(spec.env_id, spec.entry_point, max_episode_steps=spec.task.time_limit, kwargs=spec.arguments)


def make_chunk(observations: ArrayLike, actions: ArrayLike, rewards: ArrayLike, timeouts: ArrayLike) -> TransitionChunk:
    """Return transitions without terminations, under D4RL's keys and in its types."""
    return {
        "observations": np.asarray(observations, np.float32),
        "actions": np.asarray(actions, np.float32),
        "rewards": np.asarray(rewards, np.float32),
        "terminals": np.zeros_like(timeouts, bool),
        "timeouts": np.asarray(timeouts, bool),
    }


def register_generator(generator: DatasetGenerator) -> None:
    """Add `generator` to `GENERATORS`."""
    GENERATORS[generator.name] = generator
