import hashlib
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from recording import drop_keys, list_boundaries, record_episodes, write_hdf5

from diffplan import DiffplanError
from diffplan.data.catalog import CATALOG
from diffplan.data.loading import inspect_dataset, load_dataset
from diffplan.data.raw_dataset import make_attributes
from diffplan.envs.locomotion_specs import LOCOMOTION_SPECS
from diffplan.envs.tasks import find_task, make_env

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class DriftEnv(gymnasium.Env):
    """A third-party environment, which cannot be replayed."""

    observation_space = gymnasium.spaces.Box(-50, 50, (3,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-9, 9, 3)
        return self.position, {}

    def step(self, action):
        self.position = self.position + 0.1 * action
        return self.position, float(self.position[0]), False, False, {}


DRIFT = "data_tests/Drift-v0"
gymnasium.register(DRIFT, DriftEnv, max_episode_steps=30)


@cache
def _record_once(env_id, episode_count, **arguments):
    return drop_keys(record_episodes(gymnasium.make(env_id, **arguments), episode_count), "next_observations")


def record_arrays(env_id, episode_count=12, **arguments):
    return {key: values.copy() for key, values in _record_once(env_id, episode_count, **arguments).items()}


def load_real_slice(d4rl, task, kind="medium"):
    return dict(np.load(d4rl / f"slices/{task}-{kind}-v2.npz"))


def load_real_sample(d4rl, task):
    with h5py.File(d4rl / f"samples/{task}_medium-v2.hdf5") as file:
        return {key: file[key][:] for key in ("observations", "actions", "rewards", "terminals", "timeouts")}


def find_last_indices(arrays):
    return np.flatnonzero(arrays["terminals"] | arrays["timeouts"])


def standardize_observations(arrays):
    observations = arrays["observations"]
    return arrays | {"observations": (observations - observations.mean(0)) / observations.std(0)}


def shuffle_rows(arrays):
    order = np.random.default_rng(0).permutation(len(arrays["rewards"]))
    return {key: values[order] for key, values in arrays.items()}


def interleave_halves(arrays):
    half = len(arrays["rewards"]) // 2
    return {
        key: np.stack([values[:half], values[half : 2 * half]], 1).reshape(-1, *values.shape[1:])
        for key, values in arrays.items()
    }


def corrupt_each_episode(arrays, key):
    """Replace one unclipped row of `key` in each episode with the most distant row."""
    last_indices, generator = find_last_indices(arrays), np.random.default_rng(0)
    for start, last in zip(np.append(0, last_indices[:-1] + 1), last_indices, strict=True):
        is_unclipped = (np.abs(arrays["observations"][start + 1 : last - 1]) != 10).all(axis=1)
        index = start + 1 + generator.choice(np.flatnonzero(is_unclipped))
        arrays[key][index] = arrays[key][np.linalg.norm(arrays[key] - arrays[key][index], axis=1).argmax()]
    return arrays


def replace_actions(function):
    return lambda arrays: arrays | {"actions": function(arrays["actions"])}


CORRUPTIONS = {
    "standardized": (standardize_observations, "standardized"),
    "shuffled": (shuffle_rows, "not consecutive"),
    "interleaved": (interleave_halves, "--trust-rows"),
    "one observation in each episode": (lambda arrays: corrupt_each_episode(arrays, "observations"), "row"),
}
REPLAY_CORRUPTIONS = CORRUPTIONS | {
    "late actions": (replace_actions(lambda actions: np.roll(actions, 1, 0)), "one row late"),
    "early actions": (replace_actions(lambda actions: np.roll(actions, -1, 0)), "one row early"),
    "every other row": (lambda arrays: {key: values[::2] for key, values in arrays.items()}, "contradicts"),
    "actions before tanh": (replace_actions(lambda actions: np.arctanh(actions.clip(-0.9999, 0.9999))), "tanh"),
    "one action in each episode": (lambda arrays: corrupt_each_episode(arrays, "actions"), "does not follow"),
}


@pytest.mark.parametrize("task", LOCOMOTION_SPECS)
@pytest.mark.parametrize("corruption", REPLAY_CORRUPTIONS)
def test_replay_names_cause_for_corrupt_real_data(d4rl, task, corruption):
    corrupt, cause = REPLAY_CORRUPTIONS[corruption]
    with pytest.raises(DiffplanError, match=cause):
        load_dataset(corrupt(load_real_sample(d4rl, task)), task)


@pytest.mark.parametrize("task", ["Pendulum-v1", DRIFT])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_validation_names_cause_in_gymnasium_tasks(task, corruption):
    corrupt, cause = CORRUPTIONS[corruption]
    assert load_dataset(record_arrays(task), task).summarize().comparable
    with pytest.raises(DiffplanError, match=cause):
        load_dataset(corrupt(record_arrays(task)), task)
    summary = load_dataset(corrupt(record_arrays(task)), task, trust_rows=True).summarize()
    assert not summary.comparable
    assert summary.notes[0].startswith("A check failed")


@pytest.mark.parametrize("value", ["false", "true", 0, 1, None])
def test_load_dataset_rejects_trust_rows_unless_boolean(value):
    with pytest.raises(DiffplanError, match="trust_rows must be true or false"):
        load_dataset(shuffle_rows(record_arrays(DRIFT)), DRIFT, trust_rows=value)


@pytest.mark.parametrize("kind", ["medium", "medium-replay", "expert"])
@pytest.mark.parametrize("task", LOCOMOTION_SPECS)
def test_statistical_check_accepts_real_data(d4rl, monkeypatch, task, kind):
    monkeypatch.setattr("diffplan.data.simulator.make_restore_function", lambda env: None)
    arrays = load_real_slice(d4rl, task, kind)
    assert "unchecked" in load_dataset(arrays, task).summarize().notes[0]
    with pytest.raises(DiffplanError, match="not consecutive"):
        load_dataset(shuffle_rows(drop_keys(arrays, "next_observations")), task)


def test_validation_rejects_shuffled_rows_with_next_observations(d4rl):
    with pytest.raises(DiffplanError, match="not consecutive"):
        load_dataset(shuffle_rows(load_real_slice(d4rl, "hopper")), "hopper")


@pytest.mark.parametrize("fraction", [0.1, 0.2, 0.4])
def test_replay_rejects_partly_corrupt_data(d4rl, fraction):
    arrays = drop_keys(load_real_slice(d4rl, "hopper"), "next_observations")
    count = int(fraction * len(arrays["rewards"]))
    arrays["observations"][:count] = standardize_observations(arrays)["observations"][:count]
    with pytest.raises(DiffplanError, match="--trust-rows"):
        load_dataset(arrays, "hopper")


def test_replay_detects_rescaled_actions():
    arrays = record_arrays("Pendulum-v1")
    with pytest.raises(DiffplanError, match=r"scaled to -1\.\.1"):
        load_dataset(arrays | {"actions": arrays["actions"] / 2}, "Pendulum-v1")


def test_info_reports_what_train_rejects(cli):
    np.savez("bad.npz", **standardize_observations(record_arrays("Pendulum-v1")))
    output = cli("data", "info", "bad.npz", "--task", "Pendulum-v1")
    assert all(text in output for text in ("standardized", "train rejects", "0 terminated"))
    assert "standardized" in cli.expect_error("train", "bad.npz", "--task", "Pendulum-v1", "--out", "run")
    assert not Path("run").exists()


@pytest.mark.parametrize("task", LOCOMOTION_SPECS)
@pytest.mark.parametrize(("field", "factor"), [("body_mass", 1.2), ("geom_friction", 0.6), ("actuator_gear", 0.85)])
def test_replay_accepts_slightly_different_simulator(task, field, factor):
    env = make_env(find_task(task), max_episode_steps=100)
    getattr(env.unwrapped.model, field)[:] *= factor
    report = load_dataset(record_episodes(env, 15), task).validation
    assert not report.has_reward_mismatch
    assert report.dynamics_match != any("different simulator" in note for note in report.notes)


@pytest.mark.parametrize("kind", ["medium", "medium-replay", "expert"])
@pytest.mark.parametrize("task", LOCOMOTION_SPECS)
def test_validation_accepts_real_slices(d4rl, task, kind):
    summary = load_dataset(d4rl / f"slices/{task}-{kind}-v2.npz").summarize()
    assert (summary.provenance, summary.comparable) == ("original", True)
    (note,) = summary.notes
    assert "No published checksum" in note


@pytest.mark.parametrize(("factor", "penalty"), [(0.7, 0), (1, 100)])
def test_shaped_rewards_load_without_label_or_score(cli, d4rl, factor, penalty):
    arrays = load_real_slice(d4rl, "hopper")
    np.savez("hopper-medium-v2.npz", **arrays | {"rewards": factor * arrays["rewards"] - penalty * arrays["terminals"]})
    assert len(load_dataset("hopper-medium-v2.npz").episode_lengths) == 21
    info = cli.run_json("data", "info", "hopper-medium-v2.npz")
    assert (info["origin"], info["score"], info["comparable"]) == ("external", None, False)
    assert "rewards are not those of hopper" in info["notes"][0]


@pytest.mark.parametrize("task", LOCOMOTION_SPECS)
def test_replay_matches_float16_data(d4rl, task):
    dataset = load_dataset({key: values.astype(np.float16) for key, values in load_real_slice(d4rl, task).items()})
    assert (dataset.task, dataset.validation.is_reproduced, dataset.validation.notes) == (find_task(task), True, ())


@pytest.mark.parametrize("keys", [("terminals", "timeouts"), ("dones",), ("timeouts",)])
def test_replay_recovers_terminations_under_any_flag(d4rl, keys):
    arrays = load_real_sample(d4rl, "hopper")
    dataset = load_dataset(drop_keys(arrays, "terminals", "timeouts") | dict.fromkeys(keys, arrays["terminals"]))
    assert dataset.terminated.tolist() == [True, True]


def test_done_is_truncation_if_task_never_terminates():
    arrays = record_arrays("Pendulum-v1", max_episode_steps=50)
    dataset = load_dataset(drop_keys(arrays, "terminals", "timeouts") | {"dones": arrays["timeouts"]}, "Pendulum-v1")
    assert (list_boundaries(dataset), dataset.task.time_limit) == (([50] * 12, [False] * 12, [True] * 12), 50)


def test_replay_rejects_episodes_that_continue_after_termination():
    arrays = record_arrays("Hopper-v5", 3, terminate_when_unhealthy=False, max_episode_steps=100)
    with pytest.raises(DiffplanError, match="terminates at row"):
        load_dataset(arrays, "Hopper-v5")
    task = load_dataset(arrays, "Hopper-v5", env_arguments={"terminate_when_unhealthy": False}).task
    assert (task.arguments, task.time_limit) == ({"terminate_when_unhealthy": False}, 100)


@pytest.mark.parametrize("env_id", ["Walker2d-v5", "Hopper-v5"])
def test_task_inference_distinguishes_gymnasium_from_d4rl(env_id):
    dataset = load_dataset(record_arrays(env_id, 6))
    assert (dataset.task.name, dataset.task.reference_returns, dataset.validation.is_reproduced) == (env_id, None, True)
    assert dataset.task.terminates_on_fall
    assert load_dataset(record_arrays(env_id.replace("v5", "v4"), 6)).task == find_task(env_id[:-3], "gymnasium")


def test_time_limit_follows_data_unless_overridden(cli):
    arrays = record_arrays("Pendulum-v1", max_episode_steps=50)
    assert load_dataset(arrays, "Pendulum-v1").task.time_limit == 50
    overridden = load_dataset(arrays, "Pendulum-v1", time_limit=200)
    assert (overridden.task.time_limit, overridden.summarize().comparable) == (200, False)
    np.savez("unflagged.npz", **drop_keys(arrays, "timeouts"))
    with pytest.raises(DiffplanError, match="--time-limit"):
        load_dataset("unflagged.npz", "Pendulum-v1")
    info = cli.run_json("data", "info", "unflagged.npz", "--task", "Pendulum-v1", "--time-limit", 50)
    assert (info["episodes"], info["faults"]) == (12, [])
    assert info["mean_return"] == pytest.approx(arrays["rewards"].sum() / 12)


def test_env_arguments_are_applied_and_validated(cli):
    np.savez("moon.npz", **record_arrays("Pendulum-v1", g=1.6))
    command = ("data", "info", "moon.npz", "--task", "Pendulum-v1", "--env-arguments")
    assert cli.run_json(*command, '{"g": 1.6}')["replay_error"]["matches"]
    assert not cli.run_json(*command, "{}")["replay_error"]["matches"]
    assert "JSON object" in cli.expect_error(*command, "g=1.6")
    assert "gravity" in cli.expect_error(*command, '{"gravity": 1.6}')


@pytest.mark.parametrize("env_id", ["diffplan/Hopper-v0", "Pendulum-v1", DRIFT])
def test_remove_padding_drops_autoreset_steps(env_id):
    envs = gymnasium.make_vec(env_id, 1, "sync")
    envs.action_space.seed(0)
    observation, transitions = envs.reset(seed=0)[0], []
    for _ in range(700):
        action = envs.action_space.sample()
        next_observation, *outcome, _ = envs.step(action)
        transitions.append((observation, action, *outcome))
        observation = next_observation
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    arrays = dict(zip(keys, map(np.concatenate, zip(*transitions, strict=True)), strict=True))
    expected = arrays["rewards"][arrays["rewards"] != 0].astype(np.float32)
    np.testing.assert_array_equal(load_dataset(arrays, env_id).rewards, expected)


def test_remove_padding_drops_zeros_and_final_observations():
    recorded = record_episodes(gymnasium.make("diffplan/Hopper-v0"), 6)
    arrays, stops = drop_keys(recorded, "next_observations"), find_last_indices(recorded) + 1
    padded = {key: np.insert(values, np.repeat(stops, 3), 0, axis=0) for key, values in arrays.items()}
    final_rows = {"observations": recorded["next_observations"][stops - 1], "terminals": True}
    unflagged = arrays | {"terminals": np.zeros_like(arrays["terminals"])}
    rlds = {key: np.insert(values, stops, final_rows.get(key, 0), axis=0) for key, values in unflagged.items()}
    assert len({load_dataset(source, "hopper").summarize().sha256 for source in (arrays, padded, rlds)}) == 1


def test_classify_provenance_verifies_claims(monkeypatch):
    arrays, task = record_arrays("diffplan/Hopper-v0", 3), find_task("hopper").replace(reference_returns=(0, 1))

    def write_claim(provenance, content=arrays):
        return write_hdf5(f"{provenance}.h5", content, **make_attributes(task, provenance))

    claims = ["original", "regenerated", "collected", "stand-in", "<b>", "minari"]
    labels = [load_dataset(write_claim(claim)).provenance for claim in claims]
    assert labels == ["external", "regenerated", "collected", "stand-in", "external", "external"]
    assert load_dataset("original.h5").task == find_task("hopper")
    assert load_dataset(["regenerated.h5", "stand-in.h5"]).provenance == "stand-in"
    assert inspect_dataset(write_claim("regenerated", shuffle_rows(arrays))).provenance == "external"
    assert load_dataset(write_hdf5("walker2d-medium-v2.h5", arrays)).provenance == "external"

    path = Path(write_hdf5("any-name.h5", arrays))
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    entry = replace(CATALOG["hopper-random-v2"], size=path.stat().st_size, sha256=sha256)
    monkeypatch.setitem(CATALOG, "hopper-random-v2", entry)
    assert (load_dataset(path).provenance, load_dataset(path).summarize().notes) == ("original", ())


def test_file_imports_no_module_unless_user_names_it(cli, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("named_by_a_file.py").write_text("open('imported', 'w').close()")
    name = "named_by_a_file:Pendulum-v1"
    task = json.dumps({"name": name, "time_limit": 200})
    write_hdf5("a.h5", record_arrays("Pendulum-v1"), diffplan_format=1, diffplan_origin="original", diffplan_task=task)
    assert cli.run_json("data", "info", "a.h5")["origin"] == "external"
    with pytest.raises(DiffplanError, match=f"--task {name}"):
        load_dataset("a.h5", trust_rows=True)
    assert load_dataset("a.h5", "Pendulum-v1").validation.dynamics_match
    assert not Path("imported").exists()
    assert load_dataset("a.h5", name).task.name == name
    assert Path("imported").exists()


@pytest.mark.parametrize("seed", range(10))
def test_validation_accepts_any_excerpt_of_valid_data(seed):
    generator, env_id = np.random.default_rng(seed), ["diffplan/Walker2d-v0", "Pendulum-v1", DRIFT][seed % 3]
    arrays = record_arrays(env_id)
    start = generator.integers(len(arrays["rewards"]) - 1)
    for length in (1, 2, generator.integers(3, 300)):
        excerpt = {key: values[start : start + length] for key, values in arrays.items()}
        dataset = load_dataset(excerpt, env_id)
        assert (len(dataset.rewards), dataset.validation.has_reward_mismatch) == (len(excerpt["rewards"]), False)
