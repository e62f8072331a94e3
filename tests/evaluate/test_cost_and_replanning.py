import math

import numpy as np
import pytest
from evaluation_helpers import FAST_OPTIONS, index_evaluations, record_jobs  # noqa: F401

import diffplan
from diffplan import DiffplanError
from diffplan.evaluate import ComparisonConfig, compare, evaluate
from diffplan.evaluate.methods import build_methods
from diffplan.evaluate.report.figures import list_figure_factories
from diffplan.evaluate.report.recording import RecordedEpisode
from diffplan.evaluate.report.terminal import build_study_summary
from diffplan.evaluate.resources import EvaluationResources
from diffplan.evaluate.results import compute_cost_means
from diffplan.evaluate.rollout import diagnostics
from diffplan.planner.checkpoint import read_checkpoint

OPTIONS = FAST_OPTIONS | {"episodes": 2, "tune": False}


@diffplan.policy
class CountingPolicy:
    def __init__(self, budget=1):
        self.budget, self.value_evaluations = budget, 0

    def act(self, observations):
        self.value_evaluations += self.budget
        return np.ones((1, 3))


def test_budget_gives_equal_counted_evaluations_in_every_format(tiny_run):
    """In two steps, dcg makes 2 denoiser and 4 value passes per candidate. Ranking adds 1 value pass."""
    study = compare(tiny_run, ["dcg", CountingPolicy], budget=21, **OPTIONS | {"best_of": 8})
    evaluations = index_evaluations(study)
    costs = {label: tuple(compute_cost_means([entry]).values()) for label, entry in evaluations.items()}
    assert costs == {
        "none": (2, 0),
        "dcg": (6, 15),
        "best-of-N": (14, 7),
        "actor": (0, 0),
        "CountingPolicy": (None, 21),
    }
    assert [evaluations[label].method_settings["candidates"] for label in ("dcg", "best-of-N")] == [3, 7]

    score_table = build_study_summary(study)[0]
    assert score_table.header[-3:] == ["denoiser /step", "value /step", "latency (ms)"]
    assert [row[-3:-1] for row in score_table.rows if row[0] == "dcg"] == [["6", "15"]]
    for text in (score_table.to_markdown(), study.markdown(), study.latex(), study._repr_html_()):
        assert "matched at up to 21" in text
        assert "3 for dcg; 7 for best-of-N" in text
    assert "| Value /step | 0 | 0 | 15 | 21 | 7 |" in study.markdown()
    assert r"Denoiser /step & 2 & 0 & 6 & n/a & 14 \\" in study.latex()
    episodes = study.frame().query("guidance == 'dcg'")
    assert (episodes.denoiser_evaluations.tolist(), episodes.value_evaluations.tolist()) == ([6, 6], [15, 15])
    assert (episodes.latency_ms > 0).all()
    axes = list_figure_factories(study)["cost"].draw().axes[0]
    markers = [line.get_xydata().tolist() for line in axes.lines if line.get_marker() == "o"]
    assert [[21, pytest.approx(evaluations["dcg"].score)]] in markers


@pytest.mark.parametrize(
    ("overrides", "options", "expected"),
    [
        ({"candidates": 1}, {"budget": 20}, (6, 1)),
        ({"steps": 2}, {"budget": 7, "replan_every": 4}, (2, 4)),
        ({"steps": 2}, {"budget": 6}, (2, 1)),
    ],
)
def test_budget_selects_largest_setting_within_it(tiny_run, overrides, options, expected):
    (method,) = build_methods(
        read_checkpoint(tiny_run), "dcg", overrides, ComparisonConfig(**options), baselines=False
    )[:1]
    assert (method.planner.settings.steps, method.planner.settings.candidates) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 5}, "dcg needs 6 evaluations"),
        ({"budget": 50, "candidates": 2}, "at most one of them"),
        ({"warm_start_steps": 3}, "warm_start_steps"),
        ({"replan_threshold": 0}, "replan_threshold"),
        ({"device": "cuda:99"}, "device 'cuda:99' is not available"),
    ],
)
def test_compare_rejects_option_before_any_episode(tiny_run, jobs, options, message):
    with pytest.raises(DiffplanError, match=message):
        compare(tiny_run, ["dcg"], out="out", **OPTIONS | options)
    assert not jobs


def test_replanning_options_change_counts_and_cache_key(tiny_run, jobs, monkeypatch):
    monkeypatch.setattr(EvaluationResources, "write_report", lambda self, study: None)
    options = {"episodes": 1, "workers": 1, "steps": 3, "replan_every": 2, "out": "out"}
    cold, warm, reactive = (
        evaluate(tiny_run, "none", **options, **extra)
        for extra in ({}, {"warm_start_steps": 1}, {"replan_threshold": 1e-6})
    )
    assert len(jobs) == 3
    assert cold.denoiser_evaluations == [3 * math.ceil(cold.steps[0] / 2) / cold.steps[0]]
    assert warm.denoiser_evaluations == [(2 + math.ceil(warm.steps[0] / 2)) / warm.steps[0]]
    assert (reactive.denoiser_evaluations, reactive.plan_count) == ([3], reactive.steps)
    assert (cold.policy_options, warm.policy_options) == ({}, {"warm_start_steps": 1})


def test_diagnostics_and_recordings_use_only_new_plans_under_threshold(tiny_run, monkeypatch):
    samples, copy_state = [], diagnostics.DiagnosticsCollector._copy_state

    def record_sample(self, index, env, observation):
        samples.append((observation[:5], env.unwrapped.data.qpos[1:].copy()))
        return copy_state(self, index, env, observation)

    monkeypatch.setattr(diagnostics, "DIAGNOSTIC_INTERVAL", 1)
    monkeypatch.setattr(diagnostics.DiagnosticsCollector, "_copy_state", record_sample)
    options = {"replan_every": 4, "replan_threshold": 0.9}
    evaluation = evaluate(tiny_run, "none", episodes=3, workers=1, steps=1, **options)
    scheduled_count = sum(math.ceil(step_count / 4) for step_count in evaluation.steps)
    assert scheduled_count < sum(evaluation.plan_count) < sum(evaluation.steps)
    assert len(samples) > 3
    np.testing.assert_allclose(*zip(*samples, strict=True), atol=1e-4)

    method = build_methods(read_checkpoint(tiny_run), "none", {"steps": 1}, ComparisonConfig(**options))[0]
    recording = RecordedEpisode(method, 0)
    assert len(recording.plans) == evaluation.plan_count[0]
    for step, plan in recording.plans.items():
        np.testing.assert_allclose(plan[0, :11], recording.episode.observations[step], atol=1e-4)
