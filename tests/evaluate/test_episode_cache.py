"""A cached episode is reused only if everything that determines it is known to be unchanged."""

import math
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
from conftest import TINY_CONFIG, make_columns
from evaluation_helpers import FAST_OPTIONS, record_jobs  # noqa: F401 - the fixture `jobs`

from diffplan import DiffplanError
from diffplan.envs.locomotion import LocomotionEnv
from diffplan.evaluate import compare, evaluate
from diffplan.guidance.rules import RULES
from diffplan.train import train

RULE_TEMPLATE = "def custom(x, step):\n    return x, step.denoise(x + {} * step.push(x))\n"
ENVIRONMENT_TEMPLATE = """
import gymnasium
import numpy as np

class Line(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        self.step_count += 1
        return np.zeros(1, np.float32), {} if self.step_count == 30 else 0.0, False, False, {{}}

gymnasium.register("Line-v0", "line_task:Line", max_episode_steps=30)
"""
GAIN = 1.0


@pytest.fixture
def _skip_reports(monkeypatch):
    monkeypatch.setattr("diffplan.evaluate.resources.EvaluationResources.write_report", lambda self, study: None)


@pytest.fixture
def evaluate_cached(tiny_run, jobs, _skip_reports):
    """Evaluate into one directory, and return the number of episodes that were run and the result."""

    def run_evaluation(guidance="dcg", planner=tiny_run, **options):
        jobs.clear()
        result = evaluate(planner, guidance, **{"episodes": 2, "workers": 1, "steps": 1, "out": "results"} | options)
        return len(jobs.seeds), result

    return run_evaluation


@pytest.fixture
def write_environment(monkeypatch):
    """Write the module line_task with a final reward, and train the planner "line" on the first call."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_module():
        sys.modules.pop("line_task", None)
        gymnasium.registry.pop("Line-v0", None)

    def write_module(reward):
        unload_module()
        Path("line_task.py").write_text(ENVIRONMENT_TEMPLATE.format(reward))
        if not Path("line").exists():
            train(make_columns(dims=(1, 1)), "line", task="line_task:Line-v0", **TINY_CONFIG)

    yield write_module
    unload_module()


def count_cached_episodes(directory="study"):
    try:
        with closing(sqlite3.connect(f"file:{directory}/episodes.sqlite?mode=ro", uri=True)) as database:
            return database.execute("SELECT count(*) FROM episodes").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def test_cache_misses_after_change_of_settings_weights_or_config(evaluate_cached, tiny_runs, capsys):
    shutil.copytree(tiny_runs[0], "planner")
    assert [evaluate_cached(planner="planner", episodes=count)[0] for count in (2, 2, 5)] == [2, 0, 3]
    assert "reused 2 cached episodes, and ran 3" in capsys.readouterr().err
    for change in ({"temperature": 0.9}, {"physics": "gymnasium"}, {"replan_every": 2}, {"proposal": 0.5}):
        assert evaluate_cached(planner="planner", **change)[0] == 2
    shutil.copytree(tiny_runs[1], "planner", dirs_exist_ok=True)
    assert evaluate_cached(planner="planner")[0] == 2


def test_cache_misses_after_edit_of_rule(evaluate_cached, capsys):
    counts = []
    for factor in (1, 1, 2, "float(open('factor').read())", "float(open('factor').read())"):
        Path("rules.py").write_text(RULE_TEMPLATE.format(factor))
        Path("factor").write_text("1")
        counts.append(evaluate_cached("rules.py:custom")[0])
    assert counts == [2, 0, 2, 2, 2]
    assert "never reused" in capsys.readouterr().err


def test_cache_misses_after_edit_of_global_that_helper_reads(evaluate_cached):
    helper = "import gain_config\n\ndef read_gain(module):\n    return module.GAIN\n\n"
    Path("rules.py").write_text(helper + RULE_TEMPLATE.format("read_gain(gain_config)"))
    runs = []
    for gain in (1, 1, 30):
        Path("gain_config.py").write_text(f"GAIN = {gain}\n")
        runs.append(evaluate_cached("rules.py:custom", scale=1))
    assert [count for count, _ in runs] == [2, 0, 2]
    assert runs[0][1].returns == runs[1][1].returns != runs[2][1].returns


def read_gain(episode):
    return GAIN


def test_cache_misses_after_assignment_to_global(evaluate_cached, monkeypatch):
    assert [evaluate_cached(metric=read_gain)[0] for _ in range(2)] == [2, 0]
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert evaluate_cached(metric=read_gain)[1].metrics == {"read_gain": [2, 2]}


def test_cache_misses_after_change_of_diffplan_source(evaluate_cached, monkeypatch):
    assert [evaluate_cached(guidance)[0] for guidance in ("dcg", "dcg")] == [2, 0]
    monkeypatch.setattr("diffplan.utils.source_hash.compute_package_hash", lambda name: "edited")
    assert evaluate_cached()[0] == 2


def test_cache_misses_after_monkeypatch_of_builtin_rule_or_environment(evaluate_cached, monkeypatch):
    assert evaluate_cached()[0] == 2
    monkeypatch.setitem(RULES, "dcg", replace(RULES["dcg"], function=RULES["pdg"].function))
    assert evaluate_cached()[0] == 2
    step = LocomotionEnv.step
    monkeypatch.setattr(LocomotionEnv, "step", lambda self, action: step(self, action))
    assert evaluate_cached()[0] == 2


def test_cache_misses_after_change_of_metric_or_objective(evaluate_cached):
    def make_metric(factor):
        return lambda episode: factor * len(episode.rewards)

    def make_objective(factor):
        return lambda plan: -(plan.observations[..., 0] - factor).square().sum(1)

    for keyword, make_function in (("metric", make_metric), ("objective", make_objective)):
        assert [evaluate_cached(**{keyword: make_function(factor)})[0] for factor in (1, 1, 2)] == [2, 0, 2]


def test_cache_misses_after_edit_of_environment(evaluate_cached, write_environment):
    """The reward comes at the last step, which the probe of the environment's behavior does not reach."""
    runs = []
    for reward in (1.0, 1.0, 100.0):
        write_environment(reward)
        count, result = evaluate_cached(planner="line", task="line_task:Line-v0")
        runs.append((count, result.mean_return, result.is_reproducible))
    assert runs == [(2, 1, True), (0, 1, True), (2, 100, True)]


@pytest.mark.usefixtures("_skip_reports")
def test_irreproducible_environment_is_unpaired_and_not_cached(write_environment, jobs):
    write_environment("np.random.default_rng().random()")
    for _ in range(2):
        jobs.clear()
        study = compare("line", ["dcg"], task="line_task:Line-v0", tune=False, out="study", **FAST_OPTIONS)
        assert len(jobs.seeds) == 12
    assert [evaluation.is_reproducible for evaluation in study.evaluations] == [False] * 3
    assert [comparison.is_paired for comparison in study.groups[0].comparisons] == [False] * 2
    assert "unpaired" in study.markdown().lower()


@pytest.mark.usefixtures("_skip_reports")
@pytest.mark.parametrize("workers", [1, 2])
def test_failing_method_loses_no_episode_of_other_methods(tiny_run, workers):
    options = FAST_OPTIONS | {"out": "study", "workers": workers}
    diverging = {"diverging": lambda x, step: (x, step.denoise(x) * math.nan), "dcg": "dcg"}
    with pytest.raises(DiffplanError, match=r"diverging on .* not finite"):
        compare(tiny_run, diverging, tune=False, **options)
    assert count_cached_episodes() == 12
    compare(tiny_run, ["dcg"], tune=False, **options)
    assert count_cached_episodes() == 12


def test_failing_metric_loses_no_other_episode(evaluate_cached):
    with pytest.raises(DiffplanError, match="ZeroDivisionError"):
        evaluate_cached(episodes=4, metric=lambda episode: 1 / (episode.seed - 1))
    assert count_cached_episodes("results") == 3


def test_killed_comparison_resumes(cli, tiny_run, jobs):
    command = ["compare", str(tiny_run), "--no-tune", "--best-of", "0", "--episodes", "150", "--workers", "1"]
    process = subprocess.Popen([sys.executable, "-m", "diffplan", *command, "--out", "study"])
    while not count_cached_episodes():
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.wait()
    resumed = cli.run_json(*command, "--out", "study")
    assert 0 < len(jobs.seeds) < 600 == count_cached_episodes()
    assert resumed["groups"] == cli.run_json(*command)["groups"]
