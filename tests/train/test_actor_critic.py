"""The data folds, the initial values and the validated gain of the critics."""

import numpy as np
import pytest
import torch
from conftest import make_columns
from train_helpers import build_tiny

from diffplan.train.critics.state_value import compute_return_scale


def prepare_stage(columns, **overrides):
    setup = build_tiny(columns, **overrides)
    (stage,) = setup.critics[1].stages
    stage.prepare()
    return setup, stage


@pytest.mark.parametrize("episode_length", [4, 50, 400])
def test_q_networks_train_on_disjoint_transitions(episode_length):
    setup, stage = prepare_stage(make_columns([episode_length] * 3))
    seen_inputs = []
    for q_network in stage.network[0]:
        q_network.register_forward_pre_hook(lambda _, inputs: seen_inputs.append(set(inputs[0][:, 0].tolist())))
    indices = setup.segments.transition_indices.training
    stage.compute_losses(indices.repeat(2), torch.Generator())
    first, second = seen_inputs
    assert not first & second
    assert len(first | second) > 0.9 * len(indices)


@pytest.mark.parametrize("terminated", [True, False])
def test_state_value_starts_at_mean_discounted_return(terminated):
    columns = make_columns([50] * 3, [terminated] * 3) | {"rewards": np.full(150, 2.0)}
    setup = build_tiny(columns, critic={"discount": 0.9})
    expected = np.mean([2 * sum(0.9**step for step in range(count)) for count in range(1, 51)]) if terminated else 20
    (stage,) = setup.critics[0].stages
    return_scale = compute_return_scale(setup.segments, setup.critics[0].config)
    assert stage.network[-1].bias.item() * return_scale == pytest.approx(expected, rel=1e-4)


def test_estimated_gain_ignores_the_q_network_that_the_actor_exploits():
    setup, stage = prepare_stage(make_columns())
    first, second = stage.network[0]
    with torch.no_grad():
        gains = stage.compute_policy_values(torch.arange(100)).diff(dim=0)
        first[-1].weight.mul_(3)
        second[-1].weight.mul_(2)
        new_gains = stage.compute_policy_values(torch.arange(100)).diff(dim=0)
    torch.testing.assert_close(new_gains, 2 * gains, atol=1e-3, rtol=1e-2)
    assert gains.abs().mean() > 0.01 * setup.segments.reward_scale


def test_estimated_improvement_counts_long_run_gain_when_single_actions_gain_nothing():
    setup, stage = prepare_stage(make_columns(terminated=[False] * 3) | {"rewards": np.full(150, 2.0)})
    output_layer = stage.network[0][-1][-1]
    with torch.no_grad():
        output_layer.weight.zero_()
        output_layer.bias.mul_(1.5)  # the value of a reward of 3 at every step
        assert setup.critics[1].estimate_improvement(torch.arange(100)) == pytest.approx(0.5, rel=1e-3)
