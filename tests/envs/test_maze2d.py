import itertools

import gymnasium
import h5py
import numpy as np
import pytest

from diffplan.envs.goals import get_goal, goal_of
from diffplan.envs.maze import compute_distances
from diffplan.envs.maze2d import iterate_transitions
from diffplan.envs.registry import GENERATORS
from diffplan.envs.tasks import apply_options, find_task, get_maze, make_env

SIZES = ["umaze", "medium", "large"]


def load_real_sample(d4rl, name):
    """Return the columns, and the simulator's states. An observation repeats after each change of goal."""
    with h5py.File(d4rl / f"maze2d/{name}.hdf5") as file:
        columns = {key: file[key][:] for key in ("observations", "actions", "rewards", "terminals", "infos/goal")}
        columns["goal_changes"] = file["timeouts" if name.startswith("official") else "terminals"][:]
        return columns, np.hstack([file["infos/qpos"], file["infos/qvel"]])


def compute_mean_speed(observations):
    return np.linalg.norm(np.array(observations)[:, 2:], axis=1).mean()


@pytest.mark.parametrize("size", ["umaze", "medium"])
def test_step_replays_noise_free_samples(d4rl, size):
    columns, states = load_real_sample(d4rl, f"{size}-sparse")
    env = make_env(find_task(f"maze2d-{size}")).unwrapped
    for index in range(len(states) - 1):
        env.restore(states[index])
        observation, reward, *_ = env.step(columns["actions"][index])
        assert np.abs(observation - states[index + 1]).max() < 1e-5
        assert reward == columns["rewards"][index + 1] or columns["terminals"][index]


@pytest.mark.parametrize(("size", "expected_contact_count"), [("umaze", 57), ("medium", 35), ("large", 20)])
def test_step_replays_official_wall_contacts(d4rl, size, expected_contact_count):
    columns, states = load_real_sample(d4rl, f"official-{size}-sparse-v1")
    env, errors, contact_count = make_env(find_task(f"maze2d-{size}")).unwrapped, [], 0
    for index in np.flatnonzero(~(columns["goal_changes"] | np.roll(columns["goal_changes"], 1))[:-1]):
        env.restore(states[index])
        errors.append(env.step(columns["actions"][index])[0] - states[index + 1])
        contact_count += env.data.ncon > 0
    assert contact_count == expected_contact_count
    assert np.abs(errors).max() < 2e-5


def test_wall_stops_ball_at_d4rl_margin():
    env = make_env(find_task("maze2d-umaze")).unwrapped
    env.restore(np.array([1.0, 1.0, 0.0, 0.0]))
    for _ in range(200):
        x = env.step(np.array([1.0, 0.0]))[0][0]
    assert env.data.contact.includemargin.tolist() == [pytest.approx(0.002)]
    assert x == pytest.approx(2 - 0.2 - 0.5 - 0.1, abs=0.005)  # row 2, offset, half a wall, and the ball's radius


@pytest.mark.parametrize(("title", "goal"), [("UMaze", [1, 1]), ("Medium", [6, 6]), ("Large", [7, 9])])
def test_any_goal_samples_goals_like_starts(title, goal):
    fixed_env = gymnasium.make(f"diffplan/Maze2D-{title}-v0")
    assert goal_of(fixed_env).tolist() == goal
    env, cells = make_env(apply_options(find_task(fixed_env.spec.id), arguments={"any_goal": True})), set()
    for seed in range(400):
        assert (env.reset(seed=seed)[0] == fixed_env.reset(seed=seed)[0]).all()
        assert np.abs(get_goal(env) - get_goal(env).round()).max() <= 0.1
        cells.add(tuple(get_goal(env).round()))
    assert cells == set(env.unwrapped.maze.free_cells)
    assert get_goal(make_env(find_task("hopper"))) is None


def test_reset_matches_release_0_3_0():
    env = make_env(find_task("maze2d-large"), any_goal=True)
    actual = np.append(env.reset(seed=7)[0], get_goal(env))
    np.testing.assert_allclose(
        actual, [5.02501909, 1.07944276, -0.08905918, -0.04546708, 6.07471069, 3.90105306], atol=1e-8
    )


@pytest.mark.parametrize("size", ["umaze", "medium"])
def test_noise_free_policy_matches_noise_free_samples(d4rl, size):
    columns, states = load_real_sample(d4rl, f"{size}-sparse")
    transitions = itertools.islice(iterate_transitions(f"maze2d-{size}", 0, action_noise=0), 30_000)
    observations, _, _, goal_changes = zip(*transitions, strict=True)
    assert compute_mean_speed(observations) == pytest.approx(compute_mean_speed(states), rel=0.05)
    assert np.mean(goal_changes) == pytest.approx(columns["goal_changes"].mean(), rel=0.25)


@pytest.mark.parametrize("size", SIZES)
def test_generator_matches_official_statistics(d4rl, size):
    columns, states = load_real_sample(d4rl, f"official-{size}-sparse-v1")
    chunks = list(itertools.islice(GENERATORS[f"maze2d-{size}"].generate(0, 40_000, None), 4))
    actual = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
    assert compute_mean_speed(actual["observations"]) == pytest.approx(compute_mean_speed(states), rel=0.05)
    changes = [np.abs(np.diff(actions, axis=0)).mean() for actions in (actual["actions"], columns["actions"])]
    assert changes[0] == pytest.approx(changes[1], rel=0.03)
    assert actual["timeouts"].mean() == pytest.approx(columns["goal_changes"].mean(), rel=0.25)


@pytest.mark.parametrize("size", ["medium", "large"])
def test_shortest_paths_break_ties_as_official_files(d4rl, size):
    columns, states = load_real_sample(d4rl, f"official-{size}-sparse-v1")
    maze, tie_count = get_maze(find_task(f"maze2d-{size}")), 0
    goals = columns["infos/goal"].round().astype(int).tolist()
    for (cell, next_cell), goal in zip(itertools.pairwise(map(maze.get_cell, states)), goals, strict=False):
        distances = compute_distances(maze, tuple(goal))
        neighbors = [(cell[0] + rows, cell[1] + columns) for rows, columns in maze.directions]
        if cell != next_cell and sum(distances.get(neighbor) == distances[cell] - 1 for neighbor in neighbors) > 1:
            assert maze.get_next_cell(cell, tuple(goal)) == next_cell
            tie_count += 1
    assert tie_count > 5


@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
@pytest.mark.parametrize(("size", "goal"), [("umaze", (1, 1)), ("medium", (6, 6))])
def test_load_dataset_reads_one_continuous_trajectory(d4rl, size, goal, flag):
    from diffplan.data.loading import load_dataset

    columns, states = load_real_sample(d4rl, f"{size}-sparse")
    flags = {"terminals": 0 * columns["terminals"], flag: columns["terminals"]}
    dataset = load_dataset(columns | flags, f"maze2d-{size}")
    assert (dataset.episode_lengths.tolist(), dataset.terminated.any()) == ([10_000], False)
    np.testing.assert_allclose(dataset.observations, states, atol=1e-5)
    np.testing.assert_array_equal(dataset.rewards[:-1], np.linalg.norm(states[1:, :2] - goal, axis=1) <= 0.5)
