"""The base class of the MuJoCo mazes: starts, goals and state restoration."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.validation import check_boolean
from .goals import parse_coordinates
from .maze import Cell, Maze
from .registry import TASK_REGISTRY

Array = NDArray[np.float64]


class MazeEnv(gymnasium.Env[Array, Any], gymnasium.utils.EzPickle):
    """An agent in a maze. A subclass builds the model, samples initial states and implements `step`.

    `reset` takes the options `start` and `goal`, each an (x, y), and returns the goal in `info["goal"]`.

    Args:
        maze: The name of a built-in maze task.
        any_goal: Whether each episode samples its goal from all free cells.
        goal: The (x, y) of the goal of all episodes, instead of the task's own.
    """

    reset_options: tuple[str, ...] = ("start", "goal")

    def __init__(self, maze: str, any_goal: bool = False, goal: ArrayLike | None = None) -> None:
        import mujoco  # deferred, because importing `diffplan.envs` imports this module

        gymnasium.utils.EzPickle.__init__(self, maze, any_goal, goal)
        spec = TASK_REGISTRY[maze]
        assert spec.maze is not None
        self.task_name = maze
        self.maze: Maze = spec.maze
        self._any_goal = check_boolean("any_goal", any_goal)
        self._fixed_goal = None if goal is None else self._parse_position("goal", goal)
        if any_goal and goal is not None:
            raise DiffplanError(f"any_goal and goal are mutually exclusive, got any_goal=True and goal={goal!r}")
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (spec.observation_dim,), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (spec.action_dim,), np.float32)
        self.desired_goal: Array = np.zeros(2) if self._fixed_goal is None else self._fixed_goal.copy()
        self.model = self.build_model()
        self.data = mujoco.MjData(self.model)
        self._step_physics, self._reset_physics = mujoco.mj_step, mujoco.mj_resetData
        # Each attribute access on MjData builds a new array view, which is a measurable part of a step.
        self._positions, self._velocities, self._controls = self.data.qpos, self.data.qvel, self.data.ctrl

    def build_model(self) -> Any:
        """Return the `mujoco.MjModel`, which instances may share."""
        raise NotImplementedError

    def sample_episode(self, seed: int | None, options: dict[str, Any]) -> tuple[Array, Array]:
        """Return the initial observation and the goal under the task's evaluation protocol."""
        raise NotImplementedError

    def sample_goal(self) -> Array:
        """Return a goal in a random free cell."""
        return self.sample_position(self.sample_free_cell())

    def sample_position(self, cell: Cell) -> Array:
        """Return a random goal in `cell`. Required unless a subclass overrides `sample_goal`."""
        raise NotImplementedError

    def sample_free_cell(self) -> Cell:
        """Return a uniformly random free cell."""
        return self.maze.free_cells[self.np_random.integers(len(self.maze.free_cells))]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        options = options or {}
        for name in options.keys() - self.reset_options:
            raise make_unknown_name_error("reset option", str(name), self.reset_options)
        observation, goal = self.sample_episode(seed, options)
        if "start" in options:
            observation[:2] = self._parse_position("start", options["start"])
        if "goal" in options:
            goal = self._parse_position("goal", options["goal"])
        elif self._any_goal:
            goal = self.sample_goal()
        elif self._fixed_goal is not None:
            goal = self._fixed_goal.copy()
        self.desired_goal = goal
        self._reset_physics(self.model, self.data)
        self.restore(observation)
        return observation, {"goal": goal.copy()}

    def restore(self, observation: Array) -> None:
        """Set the simulator to the state of `observation`, which is `qpos` followed by `qvel`."""
        position_dim = len(self._positions)
        self._positions[:], self._velocities[:] = observation[:position_dim], observation[position_dim:]

    def _parse_position(self, name: str, value: ArrayLike) -> Array:
        position = parse_coordinates(name, value, 2)
        self.maze.check_position(name, position)
        return position
