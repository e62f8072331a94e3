import itertools

import gymnasium
import numpy as np
import pytest

from diffplan.envs.maze import compute_distances
from diffplan.envs.pointmaze import find_navigation_goals
from diffplan.envs.registry import GENERATORS
from diffplan.envs.rollout import run_episodes
from diffplan.envs.tasks import find_task, get_maze, make_env, make_env_spec

# Recorded from ogbench 1.2.2. For each evaluation task: the centers of the start and the goal, and the position after
# `make_circling_actions` from the center of the start.
OGBENCH_RECORDS = {
    "pointmaze-medium": [
        (0.0, 0.0, 20.0, 20.0, 5.34069373, 0.22124054),
        (0.0, 20.0, 20.0, 0.0, 5.33380555, 12.46170209),
        (8.0, 16.0, 4.0, 12.0, 5.24409808, 13.34286348),
        (16.0, 20.0, 0.0, 20.0, 18.43639771, 21.3196349),
        (20.0, 4.0, 0.0, 0.0, 13.66569061, 4.55036183),
    ],
    "pointmaze-large": [
        (0.0, 0.0, 36.0, 24.0, 2.22645277, -1.3138462),
        (12.0, 16.0, 0.0, 24.0, 13.33380556, 15.87953562),
        (12.0, 24.0, 36.0, 0.0, 13.26141181, 20.90767843),
        (28.0, 8.0, 12.0, 16.0, 33.84933909, 8.21295046),
        (0.0, 0.0, 12.0, 16.0, 1.08397945, 0.55036183),
    ],
    "pointmaze-giant": [
        (0.0, 0.0, 52.0, 36.0, 1.34071019, -0.10914279),
        (52.0, 0.0, 0.0, 36.0, 51.05479731, 7.86441112),
        (52.0, 28.0, 0.0, 0.0, 53.26141181, 28.34144564),
        (8.0, 28.0, 44.0, 16.0, 6.66614803, 28.99985331),
        (32.0, 16.0, 28.0, 8.0, 33.20627795, 16.86971575),
    ],
}


def make_circling_actions(task_index):
    angles = task_index + np.arange(150) / 25
    return np.column_stack([np.cos(angles), np.sin(angles)])


class ShortestPathPolicy:
    def __init__(self, maze):
        self.maze = maze

    def reset(self, seeds=None):
        pass

    def act(self, observation, goal=None, *, episodes=None):
        actions = []
        for position, target in zip(observation, goal, strict=True):
            cell = self.maze.get_next_cell(self.maze.get_cell(position), self.maze.get_cell(target))
            offset = (target if cell == self.maze.get_cell(position) else self.maze.get_center(cell)) - position
            actions.append(offset / np.linalg.norm(offset))
        return np.array(actions)


@pytest.mark.parametrize("name", OGBENCH_RECORDS)
def test_step_matches_recorded_ogbench_trajectories(name):
    env = make_env(find_task(name))
    for index, (start, _, expected) in enumerate(np.reshape(OGBENCH_RECORDS[name], (5, 3, 2))):
        env.reset(options={"start": start})
        actions = make_circling_actions(index)
        position = [env.step(action)[0] for action in actions][-1]
        np.testing.assert_allclose(position, expected, atol=1e-6)
        assert np.abs(position - start - 0.2 * actions.sum(axis=0)).max() > 0.1  # a wall was hit


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OGBENCH_RECORDS)
def test_step_matches_installed_ogbench(name):
    pytest.importorskip("ogbench")
    env, reference = make_env(find_task(name)), gymnasium.make(f"{name}-v0")
    np.testing.assert_array_equal(env.unwrapped.maze.walls, reference.unwrapped.maze_map)
    generator = np.random.default_rng(0)
    for task_id in range(1, 6):
        start, info = reference.reset(options={"task_id": task_id})
        env.reset(options={"start": start, "goal": info["goal"]})
        for action in np.repeat(generator.uniform(-1, 1, (25, 2)), 40, axis=0):
            actual, expected = env.step(action), reference.step(action)
            np.testing.assert_allclose(actual[0], expected[0], atol=1e-6)
            assert actual[1:4] == expected[1:4]


@pytest.mark.parametrize("name", OGBENCH_RECORDS)
def test_seed_selects_evaluation_task(name):
    env, offsets = make_env(find_task(name)), []
    for seed in range(100):
        start, info = env.reset(seed=seed)
        offsets.append(np.append(start, info["goal"]) - OGBENCH_RECORDS[name][seed % 5][:4])
    assert 0.9 < np.abs(offsets).max(axis=0).min() <= np.abs(offsets).max() <= 1
    assert np.abs(env.reset(seed=0, options={"task_id": 3})[0] - OGBENCH_RECORDS[name][2][:2]).max() <= 1


def test_score_is_success_percentage():
    task = find_task("pointmaze-giant")
    episodes = run_episodes(make_env_spec(task), ShortestPathPolicy(get_maze(task)), range(5))
    assert [(task.normalize_returns(episode.rewards.sum()), episode.success) for episode in episodes] == [
        (100, True)
    ] * 5
    assert all(250 < len(episode.rewards) < 550 for episode in episodes)


def test_step_clips_actions():
    env = make_env(find_task("pointmaze-medium"))
    env.reset(options={"start": (0, 0)})
    assert env.step(np.array([50, -50]))[0].tolist() == [0.2, -0.2]


def test_navigation_goals_exclude_straight_corridors():
    assert find_navigation_goals(get_maze(find_task("maze2d-umaze"))) == [(1, 1), (1, 3), (3, 1), (3, 3)]


@pytest.mark.parametrize(
    ("name", "episode_length", "episode_count"),
    [("giant-stitch", 201, 5000), ("medium-navigate", 1001, 1000), ("giant-navigate", 2001, 500)],
)
def test_generated_episodes_have_ogbench_size_and_replay(name, episode_length, episode_count):
    generator = GENERATORS[f"pointmaze-{name}"]
    assert generator.transition_count == episode_count * episode_length
    chunk, env = next(generator.generate(0, 1, None)), make_env(find_task(generator.task_name)).unwrapped
    np.testing.assert_equal(next(generator.generate(0, 1, None)), chunk)
    assert np.flatnonzero(chunk["timeouts"]).tolist() == [episode_length - 1]
    assert np.abs(chunk["actions"]).max() == 1
    for (observation, expected), action in zip(
        itertools.pairwise(chunk["observations"]), chunk["actions"], strict=False
    ):
        env.restore(observation)
        np.testing.assert_allclose(env.step(action)[0], expected, atol=1e-4)
    assert chunk["rewards"].sum() > 1


def test_stitch_episodes_end_four_cells_from_their_start():
    maze = get_maze(find_task("pointmaze-giant"))
    for chunk in itertools.islice(GENERATORS["pointmaze-giant-stitch"].generate(0, 1, None), 50):
        start, end = map(maze.get_cell, chunk["observations"][[0, -1]])
        assert compute_distances(maze, start)[end] == 4
