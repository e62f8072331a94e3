"""Compare each graph with torch on inputs and batch sizes that the tracer has not seen."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from diffplan.guidance.autodiff import compute_vjp
from diffplan.planner.backbones import BACKBONES, find_backbone
from diffplan.planner.backend.graph import UntraceableError
from diffplan.planner.backend.registry import TRANSLATIONS
from diffplan.planner.backend.runtime import onnxruntime
from diffplan.planner.backend.tracing import trace_function

WEIGHTS = torch.linspace(-1, 1, 36).reshape(6, 6).sin()


def make_examples(batch_size, generator):
    return {"x": torch.randn(batch_size, 4, 6, generator=generator)}


def append_gradient(function):
    def compute_result_and_gradient(x):
        with torch.enable_grad():
            point = x.detach().requires_grad_()
            result = function(point).reshape(len(x), -1)
            (gradient,) = torch.autograd.grad(result.sin().sum(), point)
        return torch.cat([result.detach(), gradient.flatten(1)], dim=1)

    return compute_result_and_gradient


def assert_graph_matches_torch(function):
    for traced_size, batch_sizes in ((None, (1, 7)), (1, (1,))):
        graph = trace_function(function, make_examples, batch_size=traced_size)
        onnx.checker.check_model(graph.model_bytes, full_check=True)
        for batch_size in batch_sizes:
            x = make_examples(batch_size, torch.Generator().manual_seed(batch_size + 100))["x"]
            np.testing.assert_allclose(graph(x.numpy()), function(x).detach(), atol=1e-4, rtol=1e-3)


def write_to_views(x):
    y = x.clone()
    column = y[:, :, 0]
    y[:, 1:, :2] = x[:, 1:, :2].clamp(max=0.1)
    y.mT[:, -1] *= 2
    y[:, 0, 3] = 0.5
    return y + column.unsqueeze(2)


def write_to_constant(x):
    y = torch.zeros(len(x), 3)
    y[:, 1] = x[:, 2, 2]
    y += 1
    y[:, [2, 0]] = x[:, 0, :2]
    y[y > 1.5] = 0
    return y


def apply_sibling_layers(x, has_bias=True):
    outputs = [functional.linear(x, WEIGHTS[:width], WEIGHTS[0, :width] if has_bias else None) for width in (2, 3, 6)]
    return torch.cat([output.sin() for output in outputs], dim=1)


def apply_residual_block(x, index):
    return x + functional.linear(functional.linear(x, WEIGHTS, WEIGHTS[index]).sin(), WEIGHTS.T, WEIGHTS[index + 1])


def apply_residual_network(x):
    skip = apply_residual_block(apply_residual_block(x, 0), 2)
    wide = functional.linear(skip.reshape(-1, 12), WEIGHTS.repeat(2, 2), WEIGHTS[:2].flatten())
    return functional.linear(apply_residual_block(skip + wide.view(x.shape), 4), WEIGHTS, WEIGHTS[3])


FUNCTIONS = {
    "residual network": apply_residual_network,
    "residual with other uses": lambda x: (y := apply_residual_block(x, 0)).sin() + (y + y) @ WEIGHTS + y,
    "nested slices": lambda x: ((x * WEIGHTS[:4])[..., 1:5] * WEIGHTS[0, :4] + 2)[:, 1:][:, 1:, 2:],
    "shared slices": lambda x: (y := (x * WEIGHTS[0])[:, 1:])[:, :2, 3:] * y[:, 1:, :3],
    "nested pads": lambda x: functional.pad(functional.pad(x, (1, 0, 0, 2)) * WEIGHTS[:, :1], (-2, 1, 1, 0), value=0),
    "pads with values": lambda x: functional.pad(functional.pad(x, (0, 0, 1, 1), value=3) * WEIGHTS, (1, 1)),
    "masked layer": lambda x: functional.linear(x, WEIGHTS, WEIGHTS[0]).where(WEIGHTS[1] > 0, 0.0),
    "stacked layers": lambda x: sum(
        apply_sibling_layers(functional.silu(x[:, row] + WEIGHTS[step])) for row, step in ((0, 0), (0, 1), (2, 2))
    ),
    "dependent layers": lambda x: apply_sibling_layers(apply_sibling_layers(x[:, 0])[:, 2:8]),
    "layer norm without weights": lambda x: functional.layer_norm(x, (6,)),
    "layer norm over two axes": lambda x: functional.layer_norm(x, (4, 6), WEIGHTS[:4], WEIGHTS[2:]),
    "group norm": lambda x: functional.group_norm(x, 2, WEIGHTS[0, :4], WEIGHTS[1, :4]),
    "group norm without weights": lambda x: functional.group_norm(x.reshape(-1, 4, 2, 3), 4),
    "mish": lambda x: functional.mish(x) + functional.mish(40 * x) / 40,
    "addmm": lambda x: torch.addmm(WEIGHTS[0], x[:, 0], WEIGHTS, alpha=3, beta=0.5),
    "alphas": lambda x: torch.sub(x, x.flip(1), alpha=2) + torch.rsub(x, 1, alpha=3),
    "shared product": lambda x: (y := x[:, 0] @ WEIGHTS) * 2 + (y + 1) * (3 * (x[:, 1] / 2 @ WEIGHTS + y)),
    "sibling layers": lambda x: apply_sibling_layers(x[:, 0]) * apply_sibling_layers(x[:, 1], has_bias=False),
    "scaled reshape": lambda x: (
        (3 * x).flatten(0, 1) @ WEIGHTS + ((y := x / 2).flatten(0, 1) @ WEIGHTS) * y.view(-1, 6)
    ),
    "reassembled slices": lambda x: (
        torch.cat([x[..., :2].detach(), x[..., 2:]], 2) * torch.cat([x[..., 2:], x[..., :2]], 2)
    ),
    "leading slices": lambda x: torch.cat([x[:, :1], x[:, 1:3]], 1) + torch.cat([x[:, :2], x.sin()[:, 2:]], 1)[:, 1:],
    "activations": lambda x: x.relu() + x.tanh() + x.sigmoid() + functional.softplus(x) + functional.gelu(x),
    "penalties": lambda x: (x - 0.3).abs().mean(1) + x.clamp(-0.2, 0.4).square().sum(1) + x.abs().pow(1.5).amax(1),
    "norms": lambda x: x.norm(dim=2) + torch.linalg.vector_norm(x, 1, dim=2) + x.std(dim=2) + x.logsumexp(2),
    "maxima": lambda x: x.max(dim=1).values + torch.maximum(x[:, 0], x[:, 1]) + torch.min(x[:, 2], x[:, 3]),
    "masks": lambda x: torch.where((x > 0) & ~(x > 1), x, -x).masked_fill(x < -1, 0) * (x != 0).float(),
    "boolean masks": lambda x: x * torch.where(x > 0, x > 1, x < -1) * ((x > 0) + (x > 1)) * ((x > 0) == (x > 1)),
    "indexing": lambda x: x[:, ::2, [0, 3]] + x[:, -1, None, -2:] + x.diff(dim=1)[:, 1:, 4:],
    "batch indices": lambda x: x[torch.arange(len(x)), x[:, :, 0].argmax(1)] + torch.arange(len(x))[:, None],
    "integer division": lambda x: x + (10 * x).long() // 3 + (10 * x).long() % -3 + (x * 10).long() / 4,
    "exported": lambda x: x.cumsum(1) + x.atan() + torch.atan2(x, x + 3) + x.roll(1, 2),
    "stacking": lambda x: torch.stack(x.unbind(2)[:2], 2) * torch.cat(x.chunk(6, dim=2)[4:], 2),
    "products": lambda x: torch.einsum("bhc,bgc->bhg", x, x).sum(2) + x @ WEIGHTS[0],
    "integer arguments": lambda x: x + (n := (3 * x).long()).sigmoid() + n.abs().log1p() + n.expm1() + n.atan2(n + 1),
    "float64": lambda x: (x - torch.tensor(np.arange(6.0))).square().float(),
    "float64 functions": lambda x: (
        (y := x.double()).sigmoid() + y.abs().log1p() + y.expm1() + y.sign() + y.amax(2, keepdim=True)
    ).float(),
    "writes to views": write_to_views,
    "writes to a constant": write_to_constant,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_graph_matches_function_and_gradient(name):
    assert_graph_matches_torch(append_gradient(FUNCTIONS[name]))


@pytest.mark.parametrize(
    ("function", "expected_op_types"),
    [
        (lambda x: apply_sibling_layers(x.flatten(0, 1)), ["Concat", "Gemm", "Reshape", "Sin", "Sin", "Sin", "Split"]),
        (
            lambda x: functional.linear(apply_residual_block(x.flatten(0, 1), 0), WEIGHTS, WEIGHTS[0]),
            ["Gemm", "Gemm", "Gemm", "Reshape", "Sin"],
        ),
        (lambda x: (x.flatten(0, 1) @ WEIGHTS).masked_fill(WEIGHTS[0] > -0.7, 0), ["Gemm", "Reshape"]),
        (lambda x: (x * WEIGHTS[0])[:, 1:][..., 2:4][:, 1:], ["Mul", "Slice"]),
        (lambda x: functional.pad(functional.pad(x, (0, 0, 1, 1)) * WEIGHTS, (1, 0)), ["Mul", "Pad"]),
        (lambda x: (3 * x).flatten(0, 1) @ WEIGHTS, ["Gemm", "Reshape"]),
        (lambda x: torch.cat([x[..., :2], x[..., 2:]], 2).sin(), ["Sin"]),
    ],
)
def test_optimized_graph_has_no_redundant_nodes(function, expected_op_types):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    onnxruntime.InferenceSession(trace_function(function, make_examples).model_bytes, options)
    assert sorted(node.op_type for node in onnx.load("optimized.onnx").graph.node) == expected_op_types


def compute_scores(particles):
    return functional.silu(functional.linear(particles, WEIGHTS, WEIGHTS[0])).sum(1)


def compute_resampling_indices(particles):
    """Systematic resampling."""
    positions = (torch.arange(4) + particles[0, 0].sigmoid()) / 4
    return (compute_scores(particles).softmax(0).cumsum(0) < positions[:, None]).sum(1).clamp(max=3)


PARTICLE_FUNCTIONS = {
    "gradient": lambda x: x + compute_vjp(compute_scores, x),
    "func.grad": lambda x: torch.func.grad(lambda x: compute_scores(x).sum())(x),
    "gradient of indexing": lambda x: compute_vjp(lambda x: x[:, [0, 3, 0]].square() + x[[1, 1, 2, 0], :3], x),
    "index_select": lambda x: x.index_select(0, compute_resampling_indices(x)),
    "index": lambda x: x[compute_resampling_indices(x)],
    "gather": lambda x: x.gather(0, compute_resampling_indices(x)[:, None].expand_as(x)),
    "searchsorted": lambda x: x[torch.searchsorted(x[:, 0].softmax(0).cumsum(0), x[:, 1].sigmoid() * 0.99)],
    "searchsorted of scalar": lambda x: x + torch.searchsorted(x[:, 0].abs().cumsum(0), x[0, 1].abs()),
    "argmax": lambda x: x.index_select(0, compute_scores(x).argmax().expand(4)),
    "argsort": lambda x: x[compute_scores(x).argsort(descending=True)],
    "topk": lambda x: x[compute_scores(x).topk(2).indices].repeat(2, 1),
    "weighted mean": lambda x: (compute_scores(x).softmax(0) @ x).expand_as(x) - x.mean(0) / x.std(0) + x.max(),
    "pairwise kernel": lambda x: (-(x[:, None] - x).square().sum(2)).exp() @ x,
}


@pytest.mark.parametrize("name", PARTICLE_FUNCTIONS)
def test_graph_matches_function_under_vmap(name):
    assert_graph_matches_torch(torch.vmap(PARTICLE_FUNCTIONS[name]))


def test_float64_input_is_centered_before_rounding():
    def make_float64_examples(batch_size, generator):
        return {"x": 1e9 + torch.randn(batch_size, 2, generator=generator, dtype=torch.float64)}

    graph = trace_function(lambda x: (x - 1e9).float(), make_float64_examples)
    np.testing.assert_array_equal(graph(np.array([[1e9 + 0.25, 1e9 - 3]])), [[0.25, -3]])


@pytest.mark.parametrize("name", BACKBONES)
def test_graph_matches_backbone_and_gradient(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone, embedding = find_backbone(name)(6, 4, (16, 16), 5).requires_grad_(False), nn.Linear(6, 5)
    assert_graph_matches_torch(append_gradient(lambda x: backbone(x, embedding(x[:, 0]))))


@pytest.mark.parametrize("horizon", [1, 3, 5, 33])
def test_unet_flops_are_proportional_to_horizon(horizon):
    def count_flops(length):
        with FlopCounterMode(display=False) as counter:
            segment = find_backbone("unet")(6, length, (16, 16), 5)(torch.ones(1, length, 6), torch.ones(1, 5))
        assert segment.shape == (1, length, 6)
        return counter.get_total_flops()

    assert count_flops(horizon) <= 1.25 * horizon * count_flops(64) / 64


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "to Python"),
        (lambda x: x if x.sum() > 0 else -x, "to Python"),
        (lambda x: torch.tensor(x.tolist()), "to Python"),
        (lambda x: x * torch.tensor([x[0, 0, 0]]), "to Python"),
        (lambda x: x * torch.tensor(data=[[x[0, 0, 0]]]), "to Python"),
        (lambda x: x * len(str(x)), "to Python"),
        (lambda x: torch.from_numpy(np.sin(np.asarray(x))), "to Python"),
        (lambda x: torch.func.grad(lambda y: y.sum() * y.tolist()[0][0][0])(x), "to Python"),
        (lambda x: x + torch.randn_like(x), "random"),
        (lambda x: x * x[x > 0].sum(), "data-dependent"),
        (lambda x: x.add_(1), "writes to"),
        (lambda x: x + torch.arange(len(x)).flip(0).reshape(-1, 1, 1), "each batch size"),
        (lambda x: x / len(x), "each batch size"),
        (lambda x: x + (len(x) > 4), "different results"),
        (lambda x: torch.special.i0(x), "i0 has no ONNX translation"),
        (lambda x: torch.linalg.eigvalsh(x @ x.mT), "eigh has no ONNX translation"),
        (lambda x: x + x[:, :2], "could not be traced"),
    ],
)
def test_untraceable_function_raises_with_reason_and_prints_nothing(capfd, function, reason):
    with pytest.raises(UntraceableError, match=reason) as error:
        trace_function(function, make_examples)
    assert "\n" not in str(error.value)
    assert capfd.readouterr() == ("", "")


def test_wrong_translation_is_detected(monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "sin", TRANSLATIONS["cos"])
    with pytest.raises(UntraceableError, match="different results"):
        trace_function(torch.sin, make_examples)
