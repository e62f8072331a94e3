import json

import gymnasium
import h5py
import numpy as np
import pytest

from diffplan.envs.locomotion_specs import LOCOMOTION_SPECS
from diffplan.envs.tasks import find_task, make_env


@pytest.mark.parametrize("name", LOCOMOTION_SPECS)
def test_step_replays_real_transitions(d4rl, name):
    with h5py.File(d4rl / f"samples/{name}_medium-v2.hdf5") as file:
        columns = [
            file[key][:] for key in ("infos/qpos", "infos/qvel", "actions", "next_observations", "rewards", "terminals")
        ]
    env, replay_count = make_env(find_task(name)).unwrapped, 0
    for positions, velocities, action, expected, expected_reward, expected_terminated in zip(*columns, strict=True):
        if np.abs(velocities).max() < LOCOMOTION_SPECS[name].velocity_clip:
            env.set_state(positions, velocities)
            observation, reward, terminated, *_ = env.step(action)
            assert np.abs(observation - expected).max() < 1e-4
            assert (reward, terminated) == (pytest.approx(expected_reward, abs=1e-4), expected_terminated)
            replay_count += 1
    assert replay_count > 700


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LOCOMOTION_SPECS)
def test_gymnasium_physics_matches_v4(name):
    env, reference = make_env(find_task(name, "gymnasium")), gymnasium.make(f"{LOCOMOTION_SPECS[name].title}-v4")
    np.testing.assert_array_equal(env.reset(seed=3)[0], reference.reset(seed=3)[0])
    for action in np.random.default_rng(0).uniform(-1, 1, (60, LOCOMOTION_SPECS[name].action_dim)):
        actual, expected = env.step(action), reference.step(action)
        np.testing.assert_allclose(actual[0], expected[0], atol=1e-7)
        assert actual[1:4] == (pytest.approx(expected[1]), *expected[2:4])


@pytest.mark.parametrize("name", LOCOMOTION_SPECS)
def test_scratch_memory_is_small_and_sufficient(name):
    env = make_env(find_task(name)).unwrapped
    env.reset(seed=0)
    env.set_state(env.data.qpos - 2 * (np.arange(env.model.nq) == 1), env.data.qvel)  # all geoms touch the floor
    for action in np.random.default_rng(0).uniform(-1, 1, (200, LOCOMOTION_SPECS[name].action_dim)):
        env.step(action)
    assert 4 * env.data.maxuse_arena < env.data.narena < 2**20


@pytest.mark.parametrize(("name", "mass"), [("hopper", 3.534292), ("halfcheetah", 6.360313)])
def test_torso_mass_matches_d4rl(name, mass):
    assert make_env(find_task(name)).unwrapped.model.body("torso").mass == pytest.approx(mass, abs=1e-6)


def test_regenerated_data_matches_published_statistics(d4rl):
    from diffplan.data.loading import load_dataset
    from diffplan.data.regenerate import regenerate_dataset

    regenerate_dataset(d4rl / "samples/hopper_medium-v2.hdf5", "new.hdf5", transition_count=100_000, workers=1)
    dataset = load_dataset("new.hdf5")
    published = json.loads((d4rl / "observation_stats.json").read_text())["hopper-medium-v2"]
    assert (dataset.provenance, dataset.task.name, dataset.task.physics, len(dataset.rewards)) == (
        "regenerated",
        "hopper",
        "d4rl",
        100_000,
    )
    assert dataset.complete_returns.mean() == pytest.approx(1422, abs=3 * 379 / len(dataset.episode_lengths) ** 0.5)
    assert np.abs((dataset.observations.mean(0) - published["mean"]) / published["std"]).max() < 0.06


def test_regeneration_does_not_depend_on_workers(d4rl, cli):
    source = d4rl / "samples/hopper_medium-v2.hdf5"
    one, two = (
        cli.run_json("data", "regenerate", source, "--out", f"{n}.h5", "--steps", 2500, "--workers", n) for n in (1, 2)
    )
    assert one["sha256"] == two["sha256"]
    assert "already exists" in cli.expect_error("data", "regenerate", source, "--out", "1.h5")
    assert "no policy" in cli.expect_error("data", "regenerate", d4rl / "samples/hopper_random-v1.hdf5")
