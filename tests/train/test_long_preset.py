"""The conditional moments and the per-step value, against a linear Gaussian system with closed-form answers."""

import gymnasium
import numpy as np
import pytest
import torch
from train_helpers import build_tiny, read_weights_hash, train_tiny

import diffplan
from diffplan import DiffplanError
from diffplan.guidance.rules import RULES
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.train import train

DECAY, ACTION_STD, HORIZON = 0.8, 0.2, 8
STATE_STD = ACTION_STD / np.sqrt(1 - DECAY**2)  # stationary
TINY_LONG = {"recipe": "long", "moments": {"batch": 32, "widths": (32, 32)}}


class LinearEnv(gymnasium.Env):
    """s′ = DECAY s + a. The reward is 1 + a, so a larger action is better at every step."""

    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,)), gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(0, STATE_STD, 1).astype(np.float32)
        return self.state, {}

    def step(self, action):
        self.state = DECAY * self.state + action
        return self.state, 1 + float(action[0]), False, False, {}


@pytest.fixture(scope="module")
def linear_run(tmp_path_factory):
    generator = np.random.default_rng(0)
    actions = generator.normal(0, ACTION_STD, (40, 500, 1)).clip(-1, 1).astype(np.float32)
    states = [generator.normal(0, STATE_STD, (500, 1)).astype(np.float32)]
    for action in actions[:-1]:
        states.append(DECAY * states[-1] + action)
    observations, actions = (np.swapaxes(array, 0, 1).reshape(-1, 1) for array in (np.array(states), actions))
    timeouts = np.arange(len(actions)) % 40 == 39
    columns = {"observations": observations, "actions": actions, "rewards": 1 + actions[:, 0]}
    columns |= {"terminals": 0 * timeouts, "timeouts": timeouts}
    gymnasium.register("LinearGaussian-v0", LinearEnv, max_episode_steps=40)
    stage = {"steps": 300, "batch": 128, "widths": (32, 32)}
    stages = dict.fromkeys(("value", "moments", "response"), stage) | {
        "critic": stage | {"discount": 0.9, "expectile": 0.5}
    }
    stages["denoiser"] = stage | {"steps": 20, "selectivity": 0}
    options = {"task": "LinearGaussian-v0", "horizon": HORIZON, "critics": ["critic"], "guidance_shift": 0}
    return train(columns, tmp_path_factory.mktemp("linear"), recipe="long", **options, **stages)


def test_moments_match_closed_form_of_linear_system(linear_run):
    model, steps = read_checkpoint(linear_run).model, np.arange(HORIZON)
    mean, std = model.compute_moments(model.build_condition(torch.tensor([[0.4]])))
    mean, std = model.normalizer.unnormalize(mean)[0].numpy(), (std * model.normalizer.std)[0].numpy()
    np.testing.assert_allclose(mean, np.column_stack([0.4 * DECAY**steps, 0 * steps]), atol=0.05)
    state_std = STATE_STD * np.sqrt(1 - DECAY ** (2 * steps))
    np.testing.assert_allclose(std[1:, 0], state_std[1:], rtol=0.15)
    np.testing.assert_allclose(std[:, 1], ACTION_STD, rtol=0.15)


def test_denoiser_equals_gaussian_posterior_mean_when_backbone_outputs_zero(linear_run):
    model = read_checkpoint(linear_run).model
    for parameter in model.components["denoiser"].backbone.output.parameters():
        parameter.zero_()
    condition, x = torch.tensor([[0.5]]), torch.randn(1, HORIZON, 2, generator=torch.Generator().manual_seed(0))
    mean, std = model.compute_moments(condition)
    expected = mean + std**2 / (std**2 + 0.3**2) * (x - mean)
    torch.testing.assert_close(model.build_sampling_problem(condition, 0.0, 0.0).denoiser(x, 0.3), expected)


def test_predicted_return_rises_by_discounted_reward_of_each_planned_action(linear_run):
    plans = np.zeros((1 + HORIZON, HORIZON, 2), np.float32)
    plans[1:, :, 1] = ACTION_STD * np.eye(HORIZON)
    returns = diffplan.load(linear_run).predict_return(plans)
    np.testing.assert_allclose(returns[1:] - returns[0], ACTION_STD * 0.9 ** np.arange(HORIZON), rtol=0.25)


@pytest.mark.parametrize("rule", ["pdg", "dcg"])
def test_guidance_raises_every_planned_action(linear_run, rule):
    unguided, guided = (diffplan.load(linear_run, rule, scale=scale, temperature=0).plan([0.0]) for scale in (0, 1))
    assert (guided.actions > unguided.actions + 0.02).all()


def test_action_response_matches_impulse_response_of_linear_system(linear_run):
    model = read_checkpoint(linear_run).model
    mean, _ = model.compute_moments(model.build_condition(torch.tensor([[0.2]])))
    plan = model.to_plans(mean)
    changed_plan = plan.clone()
    changed_plan[0, 0, 1] += 0.25
    changes = model.to_plans(model.make_state_predictor(mean)(model.to_segments(changed_plan))) - plan
    np.testing.assert_allclose(changes[0, :, 0], [0, *0.25 * DECAY ** np.arange(HORIZON - 1)], atol=0.035)


@pytest.mark.parametrize("rule", ["pdg", "dcg"])
@pytest.mark.parametrize("target", [-1.0, 1.0])
def test_objective_on_later_states_steers_the_executed_action(linear_run, rule, target):
    def objective(plan):
        return -(plan.observations[:, 3:, 0] - target).square().sum(dim=1)

    policy = diffplan.load(linear_run, rule, objective=objective, scale=1, temperature=0).make_policy()
    assert policy.act([0.0]).item() * target > 0.05
    assert policy.backend == "onnxruntime"


def test_long_planner_traces_every_rule_and_resumes_from_its_config():
    run = train_tiny("run", guidance_shift=0, **TINY_LONG)
    for rule in RULES:
        policy = diffplan.load(run, rule, seed=0).make_policy()
        assert np.isfinite(policy.act(np.zeros(11))).all()
        assert policy.backend == "onnxruntime"
    assert read_weights_hash(train_tiny("again", config=run / "config.toml")) == read_weights_hash(run)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"stride": 2, "horizon": 4}, "stride = 1"), ({"critics": ["return"]}, "'return' lacks")],
)
def test_per_step_value_rejects_unsupported_config(overrides, message):
    with pytest.raises(DiffplanError, match=message):
        build_tiny(**TINY_LONG, **overrides)
