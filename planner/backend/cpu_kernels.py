"""Faster forms of the layers of a temporal convolutional network, for large batches in eager PyTorch on a CPU.

They are compositions of torch operators, so autograd and vmap apply. Activations keep the shape
(batch_size, channel_count, length), and are stored with the channels last.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# With infinity, the interpolation points of Winograd's algorithm (Lavin and Gray, 2016). Eight products give 4 outputs
# of a kernel of size 5, instead of 20.
WINOGRAD_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
POINT_COUNT = len(WINOGRAD_POINTS) + 1
MAX_LENGTH = 64  # the input transform is a dense matrix, whose cost is quadratic in the length


class FastCpuKernels(TorchFunctionMode):
    """A context in which these layers replace torch's. Weights must not change while it is active."""

    def __init__(self) -> None:
        self._transformed_weights: dict[tuple[Tensor, bool], Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.mish and not kwargs.get("inplace"):
            return _compute_mish(args[0])
        if func is functional.group_norm and args[0].ndim == 3:
            return func(args[0].mT.unsqueeze(1).permute(0, 3, 1, 2), *args[1:], **kwargs).squeeze(2)
        if func is torch.conv1d:
            match args:  # as `nn.Conv1d` passes them, with no dilation and no groups
                case [x, nn.Parameter(requires_grad=False) as weight, bias, (stride,), (padding,), (1,), 1]:
                    if x.ndim == 3 and x.shape[2] <= MAX_LENGTH and x.dtype == torch.float32:
                        return self._convolve(x.mT, weight, bias, stride, padding).mT
        return func(*args, **kwargs)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
        """Convolve `x`, of shape (batch_size, length, channel_count)."""
        (batch_size, length, channel_count), kernel_size = x.shape, weight.shape[2]
        output_length = (length + 2 * padding - kernel_size) // stride + 1
        if stride > 1 or not 3 <= kernel_size < POINT_COUNT or output_length < 3:
            selector = _build_patch_selector(length, output_length, kernel_size, stride, padding)
            patches = x if (kernel_size, stride, padding) == (1, 1, 0) else selector.expand(batch_size, -1, -1).bmm(x)
            patches = patches.reshape(batch_size, output_length, kernel_size * channel_count)
            return functional.linear(patches, self._transform_weight(weight, is_winograd=False), bias)
        input_transform, output_transform = _build_winograd_transforms(length, output_length, kernel_size, padding)
        tiles = input_transform.expand(batch_size, -1, -1).bmm(x).view(-1, POINT_COUNT, channel_count)
        products = tiles.transpose(0, 1).bmm(self._transform_weight(weight, is_winograd=True)).transpose(0, 1)
        output = output_transform.expand(len(products), -1, -1).bmm(products).view(batch_size, -1, len(weight))
        output = output if output.shape[1] == output_length else output[:, :output_length]
        return output if bias is None else output + bias

    def _transform_weight(self, weight: Tensor, is_winograd: bool) -> Tensor:
        if (key := (weight, is_winograd)) not in self._transformed_weights:
            if is_winograd:
                evaluation = torch.from_numpy(_build_vandermonde(weight.shape[2])).float()
                transformed = torch.einsum("pk,oik->pio", evaluation, weight).contiguous()
            else:
                transformed = weight.mT.flatten(1)
            self._transformed_weights[key] = transformed
        return self._transformed_weights[key]


def _compute_mish(x: Tensor) -> Tensor:
    """Use tanh(softplus(x)) = 2 / (1 + σ(−x)²) − 1, which has one transcendental function instead of three."""
    negated = -x
    gate = negated.sigmoid()
    return negated.addcdiv(x, x.new_ones(()).addcmul(gate, gate), value=2)


def _build_vandermonde(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at `WINOGRAD_POINTS` and at infinity."""
    return np.vstack([np.vander(WINOGRAD_POINTS, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])


@cache
def _build_patch_selector(length: int, patch_count: int, patch_size: int, stride: int, padding: int) -> Tensor:
    """Return the (patch_count × patch_size, length) matrix that extracts zero-padded patches."""
    positions = np.add.outer(stride * np.arange(patch_count), np.arange(patch_size)) - padding
    return torch.from_numpy(np.equal.outer(positions.ravel(), np.arange(length)).astype(np.float32))


@cache
def _build_winograd_transforms(length: int, output_length: int, kernel_size: int, padding: int) -> tuple[Tensor, ...]:
    """Return the matrix from a sequence to its transformed tiles, and that from a tile's products to its outputs."""
    tile_size = POINT_COUNT - kernel_size + 1
    selector = _build_patch_selector(length, math.ceil(output_length / tile_size), POINT_COUNT, tile_size, padding)
    tiles = np.linalg.inv(_build_vandermonde(POINT_COUNT)).T @ selector.numpy().reshape(-1, POINT_COUNT, length)
    matrices = tiles.reshape(-1, length), _build_vandermonde(tile_size).T
    return tuple(torch.from_numpy(np.ascontiguousarray(matrix, np.float32)) for matrix in matrices)
