"""Short random episodes of a task. Data that cannot be replayed is compared with them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ..envs.goals import get_goal
from ..envs.tasks import make_env
from ..utils.provenance import Task
from .transitions import Floats

EPISODE_COUNT = 32
EPISODE_LENGTH = 15
LONG_EPISODE_LENGTH = 200  # of the first episode, which shows events that occur late
# Repeated actions reach higher speeds than independent ones.
ACTION_REPEAT_PROBABILITY = 0.7


@dataclass(frozen=True)
class Probe:
    """Transitions under seeded random actions, flattened and in float64.

    Attributes:
        start_states: Shape (EPISODE_COUNT, observation_dim).
        goals: Shape (EPISODE_COUNT, goal_dim), or None if the task has no goals.
    """

    observations: Floats
    actions: Floats
    next_observations: Floats
    start_states: Floats
    goals: Floats | None
    observation_space: Box
    action_space: Box

    @property
    def deltas(self) -> Floats:
        return self.next_observations - self.observations


def probe_task(task: Task) -> Probe:
    """Run `EPISODE_COUNT` short episodes of `task`."""
    generator, steps, start_states, goals = np.random.default_rng(0), [], [], []
    with make_env(task) as env:
        spaces: tuple[Any, Any] = env.observation_space, env.action_space
        env.action_space.seed(0)
        for seed in range(EPISODE_COUNT):
            observation, action = np.array(env.reset(seed=seed)[0], float).ravel(), env.action_space.sample()
            start_states.append(observation)
            goals.append(get_goal(env))
            for _ in range(EPISODE_LENGTH if seed else LONG_EPISODE_LENGTH):
                next_observation, _, terminated, truncated, _ = env.step(action.copy())
                steps.append((observation, action.ravel(), observation := np.array(next_observation, float).ravel()))
                if terminated or truncated:
                    break
                if generator.random() > ACTION_REPEAT_PROBABILITY:
                    action = env.action_space.sample()
    observations, actions, next_observations = (np.array(values, float) for values in zip(*steps, strict=True))
    goal_array = None if goals[0] is None else np.array(goals)
    return Probe(observations, actions, next_observations, np.array(start_states), goal_array, *spaces)
