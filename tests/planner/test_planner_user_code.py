"""User-defined rules, objectives and constraints run in the traced graph, which is never stale."""

import gc
import pickle
import time

import numpy as np
import pytest
import torch
from planner_helpers import make_noise

import diffplan
from diffplan import DiffplanError
from diffplan.envs.tasks import find_task, make_env
from diffplan.guidance.rules import RULES
from diffplan.planner.backend.eager import EagerFunction
from diffplan.planner.backend.runtime import onnxruntime

OBSERVATIONS = np.random.default_rng(0).normal(size=(4, 11)).astype(np.float32)


@pytest.fixture
def eager_calls(monkeypatch):
    calls, original = [], EagerFunction.__call__
    monkeypatch.setattr(EagerFunction, "__call__", lambda self, *arrays: calls.append(1) or original(self, *arrays))
    return calls


def compute_verified_actions(planner, observations=OBSERVATIONS, **arguments):
    """Return the planned actions on fixed noise, after comparing them with those of eager torch."""
    arguments["noise"] = make_noise(planner, len(observations))
    actions = planner.plan(observations, **arguments).actions
    np.testing.assert_allclose(actions, planner.plan(observations, explain=True, **arguments).actions, atol=1e-4)
    return actions


def assert_consecutive_results_differ(results):
    assert all(np.abs(results[index] - results[index + 1]).max() > 1e-2 for index in range(len(results) - 1))


@diffplan.rule(search={"beta": [0, 0.5]})
def apply_momentum(x, step, beta=0.5):
    step.memory["velocity"] = velocity = beta * step.memory.get("velocity", 0) + step.push(x)
    return x, step.denoise(x + velocity)


def penalize_height(plan):
    return -(plan.observations[:, 1:, 0] + 0.5).relu().square().mean(dim=1)


def limit_height_and_actions(plan):
    plan.observations[..., 0].clamp_(max=-0.2)
    return plan._replace(actions=plan.actions.clamp(-0.1, 0.1))


def make_logging_rule(log):
    return lambda x, step: log.append(step.sigma) or RULES["dcg"](x, step)


@pytest.mark.parametrize("candidates", [1, 3])
def test_rule_objective_and_constraint_are_traced_pickled_and_exported(tiny_run, eager_calls, capsys, candidates):
    arguments = {"objective": penalize_height, "value_weight": 0.5, "constraint": limit_height_and_actions}
    planner = diffplan.load(tiny_run, apply_momentum, scale=0.5, candidates=candidates, **arguments)
    actions = [compute_verified_actions(planner) for _ in range(3)][-1]
    assert len(eager_calls) == 1

    policy, noise = pickle.loads(pickle.dumps(planner.make_policy())), make_noise(planner, 4)
    assert policy.backend == "onnxruntime"
    plans = policy.planner(OBSERVATIONS, noise)
    np.testing.assert_allclose(plans[..., 11:], actions, atol=1e-4)
    assert plans[:, 1:, 0].max() <= np.float32(-0.2)
    assert np.abs(actions).max() <= np.float32(0.1)
    np.testing.assert_allclose(plans[:, 0, :11], OBSERVATIONS, atol=1e-5)

    session = onnxruntime.InferenceSession(planner.to_onnx())
    (exported,) = session.run(None, {"observation": OBSERVATIONS, "noise": noise})
    np.testing.assert_allclose(exported, actions[:, 0], atol=1e-4)
    assert "eager PyTorch" not in capsys.readouterr().err


def test_parameter_is_passed_to_rule(tiny_run):
    dcg, without_momentum, with_momentum = (
        compute_verified_actions(diffplan.load(tiny_run, guidance, scale=0.5, **parameters))
        for guidance, parameters in (("dcg", {}), (apply_momentum, {"beta": 0}), (apply_momentum, {"beta": 0.9}))
    )
    np.testing.assert_allclose(without_momentum, dcg, atol=1e-5)
    assert np.abs(with_momentum - dcg).max() > 1e-3


def test_changed_tensor_reuses_graph(tiny_run, eager_calls):
    targets = torch.tensor([[-0.5], [0.0], [0.5], [0.9]])  # one for each batch element, whatever the candidate count

    def track_targets(plan):
        return -(plan.actions[:, :, 0] - targets.data).square().mean(dim=1)

    planner = diffplan.load(tiny_run, scale=1, candidates=3)
    results = [compute_verified_actions(planner, objective=track_targets)]
    targets *= -1
    results.append(compute_verified_actions(planner, objective=track_targets))
    targets.numpy()[:] = 0.3  # bypasses torch's version counter
    results.append(compute_verified_actions(planner, objective=track_targets))
    targets = torch.full((4, 1), -0.3)
    results.append(compute_verified_actions(planner, objective=lambda plan: track_targets(plan)))
    assert len(eager_calls) == 2  # the lambda is new code
    targets = torch.full((4, 1), 0.6)
    results.append(compute_verified_actions(planner, objective=track_targets))
    assert len(eager_calls) == 2
    assert_consecutive_results_differ(results)


@pytest.mark.parametrize("is_traceable", [True, False])
def test_per_element_targets_work_with_user_rule(tiny_run, is_traceable):
    targets = torch.tensor([[-0.5], [0.0], [0.5], [0.9]])

    def apply_dcg(x, step):
        return x, step.denoise(x + step.push(x) * (1 if is_traceable else bool(x.isfinite().all())))

    arguments = {
        "objective": lambda plan: -(plan.actions[:, :, 0] - targets).square().mean(dim=1),
        "constraint": lambda plan: (plan.observations, plan.actions.minimum(targets.unsqueeze(2))),
    }
    expected, planner = (
        diffplan.load(tiny_run, rule, scale=1, candidates=2, **arguments) for rule in ("dcg", apply_dcg)
    )
    for _ in range(2):
        np.testing.assert_allclose(compute_verified_actions(planner), compute_verified_actions(expected), atol=1e-4)


def test_graph_tracks_containers_arrays_and_helpers(tiny_run):
    options, array, number = {"sign": 1}, np.zeros(1), 0.5

    def shift_actions(actions):
        return actions - number

    def objective(plan):
        return options["sign"] * (shift_actions(plan.actions[:, :, 0]) - torch.tensor(array)).square().sum(dim=1)

    planner, results = diffplan.load(tiny_run, scale=1, objective=objective), []

    def record_actions():
        results.append([compute_verified_actions(planner, OBSERVATIONS[:1]) for _ in range(2)][-1])
        frozen_plans = planner.make_policy().planner(OBSERVATIONS[:1], make_noise(planner, 1))
        np.testing.assert_allclose(frozen_plans[..., 11:], results[-1], atol=1e-4)

    record_actions()
    options["sign"] = -1
    record_actions()
    array[0] = -1
    record_actions()
    number = 2
    record_actions()
    assert_consecutive_results_differ(results)


def test_changing_number_is_not_retraced_on_each_call(tiny_run, capsys, eager_calls):
    planner = diffplan.load(tiny_run, steps=1)
    for target in np.linspace(0, 1, 70).tolist():
        planner.act(OBSERVATIONS[0], lambda plan, target=target: -(plan.actions[:, 0, 0] - target).square())
    assert len(eager_calls) == 70
    assert capsys.readouterr().err.count("store it in a tensor") == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, step: (x, step.denoise(x) * min(1, 1e6 / x.abs().max().item())), "Python"),
        (lambda x, step: (x, step.denoise(x) + 0 * time.time()), "it uses time"),
        (lambda x, step: (x, step.denoise(x) + 0 * np.random.default_rng().normal()), "random numbers"),
        (make_logging_rule([]), "modifies values that it closes over"),
    ],
)
def test_untraceable_rule_runs_eagerly_with_one_message(tiny_run, capsys, function, reason):
    planner = diffplan.load(tiny_run, function)
    actions = [compute_verified_actions(planner) for _ in range(2)][-1]
    policy = pickle.loads(pickle.dumps(planner.make_policy()))
    assert policy.backend == "torch"
    np.testing.assert_allclose(policy.planner(OBSERVATIONS, make_noise(planner, 4))[..., 11:], actions, atol=1e-5)
    assert capsys.readouterr().err.count(reason) == 1


def test_export_rejects_untraceable_rule_in_one_line(tiny_run):
    planner = diffplan.load(tiny_run, lambda x, step: (x, step.denoise(x) * min(1, x.abs().max().item())))
    with pytest.raises(DiffplanError, match=r"\Athis planner cannot be exported: .*Python.*\Z"):
        planner.to_onnx()


def test_side_effects_come_from_real_calls_only(tiny_run):
    log = []
    planner = diffplan.load(tiny_run, make_logging_rule(log), steps=2)
    for _ in range(3):
        planner.act(OBSERVATIONS[0])
    assert len(log) == 6


@pytest.mark.parametrize("units", [1e-3, 1, 1e3])
def test_objective_steers_plan_in_any_units(units):
    env = make_env(find_task("hopper"))
    observations = np.array([env.reset(seed=seed)[0] for seed in range(7)])

    def compute_actions(target, value_weight=0):
        def objective(plan):
            return -units * (plan.actions[:, :, 0] - target).square().mean(1)

        planner = diffplan.load("hopper-medium", seed=0, scale=0.6, shape="constant")
        return planner.plan(observations, objective, value_weight).actions

    low, high = compute_actions(-0.8), compute_actions(0.8)
    assert (high[:, :, 0].mean(1) > low[:, :, 0].mean(1) + 0.05).all()
    assert not np.allclose(compute_actions(0.8, value_weight=1), high)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda plan: plan.actions.sum(), "one number per plan"),
        (lambda plan: plan.actions[:, 0], "one number per plan"),
        (lambda plan: 1.0, "got float"),
        (lambda plan: plan.actions.detach().sum((1, 2)), "not differentiable"),
        (lambda plan: plan.actions.sum((1, 2)) * np.nan, "not finite"),
    ],
)
@pytest.mark.parametrize("rule", ["dcg", apply_momentum])
def test_invalid_objective_is_rejected(tiny_run, rule, objective, message):
    with pytest.raises(DiffplanError, match=message):
        diffplan.load(tiny_run, rule).act(OBSERVATIONS, objective)
    with pytest.raises(DiffplanError, match=message):
        diffplan.load(tiny_run, rule, objective=objective).make_policy().act(OBSERVATIONS)


@pytest.mark.parametrize("weight", [0.5, 1, 3])
@pytest.mark.parametrize(
    "objective", [lambda plan: 0 * plan.actions.sum((1, 2)), lambda plan: torch.zeros(len(plan.actions))]
)
def test_flat_objective_leaves_value_guidance_unchanged(tiny_run, objective, weight):
    planner = diffplan.load(tiny_run, scale=1)
    noise = make_noise(planner, 4)
    expected = planner.plan(OBSERVATIONS, noise=noise, explain=True).actions
    actual = planner.plan(OBSERVATIONS, objective, weight, noise=noise, explain=True).actions
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_distant_penalty_is_independent_of_units(tiny_run):
    planner = diffplan.load(tiny_run, scale=1, temperature=5, sigma_max=1, clip=False)
    noise = make_noise(planner, 4)

    def compute_states(units):
        def objective(plan):
            return -units * (plan.observations[:, 1:].abs() - 4).relu().sum((1, 2))

        return planner.plan(OBSERVATIONS, objective, noise=noise, explain=True).observations

    np.testing.assert_allclose(compute_states(1e-3), compute_states(1e3), atol=1e-4)
    assert np.abs(compute_states(1e-3) - compute_states(0)).max() > 1e-2


def test_constraint_applies_at_every_sampling_step(tiny_run):
    plan = diffplan.load(tiny_run).plan(OBSERVATIONS, constraint=limit_height_and_actions, explain=True)
    assert plan.estimates.observations[:, :, 1:, 0].max() < -0.2 + 1e-6
    with pytest.raises(DiffplanError, match="observations and actions"):
        diffplan.load(tiny_run).act(OBSERVATIONS, constraint=lambda plan: plan.actions)


def test_eager_planning_leaks_no_tensors(tiny_run):
    planner, counts = diffplan.load(tiny_run, make_logging_rule([]), objective=penalize_height), []
    for _ in range(3):
        planner.act(OBSERVATIONS)
        gc.collect()
        counts.append(sum(type(value) is torch.Tensor for value in gc.get_objects()))
    assert counts[1] == counts[2]
