"""Compare the kernels for large jobs with torch's own, and check when a planner selects them."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import diffplan
from diffplan.planner.backend import compiler, cpu_kernels
from diffplan.planner.backend.cpu_kernels import FastCpuKernels
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.planner.model import Model


def assert_kernels_match_torch(layer, x):
    def compute_output_and_gradient():
        point = x.clone().requires_grad_()
        output = layer.requires_grad_(False)(point)
        return output, *torch.autograd.grad(output.sin().sum(), point)

    expected = compute_output_and_gradient()
    with FastCpuKernels():
        torch.testing.assert_close(compute_output_and_gradient(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [1, 2, 4, 7, 32, 65])
def test_convolution_matches_torch(length):
    torch.manual_seed(length)
    for kernel_size, stride, padding in itertools.product([1, 2, 3, 5, 7, 8], [1, 2], [0, 1, 2]):
        if length + 2 * padding >= kernel_size:
            layer = nn.Conv1d(4, 6, kernel_size, stride, padding, bias=padding != 1)
            assert_kernels_match_torch(layer, torch.randn(3, 4, length))


@pytest.mark.parametrize(
    "layer",
    [nn.Mish(), nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 3, dilation=2), nn.Conv1d(4, 4, 3, groups=2, padding="same")],
)
def test_other_layers_match_torch(layer):
    x = torch.linspace(-8, 8, 96).roll(7).reshape(3, 8, 4).mT
    assert_kernels_match_torch(layer, x)
    assert_kernels_match_torch(layer, x.contiguous())


def apply_custom_dcg(x, step):
    return x, step.denoise(x + step.push(x))


@pytest.mark.parametrize("rule", ["dcg", apply_custom_dcg])
def test_planner_runs_large_convolutions_in_torch_and_matches_graph(rule, monkeypatch, capsys):
    checkpoint = read_checkpoint("hopper-medium")
    config = checkpoint.model.config
    denoiser = config.components["denoiser"].replace(network="diffuser-unet", hidden_dims=(32, 32))
    torch.manual_seed(0)
    model = Model(config.replace(components=config.components | {"denoiser": denoiser})).requires_grad_(False)

    def compute_actions():
        planner = diffplan.Planner(replace(checkpoint, model=model), rule, seed=0, steps=1, candidates=2)
        policy, observations = pickle.loads(pickle.dumps(planner.make_policy())), np.ones((2, 11))
        return policy.backend, [planner.act(observations), planner.act(observations), policy.act(observations)]

    graph_backend, expected = compute_actions()
    monkeypatch.setattr(compiler, "MAX_TRACED_CONVOLUTION_COST", 1000)
    cpu_kernels._build_winograd_transforms.cache_clear()
    eager_backend, actual = compute_actions()
    assert (graph_backend, eager_backend) == ("onnxruntime", "torch")
    assert cpu_kernels._build_winograd_transforms.cache_info().currsize
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert capsys.readouterr().err == ""
