"""The settings that a rule starts from, and the actor mixing weight."""

from dataclasses import replace

import numpy as np
import pytest
from planner_helpers import OBSERVATIONS, make_checkpoint

import diffplan
from diffplan import DiffplanError, Planner, Settings
from diffplan.guidance.rules import find_rule
from diffplan.planner.checkpoint import Preset
from diffplan.planner.planner import create_agent


def add_presets(checkpoint, configs):
    presets = {key: Preset(sampler_config=config) for key, config in configs.items()}
    return replace(checkpoint, metadata=checkpoint.metadata.replace(presets=presets))


def skip_guidance(x, step):
    return x, step.denoise(x)


def sum_actions(plan):
    return plan.actions.sum(dim=(1, 2))


@pytest.mark.parametrize("rule", ["none", "pdg", "dcg", "dps", "cfg", skip_guidance])
def test_proposal_moves_action_toward_actor_under_every_rule(rule):
    checkpoint = make_checkpoint()
    actor_actions = create_agent(checkpoint, "actor").act(OBSERVATIONS)
    actions = [Planner(checkpoint, rule, seed=0, scale=0, proposal=weight).act(OBSERVATIONS) for weight in (0, 0.5, 1)]
    distances = [np.abs(action - actor_actions).mean() for action in actions]
    assert distances[0] > 2 * distances[1] > 4 * distances[2]


@pytest.mark.parametrize("proposal", [0, 0.5])
@pytest.mark.parametrize("arguments", [{}, {"objective": sum_actions}])
def test_rule_without_guidance_equals_unguided_at_any_proposal(proposal, arguments):
    checkpoint = make_checkpoint()
    expected = Planner(checkpoint, "none", seed=0, proposal=proposal).act(OBSERVATIONS)
    for rule, scale in ((skip_guidance, 1), ("dcg", 0)):
        planner = Planner(checkpoint, rule, seed=0, proposal=proposal, scale=scale, **arguments)
        np.testing.assert_allclose(planner.act(OBSERVATIONS), expected, atol=1e-6)


def test_stored_proposal_is_dropped_only_if_objective_replaces_value():
    checkpoint = add_presets(make_checkpoint(), {"dcg": Settings(scale=1, proposal=0.5)})
    for value_weight, proposal in ((0, 0), (1, 0.5)):
        planner = Planner(checkpoint, seed=0, objective=sum_actions, value_weight=value_weight)
        assert planner.settings.proposal == proposal
        actions = Planner(checkpoint, seed=0).act(OBSERVATIONS, sum_actions, value_weight)
        np.testing.assert_array_equal(actions, planner.act(OBSERVATIONS))


@pytest.mark.parametrize(
    ("fields", "cause"), [({"has_actor": False}, "no actor"), ({"inverse_dynamics": True}, "states")]
)
def test_proposal_is_rejected_if_it_cannot_apply(fields, cause):
    checkpoint = add_presets(make_checkpoint(**fields), {"dcg": Settings(scale=1, proposal=0.5)})
    assert Planner(checkpoint).settings.proposal == 0
    with pytest.raises(DiffplanError, match=f"proposal must be 0 .*{cause}"):
        Planner(checkpoint, proposal=0.5)


def test_objective_gets_default_scale_if_stored_scale_is_zero():
    checkpoint = add_presets(make_checkpoint(), {"pdg": Settings(scale=0)})

    def compute_actions(objective=None, **keywords):
        return Planner(checkpoint, "pdg", seed=0, **keywords).plan(OBSERVATIONS, objective).actions

    unguided, guided = compute_actions(), compute_actions(sum_actions)
    assert guided.mean() > unguided.mean() + 0.01
    planner = Planner(checkpoint, "pdg", seed=0, objective=sum_actions)
    np.testing.assert_allclose(planner.plan(OBSERVATIONS).actions, guided, atol=1e-4)
    np.testing.assert_allclose(compute_actions(sum_actions, scale=0), unguided, atol=1e-4)


def test_objective_is_rejected_by_rule_that_ignores_it():
    with pytest.raises(DiffplanError, match="none ignores an objective"):
        Planner(make_checkpoint(), "none").act(OBSERVATIONS, sum_actions)


def test_user_rule_starts_from_dcg_preset_without_message(capsys):
    checkpoint = add_presets(make_checkpoint(), {"dcg": Settings(scale=1.5, steps=7), "other@0123": Settings()})
    assert Planner(checkpoint, skip_guidance).settings == Settings(scale=1.5, steps=7)
    assert capsys.readouterr().err == ""


def test_tuned_settings_follow_source_code_and_lapse_with_one_message(tmp_path, capsys):
    def load_rule(filename, source):
        (tmp_path / filename).write_text(source)
        return find_rule(f"{filename}:custom")

    source = "def custom(x, step, gain=1.0):\n    return x, step.denoise(x + gain * step.push(x))\n"
    tuned = Settings(scale=7, parameters={"gain": 3.0})
    checkpoint = add_presets(make_checkpoint(), {load_rule("original.py", source).preset_key: tuned})
    assert Planner(checkpoint, load_rule("moved.py", f"# a comment\n\n{source}")).settings == tuned
    assert capsys.readouterr().err == ""

    edited = load_rule("edited.py", source.replace("x + gain", "x - gain"))
    assert [Planner(checkpoint, edited).settings.scale for _ in range(2)] == [0.4, 0.4]
    assert capsys.readouterr().err.count("stores settings for custom: not using them") == 1


def test_settings_of_unhashable_rule_lapse_with_message(capsys):
    rule = diffplan.rule(eval("lambda x, step: (x, step.denoise(x))"), label="custom")  # has no source file
    checkpoint = add_presets(make_checkpoint(), {"custom@0123456789abcdef": Settings(scale=7)})
    assert Planner(checkpoint, rule).settings.scale == 0.4
    assert "not using them" in capsys.readouterr().err
