"""Each backbone, critic and plan layout is trained, stored, traced and exported like the default."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY_CONFIG, make_columns
from train_helpers import build_tiny, make_maze_columns, make_tiny_keywords, train_tiny

import diffplan
from diffplan import DiffplanError
from diffplan.data.loading import load_dataset
from diffplan.evaluate import evaluate
from diffplan.planner.backend.runtime import OnnxFunction
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.planner.trajectory_spec import TrajectorySpec
from diffplan.train import train
from diffplan.train.critics import CRITICS
from diffplan.train.critics.critic import Critic

VARIANTS = {
    "states only": {"inverse_dynamics": True},
    "strided": {"stride": 3},
    "odd horizon": {"horizon": 5},
    "padded horizon": {"horizon": 5, "denoiser": {"pad_horizon": True}},
    "transformer": {"denoiser": {"backbone": "transformer", "widths": (32, 32)}},
    "return-to-go": {"critics": ["return"]},
    "three critics": {"critics": ["return", "critic", "actor_critic"]},
    "diffuser": {
        "recipe": "diffuser",
        "horizon": 6,
        "value": {"widths": (16, 64)},
        "planning": {"steps": 2, "candidates": 2},
    },
}


def sample_eagerly(planner, observations):
    """Return the normalized segments that the planner's rule gives in plain torch, with zero noise."""
    model, config = planner.checkpoint.model, planner.settings
    problem = model.build_sampling_problem(model.build_condition(torch.from_numpy(observations)), 0, config.blend)
    noise = [torch.zeros(len(observations), *model.condition_mask.shape)] * planner.rule.count_noise_draws(config)
    return diffplan.sample(problem, planner.rule, config, noise)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_same_actions_in_torch_and_onnx(variant):
    planner = diffplan.load(train_tiny("run", steps=3, **VARIANTS[variant]), scale=0.5, temperature=0)
    model, config, observations = planner.checkpoint.model, planner.settings, make_columns()["observations"][:3]
    expected = model.spec.get_actions(model.to_plans(sample_eagerly(planner, observations))[:, 0]).clamp(-1, 1)
    noise = np.zeros((3, config.solver_noise_draws, config.candidates, *model.condition_mask.shape), np.float32)
    np.testing.assert_allclose(planner.act(observations), expected, atol=1e-4)
    np.testing.assert_allclose(OnnxFunction(planner.to_onnx())(observations, noise), expected, atol=1e-4)
    assert not np.allclose(diffplan.load("run", scale=0, temperature=0).act(observations), expected, atol=1e-4)
    plan = planner.plan(observations[0])
    assert plan.actions.shape == (model.spec.horizon, 3)
    assert np.isfinite(plan.value)


@pytest.mark.parametrize("horizon", [1, 2, 3, 5, 12, 32])
def test_traced_plan_matches_eager_plan_at_any_horizon(horizon):
    run, observations = train_tiny("run", horizon=horizon, steps=2), np.zeros((1, 11), np.float32)
    for rule in ("dcg", "drgd"):
        planner = diffplan.load(run, rule, temperature=0, steps=1, refinements=int(rule == "drgd"))
        model, actions = planner.checkpoint.model, planner.plan(observations[0]).actions
        assert actions.shape == (horizon, 3)
        assert planner.make_policy().backend == "onnxruntime"
        expected = model.spec.get_actions(model.to_plans(sample_eagerly(planner, observations)))[0].clamp(-1, 1)
        np.testing.assert_allclose(actions, expected, atol=1e-4)


@pytest.mark.parametrize("option", [None, "condition_on_positions_only", "translation_invariant_inverse_dynamics"])
def test_goal_options_default_to_true_and_can_be_disabled(option):
    goals = {option: False} if option else {}
    run = train_tiny("run", make_maze_columns(), task="maze2d-umaze", steps=2, horizon=2, guidance_shift=0, goals=goals)
    model = read_checkpoint(run).model
    # Two conditions that differ only in the velocity, and two pairs of states that differ only by a translation.
    features = model.condition_encoder(torch.tensor([[0.0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1]]))
    states = torch.tensor([[0.0, 0, 1, 1], [1, 1, 1, 1]])
    actions = model.predict_action(states, states + 0.5)
    assert torch.allclose(*features) == (option != "condition_on_positions_only")
    assert torch.allclose(*actions) == (option != "translation_invariant_inverse_dynamics")
    assert np.isfinite(diffplan.load(run).act(np.ones(4), goal=(1, 2))).all()


def test_noise_augmentation_multiplies_noise_by_up_to_four():
    setup = build_tiny(prior_only=True, denoiser={"stray_share": 0.25})
    (stage,), calls = setup.trainer.stages, []
    stage.network.register_forward_pre_hook(lambda network, inputs: calls.append(inputs))
    stage.prepare()
    stage.compute_losses(torch.zeros(8000, dtype=torch.long), torch.Generator().manual_seed(0))
    ((noisy, sigma, *_),) = calls
    noise = (noisy - setup.segments.transitions[:4]) / sigma
    assert not noise[:, 0, :11].any()
    # The mean square of a log-uniform factor between 1 and 4 is 15 / (2 ln 4).
    assert noise[:, 1:].square().mean() == pytest.approx(0.75 + 0.25 * 15 / (2 * np.log(4)), rel=0.03)


def test_return_critic_matches_direct_sum():
    columns = make_columns()
    (critic,) = build_tiny(columns, critics=["return"], critic={"discount": 0.9}).critics
    rewards, episode_ends = columns["rewards"] - 100 * columns["terminals"], np.repeat([60, 100, 150], [60, 40, 50])
    expected = [rewards[index:end] @ 0.9 ** np.arange(end - index) for index, end in enumerate(episode_ends)]
    np.testing.assert_allclose(critic.compute_labels(), expected, atol=1e-4)


def test_registered_critic_gets_a_value_head_with_its_label_statistics(monkeypatch):
    class RewardCritic(Critic):
        def compute_labels(self):
            return self.segments.rewards

    monkeypatch.setitem(CRITICS, "reward", RewardCritic)
    columns = make_columns()
    statistics = read_checkpoint(train_tiny("run", steps=2, horizon=1, critics=["reward"])).model.value_statistics
    assert statistics.label_mean.item() == pytest.approx(columns["rewards"].mean(), abs=1e-6)
    assert statistics.label_std.item() == pytest.approx(columns["rewards"].std(), abs=1e-6)


def test_inverse_dynamics_learns_known_system():
    """In x′ = x + a / 10, the action between two states is ten times their difference."""
    actions = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
    states = np.pad(np.cumsum(actions, axis=0) - actions, ((0, 0), (0, 8))) / 10
    columns = {"observations": states, "actions": actions, "rewards": actions[:, 0], "terminals": 0 * actions[:, 0]}
    inverse = {"batch": 64, "widths": (32, 32), "learning_rate": 0.02, "steps": 400}
    run = train_tiny("run", columns, inverse_dynamics=True, prior_only=True, steps=1, inverse=inverse)
    observations, waypoints = torch.tensor(np.stack([states[:500], states[1:501]])).float()
    predicted = read_checkpoint(run).model.track_waypoints(observations, waypoints)
    assert np.abs(predicted.numpy() - actions[:500]).mean() < 0.1


def test_waypoints_are_one_stride_ahead():
    spec = TrajectorySpec(observation_dim=1, action_dim=1, horizon=3, stride=4)
    plans = np.array([[[0.0, 9], [4, 9], [8, 9]]])
    assert [spec.get_waypoints(plans, step).item() for step in range(7)] == [4, 5, 6, 7, 8, 8, 8]


def test_custom_reward_changes_guidance_and_keeps_frozen_denoiser():
    columns = make_columns([300] * 4, [False] * 4)
    keywords = make_tiny_keywords(steps=150, critic={"discount": 0.5, "steps": 5}, critics=["critic"])
    base = read_checkpoint(train(columns, "base", **keywords | {"denoiser": keywords["denoiser"] | {"steps": 5}}))
    del keywords["denoiser"]
    Path("rewards.py").write_text("up = lambda plan: plan.actions[:, 0, 0]\ndown = lambda plan: -up(plan)\n")
    mean_actions = []
    for name in ("up", "down"):
        planner = diffplan.load(
            train(columns, name, reward=f"rewards.py:{name}", from_planner="base", **keywords), "pdg"
        )
        denoisers = (model.components["denoiser"].state_dict() for model in (planner.checkpoint.model, base.model))
        torch.testing.assert_close(*denoisers, atol=0, rtol=0)
        assert planner.checkpoint.metadata.data.mean_return == base.metadata.data.mean_return
        mean_actions.append(planner.act(columns["observations"][:200])[:, 0].mean())
    assert mean_actions[0] > mean_actions[1] + 0.3
    evaluation = evaluate("up", episodes=1, workers=1)
    assert np.isfinite(evaluation.promised).all()
    assert evaluation.realised == [None]
    with pytest.raises(DiffplanError, match="horizon cannot be changed"):
        train(columns, "other", from_planner="base", **keywords, horizon=8)
    with pytest.raises(DiffplanError, match="mutually exclusive"):
        train(columns, "other", from_planner="base", **keywords, prior_only=True)
    with pytest.raises(DiffplanError, match="other settings"):
        train(columns, "up", reward="rewards.py:down", from_planner="base", **keywords)


def test_steps_keyword_leaves_frozen_stages_of_config_file_unchanged(tiny_run):
    run = train(make_columns(), "run", config=tiny_run / "config.toml", from_planner=tiny_run, steps=2, trust_rows=True)
    config = read_checkpoint(run).metadata.train_config
    assert (config["value"]["steps"], config["denoiser"]["steps"]) == (2, 20)


@pytest.mark.parametrize("reward", [lambda plan: 1.0, lambda plan: plan.actions.sum(), lambda plan: plan.missing])
def test_train_rejects_invalid_reward(reward):
    with pytest.raises(DiffplanError, match="reward"):
        train(load_dataset(make_columns(), "hopper", trust_rows=True), "run", reward=reward, **TINY_CONFIG)
    assert not Path("run").exists()
