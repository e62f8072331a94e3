"""Express operators in terms of others, where torch's own decomposition or ONNX export is missing or inexact."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .graph import UntraceableError

aten = torch.ops.aten


def _decompose_convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *geometry: Any
) -> Any:
    """The gradient of a convolution's input is the transposed convolution, and vice versa."""
    stride, padding, dilation, is_transposed, _, groups, output_mask = geometry
    if any(output_mask[1:]):
        return NotImplemented
    sizes = zip(x.shape[2:], gradient.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    output_padding = [0 if is_transposed else n + 2 * p - (m - 1) * s - d * (k - 1) - 1 for n, m, k, s, p, d in sizes]
    geometry = stride, padding, dilation, not is_transposed, output_padding, groups
    return aten.convolution(gradient, weight, None, *geometry), None, None


def _decompose_split(x: Tensor, sizes: int | list[int], dim: int = 0) -> list[Tensor]:
    lengths = sizes if isinstance(sizes, list) else [sizes] * -(-x.shape[dim] // sizes)
    return [aten.slice(x, dim, sum(lengths[:index]), sum(lengths[: index + 1])) for index in range(len(lengths))]


def _decompose_as_strided(x: Tensor, size: list[int], stride: list[int], offset: int | None = None) -> Tensor:
    """Torch's decompositions reshape contiguous tensors this way. Any other use depends on the memory layout."""
    is_reshape = x.is_contiguous() and x.numel() == math.prod(size) and offset in (None, x.storage_offset())
    if not is_reshape or any(
        size[axis] > 1 and stride[axis] != math.prod(size[axis + 1 :]) for axis in range(len(size))
    ):
        raise UntraceableError("it reads a tensor with raw strides")
    return x.view(size)


def _decompose_log1p(x: Tensor) -> Tensor:
    """Use log(u) x / (u − 1) with u = 1 + x, which cancels the rounding error of u."""
    u = x + 1.0
    correction = torch.where(u - 1 == x, 1.0, x / (u - 1))
    return torch.where(u == 1, x, u.log() * correction)


def _decompose_atan2(y: Tensor, x: Tensor) -> Tensor:
    """Compute the angle in the first quadrant and reflect it, so that zeros and infinities follow IEEE 754."""
    height, width = y.abs(), x.abs()
    angle = torch.where(height == width, height.sign(), height / width).atan()  # includes 0 / 0 and inf / inf
    return torch.where(x.signbit(), math.pi - angle, angle) * torch.where(y.signbit(), -1, 1)


def _decompose_searchsorted(
    bounds: Tensor, x: Any, right: bool = False, side: str | None = None, out_int32: bool = False, sorter: Any = None
) -> Any:
    """Count the bounds before each element of `x`, in any order. As in torch, NaN comes after all of them."""
    if not isinstance(x, Tensor):
        return NotImplemented
    compare = torch.gt if right or side == "right" else torch.ge
    is_before = compare(bounds.unsqueeze(-2), x.unsqueeze(-1)).logical_not()
    return is_before.sum(-1, dtype=torch.int32 if out_int32 else torch.int64).view(x.shape)


def _decompose_extremum(reduce: Any, find_index: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return reduce(x) if dim is None else (reduce(x, dim, keepdim), find_index(x, dim, keepdim))


# By operator name, for all overloads. A decomposition returns NotImplemented for a form that it does not cover.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "as_strided": _decompose_as_strided,
    "atan2": _decompose_atan2,
    "convolution_backward": _decompose_convolution_backward,
    "expm1": lambda x: (0.5 * x).tanh() * (x.exp() + 1),  # has no cancellation near 0
    "log1p": _decompose_log1p,
    "max": partial(_decompose_extremum, torch.amax, torch.argmax),
    "min": partial(_decompose_extremum, torch.amin, torch.argmin),
    "ne": lambda x, y: (x == y).logical_not(),
    "searchsorted": _decompose_searchsorted,
    # ONNX Runtime's Sigmoid has an absolute error of 1e-7, so its logarithm is wrong far below 0.
    "sigmoid": lambda x: ((-1.0 * x).exp() + 1).reciprocal(),
    "signbit": lambda x: x + x.reciprocal() < 0,  # also true of −0
    "split": _decompose_split,
    "split_with_sizes": _decompose_split,
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
}
