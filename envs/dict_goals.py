"""Tasks that observe a dict of `observation`, `achieved_goal` and `desired_goal`, as in Gymnasium-Robotics."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import WrapperSpec
from gymnasium.spaces import Box, Dict, Space
from numpy.typing import NDArray

from ..utils.errors import DiffplanError
from ..utils.provenance import Task
from .guard import make_call_error
from .registry import Env, TaskFamily

GOAL_KEYS = {"observation", "achieved_goal", "desired_goal"}
PROBE_EPISODE_COUNT = 4
# The bisection for a goal's radius searches this interval, to this many significant digits.
RADIUS_RANGE = (1e-6, 1e3)
RADIUS_DIGITS = 6


def is_goal_space(space: Space[Any]) -> bool:
    """Return whether `space` is a dict of one-dimensional boxes under exactly `GOAL_KEYS`."""
    return (
        isinstance(space, Dict)
        and set(space.keys()) == GOAL_KEYS
        and all(isinstance(part, Box) and len(part.shape) == 1 for part in space.values())
    )


def find_goal_indices(samples: Mapping[str, NDArray[Any]]) -> tuple[int, ...]:
    """Return the columns of `observation` that equal `achieved_goal`, or else the columns that it is appended as."""
    observations, achieved_goals = samples["observation"], samples["achieved_goal"]
    # The tolerance admits a float32 copy, and does not grow so far that large, distinct coordinates match.
    is_equal = np.isclose(achieved_goals[:, :, None], observations[:, None, :], 1e-7, 1e-6, equal_nan=True).all(axis=0)
    indices = is_equal.argmax(axis=1).tolist()
    if is_equal.any(axis=1).all() and len(set(indices)) == len(indices):
        return tuple(indices)
    return tuple(range(observations.shape[1], observations.shape[1] + achieved_goals.shape[1]))


def flatten_observation(parts: Mapping[str, NDArray[Any]], goal_indices: tuple[int, ...]) -> NDArray[Any]:
    """Return `observation`, with `achieved_goal` appended if `goal_indices` exceed it. Accepts batches."""
    observation = parts["observation"]
    if max(goal_indices) < observation.shape[-1]:
        return observation
    return np.concatenate([observation, parts["achieved_goal"]], axis=-1)


def probe_goal_indices(env: Env) -> tuple[int, ...]:
    """Apply `find_goal_indices` to the first step of a few episodes."""
    env.action_space.seed(0)
    samples = []
    for seed in range(PROBE_EPISODE_COUNT):
        env.reset(seed=seed)
        samples.append({key: np.array(part) for key, part in env.step(env.action_space.sample())[0].items()})
    return find_goal_indices({key: np.array([sample[key] for sample in samples]) for key in GOAL_KEYS})


def probe_goal_radius(env: Env) -> float | None:
    """Return the distance at which a sparse `compute_reward` changes, or None for any other kind of reward."""
    if not env.has_wrapper_attr("compute_reward"):
        return None
    env.reset(seed=0)
    observation, *_, info = env.step(env.action_space.sample())
    goal = np.array(observation["desired_goal"], float)
    reward_at_goal = _compute_reward(env, goal, goal, info)

    def is_reached(distance: float) -> bool:
        return _compute_reward(env, goal + distance * np.eye(len(goal))[0], goal, info) == reward_at_goal

    low, high = RADIUS_RANGE
    if not is_reached(low) or is_reached(high):
        return None
    while high - low > low * 10 ** -(RADIUS_DIGITS + 1):
        middle = (low + high) / 2
        low, high = (middle, high) if is_reached(middle) else (low, middle)
    return float(f"{low:.{RADIUS_DIGITS}g}")


def _compute_reward(env: Env, achieved_goal: NDArray[Any], desired_goal: NDArray[Any], info: dict[str, Any]) -> float:
    """Call `compute_reward`, which may accept single goals, batches of goals (as HER passes them), or both."""
    compute_reward = env.get_wrapper_attr("compute_reward")
    with suppress(Exception):
        return float(np.asarray(compute_reward(achieved_goal, desired_goal, info)).item())
    try:
        return float(np.asarray(compute_reward(achieved_goal[None], desired_goal[None], np.array([info]))).item())
    except Exception as error:
        raise make_call_error(env, "compute_reward", error) from None


class FlatGoalObservation(gymnasium.ObservationWrapper[Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Flatten each dict observation, and expose its goal as `desired_goal`."""

    def __init__(self, env: Env, goal_indices: tuple[int, ...]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, goal_indices=goal_indices)
        gymnasium.ObservationWrapper.__init__(self, env)
        space: Any = env.observation_space
        if not is_goal_space(space):
            raise DiffplanError(f"expected observations with the keys {', '.join(sorted(GOAL_KEYS))}, got {space}")
        self._goal_indices = goal_indices
        low = flatten_observation({key: part.low for key, part in space.items()}, goal_indices)
        high = flatten_observation({key: part.high for key, part in space.items()}, goal_indices)
        self.observation_space = Box(low, high, dtype=low.dtype.type)
        self.desired_goal = np.zeros(len(goal_indices))

    def observation(self, observation: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        self.desired_goal = observation["desired_goal"]
        return flatten_observation(observation, self._goal_indices)


def _make_wrappers(task: Task) -> tuple[WrapperSpec, ...]:
    name = FlatGoalObservation.__name__
    return (WrapperSpec(name, f"{__name__}:{name}", {"goal_indices": task.goal_indices}),)


DICT_GOAL_FAMILY = TaskFamily("dict-goal", make_wrappers=_make_wrappers)
