import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from evaluation_helpers import FAST_OPTIONS, RULE_SOURCE, index_evaluations, record_jobs  # noqa: F401

import diffplan
from diffplan import DiffplanError
from diffplan.cli.main import main
from diffplan.evaluate import Study, compare, evaluate


def list_pairs(study):
    return [(comparison.first, comparison.second) for comparison in study.groups[0].comparisons]


def test_compare_applies_labels_focus_and_baselines(tiny_run):
    def custom_rule(x, step):
        return x, step.denoise(x + step.push(x))

    rules = {"Theirs": "dcg", "Ours": custom_rule}
    study = compare(tiny_run, rules, focus="Ours", scale=0.3, **FAST_OPTIONS | {"best_of": 2})
    evaluations = index_evaluations(study)
    assert list(evaluations) == ["none", "Theirs", "Ours", "best-of-2", "actor"]
    assert [evaluation.is_baseline for evaluation in study.evaluations] == [True, False, False, True, True]
    np.testing.assert_allclose(evaluations["Ours"].returns, evaluations["Theirs"].returns, rtol=1e-3)
    assert list_pairs(study) == [("Ours", other) for other in ("Theirs", "none", "best-of-2", "actor")]
    assert (evaluations["Theirs"].backend, evaluations["Theirs"].training_seed) == ("onnxruntime", 0)
    assert evaluations["actor"].promised == [None] * 4
    assert evaluations["best-of-2"].method_settings == {"candidates": 2}
    assert Study.model_validate_json(study.model_dump_json()) == study


def test_compare_keeps_primary_comparison_under_relabeling(tiny_run):
    study = compare(tiny_run, {"Before": "dcg", "After": "pdg", "Plain": "none"}, tune=False, **FAST_OPTIONS)
    assert list_pairs(study) == [("Before", "After"), ("Before", "Plain"), ("After", "Plain"), ("Before", "actor")]


def test_focus_accepts_function_name_of_labeled_rule(tiny_run):
    source = "import diffplan\nours = diffplan.rule(lambda x, step: (x, step.denoise(x)), label='Ours')"
    Path("labeled.py").write_text(source)
    study = compare(tiny_run, ["labeled.py:ours"], focus="ours", tune=False, **FAST_OPTIONS)
    assert study.groups[0].comparisons[0].first == "Ours"
    assert len(repr(study.evaluations[0])) < len(str(tiny_run)) + 80


def test_compare_uses_rules_and_settings_of_loaded_planners(tiny_run):
    loaded = [diffplan.load(tiny_run, rule, scale=scale, steps=2) for rule, scale in (("diffuser", 0.2), ("dcg", 0.4))]
    study = compare(loaded, episodes=2, workers=1, best_of=0)
    assert list(index_evaluations(study)) == ["none", "diffuser", "dcg", "actor"]
    assert study.evaluations[0].sampler_config.steps == 2
    for planner, evaluation in zip(loaded, study.evaluations[1:], strict=False):
        assert evaluation.returns == evaluate(planner, episodes=2, workers=1).returns
    with pytest.raises(DiffplanError, match="share one sampler"):
        compare([loaded[0], diffplan.load(tiny_run, steps=3)])


def test_compare_rejects_loaded_planners_with_unhashable_objectives(tiny_run):
    first = diffplan.load(tiny_run, "pdg", objective=lambda plan: np.load("a.npy"))
    second = diffplan.load(tiny_run, "dcg", objective=lambda plan: np.load("b.npy"))
    with pytest.raises(DiffplanError, match="the same objective"):
        compare([first, second], **FAST_OPTIONS)


def test_compare_applies_objective_to_rules_and_constraint_to_all_plans(tiny_run):
    def first_action(plan):
        return plan.actions[..., 0].sum(1)

    def clamp_actions(plan):
        return plan._replace(actions=plan.actions.clamp(-0.25, 0.25))

    metrics = {"first": lambda e: e.actions[:, 0].mean(), "largest": lambda e: np.abs(e.actions).max()}
    options = {"objective": first_action, "constraint": clamp_actions, "metric": metrics, "scale": 30}
    unguided, guided, _ = compare(tiny_run, ["pdg"], **options, **FAST_OPTIONS).evaluations
    assert guided.objective_spec == {"objective": "first_action", "constraint": "clamp_actions"}
    assert min(guided.metrics["first"]) > max(unguided.metrics["first"])
    assert max(unguided.metrics["largest"] + guided.metrics["largest"]) <= 0.25 + 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": True, "scale": 1}, "tuning searches scale"),
        ({"target": 1}, "target has no effect"),
        ({"episode": 1}, "did you mean 'episodes'"),
        ({"ray_address": "local"}, "running Ray cluster"),
        ({"focus": "custom"}, "unknown focus"),
        ({"focus": "DCG"}, "did you mean 'dcg'"),
        ({"focus": "DCG", "guidance": {"After": "pdg", "Before": "dcg"}}, "did you mean 'dcg'"),
        ({"guidance": ["Actor"]}, "did you mean 'actor'"),
        ({"guidance": {"none": "dcg"}}, "name of a baseline"),
        ({"guidance": {"actor": "dcg"}}, "name of a baseline"),
        ({"guidance": {"a\nb": "dcg"}}, "one line"),
        ({"guidance": [lambda x, step: (x, x), lambda x, step: (x, -x)]}, "same name"),
        ({"replan_every": "never"}, "strided or state-only"),
        ({"replan_every": 50}, "horizon"),
        ({"any_goal": True}, "has no goal"),
        ({"best_of": 100_000}, r"^best_of = 100000: .* 4096$"),
        ({"limit": "height<1"}, "needs its metric"),
    ],
)
def test_compare_rejects_invalid_option_before_any_work(tiny_run, jobs, options, message):
    with pytest.raises(DiffplanError, match=message):
        compare(tiny_run, out="results", **options)
    assert not jobs
    assert not Path("results").exists()


def test_compare_rejects_duplicate_weights(tiny_run):
    shutil.copytree(tiny_run, "copy")
    with pytest.raises(DiffplanError, match="same weights"):
        compare([tiny_run, "copy"])


def test_compare_rejects_unwritable_directory_before_any_episode(cli, tiny_run, jobs):
    Path("file").touch()
    for flag in ("--out", "--save-tuned"):
        assert "file" in cli.expect_error("compare", tiny_run, flag, "file/inside", "--workers", 1)
    assert not jobs


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_compare_prints_in_encoding_without_minus_sign(tiny_run, monkeypatch, encoding):
    arguments = [
        "compare",
        str(tiny_run),
        "--no-tune",
        "--details",
        "--episodes",
        "2",
        "--steps",
        "1",
        "--workers",
        "1",
    ]
    with Path("out.txt").open("w", encoding=encoding) as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        assert main(arguments) == 0
    assert "dcg - pdg" in Path("out.txt").read_text(encoding).lower()


def test_ray_matches_local_results_after_losing_node(tiny_runs):
    isolate = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or not shutil.which("ip") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("a Ray cluster is only started in a network namespace, which needs root and iproute2")
    Path("rules.py").write_text(RULE_SOURCE)  # not in the working directory of the nodes
    script = Path(__file__).with_name("ray_scenario.py")
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONPATH": os.pathsep.join([str(script.parents[1]), *sys.path]),  # for conftest
    }
    subprocess.run([*isolate, sys.executable, script], env=os.environ | variables, check=True, timeout=280)
    actual = json.loads(Path("scenario.json").read_text())
    expected = compare(tiny_runs, ["dcg", "rules.py:custom"], tune=False, **FAST_OPTIONS | {"episodes": 20})
    assert actual["node_counts"] == [3, 2]
    assert actual["weights"] == [evaluation.weights_sha256 for evaluation in expected.evaluations]
    assert actual["returns"] == [evaluation.returns for evaluation in expected.evaluations]
