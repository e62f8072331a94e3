"""Training with no simulator."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tomli_w
from conftest import TINY_CONFIG
from hypothesis import given, settings
from hypothesis import strategies as st
from train_helpers import interrupt_after_first_save, read_weights_hash

import diffplan
from diffplan import DiffplanError
from diffplan.data.dataset import Dataset
from diffplan.train import read_offline_report, train
from diffplan.train.offline import split_dataset
from diffplan.utils.provenance import NO_TASK

CONFIG = {key: value for key, value in TINY_CONFIG.items() if key != "trust_rows"} | {"guidance_shift": 0.0}
EPISODE_COUNT, LENGTH, SPEED = 10, 40, 0.5
HELD_OUT_ROWS = slice(5 * LENGTH, 6 * LENGTH)
OBSERVATION = {"position": [1.0, 2.0], "mode": 3.0}


def make_log():
    """Return episodes in which the position advances by `SPEED` in each step, beside a constant column."""
    generator = np.random.default_rng(0)
    positions = generator.normal(0, 20, (EPISODE_COUNT, 1, 2)) + SPEED * np.arange(LENGTH)[:, None]
    actions = generator.uniform([-1, 10], [1, 20], (EPISODE_COUNT * LENGTH, 2))
    return {
        "observations/position": positions.reshape(-1, 2),
        "observations/mode": np.full(len(actions), 3.0),
        "actions": actions,
        "rewards": actions[:, 0].copy(),
        "episode_id": np.repeat(np.arange(EPISODE_COUNT), LENGTH),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(make_log(), tmp_path_factory.mktemp("offline") / "run", **CONFIG)


@pytest.fixture(scope="module")
def planner(run):
    return diffplan.load(run, temperature=0)


def test_report_matches_closed_form_of_repeated_state(run):
    report, positions = read_offline_report(run), np.delete(make_log()["observations/position"], HELD_OUT_ROWS, axis=0)
    step_error = np.sqrt(np.mean((SPEED / positions.std(axis=0)) ** 2))
    assert (report["steps"], report["held_out_transitions"], report["has_simulator"]) == ([1, 2, 3], LENGTH, False)
    np.testing.assert_allclose(report["repeat_state_error"], step_error * np.arange(1, 4), rtol=1e-4)
    assert report["guidance_shift"] > 0
    assert "not validated" in report["notes"][0]


def test_report_matches_independent_plans(run):
    log, report = make_log(), read_offline_report(run)
    positions = log["observations/position"][HELD_OUT_ROWS]
    observations = {"position": positions[:-3], "mode": np.full(LENGTH - 3, 3.0)}
    plans = diffplan.load(run, "none", seed=0).plan(observations)
    std = np.delete(log["observations/position"], HELD_OUT_ROWS, axis=0).std(axis=0)
    expected = np.sqrt(np.mean(((plans.observations[:, 3, 1:] - positions[3:]) / std) ** 2))
    assert report["plan_error"][-1] == pytest.approx(expected, rel=1e-3)


def test_held_out_episodes_do_not_affect_checkpoint_tensors(run):
    log = make_log()
    for key in ("observations/position", "actions", "rewards"):
        log[key][HELD_OUT_ROWS] *= 1.5
    other_run = train(log, "run", **CONFIG)
    assert read_weights_hash(other_run) == read_weights_hash(run)
    assert read_offline_report(other_run)["plan_error"] != read_offline_report(run)["plan_error"]


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.integers(2, 60), min_size=1, max_size=30))
def test_split_dataset_partitions_rows_within_their_episodes(lengths):
    rows, flags = np.arange(sum(lengths)), np.ones(len(lengths), bool)
    episode_ids = np.repeat(np.arange(len(lengths)), lengths)
    parts = split_dataset(Dataset(rows, episode_ids, rows, np.array(lengths), flags, ~flags, NO_TASK, "", "", None))
    assert sorted(np.concatenate([part.observations for part in parts])) == rows.tolist()
    assert 1 <= len(parts[1].rewards) <= max(1, 0.2 * len(rows))
    for part in parts:
        np.testing.assert_array_equal(part.episode_lengths, np.unique(part.actions, return_counts=True)[1])
        last_rows = part.observations[np.cumsum(part.episode_lengths) - 1]
        np.testing.assert_array_equal(part.terminated, np.isin(last_rows + 1, np.cumsum(lengths)))


def test_action_bounds_default_to_range_of_training_data(planner):
    actions = np.delete(make_log()["actions"], HELD_OUT_ROWS, axis=0).astype(np.float32)
    np.testing.assert_array_equal(planner.checkpoint.model.normalizer.limits[:, 3:], [actions.min(0), actions.max(0)])


def test_dict_observation_gives_same_action_in_planner_policy_and_export(planner):
    expected = planner.act([3.0, 1.0, 2.0])
    for observation in (OBSERVATION, dict(reversed(OBSERVATION.items())), OBSERVATION | {"mode": [3], "time": "x"}):
        np.testing.assert_array_equal(planner.act(observation), expected)
    for batch in ({"position": [[1, 2]] * 2, "mode": [3, 3]}, {"position": [[1, 2]], "mode": [3]}):
        actions = planner.make_policy().act(batch)
        np.testing.assert_allclose(actions, [expected] * len(batch["mode"]), atol=1e-4)
    inputs = {"observation": np.float32([[3, 1, 2]]), "noise": np.zeros((1, *planner.policy.noise_shape), np.float32)}
    actions = onnxruntime.InferenceSession(planner.to_onnx()).run(None, inputs)[0]
    np.testing.assert_allclose(actions[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"position": [1, 2]}, r"lacks the key 'mode'; expected mode \(1\), position \(2\)"),
        (OBSERVATION | {"position": [1, 2, 3]}, r"\['position'\] must have shape \(2,\).*got \(3,\)"),
        (OBSERVATION | {"mode": np.nan}, r"\['mode'\] must not contain NaN"),
        (OBSERVATION | {"mode": [1, 2, 3]}, "one batch size"),
    ],
)
def test_act_names_invalid_key(planner, observation, message):
    with pytest.raises(DiffplanError, match=message):
        planner.act(observation)


@pytest.mark.parametrize("command", [["evaluate"], ["compare"], ["evaluate", "--task", "hopper"], ["data", "collect"]])
def test_rollout_commands_say_that_score_needs_simulator(cli, run, command):
    assert "a score needs a simulator" in cli.expect_error(*command, run)
    assert not list(Path().iterdir())


def test_command_with_bounds_repeats_and_refits(cli, capsys):
    np.savez("log.npz", **make_log())
    Path("tiny.toml").write_text(tomli_w.dumps(CONFIG))
    bounds = ["--action-low", "-0.5", "12", "--action-high", "13"]
    assert "no simulator" in cli("train", "log.npz", "--out", "run", "--config", "tiny.toml", *bounds)
    output = cli.run_json("train", "log.npz", "--out", "run", "--config", "run/config.toml")
    assert output["offline"] == [read_offline_report("run")]
    assert "no simulator" in json.loads(Path("run/run.json").read_text())["data"]["notes"][0]
    assert cli.run_json("data", "info", "log.npz")["has_simulator"] is False

    train("log.npz", "refit", from_planner="run", **CONFIG)
    assert "repeated state" in capsys.readouterr().err
    assert diffplan.load("refit").checkpoint.model.normalizer.limits[:, 3:].tolist() == [[-0.5, 12], [13, 13]]
    with pytest.raises(DiffplanError, match="observation keys"):
        train({key.replace("mode", "gear"): values for key, values in make_log().items()}, "other", from_planner="run")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"action_low": [0, 0, 0]}, "one for each of 2 actions"), ({"action_low": 5}, "must not exceed action_high")],
)
def test_invalid_action_bounds_are_rejected(keywords, message):
    with pytest.raises(DiffplanError, match=message):
        train(make_log(), "run", **keywords)
    assert not Path("run").exists()


def test_interrupted_seeds_resume_to_same_weights_and_report(run):
    with interrupt_after_first_save():
        train(make_log(), "runs/seed-0", save_every=5, **CONFIG)
    (resumed,) = train(make_log(), "runs", seeds=[0], workers=1, **CONFIG)
    assert (read_weights_hash(resumed), read_offline_report(resumed)) == (
        read_weights_hash(run),
        read_offline_report(run),
    )


@pytest.mark.parametrize(
    ("keywords", "steps"),
    [
        ({"recipe": "long", "moments": {"batch": 8, "widths": (8, 8)}}, list(range(1, 32))),
        ({"prior_only": True, "stride": 3, "inverse_dynamics": True}, [3, 6, 9]),
    ],
)
def test_report_covers_other_plan_layouts(keywords, steps):
    report = read_offline_report(train(make_log(), "run", **CONFIG | {"steps": 2} | keywords))
    assert (report["steps"], len(report["plan_error"])) == (steps, len(steps))
    assert ("guidance_shift" in report) == ("prior_only" not in keywords)


def test_log_with_achieved_goals_trains_goal_conditioned_planner():
    log = {key.replace("mode", "observation").replace("position", "achieved_goal"): v for key, v in make_log().items()}
    run = train(log, "run", **CONFIG | {"steps": 2, "horizon": 4})
    assert diffplan.load(run).spec.goal_indices == (1, 2)
    assert read_offline_report(run)["plan_error"][-1] == pytest.approx(0, abs=1e-4)
