"""Set a simulator to the state of an observation, so that a stored transition can be replayed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.envs.classic_control import Continuous_MountainCarEnv, PendulumEnv
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv
from numpy.typing import NDArray

from .registry import TASK_REGISTRY, Env

type RestoreFunction = Callable[[NDArray[np.float64]], None]

TRIAL_STEPS = 20
TRIAL_TOLERANCE = 1e-4
# Hopper and Walker2d clip observed velocities to this magnitude, which hides the true state.
VELOCITY_CLIP = 10
# Gymnasium's locomotion environments omit the horizontal position, one or two coordinates, from their observations.
MAX_HIDDEN_POSITIONS = 2


def make_restore_function(env: Env) -> RestoreFunction | None:
    """Return a function that sets the state of `env` from an observation, or None if that does not determine it."""
    simulator: Any = env.unwrapped
    if any(simulator.spec.id == spec.env_id for spec in TASK_REGISTRY.values()) and env.spec:
        restore: RestoreFunction | None = getattr(simulator, "restore", None)
        if not env.spec.additional_wrappers:
            return restore
    else:
        restore = _make_gymnasium_restore_function(simulator)
    return restore if restore and _can_replay_transitions(env, restore) else None


def _make_gymnasium_restore_function(simulator: Any) -> RestoreFunction | None:
    """Support only Gymnasium's own classes. Another class may have hidden state that a short trial does not reveal."""
    if not type(simulator).__module__.startswith("gymnasium.envs."):
        return None
    if isinstance(simulator, PendulumEnv):  # observes (cos θ, sin θ, angular velocity)
        return lambda values: setattr(simulator, "state", np.array([np.arctan2(values[1], values[0]), values[2]]))
    if isinstance(simulator, Continuous_MountainCarEnv):
        return lambda values: setattr(simulator, "state", values)
    if isinstance(simulator, MujocoEnv):
        position_dim = simulator.model.nq
        hidden_dim = position_dim + simulator.model.nv - int(np.prod(simulator.observation_space.shape or ()))
        if 0 <= hidden_dim <= MAX_HIDDEN_POSITIONS:
            padding = np.zeros(hidden_dim)
            return lambda values: simulator.set_state(*np.split(np.append(padding, values), [position_dim]))
    return None


def _can_replay_transitions(env: Env, restore: RestoreFunction) -> bool:
    if env.observation_space.shape != env.unwrapped.observation_space.shape:
        return False
    env.action_space.seed(0)
    observation, transitions = np.array(env.reset(seed=0)[0], float), []
    for _ in range(TRIAL_STEPS):
        action = env.action_space.sample()
        next_observation, _, terminated, truncated, _ = env.step(action.copy())
        transitions.append((observation, action, np.array(next_observation, float)))
        observation = np.array(env.reset()[0] if terminated or truncated else next_observation, float)
    for observation, action, expected in reversed(transitions):
        if VELOCITY_CLIP not in np.abs(observation):
            restore(observation)
            if not np.allclose(env.step(action)[0], expected, atol=TRIAL_TOLERANCE):
                return False
    return True
