# ruff: noqa: NPY002
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from evaluation_helpers import FAST_OPTIONS, index_evaluations, index_outcomes, record_jobs  # noqa: F401

import diffplan
from diffplan import DiffplanError
from diffplan.envs.tasks import find_task, make_env
from diffplan.evaluate import compare, evaluate
from diffplan.evaluate.resources import EvaluationResources

POLICY_SOURCE = """
import numpy as np
import diffplan

@diffplan.policy
class Ramp:
    def reset(self, seeds):
        self.step, self.seed = 0, seeds[0]

    def act(self, observations):
        self.step += 1
        return np.full((len(observations), 3), min(0.01 * self.step * (1 + self.seed), 1.0))

@diffplan.policy
def broken(observations):
    return BODY
"""


@pytest.fixture(autouse=True)
def _write_policies(_isolate_directories, monkeypatch):
    monkeypatch.setattr(EvaluationResources, "write_report", lambda self, study: None)
    Path("baselines.py").write_text(POLICY_SOURCE)


def run_ramp_episode(seed):
    env, rewards, terminated = make_env(find_task("hopper")), [], False
    env.reset(seed=seed)
    while not terminated:
        action = np.full(3, min(0.01 * (len(rewards) + 1) * (1 + seed), 1.0), env.action_space.dtype)
        _, reward, terminated, *_ = env.step(action)
        rewards.append(reward)
    return rewards


@pytest.mark.parametrize("workers", [1, 2])
def test_stateful_policy_matches_plain_loop_when_episodes_end_at_different_steps(tiny_run, workers):
    evaluation = evaluate(tiny_run, "baselines.py:Ramp", episodes=3, workers=workers)
    expected = [run_ramp_episode(seed) for seed in range(3)]
    assert evaluation.steps == [len(rewards) for rewards in expected]
    assert len(set(evaluation.steps)) > 1
    assert evaluation.returns == pytest.approx([sum(rewards) for rewards in expected])


@pytest.mark.parametrize(
    "draw", [lambda: np.random.random(3), lambda: [random.random() for _ in range(3)], lambda: torch.rand(3).numpy()]
)
def test_global_random_numbers_follow_episode_seed(tiny_run, draw):
    loaded = []

    @diffplan.policy
    def act_randomly(observations):
        if not loaded:
            loaded.append(draw())  # as when a network is created at the first call
        return [draw()]

    def get_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    states, options = get_states(), {"workers": 1, "metric": {"first": lambda episode: episode.actions[0, 0]}}
    together = evaluate(tiny_run, act_randomly, episodes=3, **options)
    loaded.clear()
    assert evaluate(tiny_run, act_randomly, seed=2, episodes=1, **options).returns == together.returns[2:]
    assert len(set(together.metrics["first"])) == 3
    assert get_states() == states


def test_policy_receives_goals_and_shares_batch_if_elementwise():
    shapes = []

    @diffplan.policy(elementwise=True)
    def approach_goal(observations, goals, device):
        shapes.append((observations.shape, goals.shape, device))
        return np.clip(goals - observations[:, :2], -1, 1)

    evaluate("maze2d-umaze", approach_goal, episodes=2, workers=1)
    assert set(shapes) == {((2, 4), (2, 2), "cpu")}


def test_wrapped_planner_policy_ties_with_its_rule(tiny_run):
    wrapped = diffplan.policy(diffplan.load(tiny_run, "pdg", steps=2).make_policy(), label="wrapped")
    study = compare(tiny_run, ["pdg", wrapped], focus="wrapped", tune=False, **FAST_OPTIONS)
    evaluations = index_evaluations(study)
    assert evaluations["wrapped"].returns == evaluations["pdg"].returns
    assert index_outcomes(study.groups[0])["wrapped", "pdg"] == "equivalent"


def test_policy_episodes_are_reused_until_source_changes(tiny_run, jobs):
    def run_seeds():
        jobs.clear()
        evaluate(tiny_run, "baselines.py:Ramp", episodes=1, workers=1, out="out")
        return jobs.seeds

    assert (run_seeds(), run_seeds()) == ([0], [])
    Path("baselines.py").write_text(POLICY_SOURCE.replace("0.01", "0.02"))
    assert run_seeds() == [0]


def test_policy_failure_keeps_its_finished_episodes_and_those_of_other_methods(tiny_run, jobs):
    Path("baselines.py").write_text(POLICY_SOURCE.replace("seeds[0]", "[0, 1][seeds[0]]"))
    for expected_seeds in ([0, 1, 2] * 3, [2]):
        jobs.clear()
        with pytest.raises(DiffplanError, match=r"policy Ramp in baselines.py failed: IndexError.*line 8"):
            compare(tiny_run, ["baselines.py:Ramp"], out="out", **FAST_OPTIONS | {"episodes": 3})
        assert jobs.seeds == expected_seeds


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("np.zeros(3)", "must return shape (batch_size, action_dim) = (1, 3), got (3,)"),
        ("np.zeros((1, 3)), None", "must be an array of numbers, got tuple"),
        ("None", "must return shape (batch_size, action_dim) = (1, 3), got None"),
        ("np.full((1, 3), np.nan)", "returned an action that is not finite"),
        ("exit(1)", "failed: SystemExit"),
    ],
)
def test_policy_error_names_file_and_function_before_tuning(tiny_run, jobs, body, message):
    Path("baselines.py").write_text(POLICY_SOURCE.replace("BODY", body))
    with pytest.raises(DiffplanError, match=re.escape(f"policy broken in baselines.py {message}")):
        compare(tiny_run, ["dcg", "baselines.py:broken"], tune=True, **FAST_OPTIONS)
    assert not jobs.tuning_seeds


def test_invalid_policy_declarations_are_rejected(tiny_run, cli):
    with pytest.raises(DiffplanError, match="have a method act"):
        diffplan.policy(dict)
    Path("plain.py").write_text(POLICY_SOURCE.replace("@diffplan.policy", ""))
    assert "declare it with diffplan.policy" in cli.expect_error("evaluate", tiny_run, "--guidance", "plain.py:Ramp")
    error = cli.expect_error("evaluate", tiny_run, "--guidance", "baselines.py:Ramp", "--steps", 2, "--workers", 1)
    assert "steps has no effect with the policy Ramp" in error
