"""D4RL's Maze2D (Fu et al. 2020, arXiv:2004.07219): a ball on two sliding joints, observed as (x, y, vx, vy).

In observations, cell (row, column) has its waypoint at (x, y) = (row, column), and its center at `CELL_OFFSET` from
there, because D4RL's ball does not start at the origin of its world.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from ..utils.provenance import Task
from .maze import LARGE_LAYOUT, MEDIUM_LAYOUT, Maze
from .maze_env import Array, MazeEnv
from .registry import (
    TASK_REGISTRY,
    DatasetGenerator,
    StochasticPolicy,
    TaskFamily,
    TaskSpec,
    TransitionChunk,
    make_chunk,
    register_generator,
    register_task,
)

CELL_OFFSET = -0.2
BALL_RADIUS = 0.1
GOAL_RADIUS = 0.5
MAX_SPEED = 5.0  # on each axis, applied before a step
START_NOISE = 0.1  # half the range of a start position, and the standard deviation of a start velocity

# D4RL's scripted policy is a PD controller: action = POSITION_GAIN * (waypoint - position) - velocity.
POSITION_GAIN = 10.0
WAYPOINT_RADIUS = 0.1
WAYPOINT_NOISE = 0.2
ACTION_NOISE = 0.5  # standard deviation
MAX_CHUNK_SIZE = 10_000

# Among shortest paths, the official files prefer a move along y.
DIRECTIONS = ((0, -1), (0, 1), (-1, 0), (1, 0))


@cache
def _compile_model(maze: Maze) -> Any:
    from .physics import compile_model

    # D4RL gives every geom a margin of 0.002. Its MuJoCo used the larger of two margins, and today's adds them.
    model = compile_model(f"""
        <mujoco>
          <option timestep="0.01" gravity="0 0 0" iterations="20" integrator="Euler"/>
          <default><geom condim="1"/><joint damping="1"/><motor gear="100" ctrlrange="-1 1"/></default>
          <worldbody>
            {maze.format_walls(half_height=0.2, center_height=0)}
            <body>
              <geom type="sphere" size="{BALL_RADIUS}" density="1000" margin="0.002"/>
              <joint name="x" type="slide" axis="1 0 0"/>
              <joint name="y" type="slide" axis="0 1 0"/>
            </body>
          </worldbody>
          <actuator><motor joint="x"/><motor joint="y"/></actuator>
        </mujoco>""")
    # A contact's softness is proportional to the body's inverse mass. D4RL's MuJoCo averaged that over three axes, of
    # which the ball can move along two. Today's uses 1 / mass for a body that has only sliding joints.
    model.body_invweight0[1, 0] = 2 / 3 / model.body_mass[1]
    return model


class Maze2DEnv(MazeEnv):
    """A step earns 1 if it ends within `GOAL_RADIUS` of the goal. Episodes never terminate."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self._fixed_goal is None:
            self.desired_goal = np.array(self.maze.goal_cell, float)

    def build_model(self) -> Any:
        return _compile_model(self.maze)

    def sample_episode(self, seed: int | None, options: dict[str, Any]) -> tuple[Array, Array]:
        observation = np.append(self.sample_goal(), self.np_random.normal(0, START_NOISE, 2))
        return observation, np.array(self.maze.goal_cell, float)

    def sample_goal(self) -> Array:
        return self.np_random.uniform(-START_NOISE, START_NOISE, 2) + self.sample_free_cell()

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        for axis, speed in enumerate(self._velocities.tolist()):
            if abs(speed) > MAX_SPEED:
                self._velocities[axis] = math.copysign(MAX_SPEED, speed)
        self._controls[:] = action
        self._step_physics(self.model, self.data)
        position = self._positions.tolist()
        success = math.dist(position, self.desired_goal.tolist()) <= GOAL_RADIUS
        return np.array(position + self._velocities.tolist()), float(success), False, False, {"success": success}


def iterate_transitions(
    task_name: str, seed: int, action_noise: float = ACTION_NOISE
) -> Iterator[tuple[list[float], tuple[float, float], float, bool]]:
    """Yield observation, action, reward and whether the goal then changes, along one trajectory to random goals.

    Rewards are for the task's fixed goal, regardless of the scripted policy's goal.
    """
    env, time_limit = Maze2DEnv(task_name), TASK_REGISTRY[task_name].task.time_limit
    generator, maze = np.random.default_rng([seed, 1]), env.maze
    noise_blocks = (generator.normal(0, action_noise, (MAX_CHUNK_SIZE, 2)).tolist() for _ in itertools.count())
    noise = itertools.chain.from_iterable(noise_blocks)
    observation = env.reset(seed=seed)[0].tolist()
    while True:
        goal = maze.free_cells[generator.integers(len(maze.free_cells))]
        path = np.array(maze.find_shortest_path(maze.get_cell(observation), goal), float)
        path[:-1] -= generator.uniform(0, WAYPOINT_NOISE, path[:-1].shape)
        waypoints, step, is_done = deque(path.tolist()), 0, False
        while not is_done:
            (x, y, x_velocity, y_velocity), (x_noise, y_noise) = observation, next(noise)
            x_error, y_error = waypoints[0][0] - x, waypoints[0][1] - y
            action = (
                _clip_action(_clip_action(POSITION_GAIN * x_error - x_velocity) + x_noise),
                _clip_action(_clip_action(POSITION_GAIN * y_error - y_velocity) + y_noise),
            )
            if math.hypot(x_error, y_error) < WAYPOINT_RADIUS:
                waypoints.popleft()
            is_done = not waypoints or step == time_limit
            next_observation, reward, *_ = env.step(action)
            yield observation, action, reward, is_done
            observation, step = next_observation.tolist(), step + 1


def _clip_action(value: float) -> float:
    return -1.0 if value < -1 else 1.0 if value > 1 else value


def _generate_chunks(
    task_name: str, seed: int, transition_count: int, policy: StochasticPolicy | None, workers: int | None = 1
) -> Iterator[TransitionChunk]:
    """As in D4RL's files, `timeouts` marks each change of goal, and the trajectory continues through it."""
    chunk_size = min(transition_count, MAX_CHUNK_SIZE)
    for batch in itertools.batched(iterate_transitions(task_name, seed), chunk_size, strict=True):
        yield make_chunk(*zip(*batch, strict=True))


MAZE2D_FAMILY = TaskFamily("maze2d", data_layout="continuous")

for _title, _layout, _time_limit, _reference_returns in [
    ("UMaze", "##### #G..# ###.# #...# #####", 300, (23.85, 161.86)),
    ("Medium", MEDIUM_LAYOUT, 600, (13.13, 277.39)),
    ("Large", LARGE_LAYOUT, 800, (6.7, 273.99)),
]:
    _name = f"maze2d-{_title.lower()}"
    register_task(
        TaskSpec(
            Task(
                name=_name,
                physics="d4rl",
                time_limit=_time_limit,
                reference_returns=_reference_returns,
                goal_indices=(0, 1),
                goal_radius=GOAL_RADIUS,
            ),
            MAZE2D_FAMILY,
            env_id=f"diffplan/Maze2D-{_title}-v0",
            entry_point=f"{__name__}:Maze2DEnv",
            observation_dim=4,
            action_dim=2,
            arguments={"maze": _name},
            maze=Maze(_layout, 1.0, CELL_OFFSET, 0, BALL_RADIUS, steps_per_second=100, directions=DIRECTIONS),
        )
    )
    register_generator(DatasetGenerator(_name, _name, partial(_generate_chunks, _name), 1_000_000))
