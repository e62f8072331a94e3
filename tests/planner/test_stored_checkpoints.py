"""Checkpoints that released versions wrote, which are never rewritten. The expected values come from those releases."""

from pathlib import Path

import numpy as np
import pytest

import diffplan
from diffplan.envs.rollout import run_episodes
from diffplan.envs.tasks import make_env_spec
from diffplan.planner.checkpoint import read_checkpoint, write_checkpoint

STORED = Path(__file__).parents[1] / "stored"
TUNED, GOAL = STORED / "0.3.0/tuned.safetensors", STORED / "0.3.0/goal.safetensors"
OBSERVATION = np.linspace(-1, 1, 11)


@diffplan.rule(label="Momentum")
def apply_momentum(x, step, beta=0.5):
    step.memory["velocity"] = velocity = beta * step.memory.get("velocity", 0) + step.push(x)
    return x, step.denoise(x + velocity)


@pytest.mark.parametrize(
    ("release", "rule", "settings", "action", "value"),
    [
        ("0.1.0", "dcg", {}, [-0.700695, -0.521668, 0.037356], 22.47403),
        ("0.2.0", "none", {}, [-0.085698, -0.310401, -0.022000], -9.363603),
        ("0.2.0", "pdg", {"scale": 0.5}, [-0.056776, -0.349238, -0.034853], -8.920833),
        ("0.2.0", "dcg", {"scale": 0.5}, [-0.058944, -0.337696, -0.031437], -9.012391),
        ("0.2.0", "cfg", {}, [-0.126838, -0.363833, -0.061043], -9.29526),
        ("0.2.0", "drgd", {"scale": 0.5}, [-0.060807, -0.408675, -0.026599], -9.032445),
    ],
)
def test_format_1_checkpoint_plans_as_its_release(release, rule, settings, action, value):
    plan = diffplan.load(STORED / release / "finished", rule, temperature=0, **settings).plan(OBSERVATION)
    np.testing.assert_allclose(plan.actions[0], action, atol=1e-4)
    assert plan.value == pytest.approx(value, abs=1e-3)


def test_format_1_checkpoint_pads_horizon_to_power_of_two():
    plan = diffplan.load(STORED / "0.2.0/horizon-5.safetensors", "none", temperature=0).plan(OBSERVATION)
    np.testing.assert_allclose(plan.actions[-1], [-0.087085, -0.484672, -0.488338], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rule", "settings", "action", "value"),
    [
        ("tuned", "none", {}, [-0.18082, -0.1193, -0.103097], 21.43873),
        ("tuned", "pdg", {}, [0.00141, 0.028325, 0.237369], 22.24112),
        ("tuned", "dcg", {}, [-0.001897, 0.013977, 0.233242], 22.08922),
        ("tuned", "diffuser", {}, [-0.000167, 0.024288, 0.236302], 22.18114),
        ("tuned", "dps", {}, [-0.002922, 0.011361, 0.234249], 22.11294),
        ("tuned", "cfg", {}, [-0.161177, -0.084008, -0.138635], 21.39919),
        ("tuned", "drgd", {}, [0.006071, -0.01231, 0.192179], 22.09846),
        ("tuned", apply_momentum, {}, [-0.001631, -0.001693, 0.226919], 21.98532),
        ("goal", "none", {}, [0.06459, -0.142968], -4.57024),
        ("goal", "pdg", {"scale": 0.5}, [0.06701, -0.133611], -4.35244),
        ("goal", "dcg", {"scale": 0.5}, [0.066315, -0.135715], -4.39131),
        ("goal", "cfg", {}, [0.068861, -0.135527], -4.50803),
        (
            "diffuser",
            "diffuser",
            {"scale": 0.5, "solver": "ddpm", "candidates": 3},
            [-0.573571, -0.311399, -0.161693],
            -63.59042,
        ),
    ],
)
def test_format_2_checkpoint_plans_as_its_release(name, rule, settings, action, value):
    planner = diffplan.load(STORED / f"0.3.0/{name}.safetensors", rule, seed=0, **settings)
    plan = planner.plan([1, 1, 0.5, -0.5], goal=(3, 2)) if name == "goal" else planner.plan(OBSERVATION)
    np.testing.assert_allclose(plan.actions[0], action, atol=1e-5)
    assert plan.value == pytest.approx(value, abs=1e-3)


def test_format_2_actor_and_objective_act_as_their_release():
    np.testing.assert_allclose(
        diffplan.load(TUNED, "actor").act(OBSERVATION), [0.032245, -0.017607, 0.312871], atol=1e-5
    )
    action = diffplan.load(TUNED, seed=0).act(OBSERVATION, lambda plan: plan.actions.sum((1, 2)))
    np.testing.assert_allclose(action, [-0.100929, -0.024523, -0.011151], atol=1e-5)


def test_format_2_rollout_executes_same_actions_for_same_seeds():
    planner = diffplan.load(GOAL, scale=0.5)
    episodes = run_episodes(make_env_spec(planner.checkpoint.metadata.task), planner.make_policy(5), [3, 7])
    expected = [[0.078060, -0.110626], [0.085923, -0.119330]]
    np.testing.assert_allclose([episode.actions[12] for episode in episodes], expected, atol=1e-5)


def test_migration_stores_effective_proposal():
    presets = read_checkpoint(TUNED).metadata.presets  # the file has 0.5 in every preset
    proposals = {key: preset.sampler_config.proposal for key, preset in presets.items()}
    assert proposals == dict.fromkeys(presets, 0.5) | {"none": 0, "cfg": 0}


@pytest.mark.parametrize(("path", "expected"), [(GOAL, True), (TUNED, False)])
def test_migration_enables_clipping_only_for_goal_planners(path, expected):
    metadata = read_checkpoint(path).metadata
    assert {record.sampler_config.clip for record in (metadata, *metadata.presets.values())} == {expected}


def test_migration_keeps_tuned_settings_of_user_rule_with_message(capsys):
    settings = diffplan.load(TUNED, apply_momentum).settings
    assert (settings.scale, settings.parameters) == (0.271, {"beta": 0.25})
    assert capsys.readouterr().err.count("stores settings for Momentum: using them") == 1
    without_parameter = diffplan.rule(lambda x, step: apply_momentum(x, step), label="Momentum")
    assert diffplan.load(TUNED, without_parameter).settings == settings.replace(parameters={})


@pytest.mark.parametrize("path", [TUNED, GOAL, STORED / "0.2.0/horizon-5.safetensors"])
def test_migrated_checkpoint_is_unchanged_by_rewriting(path):
    migrated = read_checkpoint(path)
    write_checkpoint(Path("copy.safetensors"), migrated.model, migrated.metadata)
    copy = read_checkpoint("copy.safetensors")
    assert (copy.model.config, copy.metadata) == (migrated.model.config, migrated.metadata)
    assert copy.weights_hash == migrated.weights_hash
