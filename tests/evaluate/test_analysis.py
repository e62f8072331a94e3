import numpy as np
import pytest
from evaluation_helpers import FAST_OPTIONS, index_outcomes

from diffplan import DiffplanError
from diffplan.evaluate import compare, evaluate
from diffplan.evaluate.analysis import analyze_pairs, analyze_sweep, find_method, select_pairs

NORMALIZED = {}
RAW = {"time_limit": 200, "reference_returns": None}


@pytest.fixture(scope="module")
def template(tiny_runs):
    return evaluate(tiny_runs[0], episodes=4, workers=1, steps=1, scale=1)


def analyze_tasks(template, task_changes, margin=None, groups=None):
    """Analyze one planner for each entry of `task_changes`. The returns of two methods differ by ±0.1."""
    evaluations = [
        template.replace(
            planner=str(index),
            guidance=label,
            task=template.task.replace(**changes),
            returns=(100 + offset * np.array([1, -1, 1, -1])).tolist(),
        )
        for index, changes in enumerate(task_changes)
        for label, offset in (("pdg", 0.0), ("dcg", 0.1))
    ]
    groups = groups or {str(index): [str(index)] for index in range(len(task_changes))}
    return analyze_pairs(evaluations, groups, [("dcg", "pdg")], margin)


@pytest.mark.parametrize(
    ("task_changes", "has_overall"),
    [
        ([NORMALIZED, {"name": "walker2d"}], True),
        ([RAW, RAW], True),
        ([NORMALIZED, RAW], False),
        ([RAW, RAW | {"time_limit": 300}], False),
        ([RAW, RAW | {"name": "walker2d"}], False),
        ([RAW, RAW | {"arguments": {"forward_reward_weight": 10}}], False),
    ],
)
def test_overall_summary_requires_common_scale(template, task_changes, has_overall):
    assert (analyze_tasks(template, task_changes).overall is not None) == has_overall


def test_group_rejects_mixed_scales(template):
    with pytest.raises(DiffplanError, match="different tasks or time limits"):
        analyze_tasks(template, [NORMALIZED, RAW], groups={"both": ["0", "1"]})


def test_default_margin_applies_to_normalized_scores_only(template):
    def list_outcomes(margin):
        groups = analyze_tasks(template, [NORMALIZED, RAW], margin).groups
        return [(group.margin, group.comparisons[0].verdict.outcome) for group in groups]

    assert list_outcomes(None) == [(1, "equivalent"), (0, "inconclusive")]
    assert list_outcomes(2) == [(2, "equivalent"), (2, "equivalent")]


def test_sweep_omits_changes_between_normalized_and_raw_scores(template):
    points = [
        (1000, analyze_tasks(template, [NORMALIZED, NORMALIZED])),
        (200, analyze_tasks(template, [NORMALIZED, RAW])),
    ]
    normalized_changes, raw_changes = analyze_sweep("train.time_limit", points).points[1].changes
    assert normalized_changes["dcg"].value == 0
    assert raw_changes == {}


def test_verdict_is_guidance_off_when_both_scales_are_zero(tiny_run):
    options = FAST_OPTIONS | {"best_of": 2, "focus": "dcg"}
    outcomes = index_outcomes(compare(tiny_run, ["pdg", "dcg", "cfg"], scale=0, **options).groups[0])
    assert [other for (_, other), outcome in outcomes.items() if outcome == "guidance off"] == ["pdg", "none"]
    assert "guidance off" not in index_outcomes(compare(tiny_run, scale=1e-4, **options).groups[0]).values()


def test_select_pairs_puts_primary_comparison_first():
    assert select_pairs(["dps", "dcg", "pdg", "none", "actor"]) == [
        *[("dcg", "pdg"), ("dcg", "dps")],
        *[("dps", "none"), ("dcg", "none"), ("pdg", "none"), ("dcg", "actor")],
    ]
    assert select_pairs(["none", "actor"]) == [("actor", "none")]
    assert select_pairs(["pdg", "dcg", "none"], focus="pdg") == [("pdg", "dcg"), ("pdg", "none")]
    assert select_pairs(["none", "cfg", "dcg", "pdg"])[:3] == [("dcg", "pdg"), ("dcg", "cfg"), ("cfg", "none")]


def test_find_method_resolves_sources_and_suggests_closest_label():
    assert find_method("split", ["dcg", "Ours"], {"rules.py:split": "Ours"}, "focus") == "Ours"
    with pytest.raises(DiffplanError, match="did you mean 'custom'"):
        find_method("cutsom", ["dcg", "custom"], {}, "focus")
