"""Policies: per-episode state and noise, isolation of episodes, and the actor baseline."""

import pickle
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from planner_helpers import GOAL_FIELDS, GOALS, OBSERVATIONS, make_checkpoint, make_noise

import diffplan
from diffplan import DiffplanError, Planner
from diffplan.guidance.rules import RULES
from diffplan.planner.backbones import BACKBONES
from diffplan.planner.planner import create_agent
from diffplan.planner.value_networks import VALUE_NETWORKS

SEEDS = [11, 12, 13]


def run_policy(policy, seeds, observations, goals=None, step_count=4):
    """Return the actions, (step_count, episode_count, action_dim), on a fixed sequence of observations."""
    policy.reset(seeds)
    return np.array([policy.act(observations + 0.1 * step, goals) for step in range(step_count)])


def test_policy_executes_plans_from_noise_stream_of_episode_seed():
    planner = Planner(make_checkpoint(replan_every=3))
    policy = planner.make_policy()
    actions = run_policy(policy, SEEDS, OBSERVATIONS, step_count=5)
    generators = [np.random.default_rng([seed, 1]) for seed in SEEDS]
    for step in (0, 3):
        noise = np.array(
            [generator.standard_normal(planner.policy.noise_shape, np.float32) for generator in generators]
        )
        expected = planner.plan(OBSERVATIONS + 0.1 * step, noise=noise).actions.swapaxes(0, 1)
        np.testing.assert_array_equal(actions[step : step + 3], expected[: min(3, 5 - step)])
    np.testing.assert_array_equal(policy.get_plans([2, 0])[..., 4:], expected.swapaxes(0, 1)[[2, 0]])
    assert (policy.replan_every, policy.planning_count) == (3, 6)
    assert policy.planning_seconds > 0


def test_episodes_keep_own_plans_when_stepped_in_any_order():
    policy = Planner(make_checkpoint(**GOAL_FIELDS)).make_policy(replan_every=2)
    expected = run_policy(policy, SEEDS, OBSERVATIONS, GOALS)
    policy.reset(SEEDS)
    steps = np.zeros(3, int)
    for episodes in ([2], [0, 2], [2, 1, 0], [1], [1, 0, 2], [0, 1]):
        observations = [OBSERVATIONS[episode] + 0.1 * int(steps[episode]) for episode in episodes]
        actions = policy.act(observations, GOALS[episodes], episodes=episodes)
        np.testing.assert_array_equal(actions, expected[steps[episodes], episodes])
        steps[episodes] += 1


def test_policy_without_episode_seeds_follows_planner_seed():
    checkpoint, batch = make_checkpoint(), np.tile(OBSERVATIONS[0], (2, 1))
    first, repeated, other = (Planner(checkpoint, seed=seed).make_policy() for seed in (0, 0, 1))
    actions = first.act(batch)
    assert not np.allclose(actions[0], actions[1])
    np.testing.assert_array_equal(repeated.act(batch[0]), actions[0])
    assert not np.allclose(other.act(batch), actions)
    first.reset()
    assert not np.allclose(first.act(batch), actions)


def test_policy_never_replans_if_requested():
    policy = Planner(make_checkpoint(**GOAL_FIELDS)).make_policy("never")
    assert np.isfinite(run_policy(policy, SEEDS, OBSERVATIONS, GOALS, step_count=20)).all()
    assert policy.planning_count == 3


def test_per_episode_settings_match_separate_policies():
    planner = Planner(make_checkpoint())
    configs = [planner.settings.replace(scale=scale, shape=shape) for scale, shape in [(0, "constant"), (1, "sigma")]]
    actions = run_policy(planner.make_policy(settings=configs), SEEDS[:2], OBSERVATIONS[:2])
    for index, config in enumerate(configs):
        expected = run_policy(planner.make_policy(settings=config), SEEDS[:2], OBSERVATIONS[:2])
        np.testing.assert_array_equal(actions[:, index], expected[:, index])
    policy = planner.make_policy().with_runtime_parameters([config.get_runtime_parameters() for config in configs])
    np.testing.assert_array_equal(run_policy(policy, SEEDS[:2], OBSERVATIONS[:2]), actions)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda planner: planner.make_policy(5), "between 1 and the horizon, 4"),
        (lambda planner: planner.make_policy("never"), "between 1 and the horizon, 4"),
        (lambda planner: planner.make_policy(0), "replan_every must be an integer"),
        (lambda planner: planner.make_policy(1.5), "replan_every must be an integer"),
        (lambda planner: planner.make_policy(settings=[]), "one or more configs"),
        (lambda planner: planner.make_policy(settings=[planner.settings, planner.settings.replace(steps=1)]), "differ"),
        (lambda planner: planner.make_policy(settings=[planner.settings]).act(OBSERVATIONS), "settings for only 1"),
        (lambda planner: planner.make_policy().with_runtime_parameters([[1]]), r"shape \(episode_count, 6\)"),
        (lambda planner: planner.make_policy().reset(3), "seeds must be a sequence"),
        (lambda planner: planner.make_policy().reset([1.5]), "seed must be an integer"),
        (lambda planner: run_policy(planner.make_policy(), [0], OBSERVATIONS), "seeds for only 1"),
        (lambda planner: planner.make_policy().act(OBSERVATIONS, episodes=[0, 0, 1]), "3 distinct indices"),
        (lambda planner: planner.make_policy().act(OBSERVATIONS, episodes=[0, -1, 1]), "index must be an integer"),
        (lambda planner: planner.make_policy().get_plans([0]), "call act first"),
        (lambda planner: planner.policy.actions(np.zeros((3, 4, 6)), OBSERVATIONS, 4), "offset must be an integer"),
        (lambda planner: planner.policy.actions(np.zeros((4, 6)), OBSERVATIONS, 0), "must have shapes"),
    ],
)
def test_policy_rejects_invalid_argument(call, message):
    with pytest.raises(DiffplanError, match=message):
        call(Planner(make_checkpoint(), steps=3))


def test_traced_policies_run_in_process_without_torch():
    checkpoint = make_checkpoint(**GOAL_FIELDS)
    planner = Planner(checkpoint, select_best_particle, seed=0, candidates=2, constraint=limit_actions)
    policies = [planner.make_policy(2), create_agent(checkpoint, "actor").make_policy()]
    code = (
        "import pickle, sys; sys.modules['torch'] = None; policies, inputs = pickle.load(sys.stdin.buffer);"
        "pickle.dump([policy.act(*inputs) for policy in policies for _ in range(3)], sys.stdout.buffer)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps((policies, (OBSERVATIONS, GOALS)))
    )
    expected = [policy.act(OBSERVATIONS, GOALS) for policy in policies for _ in range(3)]
    np.testing.assert_array_equal(pickle.loads(output), expected)


def select_best_particle(x, step):
    best_index = step.value(x).argmax(dim=0, keepdim=True)
    x = x.index_select(0, best_index).expand_as(x)
    return x, step.denoise(x + step.push(x))


def select_best_particle_in_python(x, step):
    x = x[int(step.value(x).argmax())].expand_as(x)
    return x, step.denoise(x + step.push(x))


def center_on_batch_mean(x, step):
    return x, step.denoise(x) - 0.5 * x.mean(dim=0)


def maximize_batch_spread(plan):
    return (plan.actions - plan.actions.mean(dim=0) / 2).square().sum((1, 2))


def limit_actions(plan):
    return plan.observations, plan.actions.clamp(-0.05, 0.05)


def make_noisy_code(kind, draw):
    """Return the keyword argument of `Planner` for user code that calls `draw(tensor)`."""
    return {
        kind: {
            "guidance": lambda x, step: (x, step.denoise(x) + 0.1 * draw(x)),
            "objective": lambda plan: (plan.actions - draw(plan.actions)).square().sum((1, 2)),
            "constraint": lambda plan: (plan.observations, plan.actions + 0.1 * draw(plan.actions)),
        }[kind]
    }


@pytest.mark.parametrize(
    ("arguments", "backend"),
    [
        ({"guidance": select_best_particle}, "onnxruntime"),
        ({"guidance": select_best_particle_in_python}, "torch"),
        ({"guidance": center_on_batch_mean}, "onnxruntime"),
        ({"objective": maximize_batch_spread}, "onnxruntime"),
        ({"constraint": lambda plan: (plan.observations, plan.actions - plan.actions.mean(dim=0) / 2)}, "onnxruntime"),
    ],
)
@pytest.mark.parametrize("candidates", [1, 3])
def test_code_that_reduces_over_batch_cannot_mix_episodes(arguments, backend, candidates):
    policy = Planner(make_checkpoint(), candidates=candidates, **arguments).make_policy(replan_every=2)
    assert policy.backend == backend
    together = run_policy(policy, SEEDS, OBSERVATIONS)
    for index, seed in enumerate(SEEDS):
        np.testing.assert_array_equal(run_policy(policy, [seed], OBSERVATIONS[index]), together[:, index])


@pytest.mark.parametrize("rule", [select_best_particle, select_best_particle_in_python, center_on_batch_mean])
def test_rule_cannot_mix_batch_elements_of_plan(rule):
    planner = Planner(make_checkpoint(), rule, candidates=3)
    noise = make_noise(planner, 3)
    expected = [planner.plan(OBSERVATIONS[index], noise=noise[index]).actions for index in range(3)]
    for explain in (False, False, True):  # eager, traced, and explained
        np.testing.assert_allclose(
            planner.plan(OBSERVATIONS, noise=noise, explain=explain).actions, expected, atol=1e-5
        )


@pytest.mark.parametrize("backbone", BACKBONES)
def test_user_rule_is_traced_through_every_backbone(backbone):
    def apply_dps(x, step):
        return RULES["dps"](x.clone().clamp_(-1e6, 1e6), step)

    value_network = backbone if backbone in VALUE_NETWORKS else "mlp"
    networks = {"denoiser": backbone, "value": value_network}
    checkpoint = make_checkpoint(
        components={name: {"network": network, "hidden_dims": (4, 4)} for name, network in networks.items()}
    )
    planner = Planner(checkpoint, apply_dps, steps=1)
    policy, noise = planner.make_policy(), make_noise(planner, 3)
    assert policy.backend == "onnxruntime"
    expected = Planner(checkpoint, "dps", steps=1).plan(OBSERVATIONS, noise=noise, explain=True).actions
    np.testing.assert_allclose(policy.planner(OBSERVATIONS, noise)[..., 4:], expected, atol=1e-4)


@pytest.mark.parametrize("is_elementwise", [False, True])
def test_rule_sees_particles_of_one_episode_unless_elementwise(is_elementwise):
    shapes = set()

    @diffplan.rule(elementwise=is_elementwise)
    def record_shape(x, step):
        shapes.add((*x.shape, step.particle_count))
        return x, step.denoise(x)

    Planner(make_checkpoint(), record_shape, candidates=5).act(OBSERVATIONS)
    assert shapes == {(15, 4, 6, 15) if is_elementwise else (5, 4, 6, 5)}


@pytest.mark.parametrize("kind", ["guidance", "objective", "constraint"])
@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda x: torch.tensor(np.random.standard_normal(x.shape), dtype=x.dtype),  # noqa: NPY002
        lambda x: random.gauss(),
    ],
    ids=["torch", "numpy", "python"],
)
def test_global_generators_follow_episode_seed(kind, draw, capsys):
    def make_planner():  # at temperature 0, the user's code is the only source of randomness
        return Planner(make_checkpoint(), seed=0, temperature=0, steps=2, **make_noisy_code(kind, draw))

    def get_global_state():
        return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))  # noqa: NPY002

    batch, initial_state = np.tile(OBSERVATIONS[0], (3, 1)), get_global_state()
    together, batch_actions = run_policy(make_planner().make_policy(2), SEEDS, batch), make_planner().act(batch)
    assert get_global_state() == initial_state
    assert re.search("draws random numbers|uses random", capsys.readouterr().err)
    for actions in (together[0], batch_actions):
        assert len(np.unique(actions, axis=0)) == 3

    draw(torch.ones(1))
    policy = pickle.loads(pickle.dumps(make_planner().make_policy(2)))
    np.testing.assert_array_equal(run_policy(policy, SEEDS[2:], batch[0]), together[:, 2])
    np.testing.assert_array_equal(make_planner().act(batch), batch_actions)


@pytest.mark.parametrize("fields", [{"horizon": 5}, {"stride": 3}, {"inverse_dynamics": True}, GOAL_FIELDS])
def test_constraint_binds_every_executed_action(fields):
    def limit_by_state(plan):
        limit = 0.05 * plan.observations[..., :1].abs()
        return plan.observations, plan.actions.minimum(limit).maximum(-limit)

    checkpoint, goals = make_checkpoint(**fields), GOALS if "goal_indices" in fields else None
    limits = 0.05 * np.abs([OBSERVATIONS[:, :1] + 0.1 * step for step in range(12)]) + 1e-6
    unconstrained, constrained = (
        run_policy(Planner(checkpoint, constraint=constraint).make_policy(5), SEEDS, OBSERVATIONS, goals, 12)
        for constraint in (None, limit_by_state)
    )
    assert (np.abs(unconstrained) > limits).mean() > 0.5
    assert (np.abs(constrained) <= limits).all()


def test_action_limits_take_precedence_over_constraint():
    checkpoint = make_checkpoint(action_limit=1.0, stride=3)
    planner = Planner(checkpoint, constraint=lambda plan: (plan.observations, plan.actions.clamp(min=2)))
    assert (run_policy(planner.make_policy(4), SEEDS, OBSERVATIONS) == 1).all()
    assert (planner.policy.actions(np.zeros((3, 4, 6)), OBSERVATIONS, 2) == 1).all()


def test_actor_baseline_returns_actor_network_output():
    checkpoint = make_checkpoint(**GOAL_FIELDS)
    actor, model = create_agent(checkpoint, "actor"), checkpoint.model
    mean, std = model.normalizer.mean, model.normalizer.std
    inputs = (torch.tensor(np.hstack([OBSERVATIONS, GOALS])) - mean[[0, 1, 2, 3, 2, 3]]) / std[[0, 1, 2, 3, 2, 3]]
    expected = model.components["actor"](inputs).tanh() * std[4:] + mean[4:]
    np.testing.assert_allclose(actor.act(OBSERVATIONS, goal=GOALS), expected, atol=1e-6)
    np.testing.assert_allclose(actor.make_policy(5).act(OBSERVATIONS[0], GOALS[0]), expected[0], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda checkpoint: create_agent(checkpoint, "actor").plan(OBSERVATIONS), "no plans"),
        (lambda checkpoint: create_agent(checkpoint, "actor").act(OBSERVATIONS, pins={}), "argument pins"),
        (lambda checkpoint: create_agent(checkpoint, "actor").act(OBSERVATIONS, len), "argument objective"),
        (lambda checkpoint: create_agent(checkpoint, "actor", constraint=limit_actions), "argument constraint"),
        (lambda checkpoint: create_agent(checkpoint, "actor", scale=1), "scale has no effect"),
        (lambda checkpoint: create_agent(checkpoint, "acter"), "did you mean 'actor'"),
        (lambda checkpoint: create_agent(make_checkpoint(has_actor=False), "actor"), "untrained has no actor"),
    ],
)
def test_actor_baseline_rejects_what_needs_a_plan(call, message):
    with pytest.raises(DiffplanError, match=message):
        call(make_checkpoint())
