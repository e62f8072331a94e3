"""Particle rules in a planner, and objectives that take the noise level."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from planner_helpers import LONG_FIELDS, OBSERVATIONS, make_checkpoint, make_noise

from diffplan import Planner

PARTICLE_RULE = f"{Path(__file__).parents[2] / 'examples' / 'particle_rule.py'}:keep_best_half"


def test_user_particle_rule_is_traced_on_long_preset():
    planner = Planner(make_checkpoint(**LONG_FIELDS), PARTICLE_RULE, steps=2, candidates=4)
    policy, noise = planner.make_policy(), make_noise(planner, 3)
    assert policy.backend == "onnxruntime"
    expected = [planner.plan(OBSERVATIONS[index], noise=noise[index], explain=True).actions for index in range(3)]
    np.testing.assert_allclose(policy.planner(OBSERVATIONS, noise)[..., 4:], expected, atol=1e-5)


def test_smc_at_zero_scale_is_one_unguided_sample():
    checkpoint = make_checkpoint()
    planner, unguided = Planner(checkpoint, "smc", scale=0), Planner(checkpoint, "none", solver="ddpm")
    noise = make_noise(planner, 3)
    expected = unguided.plan(OBSERVATIONS, noise=noise[:, : planner.settings.steps, :1], explain=True).actions
    for explain in (False, True):
        np.testing.assert_allclose(
            planner.plan(OBSERVATIONS, noise=noise, explain=explain).actions, expected, atol=1e-5
        )


def score_plan(plan, weight):
    return weight * plan.actions.sum((1, 2))


class SigmaModule(torch.nn.Module):
    def forward(self, plan, sigma):
        return score_plan(plan, sigma)


@pytest.mark.parametrize(
    ("objective", "takes_sigma"),
    [
        (score_plan, True),
        (lambda plan, level, /: score_plan(plan, level), True),
        (lambda plan, other=1, *, sigma=None: score_plan(plan, sigma), True),
        (SigmaModule(), True),
        (lambda plan, weight=1: score_plan(plan, weight), False),
        (lambda plan, *others, **keywords: score_plan(plan, 1 + len(others) + len(keywords)), False),
        (partial(lambda plan, sigma: score_plan(plan, sigma), sigma=1), False),
    ],
)
def test_objective_receives_sigma_only_if_it_asks(objective, takes_sigma):
    """The objective is normalized at sigma_min, so a factor σ equals the guidance schedule σ / sigma_min."""
    checkpoint, settings = make_checkpoint(), {"steps": 2, "sigma_min": 0.5, "seed": 0}
    actual = Planner(checkpoint, objective=objective, scale=0.3, **settings)
    schedule = {"scale": 0.6, "shape": "sigma"} if takes_sigma else {"scale": 0.3}
    expected = Planner(checkpoint, objective=lambda plan: score_plan(plan, 1), **schedule, **settings)
    actions = [planner.plan(OBSERVATIONS, explain=True).actions for planner in (actual, expected)]
    np.testing.assert_allclose(*actions, atol=1e-5)
    if objective is score_plan:
        assert actual.make_policy().backend == "onnxruntime"
