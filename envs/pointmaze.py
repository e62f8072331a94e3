"""OGBench's point mazes (Park et al., arXiv:2410.20092): a point that each action displaces, observed as (x, y)."""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from ..utils.provenance import Task
from ..utils.validation import check_integer
from .maze import LARGE_LAYOUT, MEDIUM_LAYOUT, Cell, Maze, compute_distances
from .maze_env import Array, MazeEnv
from .registry import (
    DatasetGenerator,
    StochasticPolicy,
    TaskFamily,
    TaskSpec,
    TransitionChunk,
    make_chunk,
    register_generator,
    register_task,
)

CELL_SIZE = 4.0
POINT_RADIUS = 0.7
GOAL_RADIUS = 1.0
ACTION_SCALE = 0.2
SUBSTEP_COUNT = 5
POSITION_NOISE = 1.0  # half the range of a start or a goal, around the center of its cell
ACTION_NOISE = 0.5  # the standard deviation of the scripted policy's noise
STITCH_DISTANCE = 4  # cells between the start and the goal of a `stitch` episode

GIANT_LAYOUT = (
    "################ #.#......##....# #.#.##.#.#..##.# #...#..#...#...# #.###.######.#.# #...#...#....#.# "
    "###.#.#..#.#.### #...#..#...#...# #.#.#.######.#.# #.###...#...##.# #.....#...#....# ################"
)
# The start cell and the goal cell of each evaluation task.
EVALUATION_TASKS: dict[str, list[tuple[Cell, Cell]]] = {
    "pointmaze-medium": [((1, 1), (6, 6)), ((6, 1), (1, 6)), ((5, 3), (4, 2)), ((6, 5), (6, 1)), ((2, 6), (1, 1))],
    "pointmaze-large": [((1, 1), (7, 10)), ((5, 4), (7, 1)), ((7, 4), (1, 10)), ((3, 8), (5, 4)), ((1, 1), (5, 4))],
    "pointmaze-giant": [((1, 1), (10, 14)), ((1, 14), (10, 1)), ((8, 14), (1, 1)), ((8, 3), (5, 12)), ((5, 9), (3, 8))],
}


@cache
def _compile_model(maze: Maze) -> Any:
    from .physics import compile_model

    return compile_model(f"""
        <mujoco>
          <option timestep="0.02" integrator="RK4"/>
          <default><geom conaffinity="0" friction="1 0.5 0.5" density="100"/></default>
          <worldbody>
            <geom type="plane" size="0 0 1" conaffinity="1"/>
            {maze.format_walls(half_height=1, center_height=1, attributes='conaffinity="1"')}
            <body>
              <geom type="sphere" size="{POINT_RADIUS}" pos="0 0 {POINT_RADIUS}"/>
              <joint type="slide" axis="1 0 0"/>
              <joint type="slide" axis="0 1 0"/>
            </body>
          </worldbody>
        </mujoco>""")


class PointMazeEnv(MazeEnv):
    """An episode terminates with reward 1 within `GOAL_RADIUS` of the goal.

    The evaluation task is `seed % 5 + 1`, so any five consecutive seeds cover all tasks. The reset option `task_id`,
    from 1 to 5, overrides that.
    """

    reset_options = (*MazeEnv.reset_options, "task_id")

    def build_model(self) -> Any:
        return _compile_model(self.maze)

    def sample_episode(self, seed: int | None, options: dict[str, Any]) -> tuple[Array, Array]:
        tasks = EVALUATION_TASKS[self.task_name]
        index = int(self.np_random.integers(len(tasks))) if seed is None else seed % len(tasks)
        start, goal = tasks[check_integer("task_id", options.get("task_id", index + 1), 1, len(tasks)) - 1]
        return self.sample_position(start), self.sample_position(goal)

    def sample_position(self, cell: Cell) -> Array:
        return self.np_random.uniform(-POSITION_NOISE, POSITION_NOISE, 2) + self.maze.get_center(cell)

    def restore(self, observation: Array) -> None:
        self._positions[:] = observation

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        x, y = self._positions.tolist()
        x += ACTION_SCALE * min(max(float(action[0]), -1), 1)
        y += ACTION_SCALE * min(max(float(action[1]), -1), 1)
        self._positions[:] = x, y
        # The point starts each step at rest, so the simulation moves it only if it overlaps a wall.
        if self.maze.is_near_wall(x, y, POINT_RADIUS):
            self._velocities[:] = 0
            self._step_physics(self.model, self.data, SUBSTEP_COUNT)
        success = math.dist(self._positions.tolist(), self.desired_goal.tolist()) <= GOAL_RADIUS
        return self._positions.copy(), float(success), success, False, {"success": success}


def find_navigation_goals(maze: Maze) -> list[Cell]:
    """Return the free cells that are not part of a straight corridor."""
    corridors = ([False, False, True, True], [True, True, False, False])
    return [
        (row, column)
        for row, column in maze.free_cells
        if maze.walls[[row - 1, row + 1, row, row], [column, column, column - 1, column + 1]].tolist() not in corridors
    ]


def _generate_chunks(
    task_name: str,
    kind: str,
    episode_length: int,
    seed: int,
    transition_count: int,
    policy: StochasticPolicy | None,
    workers: int | None = 1,
) -> Iterator[TransitionChunk]:
    """Yield episodes of the scripted policy, which heads for the center of the next cell on a shortest path.

    A `stitch` episode has one goal, `STITCH_DISTANCE` cells from its start. A `navigate` episode gets a new goal at
    each success. Rewards are for these goals; OGBench's files have none.
    """
    env = PointMazeEnv(task_name)
    env.reset(seed=seed)
    maze, generator = env.maze, env.np_random
    goal_cells = find_navigation_goals(maze)

    def set_random_goal() -> Cell:
        cell = goal_cells[generator.integers(len(goal_cells))]
        env.desired_goal = env.sample_position(cell)
        return cell

    while True:
        start_cell = env.sample_free_cell()
        if kind == "stitch":
            distances = compute_distances(maze, start_cell)
            goal_cells = [cell for cell in distances if distances[cell] == STITCH_DISTANCE] or [start_cell]
        position = env.reset(options={"start": env.sample_position(start_cell)})[0].tolist()
        goal_cell, transitions = set_random_goal(), []
        for x_noise, y_noise in generator.normal(0, ACTION_NOISE, (episode_length, 2)).tolist():
            x, y = maze.get_center(maze.get_next_cell(maze.get_cell(position), goal_cell))
            distance = math.dist((x, y), position) + 1e-6
            action = (x - position[0]) / distance + x_noise, (y - position[1]) / distance + y_noise
            observation, reward, success, *_ = env.step(action)  # clips the action
            transitions.append((position, action, reward))
            position = observation.tolist()
            if success and kind == "navigate":
                goal_cell = set_random_goal()
        observations, actions, rewards = zip(*transitions, strict=True)
        yield make_chunk(observations, np.clip(actions, -1, 1), rewards, np.arange(episode_length)[::-1] == 0)


POINTMAZE_FAMILY = TaskFamily("pointmaze", data_layout="truncated")

for _title, _layout, _navigate_shape in [
    ("Medium", MEDIUM_LAYOUT, (1000, 1001)),
    ("Large", LARGE_LAYOUT, (1000, 1001)),
    ("Giant", GIANT_LAYOUT, (500, 2001)),
]:
    _name = f"pointmaze-{_title.lower()}"
    register_task(
        TaskSpec(
            Task(name=_name, time_limit=1000, reference_returns=(0, 1), goal_indices=(0, 1), goal_radius=GOAL_RADIUS),
            POINTMAZE_FAMILY,
            env_id=f"diffplan/PointMaze-{_title}-v0",
            entry_point=f"{__name__}:PointMazeEnv",
            observation_dim=2,
            action_dim=2,
            arguments={"maze": _name},
            maze=Maze(_layout, CELL_SIZE, -CELL_SIZE, row_axis=1, agent_radius=POINT_RADIUS, steps_per_second=10),
        )
    )
    for _kind, (_episode_count, _episode_length) in {"stitch": (5000, 201), "navigate": _navigate_shape}.items():
        _generate = partial(_generate_chunks, _name, _kind, _episode_length)
        register_generator(DatasetGenerator(f"{_name}-{_kind}", _name, _generate, _episode_count * _episode_length))
