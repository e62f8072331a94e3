"""Two vehicles on a plane. Their dynamics take numpy arrays or torch tensors, so they can be differentiated."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from ..utils.provenance import Task
from .registry import TaskFamily, TaskSpec, register_task

Array = NDArray[np.float64]

STEP_SECONDS = 0.1
ARENA_HALF_WIDTH = 8.0
HORIZON = 64
TIME_LIMIT = 96
CIRCLE_RADIUS = 2.0
VEHICLE_FAMILY = TaskFamily("vehicles")


def _step_unicycle(state: Any, action: Any, library: ModuleType) -> Any:
    """Advance (x, y, cos θ, sin θ) by one Euler step, under the action (speed, turn rate)."""
    x, y, cos, sin = (state[..., index] for index in range(4))
    distance, turn = STEP_SECONDS * action[..., 0], STEP_SECONDS * action[..., 1]
    turn_cos, turn_sin = library.cos(turn), library.sin(turn)
    heading = [cos * turn_cos - sin * turn_sin, sin * turn_cos + cos * turn_sin]
    return library.stack([x + distance * cos, y + distance * sin, *heading], -1)


def _step_double_integrator(state: Any, action: Any, library: ModuleType) -> Any:
    """Advance (x, y, vx, vy) by one Euler step, under the action (ax, ay)."""
    return state + STEP_SECONDS * library.concatenate([state[..., 2:], action], -1)


@dataclass(frozen=True)
class Vehicle:
    """The dynamics, action bounds and data distribution of a vehicle."""

    env_id: str
    dynamics: Callable[[Any, Any, ModuleType], Any]
    action_low: tuple[float, float]
    action_high: tuple[float, float]
    start_speeds: tuple[float, float]  # the range of the norm of state[2:]
    action_bias: float  # the largest offset of an episode's mean action, as a fraction of the action range

    def simulate(self, starts: Any, actions: Any, library: ModuleType = np) -> Any:
        """Return the state before each action, shape (batch_size, step_count, 4). `library` is numpy or torch."""
        states = [starts]
        for step in range(actions.shape[1] - 1):
            states.append(self.dynamics(states[-1], actions[:, step], library))
        return library.stack(states, 1)

    def sample_starts(self, count: int, generator: np.random.Generator) -> Array:
        """Return initial states in the central half of the arena, shape (count, 4)."""
        angles, speeds = generator.uniform(0, 2 * np.pi, count), generator.uniform(*self.start_speeds, count)
        positions = generator.uniform(-ARENA_HALF_WIDTH / 2, ARENA_HALF_WIDTH / 2, (count, 2))
        return np.column_stack([positions, speeds * np.cos(angles), speeds * np.sin(angles)])

    def sample_episodes(self, count: int, episode_length: int, seed: int) -> tuple[Array, Array]:
        """Return the states and actions of `count` episodes that stay in the arena, under AR(1) random actions."""
        generator = np.random.default_rng(seed)
        low, high = np.array(self.action_low), np.array(self.action_high)
        states, actions = np.empty((0, episode_length, 4)), np.empty((0, episode_length, 2))
        while len(states) < count:
            noise = generator.standard_normal((count, episode_length, 2))
            for step in range(1, episode_length):
                noise[:, step] = 0.9 * noise[:, step - 1] + np.sqrt(1 - 0.9**2) * noise[:, step]
            bias = generator.uniform(-self.action_bias, self.action_bias, (count, 1, 2))
            new_actions = low + (high - low) * (0.5 + bias + 0.25 * noise).clip(0, 1)
            new_states = self.simulate(self.sample_starts(count, generator), new_actions)
            is_inside = np.abs(new_states[..., :2]).max(axis=(1, 2)) <= ARENA_HALF_WIDTH
            states = np.concatenate([states, new_states[is_inside]])
            actions = np.concatenate([actions, new_actions[is_inside]])
        return states[:count], actions[:count]

    def generate_dataset(
        self, episode_count: int = 6000, episode_length: int = TIME_LIMIT, seed: int = 0
    ) -> dict[str, NDArray[Any]]:
        """Return episodes of random actions under D4RL's keys."""
        states, actions = self.sample_episodes(episode_count, episode_length, seed)
        is_last = np.tile(np.arange(episode_length) == episode_length - 1, episode_count)
        zeros = np.zeros(len(is_last))
        arrays = {"observations": states.reshape(-1, 4), "actions": actions.reshape(-1, 2)}
        return arrays | {"rewards": zeros, "terminals": zeros, "timeouts": is_last}


VEHICLES = {
    "double-integrator": Vehicle(
        "diffplan/DoubleIntegrator-v0", _step_double_integrator, (-3, -3), (3, 3), (0, 2), 0.0
    ),
    "unicycle": Vehicle("diffplan/Unicycle-v0", _step_unicycle, (0, -1.5), (2, 1.5), (1, 1), 0.5),
}
for _name, _vehicle in VEHICLES.items():
    register_task(
        TaskSpec(
            Task(name=_vehicle.env_id, time_limit=TIME_LIMIT),
            VEHICLE_FAMILY,
            env_id=_vehicle.env_id,
            entry_point="diffplan.envs.vehicles:VehicleEnv",
            arguments={"vehicle": _name},
            observation_dim=4,
            action_dim=2,
        )
    )


def make_circle_reference() -> tuple[Array, Array]:
    """Return an initial state that is valid for both vehicles, and `HORIZON` positions along one circle."""
    angles = 2 * np.pi * np.arange(HORIZON) / HORIZON
    return np.array([CIRCLE_RADIUS, 0, 0, 1.0]), CIRCLE_RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])


class VehicleEnv(gymnasium.Env[Array, Array]):
    """A vehicle whose reward is always 0. An objective specifies its task at planning time."""

    def __init__(self, vehicle: str) -> None:
        self._vehicle = VEHICLES[vehicle]
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = gymnasium.spaces.Box(
            np.array(self._vehicle.action_low), np.array(self._vehicle.action_high), dtype=np.float64
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._state: Array = self._vehicle.sample_starts(1, self.np_random)[0]
        return self._state, {}

    def restore(self, observation: Array) -> None:
        """Set the state to `observation`."""
        self._state = observation

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._state = self._vehicle.dynamics(
            self._state, np.clip(action, self._vehicle.action_low, self._vehicle.action_high), np
        )
        return self._state, 0.0, False, False, {}
