from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from evaluation_helpers import FAST_OPTIONS, RULE_SOURCE, no_op_rule, record_jobs, write_presets  # noqa: F401

import diffplan
from diffplan import DiffplanError
from diffplan.evaluate import ComparisonConfig, compare
from diffplan.evaluate.config import MAX_EPISODES, MAX_SEED, compute_tuning_budget
from diffplan.evaluate.methods import build_methods
from diffplan.evaluate.tuning.search import compute_middle_weight
from diffplan.evaluate.tuning.tuner import select_methods_to_tune
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.planner.metadata import TuningRecord

BUDGET = compute_tuning_budget(1)
TUNED_PATH = "tuned/tiny-0.safetensors"


def sum_first_action(plan):
    return plan.actions[..., 0].sum(1)


def test_tuning_uses_equal_budgets_and_separate_seeds_and_is_saved(tiny_run, jobs):
    study = compare(tiny_run, ["pdg", "dcg", "cfg"], tuning_episodes=1, save_tuned="tuned", **FAST_OPTIONS)
    assert len(jobs.tuning_seeds) == 3 * BUDGET
    assert min(jobs.tuning_seeds) > MAX_SEED + MAX_EPISODES
    assert all(evaluation.seeds == [0, 1, 2, 3] for evaluation in study.evaluations)
    assert len({e.sampler_config.replace(scale=0, shape="sigma", target=0) for e in study.evaluations[:4]}) == 1
    for evaluation in study.evaluations[1:4]:
        tuning = evaluation.tuning
        assert (tuning.progress[-1][0], evaluation.is_tuning_stored) == (BUDGET, False)
        assert sum(trial.episode_count for trial in tuning.trials) == tuning.episode_count == BUDGET
        assert all((trial.standard_error is None) == (trial.episode_count == 1) for trial in tuning.trials)
        assert {trial.family.partition(" ")[0] for trial in tuning.trials} == {
            "target" * (evaluation.guidance == "cfg")
        }
        assert diffplan.load(TUNED_PATH, evaluation.guidance).settings == evaluation.sampler_config

    compare(tiny_run, ["dcg"], tune=False, save_tuned="tuned", **FAST_OPTIONS)
    jobs.clear()
    repeated = compare(TUNED_PATH, ["pdg", "dcg"], **FAST_OPTIONS)
    assert not jobs.tuning_seeds
    assert [evaluation.is_tuning_stored for evaluation in repeated.evaluations[:3]] == [False, True, True]
    assert repeated.evaluations[2].returns == study.evaluations[2].returns
    compare(TUNED_PATH, ["dcg"], tuning_episodes=1, replan_every=2, **FAST_OPTIONS)
    assert jobs.tuning_seeds


def test_second_search_starts_from_untuned_config(tiny_run, tmp_path):
    planner = write_presets(tiny_run, tmp_path / "tiny-0.safetensors", dcg={"scale": 0.3})
    first = compare(planner, ["dcg"], tuning_episodes=1, save_tuned="tuned", **FAST_OPTIONS).evaluations[1]
    assert first.tuning.initial_config == diffplan.load(planner, steps=2).settings
    _, second, custom, _ = compare(TUNED_PATH, ["dcg", no_op_rule], tuning_episodes=1, **FAST_OPTIONS).evaluations
    assert second.tuning == first.tuning
    assert custom.tuning.initial_config.scale == 0.3

    reshaped = compare(TUNED_PATH, ["dcg"], tuning_episodes=1, shape="sigma2", **FAST_OPTIONS).evaluations[1]
    expected_weight = compute_middle_weight(first.tuning.initial_config)
    assert compute_middle_weight(reshaped.tuning.initial_config) == pytest.approx(expected_weight, rel=0.01)


def test_rule_from_file_is_set_by_flag_tuned_and_saved(cli, tiny_run):
    Path("rules.py").write_text(RULE_SOURCE)
    flags, guidance = ["--episodes", 2, "--steps", 2, "--workers", 1], ["--guidance", "rules.py:custom"]
    actual = cli.run_json("evaluate", tiny_run, *guidance, "--fraction", 2, "--scale", 0.25, *flags[:4], "--workers", 2)
    expected = cli.run_json("evaluate", tiny_run, "--scale", 0.5, *flags)
    assert actual["returns"] == pytest.approx(expected["returns"], rel=1e-3)
    assert "'--fraction'" in cli.expect_error("evaluate", tiny_run, *guidance, "--fracton", 2, "--workers", 1)
    assert "'--episodes'" in cli.expect_error("compare", tiny_run, "--episode", 2, "--workers", 1)

    study = cli.run_json("compare", tiny_run, *guidance, "--tuning-episodes", 1, "--save-tuned", "tuned", *flags)
    evaluation = study["evaluations"][1]
    assert {"fraction 0.25", "fraction 1.0"} <= {trial["family"] for trial in evaluation["tuning"]["trials"]}
    saved = diffplan.load(TUNED_PATH, "rules.py:custom").settings
    assert {name: saved.get_value(name) for name in ("scale", "shape", "fraction", "blend")} == evaluation[
        "method_settings"
    ]


def test_specified_setting_stays_fixed_during_tuning(tiny_run, jobs):
    rule = diffplan.rule(no_op_rule, search={"shape": ["sigma", "constant"], "blend": [0, 1]})
    study = compare(tiny_run, ["dcg", rule], tuning_episodes=1, blend=3, shape="state", **FAST_OPTIONS)
    for evaluation in study.evaluations[1:3]:
        assert (evaluation.sampler_config.blend, evaluation.sampler_config.shape) == (3, "state")
        assert {trial.family for trial in evaluation.tuning.trials} == {""}
    assert len(jobs.tuning_seeds) == 2 * BUDGET


def test_metric_error_is_raised_before_tuning(tiny_run, jobs):
    with pytest.raises(DiffplanError, match="metric <lambda> failed: AttributeError"):
        compare(tiny_run, metric=lambda episode: episode.heights, **FAST_OPTIONS)
    assert len(jobs.seeds) == 1


def test_tuning_satisfies_limit_and_is_stored_for_that_limit_only(tiny_run):
    def tune_with_limit(planner, limit, **options):
        options |= {"metric": {"first": lambda episode: episode.actions[:, 0].mean()}, "limit": limit}
        return compare(planner, ["pdg"], objective=sum_first_action, **FAST_OPTIONS, **options).evaluations[1]

    above = tune_with_limit(tiny_run, "first>=0.5", tuning_episodes=1, save_tuned="tuned")
    assert np.mean(above.metrics["first"]) > 0.45
    assert tune_with_limit(TUNED_PATH, "first>=0.5").is_tuning_stored
    below = tune_with_limit(TUNED_PATH, "first<=0.25")
    assert not below.is_tuning_stored
    assert np.mean(below.metrics["first"]) < 0.3


def test_stored_tuning_applies_to_rule_with_new_parameter():
    checkpoint = read_checkpoint(Path(__file__).parents[1] / "stored/0.2.0/finished")
    tuning = TuningRecord(episode_count=44, physics="d4rl", replan_every=1, trials=[])
    presets = {name: preset.replace(tuning=tuning) for name, preset in checkpoint.metadata.presets.items()}
    checkpoint = replace(checkpoint, metadata=checkpoint.metadata.replace(presets=presets))
    assert not select_methods_to_tune(build_methods(checkpoint, ["dcg", "diffuser"], {}, ComparisonConfig()), None)
