import pickle

import numpy as np
import pytest
import torch
from planner_helpers import GOAL_FIELDS, GOALS, OBSERVATIONS, make_checkpoint, make_noise

import diffplan
from diffplan import DiffplanError, Planner
from diffplan.planner.backend.runtime import onnxruntime
from diffplan.planner.checkpoint import read_checkpoint, write_checkpoint
from diffplan.planner.planner import create_agent
from diffplan.planner.trajectory_spec import compute_observation_offset

OFFSET = np.array([0, 0, 5.4e6 + 0.123, -3.1e7])


@pytest.fixture(scope="module")
def goal_checkpoint():
    return make_checkpoint(**GOAL_FIELDS)


def test_plan_ends_at_goal_of_each_call(goal_checkpoint):
    planner = Planner(goal_checkpoint, scale=0.3, temperature=0)
    plans = planner.plan(OBSERVATIONS, goal=GOALS)
    np.testing.assert_allclose(plans.observations[:, -1, 2:], GOALS, atol=1e-5)
    actions = plans.actions[:, 0]
    np.testing.assert_allclose(planner.act(OBSERVATIONS[1], goal=(3, 4)), actions[1], atol=1e-5)
    np.testing.assert_allclose(planner.act(OBSERVATIONS, goal=(3, 4))[1], actions[1], atol=1e-5)
    parts = {"observation": OBSERVATIONS, "achieved_goal": OBSERVATIONS[:, 2:], "desired_goal": GOALS}
    for observation in (parts, parts | {"observation": OBSERVATIONS[:, :2]}):
        np.testing.assert_array_equal(planner.act(observation), actions)
        np.testing.assert_array_equal(planner.make_policy().act(observation), actions)
    with pytest.raises(DiffplanError, match="needs a goal"):
        planner.act(OBSERVATIONS)


def test_pickled_and_exported_planners_take_goals_and_track_plans(goal_checkpoint):
    planner = Planner(goal_checkpoint, scale=0.3)
    compiled, noise = pickle.loads(pickle.dumps(planner.make_policy())).planner, make_noise(planner, 3)
    plans = compiled(OBSERVATIONS, noise, goals=GOALS)
    inputs = {"observation": OBSERVATIONS, "noise": noise, "goal": GOALS}
    (exported,) = onnxruntime.InferenceSession(planner.to_onnx()).run(None, inputs)
    np.testing.assert_allclose(exported, compiled.actions(plans, OBSERVATIONS, 0), atol=1e-5)
    # One stride in, at the plan's second state, tracking gives the plan's second action.
    for functions in (compiled, planner.policy):
        actions = functions.actions(plans, plans[:, 1, :4], planner.architecture.stride)
        np.testing.assert_allclose(actions, plans[:, 1, 4:], atol=1e-5)


@pytest.mark.parametrize("explain", [False, True])
def test_plan_contains_pinned_values(explain):
    pins = {(1, 0): 0.5, (-1, 5): [1, 2, 3], 2: [7, np.nan, 8, np.nan]}
    plan = Planner(make_checkpoint(), scale=1, candidates=2).plan(OBSERVATIONS, pins=pins, explain=explain)
    np.testing.assert_allclose(plan.observations[:, 1, 0], 0.5, atol=1e-5)
    np.testing.assert_allclose(plan.actions[:, 3, 1], [1, 2, 3], atol=1e-5)
    np.testing.assert_allclose(plan.observations[:, 2, ::2], [[7, 8]] * 3, atol=1e-5)
    assert len(set(plan.observations[:, 2, 1])) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"goal": (1, 2, 3)}, r"goal must have shape \(2,\)"),
        ({"goal": GOALS[:2]}, "2 goals for 3 observations"),
        ({"goal": (1, np.inf)}, "NaN or infinity"),
        ({"goal": "exit"}, "numbers"),
        ({"pins": {(4, 0): 1}}, "step in pins must be an integer from 0 to 3"),
        ({"pins": {(1.5, 0): 1}}, "step in pins must be an integer from 0 to 3"),
        ({"pins": {(1, 4): 1}}, "dimension in pins must be an integer from 0 to 3"),
        ({"pins": {(0, 1): 1}}, "step 0 is the observation"),
        ({"pins": {1: [1, 2]}}, r"shape \(4,\) or \(3, 4\)"),
        ({"pins": [1]}, "must be a dict"),
    ],
)
def test_act_rejects_invalid_goal_or_pins(goal_checkpoint, arguments, message):
    with pytest.raises(DiffplanError, match=message):
        Planner(goal_checkpoint).act(OBSERVATIONS, **{"goal": GOALS} | arguments)


def test_act_rejects_goal_if_trained_without_goals():
    with pytest.raises(DiffplanError, match="use pins="):
        Planner(make_checkpoint()).act(OBSERVATIONS, goal=(1, 2))


def test_default_umaze_plans_stay_inside_maze():
    observations = np.tile([1.08, 1.93, 0.11, 0.13], (50, 1))
    positions = diffplan.load("maze2d-umaze", seed=0).plan(observations, goal=(1, 3)).observations[..., :2]
    assert 0.3 < positions.min() < positions.max() < 3.3


@pytest.mark.parametrize("is_enabled", [False, True])
def test_position_fields_control_network_inputs_independently_of_goals(is_enabled):
    flags = dict.fromkeys(("condition_on_positions_only", "translation_invariant_inverse_dynamics"), is_enabled)
    model = make_checkpoint(**GOAL_FIELDS, **flags).model
    states, goals = torch.tensor(OBSERVATIONS), torch.tensor(GOALS)
    velocity_change, translation = torch.tensor([1.0, 1, 0, 0]), torch.tensor([0.0, 0, 2, 2])
    features = [model.condition_encoder(model.build_condition(x, goals)) for x in (states, states + velocity_change)]
    assert torch.equal(*features) == is_enabled
    actions = [model.predict_action(states + shift, states.flip(0) + shift) for shift in (0, translation)]
    assert torch.allclose(*actions, atol=1e-6) == is_enabled


def test_offset_is_set_only_where_float32_loses_variation():
    noise = np.random.default_rng(0).normal(size=(1000, 4))
    observations = noise * [1, 0, 1, 1e-2] + [50, 3, 5.4e6, 1e9]
    assert compute_observation_offset(observations) == pytest.approx((0, 0, 5.4e6, 1e9), abs=0.1)
    assert compute_observation_offset(observations[:, :2]) == ()


@pytest.mark.parametrize("explain", [False, True])
def test_plans_with_large_offset_equal_shifted_plans_without(tmp_path, explain):
    def compute_plan(checkpoint, offset):
        target, limit = torch.tensor(0.2 + offset[2]), torch.tensor(0.4 + offset[3])

        def constraint(plan):
            plan.observations[..., 3].clamp_(max=limit)
            return plan

        def objective(plan):
            return -(plan.observations[..., 2] - target).square().sum(dim=1)

        planner = Planner(checkpoint, objective=objective, value_weight=1, constraint=constraint, candidates=2)
        arguments = {"goal": GOALS + offset[2:], "pins": {(1, 2): 0.321 + offset[2]}, "noise": make_noise(planner, 3)}
        return [planner.plan(OBSERVATIONS + offset, **arguments, explain=explain) for _ in range(2)][-1]

    shifted = make_checkpoint(**GOAL_FIELDS, observation_offset=tuple(OFFSET))
    write_checkpoint(tmp_path / "shifted.safetensors", shifted.model, shifted.metadata)
    actual = compute_plan(read_checkpoint(tmp_path / "shifted.safetensors"), OFFSET)
    expected = compute_plan(make_checkpoint(**GOAL_FIELDS), np.zeros(4))
    np.testing.assert_allclose(actual.observations - OFFSET, expected.observations, atol=1e-4)
    np.testing.assert_allclose(actual.actions, expected.actions, atol=1e-4)
    np.testing.assert_allclose(actual.value, expected.value, atol=1e-4)


@pytest.mark.parametrize("guidance", ["dcg", "actor"])
def test_policy_and_export_with_large_offset_match_those_without(guidance):
    def compute_actions(offset):
        checkpoint = make_checkpoint(**GOAL_FIELDS, observation_offset=tuple(offset) if offset.any() else ())
        agent, goals = create_agent(checkpoint, guidance, seed=0), GOALS + offset[2:]
        policy, session = agent.make_policy(replan_every=5), onnxruntime.InferenceSession(agent.to_onnx())
        actions = [policy.act(OBSERVATIONS + offset + 0.01 * step, goals) for step in range(7)]
        dtype, noise = agent.spec.input_dtype, np.ones((3, *session.get_inputs()[1].shape[1:]), np.float32)
        inputs = {"observation": (OBSERVATIONS + offset).astype(dtype), "goal": goals.astype(dtype), "noise": noise}
        return [*actions, agent.act(OBSERVATIONS + offset, goal=goals), *session.run(None, inputs)]

    np.testing.assert_allclose(compute_actions(OFFSET), compute_actions(np.zeros(4)), atol=1e-5)
