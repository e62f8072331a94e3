"""D4RL's AntMaze (Fu et al. 2020, arXiv:2004.07219): an ant observed as `qpos`, with x and y first, and `qvel`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ..utils.provenance import Task
from .maze import LARGE_LAYOUT, MEDIUM_LAYOUT, Cell, Maze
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

OBSERVATION_DIM = 29
ACTION_DIM = 8
CELL_SIZE = 4.0
TORSO_RADIUS = 0.25
GOAL_RADIUS = 0.5
SUBSTEP_COUNT = 5
START_NOISE = 0.1  # half the range of an initial `qpos`, and the standard deviation of an initial `qvel`

DIRECTION_LENGTH = 10.0  # the policy observes the direction to its waypoint as a vector of this length
ACTION_NOISE = 0.2  # standard deviation
MAX_BATCH_SIZE = 16  # episodes that share a policy call
# The goal cells of the episodes in the datasets.
DATASET_GOAL_CELLS: dict[str, list[Cell]] = {
    "antmaze-umaze": [(3, 1)],
    "antmaze-medium": [(2, 6), (5, 1), (6, 5)],
    "antmaze-large": [(1, 6), (3, 5), (3, 10), (5, 2), (7, 4), (7, 6), (7, 9)],
}


@cache
def _compile_model(maze: Maze) -> Any:
    """Return Gymnasium's ant with D4RL's parameters, in `maze`."""
    import mujoco
    from gymnasium.envs.mujoco.mujoco_env import expand_model_path

    from .physics import apply_legacy_capsule_inertia, compile_model

    root = ElementTree.fromstring(Path(expand_model_path("ant.xml")).read_text())
    walls = maze.format_walls(half_height=1, center_height=1, attributes='conaffinity="1"')
    next(root.iter("worldbody")).extend(ElementTree.fromstring(f"<walls>{walls}</walls>"))
    model = compile_model(ElementTree.tostring(root, encoding="unicode"))
    model.opt.timestep = 0.02
    model.actuator_gear[:, 0] = 30
    model.geom_solimp[:, :3] = 0.8, 0.8, 0.01
    # D4RL's MuJoCo used the larger of two geoms' margins, and today's adds them.
    model.geom_margin[model.geom_bodyid == 0] = 0
    apply_legacy_capsule_inertia(model, density=5.0)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


class AntMazeEnv(MazeEnv):
    """An episode starts at the origin, and terminates with reward 1 at the goal. A fall does not terminate it."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        from .physics import LegacyRungeKutta

        super().__init__(*arguments, **keywords)
        self._integrator = LegacyRungeKutta(self.model, self.data)

    def build_model(self) -> Any:
        return _compile_model(self.maze)

    def sample_episode(self, seed: int | None, options: dict[str, Any]) -> tuple[Array, Array]:
        positions = self.model.qpos0 + self.np_random.uniform(-START_NOISE, START_NOISE, self.model.nq)
        positions[3:7] /= np.linalg.norm(positions[3:7])  # the torso's quaternion
        observation = np.append(positions, self.np_random.normal(0, START_NOISE, self.model.nv))
        return observation, self.sample_position(self.maze.goal_cell)

    def sample_position(self, cell: Cell) -> Array:
        return self.np_random.uniform(0, 1, 2) + self.np_random.uniform(0, 0.5, 2) + self.maze.get_center(cell)

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._controls[:] = action
        self._integrator.step(SUBSTEP_COUNT)
        success = math.dist(self._positions[:2].tolist(), self.desired_goal.tolist()) <= GOAL_RADIUS
        return np.concatenate([self._positions, self._velocities]), float(success), success, False, {"success": success}


def _sample_waypoint(env: AntMazeEnv, position: Sequence[float], goal_cell: Cell, goal: Array) -> Array:
    """Return a point in the next cell on a shortest path, or `goal` if that cell is `goal_cell`."""
    # D4RL's rule, under which the ant enters a cell to the right or below only at its center.
    column, row = (int(1 + max(coordinate, 0) / CELL_SIZE) for coordinate in position)
    cell = env.maze.get_next_cell((row, column), goal_cell)
    return goal if cell == goal_cell else env.np_random.random(2) + env.maze.get_center(cell)


def _generate_batch(
    task_name: str, has_random_starts: bool, policy: StochasticPolicy, shape: tuple[int, int], first_seed: int
) -> tuple[int, TransitionChunk]:
    """Return `first_seed` and episodes in which `policy` follows waypoints. `shape` is their count and length."""
    envs, episode_length = [AntMazeEnv(task_name) for _ in range(shape[0])], shape[1]
    maze, generator = envs[0].maze, np.random.default_rng([first_seed, 1])
    goal_choices = DATASET_GOAL_CELLS[task_name]
    start_choices = [cell for cell in maze.free_cells if cell not in goal_choices]
    observations = np.empty((len(envs), episode_length + 1, OBSERVATION_DIM))
    actions, rewards = np.empty((*shape, ACTION_DIM), np.float32), np.empty(shape)
    goals = []
    for index, env in enumerate(envs):
        start = generator.random(2) + maze.get_center(start_choices[generator.integers(len(start_choices))])
        options = {"start": start} if has_random_starts else None
        observations[index, 0] = env.reset(seed=first_seed + index, options=options)[0]
        goal_cell = goal_choices[generator.integers(len(goal_choices))]
        goals.append((goal_cell, env.sample_position(goal_cell)))
    for step in range(episode_length):
        positions = observations[:, step, :2]
        waypoints = [
            _sample_waypoint(env, position, *goal)
            for env, position, goal in zip(envs, positions.tolist(), goals, strict=True)
        ]
        directions = np.array(waypoints) - positions
        directions *= DIRECTION_LENGTH / (np.linalg.norm(directions, axis=1, keepdims=True) + 1e-6)
        policy_noise, action_noise = generator.standard_normal((2, len(envs), ACTION_DIM), np.float32)
        inputs = np.hstack([observations[:, step, 2:], directions], dtype=np.float32)
        actions[:, step] = np.clip(policy(inputs, policy_noise) + ACTION_NOISE * action_noise, -1, 1)
        for index, env in enumerate(envs):
            observations[index, step + 1], rewards[index, step], *_ = env.step(actions[index, step])
    timeouts = np.tile(np.arange(episode_length) == episode_length - 1, len(envs))
    return first_seed, make_chunk(
        np.concatenate(observations[:, :-1]), np.concatenate(actions), rewards.ravel(), timeouts
    )


def _generate_chunks(
    task_name: str,
    has_random_starts: bool,
    seed: int,
    transition_count: int,
    policy: StochasticPolicy | None,
    workers: int | None = 1,
) -> Iterator[TransitionChunk]:
    """Yield batches in the order of their seeds, for any number of `workers`. Rewards are for the evaluation goal."""
    from ..utils.pools import LocalPool

    assert policy is not None
    episode_length = (TASK_REGISTRY[task_name].task.time_limit or 0) + 1
    batch_size = min(MAX_BATCH_SIZE, math.ceil(transition_count / episode_length))
    generate_batch = partial(_generate_batch, task_name, has_random_starts, policy, (batch_size, episode_length))
    pool, first_seeds = LocalPool(workers), itertools.count(seed, batch_size)
    while True:
        chunks = dict(pool.map(generate_batch, itertools.islice(first_seeds, pool.workers)))
        yield from (chunks[first_seed] for first_seed in sorted(chunks))


ANTMAZE_FAMILY = TaskFamily("antmaze", data_layout="truncated")

for _title, _layout, _time_limit, _has_random_starts in [
    ("UMaze", "##### #...# ###.# #G..# #####", 700, {"": False, "-diverse": True}),
    ("Medium", MEDIUM_LAYOUT, 1000, {"-play": True, "-diverse": True}),
    ("Large", LARGE_LAYOUT, 1000, {"-play": True, "-diverse": True}),
]:
    _name = f"antmaze-{_title.lower()}"
    register_task(
        TaskSpec(
            Task(
                name=_name,
                physics="d4rl",
                time_limit=_time_limit,
                reference_returns=(0, 1),
                goal_indices=(0, 1),
                goal_radius=GOAL_RADIUS,
            ),
            ANTMAZE_FAMILY,
            env_id=f"diffplan/AntMaze-{_title}-v0",
            entry_point=f"{__name__}:AntMazeEnv",
            observation_dim=OBSERVATION_DIM,
            action_dim=ACTION_DIM,
            arguments={"maze": _name},
            maze=Maze(_layout, CELL_SIZE, -CELL_SIZE, row_axis=1, agent_radius=TORSO_RADIUS, steps_per_second=10),
        )
    )
    for _suffix, _is_random in _has_random_starts.items():
        _generate = partial(_generate_chunks, _name, _is_random)
        register_generator(
            DatasetGenerator(_name + _suffix, _name, _generate, 1_000_000, "stand-in", (OBSERVATION_DIM, ACTION_DIM))
        )
