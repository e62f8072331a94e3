"""The default guidance scales that training stores."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from conftest import make_columns
from train_helpers import BanditEnv, build_tiny, make_bandit_columns, train_tiny

import diffplan
from diffplan.evaluate import evaluate
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.train import calibration
from diffplan.train.critics import find_critic


def test_training_learns_known_value_and_guidance_increases_it():
    gymnasium.register("Bandit-v0", BanditEnv, max_episode_steps=20)
    columns = make_bandit_columns(4000)
    overrides = {
        "task": "Bandit-v0",
        "steps": 250,
        "improvement_scale": 0.3,
        "critic": {"discount": 0.8, "batch": 256, "learning_rate": 0.01, "weight_decay": 0},
        "actor_critic": {"discount": 0.5, "learning_rate": 0.01, "steps": 250},
        "denoiser": {"batch": 256, "selectivity": 0},
    }
    run = train_tiny("run", columns, **overrides)
    # The best action earns 72% more than the mean one, and 1% more in the second dataset.
    flat_run = train_tiny("flat", columns | {"rewards": 2.5 + 0.014 * (columns["rewards"] - 2.5)}, **overrides)
    assert diffplan.load(flat_run).settings.scale == 0 < diffplan.load(run).settings.scale
    model = read_checkpoint(run).model
    value = model.components["state_value"](torch.zeros(1, 1)) * model.value_statistics.return_scale
    assert value.item() == pytest.approx(2.5 / (1 - 0.8), rel=0.03)
    unguided, guided = (evaluate(run, rule, episodes=20, workers=1) for rule in ("none", "dcg"))
    assert unguided.mean_return == pytest.approx(50, abs=4)
    assert guided.mean_return > unguided.mean_return + 8
    saturated = evaluate(run, "pdg", scale=100, episodes=1, workers=1, clip=False)
    assert saturated.mean_return == pytest.approx(20 * 4.3, rel=1e-3)


def test_every_gradient_rule_starts_with_the_same_action_deviation():
    columns = make_columns([300] * 2, [False] * 2)
    run = train_tiny("run", columns, steps=30, guidance_shift=0.3, denoiser={"selectivity": 0})
    unguided_actions = diffplan.load(run, "none", temperature=0).act(columns["observations"])
    for rule in ("pdg", "dcg", "diffuser", "dps", "drgd", "mpgd"):
        deviation = np.linalg.norm(
            diffplan.load(run, rule, temperature=0).act(columns["observations"]) - unguided_actions
        )
        assert deviation / np.linalg.norm(columns["actions"] - unguided_actions) == pytest.approx(0.3, rel=0.1), rule


@pytest.mark.parametrize(
    ("improvement", "overrides", "expected"),
    [
        (0.3, {}, 0.4),
        (0.1, {}, 0.0),  # 0.8 / 82 is negligible
        (0.6, {}, 0.8 * 16 / 17),
        (math.inf, {}, 0.8),
        (0.1, {"improvement_scale": 0}, 0.8),
        (0.3, {"least_headroom": 0.31}, 0.0),
        # 20 steps at tau = 0.03 make 0.6 backups of 20 rewards each.
        (math.inf, {"critic": {"discount": 0.9}}, 0.8 * (1 - 0.9**12) ** 2),
    ],
)
def test_target_deviation_grows_with_improvement_and_convergence(monkeypatch, improvement, overrides, expected):
    monkeypatch.setattr(find_critic("critic"), "estimate_improvement", lambda critic, indices: improvement)
    deviations = []
    monkeypatch.setattr(calibration, "_calibrate_scale", lambda *arguments: deviations.append(arguments[-1]) or 1.0)
    keywords = {"critics": ["critic"], "critic": {"discount": 0.01}, "guidance_shift": 0.8, "improvement_scale": 0.3}
    train_tiny("run", **keywords | overrides)
    assert max(deviations, default=0.0) == pytest.approx(expected)


def test_explicit_scale_is_not_calibrated():
    assert diffplan.load(train_tiny("run", steps=2, planning={"scale": 0.123})).settings.scale == 0.123


@pytest.mark.parametrize("blend", [0, 1])
def test_only_critics_that_guide_count_toward_estimated_improvement(monkeypatch, blend):
    monkeypatch.setattr(find_critic("critic"), "estimate_improvement", lambda critic, indices: 0.0)
    monkeypatch.setattr(find_critic("actor_critic"), "estimate_improvement", lambda critic, indices: 1.0)
    assert (
        diffplan.load(train_tiny("run", steps=3, least_headroom=0.5, planning={"blend": blend})).settings.scale > 0
    ) == bool(blend)


@pytest.mark.parametrize(
    ("reward", "terminated", "overrides"),
    [
        (0.0, False, {}),
        (0.0, True, {}),
        (-1.0, False, {}),
        (0.0, False, {"recipe": "diffuser", "horizon": 4, "value": {"widths": (16, 64)}, "planning": {"steps": 2}}),
    ],
)
def test_constant_rewards_are_reported_and_guide_no_rule(capsys, reward, terminated, overrides):
    columns = make_columns(terminated=[terminated] * 3) | {"rewards": np.full(150, reward)}
    run = train_tiny("run", columns, steps=3, **overrides)
    log, metadata = capsys.readouterr().err, read_checkpoint(run).metadata
    assert f"The rewards are constant ({reward:g})" in log
    assert "improvement" not in log
    assert any("rewards are constant" in note for note in metadata.data.notes)
    assert {(preset.sampler_config.scale, preset.sampler_config.target) for preset in metadata.presets.values()} == {
        (0, 0)
    }
    unguided, guided = (diffplan.load(run, rule, seed=0) for rule in ("none", "dcg"))
    assert guided.settings.candidates == 1
    np.testing.assert_allclose(guided.act(np.zeros(11)), unguided.act(np.zeros(11)), atol=1e-5)


def test_constant_reward_guides_when_episodes_terminate(capsys):
    """A reward of 1 for each step before a fall, as in InvertedPendulum, makes the return the episode's length."""
    run = train_tiny("run", make_columns() | {"rewards": np.ones(150)}, steps=3)
    assert "constant" not in capsys.readouterr().err
    assert diffplan.load(run).settings.scale > 0


def test_constant_custom_reward_is_reported(capsys):
    run = train_tiny("run", steps=3, reward=lambda plan: 0 * plan.actions[:, 0, 0])
    assert "The rewards are constant" in capsys.readouterr().err
    assert diffplan.load(run).settings.scale == 0


def test_estimated_improvement_is_bounded_where_the_sampled_rewards_are_zero():
    setup = build_tiny(make_columns() | {"rewards": np.repeat([0.0, 1.0], [100, 50])})
    for critic in setup.critics:
        assert critic.normalize_reward_gain(torch.tensor(0.01), torch.arange(100)) == pytest.approx(0.01 / (0.1 / 3))
        assert abs(critic.estimate_improvement(torch.arange(100))) < 100
