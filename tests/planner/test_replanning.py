"""Warm starts, and replanning when the execution leaves the plan."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from planner_helpers import GOAL_FIELDS, GOALS, LONG_FIELDS, OBSERVATIONS, make_checkpoint

from diffplan import DiffplanError, Planner
from diffplan.guidance.rules import RULES

SEEDS = [11, 12, 13]
MEAN, STD = np.arange(6) / 6, np.arange(6) / 6 + 0.5  # of `make_checkpoint`


def denoise_standard_normal(x, step):
    """Return the exact denoiser of N(0, 1), plus a shift by the guidance weight."""
    return x, x / (1 + step.sigma**2) + step.strength


@pytest.mark.parametrize(
    ("fields", "schedule", "step_count"),
    [({}, "exponential", 1), ({"stride": 3}, "cosine", 2), (LONG_FIELDS, "exponential", 3)],
)
def test_warm_start_matches_gaussian_closed_form(fields, schedule, step_count):
    checkpoint = make_checkpoint(**fields)
    settings = {"steps": 3, "sigma_max": 2, "sigma_min": 0.5, "temperature": 0.7, "schedule": schedule}
    planner = Planner(checkpoint, denoise_standard_normal, shape="sigma", **settings)
    policy = planner.make_policy(2, warm_start_steps=step_count, settings=[planner.settings.replace(scale=0.1)])
    assert policy.backend == "onnxruntime"
    policy.reset([5])
    for _ in range(2):
        policy.act(OBSERVATIONS[0])
    previous = (policy.get_plans([0])[0] - MEAN) / STD
    policy.act(OBSERVATIONS[1])

    steps = np.arange(planner.spec.horizon)
    x = np.stack([np.interp(steps + 2 / planner.spec.stride, steps, channel) for channel in previous.T], axis=1)
    condition = checkpoint.model.build_condition(torch.tensor(OBSERVATIONS[1:2]))
    if moments := checkpoint.model.compute_moments(condition):
        x[-2:] = moments.mean[0, -2:].numpy()
    sigmas = [2, 1, 0.5, 0][-step_count - 1 :]  # tan of the mean of atan 2 and atan 0.5 is 1 too
    x += 0.7 * sigmas[0] * np.random.default_rng([5, 1]).standard_normal((2, *x.shape), np.float32)[1]
    for sigma, next_sigma in itertools.pairwise(sigmas):
        denoised = x / (1 + sigma**2) + 0.1 * sigma
        x = denoised + next_sigma / sigma * (x - denoised)
    expected = x * STD + MEAN
    expected[0, :4] = OBSERVATIONS[1]
    np.testing.assert_allclose(policy.get_plans([0])[0], expected, atol=1e-5)
    assert policy.get_evaluation_count(0) == (0, 0)  # this rule calls no network


@pytest.mark.parametrize("name", RULES)
def test_warm_start_of_every_rule_is_traced_and_cheaper(name):
    planner = Planner(make_checkpoint(**LONG_FIELDS), name, steps=2)
    policy = planner.make_policy(warm_start_steps=1)
    for _ in range(3):
        assert np.isfinite(policy.act(OBSERVATIONS[0])).all()
    cold, warm = (np.array(planner.count_evaluations(planner.settings.replace(steps=steps))) for steps in (2, 1))
    assert policy.get_evaluation_count(0) == tuple(cold + 2 * warm)
    assert warm.sum() < cold.sum()
    assert policy.backend == "onnxruntime"


def follow_plans(policy, episodes, disturbances, step_count, goals=None):
    """Return the actions and plan ages where each state is the planned one, plus `disturbances[episode, step]` std."""
    policy.reset([SEEDS[episode] for episode in episodes])
    observations, actions, ages = OBSERVATIONS[episodes], [], []
    for step in range(step_count):
        shifts = np.array([[disturbances.get((episode, step), 0.0)] for episode in episodes]) * STD[:4]
        actions.append(policy.act(observations + shifts, None if goals is None else goals[episodes]))
        ages.append(policy.get_plan_ages(range(len(episodes))))
        times = np.arange(policy.spec.horizon) * policy.spec.stride
        observations = [
            [np.interp(age + 1, times, channel) for channel in plan.T[:4]]
            for age, plan in zip(ages[-1], policy.get_plans(range(len(episodes))), strict=True)
        ]
    return np.array(actions), np.array(ages).T.tolist()


@pytest.mark.parametrize("fields", [LONG_FIELDS, GOAL_FIELDS])
def test_threshold_replans_only_disturbed_episode(fields):
    def limit_actions(plan):
        return plan.observations, plan.actions.clamp(-0.05, 0.05)

    planner = Planner(make_checkpoint(**fields), steps=2, constraint=limit_actions)
    policy = pickle.loads(pickle.dumps(planner.make_policy(4, warm_start_steps=1, replan_threshold=0.5)))
    disturbances, goals = {(0, 2): 0.49, (1, 2): 0.51, (2, 4): -0.51}, GOALS if "goal_indices" in fields else None
    actions, ages = follow_plans(policy, [0, 1, 2], disturbances, 7, goals)
    assert ages == [[0, 1, 2, 3, 0, 1, 2], [0, 1, 0, 1, 2, 3, 0], [0, 1, 2, 3, 0, 1, 2]]
    assert [policy.get_plan_count(episode) for episode in range(3)] == [2, 3, 2]
    # A plan from noise has two steps, and a warm start has one.
    assert [policy.get_evaluation_count(episode) for episode in range(3)] == [(3, 6), (5, 10), (4, 8)]
    assert policy.planning_count == 7
    assert np.abs(actions).max() <= 0.05 + 1e-6
    for episode in range(3):
        np.testing.assert_array_equal(
            follow_plans(policy, [episode], disturbances, 7, goals)[0][:, 0], actions[:, episode]
        )


def test_new_goal_or_finished_plan_discards_warm_start():
    planner = Planner(make_checkpoint(**GOAL_FIELDS), "none", steps=2)
    policy = planner.make_policy(1, warm_start_steps=1)
    for goal, expected in [(GOALS[0], 2), (GOALS[0], 3), (GOALS[1], 5)]:
        policy.act(OBSERVATIONS[0], goal)
        assert policy.get_evaluation_count(0).denoiser == expected
        np.testing.assert_allclose(policy.get_plans([0])[0, -1, 2:4], goal, atol=1e-6)
    policy = planner.make_policy(planner.spec.span, warm_start_steps=1)
    for _ in range(planner.spec.span + 1):
        policy.act(OBSERVATIONS[0], GOALS[0])
    assert policy.get_evaluation_count(0).denoiser == 4
    policy = planner.make_policy("never", replan_threshold=1e6)
    for goal in GOALS[[0, 0, 1, 1]]:
        policy.act(OBSERVATIONS[0], goal)
    assert policy.get_plan_count(0) == 2


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("warm_start_steps", [0, 4, True, 0.5], "warm_start_steps must be an integer"),
        ("replan_threshold", [0, -1, math.nan, math.inf, True, "1"], "replan_threshold must be a finite number"),
    ],
)
def test_make_policy_rejects_invalid_replanning_option(name, values, message):
    planner = Planner(make_checkpoint(), steps=3)
    for value in values:
        with pytest.raises(DiffplanError, match=message):
            planner.make_policy(**{name: value})
