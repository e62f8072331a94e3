import itertools
from functools import partial

import h5py
import numpy as np
import pytest

from diffplan.envs.registry import GENERATORS
from diffplan.envs.tasks import find_task, get_maze, make_env


def compute_actions(layers, inputs, noise):
    """Evaluate a tanh-Gaussian policy in D4RL's layout."""

    def apply_layer(name, values):
        return values @ layers[name]["weight"].T + layers[name]["bias"]

    hidden = apply_layer("fc1", apply_layer("fc0", inputs).clip(0)).clip(0)
    return np.tanh(apply_layer("last_fc", hidden) + np.exp(apply_layer("last_fc_log_std", hidden).clip(-20, 2)) * noise)


def compute_replay_errors(observations, actions, next_observations):
    """Return the largest error of each transition, and whether it ends in contact with a wall."""
    env, errors, wall_contacts = make_env(find_task("antmaze-umaze")).unwrapped, [], []
    for observation, action, expected in zip(observations, actions, next_observations, strict=True):
        env.restore(observation)
        errors.append(np.abs(env.step(action)[0] - expected).max())
        geoms = env.data.contact.geom
        wall_contacts.append(((geoms > 0) & (env.model.geom_bodyid[geoms] == 0)).any())  # geom 0 is the floor
    assert 4 * env.data.maxuse_arena < env.data.narena
    return np.array(errors), np.array(wall_contacts)


def test_step_replays_official_episode(d4rl):
    with h5py.File(d4rl / "antmaze/umaze-v0-sample.hdf5") as file:
        errors, _ = compute_replay_errors(
            file["observations"][:700], file["actions"][:700], file["observations"][1:701]
        )
    assert errors.max() < 1e-5


def test_step_replays_real_wall_contacts(d4rl):
    with np.load(d4rl / "antmaze/umaze-v0-slice.npz") as file:
        keys = ("observations", "actions", "next_observations")
        errors, wall_contacts = compute_replay_errors(*(file[key][::4] for key in keys))
    assert wall_contacts.sum() > 100
    assert errors.max() < 1e-4


@pytest.mark.parametrize(
    ("size", "goal_center", "time_limit"),
    [("umaze", (0, 8), 700), ("medium", (20, 20), 1000), ("large", (32, 24), 1000)],
)
def test_reset_follows_d4rl_evaluation_protocol(size, goal_center, time_limit):
    task = find_task(f"antmaze-{size}")
    env = make_env(task)
    observations, infos = zip(*(env.reset(seed=seed) for seed in range(200)), strict=True)
    offsets = np.array([info["goal"] for info in infos]) - goal_center
    assert 0 < offsets.min() < offsets.max() < 1.5
    assert offsets.mean() == pytest.approx(0.75, abs=0.05)
    assert np.abs(np.array(observations)[:, :3] - (0, 0, 0.75)).max() <= 0.1
    assert (task.time_limit, task.normalize_returns(1), task.terminates_on_fall) == (time_limit, 100, False)


def test_generator_with_d4rl_policy_resembles_real_transitions(d4rl):
    with h5py.File(d4rl / "antmaze/ant-policy.hdf5") as file:
        names = ("fc0", "fc1", "last_fc", "last_fc_log_std")
        layers = {name: {key: value[:] for key, value in file["metadata/policy"][name].items()} for name in names}
    chunk = next(GENERATORS["antmaze-umaze"].generate(0, 6 * 701, partial(compute_actions, layers)))
    assert np.flatnonzero(chunk["timeouts"]).tolist() == list(range(700, 6 * 701, 701))
    assert np.abs(chunk["observations"][::701, :2]).max() <= 0.1
    assert (
        np.linalg.norm(chunk["observations"][:, :2] - (0.75, 8.75), axis=1).reshape(6, 701).min(axis=1) < 1
    ).sum() >= 2
    with np.load(d4rl / "antmaze/umaze-v0-slice.npz") as file:
        assert chunk["actions"].std() == pytest.approx(file["actions"].std(), abs=0.04)
    errors, _ = compute_replay_errors(chunk["observations"][:100], chunk["actions"][:100], chunk["observations"][1:101])
    assert errors.max() < 1e-4


def test_generator_output_does_not_depend_on_workers():
    generator = GENERATORS["antmaze-large-diverse"]
    assert (generator.provenance, generator.policy_dims) == ("stand-in", (29, 8))
    one, two = (
        list(itertools.islice(generator.generate(5, 1, lambda inputs, noise: noise, workers), 2)) for workers in (1, 2)
    )
    np.testing.assert_equal(one, two)
    start_cells = {get_maze(find_task("antmaze-large")).get_cell(chunk["observations"][0]) for chunk in one}
    assert (len(start_cells), len(one[0]["rewards"])) == (2, 1001)
