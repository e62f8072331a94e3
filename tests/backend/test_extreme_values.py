"""Compare each translated operator and its gradient with torch on infinities, NaN, ±0, huge and tiny values."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from diffplan.planner.backend.recording import record_tape
from diffplan.planner.backend.registry import TRANSLATIONS
from diffplan.planner.backend.tracing import trace_function

MAGNITUDES = [0, 1e-30, 1e-8, 1e-3, 0.5, 1, 2, 3.5, 10, 17, 25, 60, 80, 110, 1e4, 1e10, 1e30, 3e38, math.inf]
EXTREMES = np.array([math.nan, *MAGNITUDES, *(-float(value) for value in MAGNITUDES)], np.float32)
PAIRS = np.array(list(itertools.product(EXTREMES, repeat=2)))
# Wide enough for both the vectorized loop of a kernel and its scalar remainder.
WIDTH = 19
WEIGHTS = torch.linspace(0.1, 1, WIDTH * WIDTH).reshape(WIDTH, WIDTH)

UNARY = {
    name: getattr(torch, name)
    for name in (
        "abs", "acos", "asin", "atan", "ceil", "cos", "erf", "exp", "expm1", "floor",
        "isfinite", "isinf", "isnan", "log", "log10", "log1p", "log2", "logit", "nan_to_num", "neg", "reciprocal",
        "relu", "round", "rsqrt", "sgn", "sigmoid", "sign", "signbit", "sin", "sqrt", "square", "tan", "tanh",
    )
} | {
    name: getattr(functional, name)
    for name in ("elu", "gelu", "hardtanh", "leaky_relu", "logsigmoid", "mish", "silu", "softplus", "softsign")
} | {
    "log_of_sigmoid": lambda x: x.sigmoid().log(),
    "log_of_one_minus_sigmoid": lambda x: (1 - x.clamp(max=3).sigmoid()).log(),
    "product_with_sigmoid": lambda x: x * x.sigmoid(),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp_min_max": lambda x: x.clamp_min(-1).clamp_max(2),
    "rsub": lambda x: 1 - x,
    "logical_not": torch.logical_not,
    "power_of_two": lambda x: 2**x,
    "compare_with_number": lambda x: (x > 0.001).float() + 2 * (x == 1e-8),
    "compare_with_float64_scalar": lambda x: x >= torch.tensor(0.001, dtype=torch.float64),
    "float64": lambda x: (x.double() - 1e10).float(),
    **{f"power_{power}": lambda x, power=power: x**power for power in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)},
}  # fmt: skip
BINARY = {
    name: getattr(torch, name)
    for name in (
        "add", "atan2", "copysign", "div", "eq", "ge", "gt", "le", "logaddexp", "logical_and", "logical_or",
        "lt", "maximum", "minimum", "mul", "ne", "pow", "sub", "fmod", "remainder", "xlogy",
    )
} | {
    "clamp_to_tensor": lambda x, y: x.clamp(min=y),
    "where": lambda x, y: torch.where(x > 0, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y < 0, -math.inf),
    "floor_divide": lambda x, y: x.detach() // y.detach(),
    "trunc_divide": lambda x, y: x.div(y, rounding_mode="trunc"),
    "huber_loss": lambda x, y: functional.huber_loss(x, y, reduction="none"),
}  # fmt: skip


def write_slices(x):
    result = x.clone()
    result[:, 1:3], result[:, 4], result[:, [6, 5]] = x[:, 5:7], 2.0, x[:, :2]
    return result


ALONG_AXIS = {
    name: lambda x, name=name: getattr(x, name)(1)
    for name in ("amax", "amin", "argmax", "argmin", "cumsum", "log_softmax", "logsumexp", "mean", "softmax", "sum")
} | {
    "max": lambda x: torch.stack([x.max(1).values, x.max(1).indices.float()], 1),
    "min": lambda x: torch.stack([x.min(1).values, x.min(1).indices.float()], 1),
    "norm": lambda x: x.norm(dim=1),
    "sort": lambda x: x.sort(1).values,
    "topk": lambda x: x.topk(3, 1).values,
    "gather": lambda x: x.gather(1, x.argmin(1, keepdim=True).expand(-1, 2)),
    "index": lambda x: torch.cat([x[:, [3, 0, 3]], x[:, ::2], functional.pad(x[:, 1:4], (1, 2)), x[:, 7, None]], 1),
    "write_slices": write_slices,
    "index_pairs": lambda x: x[:, :18].reshape(-1, 3, 6).permute(1, 2, 0)[[0, 2, 0], [1, -1, 1]].t(),
    "transpose": lambda x: x[:, :18].reshape(-1, 2, 3, 3).permute(0, 3, 1, 2).mT.clone().flatten(1),
    "linear": lambda x: functional.linear(x, WEIGHTS, WEIGHTS[0]),
    "scaled_mm": lambda x: (x @ WEIGHTS) * 0 + x @ WEIGHTS[0, :, None],
    "bmm": lambda x: torch.bmm(x[:, None], WEIGHTS.expand(len(x), -1, -1))[:, 0],
    "mv": lambda x: x @ WEIGHTS[0],
    "searchsorted": lambda x: torch.searchsorted(torch.tensor([-math.inf, 0, 0.5, 0.5, 3e38]), x),
    "searchsorted_right": lambda x: torch.searchsorted(torch.tensor([0, 0.5, 0.5, math.inf]), x, side="right"),
    "convolution": lambda x: functional.conv1d(x[:, None], WEIGHTS[:1, None, :3], padding=1)[:, 0],
    "layer_norm": lambda x: functional.layer_norm(x, (WIDTH,), WEIGHTS[:, 0]),
    "group_norm": lambda x: functional.group_norm(x[:, :18].reshape(-1, 6, 3), 2, WEIGHTS[:6, 0]).flatten(1),
}  # fmt: skip
FUNCTIONS = UNARY | BINARY | ALONG_AXIS
# Near a zero of these functions, the error is small in absolute but not in relative terms.
ABSOLUTE_ERROR_NAMES = {"cos", "elu", "gelu", "group_norm", "layer_norm", "log_softmax", "mish", "silu", "sin"}
# These add terms in another order than torch, so the error is relative to the largest term.
SUMMATION_NAMES = {"bmm", "convolution", "cumsum", "linear", "mean", "mv", "scaled_mm", "sum"}
MIN_NORMAL = 2e-38  # kernels may flush a smaller result to zero


def find_unspecified(name, is_gradient, inputs):
    """Return a mask of the rows where torch's own result depends on its kernel."""
    x, y = inputs[0].astype(np.float64), inputs[-1].astype(np.float64)
    mask = np.zeros(x.shape, bool)
    with np.errstate(all="ignore"):
        if name in ("fmod", "remainder", "floor_divide"):  # its vectorized fmod returns NaN if the quotient overflows
            mask = np.isfinite(x / y) & (np.abs(x / y) > 1e38)
        elif name in ("group_norm", "layer_norm"):  # the variance overflows, or epsilon magnifies rounding errors
            mask = np.isfinite(x) & ((np.abs(x) > 1e19) | (np.ptp(x, axis=1, keepdims=True) == 0))
        elif is_gradient and name in ("elu", "hardtanh"):  # its vectorized and scalar loops disagree
            mask = np.isnan(x)
        elif is_gradient and name in ("sort", "topk"):  # the order of ties
            ordered = np.sort(np.nan_to_num(x, nan=1e300))
            mask = ordered[:, 1:] == ordered[:, :-1]
    return mask.any(axis=1, keepdims=True)


def make_gradient_function(function):
    """Return the gradient of a weighted sum of `function`, with respect to all arguments."""

    def compute_gradients(*inputs):
        with torch.enable_grad():
            points = [x.detach().requires_grad_() for x in inputs]
            # Weights that depend on the input keep the gradient of a linear function from being folded to a constant.
            total = (function(*points).reshape(len(inputs[0]), -1) * (1 + (inputs[0][:, :1] > 1))).sum()
            return torch.cat(torch.autograd.grad(total, points, materialize_grads=True), dim=1)

    return compute_gradients


def is_differentiable(name):
    inputs = [torch.rand(2, WIDTH, requires_grad=True) for _ in range(2 if name in BINARY else 1)]
    return FUNCTIONS[name](*inputs).requires_grad


def list_cases(names):
    gradient_cases = [pytest.param(name, True, id=f"{name}-gradient") for name in names if is_differentiable(name)]
    return [pytest.param(name, False, id=name) for name in names] + gradient_cases


def make_checker(name, is_gradient):
    """Trace a function on ordinary values, and return an assertion that the graph matches torch on any inputs."""
    function = make_gradient_function(FUNCTIONS[name]) if is_gradient else FUNCTIONS[name]

    def make_examples(batch_size, generator):
        names = "xy" if name in BINARY else "x"
        return {key: torch.rand(batch_size, WIDTH, generator=generator) / 2 + 0.25 for key in names}

    def compute_result(*inputs):
        return function(*inputs).float().reshape(len(inputs[0]), -1)

    graph = trace_function(compute_result, make_examples)

    def assert_matches_torch(*inputs):
        actual, expected = graph(*inputs), compute_result(*map(torch.tensor, inputs)).numpy()
        tolerance = 1e-5 if is_gradient or name in ABSOLUTE_ERROR_NAMES else MIN_NORMAL
        if name in SUMMATION_NAMES and not is_gradient:
            tolerance = 1e-6 * np.abs(np.nan_to_num(inputs[0], posinf=0, neginf=0)).max(axis=1, keepdims=True)
        with np.errstate(all="ignore"):
            is_close = np.isclose(actual, expected, 1e-4, tolerance, equal_nan=True)
        for row, column in np.argwhere(~(is_close | find_unspecified(name, is_gradient, inputs)))[:1]:
            pytest.fail(
                f"{actual[row, column]} != {expected[row, column]} in column {column} for {[x[row] for x in inputs]}"
            )

    return assert_matches_torch


def repeat_columns(values):
    return np.repeat(values[:, None], WIDTH, axis=1)


@pytest.mark.parametrize(("name", "is_gradient"), list_cases([*UNARY, *BINARY]))
def test_elementwise_operator_matches_torch(name, is_gradient):
    columns = [EXTREMES] if name in UNARY else PAIRS.T
    assert_matches_torch = make_checker(name, is_gradient)
    assert_matches_torch(*map(repeat_columns, columns))
    # Random bit patterns cover all exponents evenly.
    values = np.random.default_rng(0).integers(2**32, size=(len(columns), 500), dtype=np.uint32).view(np.float32)
    values[np.isnan(values) | (np.abs(values) < MIN_NORMAL)] = 1
    assert_matches_torch(*map(repeat_columns, values))


@pytest.mark.parametrize(("name", "is_gradient"), list_cases(ALONG_AXIS))
def test_operator_along_axis_matches_torch(name, is_gradient):
    """Each row has ordinary values and a pair of extremes, or repeats one extreme."""
    rows = np.random.default_rng(0).uniform(0.5, 2, (len(PAIRS), WIDTH)).astype(np.float32)
    rows[:, :2] = PAIRS
    make_checker(name, is_gradient)(np.concatenate([rows, rows[:, ::-1], repeat_columns(EXTREMES)]))


def test_every_registered_translation_is_tested():
    tested_names = set()
    for name, function in FUNCTIONS.items():
        for variant in [function, make_gradient_function(function)][: 1 + is_differentiable(name)]:
            tape = record_tape(variant, [torch.rand(2, WIDTH) for _ in range(2 if name in BINARY else 1)], [])
            tested_names.update(operation.operator._opname for operation in tape.operations)
    # These share their translation with `view` and `mv`.
    assert TRANSLATIONS.keys() - tested_names == {"alias", "lift_fresh", "dot"}
