"""The counted cost of a plan, against the formulas of the rules and against the traced graph."""

import numpy as np
import onnx
import pytest
import torch
from planner_helpers import LONG_FIELDS, make_checkpoint

from diffplan import Planner
from diffplan.planner.planner import create_agent

STEP_COUNT, CANDIDATE_COUNT = 3, 2


@pytest.mark.parametrize(
    ("name", "settings", "denoiser_count", "value_count"),
    [
        ("none", {}, 3, 0),
        ("pdg", {}, 3, 6),
        ("dcg", {"scale": 0, "temperature": 0}, 3, 6),
        ("diffuser", {"pushes": 2}, 3, 12),
        ("dps", {}, 6, 6),
        ("mpgd", {}, 3, 6),
        ("cfg", {}, 6, 0),
        ("drgd", {"refinements": 2}, 3 + 2 * 3, 2 * 2),
        ("smc", {"scale": 0}, 3, 3),  # resampling changes nothing, and the ranking still counts
    ],
)
def test_count_matches_formula_of_builtin_rule(name, settings, denoiser_count, value_count):
    checkpoint = make_checkpoint()
    planner = Planner(checkpoint, name, steps=STEP_COUNT, candidates=CANDIDATE_COUNT, **settings)
    count = planner.count_evaluations()
    assert count == (CANDIDATE_COUNT * denoiser_count, CANDIDATE_COUNT * (value_count + 1))
    assert count.total == sum(count)
    if name != "smc":
        assert planner.count_evaluations(planner.settings.replace(candidates=1)) == (denoiser_count, value_count)


def repeat_equal_terms(x, step):
    return x, (step.denoise(x + step.push(x)) + step.denoise(x + step.push(x))) / 2


def denoise_after_resampling(x, step):
    denoised = step.denoise(x)
    (x,) = step.resample(denoised.sum(dim=(1, 2)).argsort(), x)
    return x, step.denoise(x) + denoised


@pytest.mark.parametrize("rule", [repeat_equal_terms, denoise_after_resampling])
def test_count_matches_denoiser_passes_in_traced_graph(rule):
    """Each forward pass of the denoiser has the same number of matrix products in the graph."""

    def count_products(rule):
        graph = onnx.load_from_string(Planner(checkpoint, rule, steps=1).to_onnx()).graph
        return sum(node.op_type in ("Gemm", "MatMul") for node in graph.node)

    checkpoint = make_checkpoint()
    single_pass_count = count_products("dcg")
    count = Planner(checkpoint, rule, steps=1).count_evaluations()
    if rule is repeat_equal_terms:
        assert (count, count_products(rule)) == ((1, 2), single_pass_count)
    else:  # one particle keeps its index, but the graph cannot know that
        assert count == (2, 0)
        assert count_products(rule) > count_products(lambda x, step: (x, step.denoise(x)))


def average_noisy_gradients(x, step):
    return x, step.denoise(x + sum(step.push(x + torch.randn_like(x)) for _ in range(3)))


def differentiate_with_torch_func(x, step):
    return x, step.denoise(x + torch.func.vjp(step.value, x)[1](torch.ones(len(x)))[0])


def denoise_after_in_place_write(x, step):
    x = x.clone()
    denoised = step.denoise(x)
    x[:, 1] += 1
    return x, step.denoise(x) + denoised


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (average_noisy_gradients, (1, 6)),
        (differentiate_with_torch_func, (1, 2)),
        (denoise_after_in_place_write, (2, 0)),
    ],
)
def test_count_covers_user_rule(rule, expected):
    assert Planner(make_checkpoint(), rule, steps=1).count_evaluations() == expected


def test_count_covers_user_objective_on_long_preset():
    planner = Planner(make_checkpoint(**LONG_FIELDS), objective=lambda plan: plan.actions.sum((1, 2)), candidates=2)
    assert planner.count_evaluations() == (2 * 3, 2 * 7)


def test_actor_baseline_costs_no_evaluations():
    actor = create_agent(make_checkpoint(), "actor")
    policy = actor.make_policy()
    policy.act(np.zeros(4))
    assert actor.count_evaluations() == policy.get_evaluation_count(0) == (0, 0)
