"""Compared methods differ only in the settings that their results name."""

from itertools import permutations

import pytest
from evaluation_helpers import FAST_OPTIONS, index_evaluations, index_outcomes, no_op_rule, write_presets

import diffplan
from diffplan.evaluate import ComparisonConfig, compare
from diffplan.evaluate.methods import SHARED_FIELDS, build_methods
from diffplan.planner.checkpoint import PRETRAINED_CHECKPOINTS, read_checkpoint

AGREEING = {"scale": 0.3, "proposal": 0.5, "blend": 20, "clip": True, "temperature": 0.7, "candidates": 2}
DIFFERENT = {"scale": 0.2, "proposal": 1.0, "blend": 0, "clip": False, "solver": "ddpm", "candidates": 3}


def sum_first_action(plan):
    return plan.actions[..., 0].sum(1)


def build_sampler_configs(planner, rules, **options):
    config, overrides = ComparisonConfig.split_keywords(options)
    methods = build_methods(read_checkpoint(planner), rules, overrides, config)
    return {method.label: method.planner.settings for method in methods if method.planner}


@pytest.mark.parametrize(
    ("presets", "options"),
    [
        ({}, {"tuning_episodes": 1}),
        ({}, {"tune": False, "proposal": 0.7, "clip": True, "blend": 5, "candidates": 2}),
        ({"pdg": AGREEING, "dcg": AGREEING}, {"tuning_episodes": 1}),
        ({"pdg": DIFFERENT, "dcg": AGREEING}, {"tune": False}),
        ({"pdg": {"proposal": 1}, "dcg": {"proposal": 1}}, {"tune": False, "objective": sum_first_action}),
        ({}, {"tune": False, "proposal": 1, "objective": sum_first_action}),
    ],
)
def test_no_op_rule_ties_with_unguided(tiny_run, tmp_path, presets, options):
    planner = write_presets(tiny_run, tmp_path / "planner.safetensors", **presets)
    study = compare(planner, ["pdg", "dcg", no_op_rule], **options, **FAST_OPTIONS)
    evaluations = index_evaluations(study)
    assert evaluations["no_op_rule"].returns == evaluations["none"].returns
    assert index_outcomes(study.groups[0])["no_op_rule", "none"] in ("equivalent", "guidance off")


def test_no_op_rule_ties_with_unguided_on_pretrained_planner():
    unguided, no_op, _ = compare(
        "hopper-medium", [no_op_rule], tune=False, episodes=2, workers=1, best_of=0
    ).evaluations
    assert no_op.returns == unguided.returns
    assert no_op.actor_mixing_weight == 0


@pytest.mark.parametrize("name", PRETRAINED_CHECKPOINTS)
def test_custom_rule_and_baselines_share_all_settings_on_pretrained_planner(name):
    for rules in ([], ["dcg"], ["pdg", "dcg", "dps", "cfg"]):
        configs = build_sampler_configs(name, [*rules, no_op_rule])
        best_of = configs["best-of-8"].replace(candidates=1) if configs["none"].candidates == 1 else configs["none"]
        compared = configs["none"], configs["no_op_rule"], best_of
        assert len({tuple(config.get_value(field) for field in SHARED_FIELDS) for config in compared}) == 1


def test_specified_proposal_applies_to_every_sampling_method(tiny_run):
    options = FAST_OPTIONS | {"best_of": 2, "episodes": 2}
    without, mixed = (compare(tiny_run, ["dcg", "cfg"], tune=False, **options, **x) for x in ({}, {"proposal": 0.5}))
    for before, after in zip(without.evaluations[:-1], mixed.evaluations[:-1], strict=True):
        assert (before.actor_mixing_weight, after.actor_mixing_weight, after.method_settings["proposal"]) == (
            0,
            0.5,
            0.5,
        )
        assert before.returns != after.returns
    assert mixed.evaluations[-1].returns == without.evaluations[-1].returns  # the actor


@pytest.mark.parametrize(("pdg_proposal", "expected_baseline"), [(0.5, 0.5), (1.0, 0.0)])
def test_stored_proposal_is_kept_named_and_never_tuned(tiny_run, tmp_path, pdg_proposal, expected_baseline):
    presets = {"pdg": {"proposal": pdg_proposal}, "dcg": {"proposal": 0.5}}
    planner = write_presets(tiny_run, tmp_path / "planner.safetensors", **presets)
    study = compare(planner, tuning_episodes=1, save_tuned="tuned", **FAST_OPTIONS | {"best_of": 2})
    expected = [expected_baseline, pdg_proposal, 0.5, expected_baseline, 0]
    assert [evaluation.actor_mixing_weight for evaluation in study.evaluations] == expected
    assert [evaluation.method_settings.get("proposal", 0) for evaluation in study.evaluations] == expected
    assert diffplan.load("tuned/planner.safetensors", "none").settings.proposal == 0


def test_methods_do_not_depend_on_rule_order_or_other_defaults(tiny_run, tmp_path):
    planner = write_presets(tiny_run, tmp_path / "planner.safetensors", pdg=DIFFERENT, dcg=AGREEING)
    defaults = {"steps": 7, "solver": "ddpm", "candidates": 16, "clip": True}
    rule = diffplan.rule(no_op_rule, defaults=lambda config: defaults)
    expected = build_sampler_configs(planner, ["pdg", "dcg"])
    for rules in permutations(["pdg", "dcg", rule]):
        configs = build_sampler_configs(planner, rules)
        rule_config = configs.pop("no_op_rule")
        assert configs == expected
        assert {name: rule_config.get_value(name) for name in defaults} == defaults


def test_results_name_rule_defaults_and_ignore_order(tiny_run):
    rule = diffplan.rule(no_op_rule, defaults=lambda config: {"solver": "ddpm"})
    first, second = (
        index_evaluations(compare(tiny_run, rules, tuning_episodes=1, **FAST_OPTIONS))
        for rules in ([rule, "dcg"], ["dcg", rule])
    )
    assert first["no_op_rule"].method_settings["solver"] == "ddpm"
    for label, evaluation in first.items():
        assert (evaluation.returns, evaluation.tuning) == (second[label].returns, second[label].tuning)
