"""Translate the operators that move elements: reshaping, indexing, slicing, concatenation and padding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .elementwise_ops import translate_where
from .graph import GraphBuilder, Node, Shape, Value
from .registry import TensorType, register_translation

RESHAPE_OPS = frozenset({"view", "_unsafe_view", "unsqueeze", "squeeze", "detach", "alias", "clone", "lift_fresh"})


@register_translation(*RESHAPE_OPS, "_to_copy")
def translate_reshape(builder: GraphBuilder, result: TensorType, x: Value, *sizes: Any, **options: Any) -> Value:
    return Value(builder.cast(x, result.dtype).node, result.shape)


@register_translation("expand")
def translate_expand(builder: GraphBuilder, result: TensorType, x: Value, *sizes: Any, **options: Any) -> Value:
    return builder.expand(x, result.shape)


@register_translation("copy", "fill")
def translate_copy(
    builder: GraphBuilder, result: TensorType, x: Value, source: Any, non_blocking: bool = False
) -> Value:
    return builder.expand(builder.cast(source, result.dtype), result.shape)


@register_translation("gather")
def translate_gather(builder: GraphBuilder, result: TensorType, x: Value, dim: int, index: Value) -> Value:
    return builder.apply("GatherElements", x, index, shape=result.shape, axis=dim)


@register_translation("index")
def translate_index(builder: GraphBuilder, result: TensorType, x: Value, indices: Sequence[Value | None]) -> Value:
    *leading_indices, index = indices
    if index is not None and index.dtype != bool and not any(leading_indices):  # x[:, :, index]
        return builder.apply("Gather", x, index, shape=result.shape, axis=len(leading_indices))
    return builder.apply("GatherND", x, _stack_indices(builder, indices), shape=result.shape)


@register_translation("index_put")
def translate_index_put(
    builder: GraphBuilder, result: TensorType, x: Value, indices: Any, values: Value, accumulate: bool = False
) -> Value:
    *leading_indices, index = indices
    reduction = "add" if accumulate else "none"
    if index.dtype == bool and not (leading_indices or values.shape or accumulate):  # x[mask] = number
        mask = Value(index.node, (*index.shape, *[1] * len(x.shape))[: len(x.shape)])
        return translate_where(builder, result, mask, values, x)
    if index.dtype != bool and not any(leading_indices) and len(index.shape) == 1:  # x[:, :, index] = values
        axis, size = len(leading_indices), index.shape[0]
        shape = _replace_size(x.shape, axis, size)
        index = builder.expand(Value(index.node, _replace_size((1,) * len(shape), axis, size)), shape)
        values = builder.expand(values, shape)
        return builder.apply("ScatterElements", x, index, values, shape=x.shape, axis=axis, reduction=reduction)
    index = _stack_indices(builder, indices)
    values = builder.expand(values, (*index.shape[:-1], *x.shape[len(indices) :]))
    return builder.apply("ScatterND", x, index, values, shape=x.shape, reduction=reduction)


def _stack_indices(builder: GraphBuilder, indices: Sequence[Value | None]) -> Value:
    """Broadcast the indices of `x[rows, columns]`, and stack them along a new last axis."""
    present = [builder.cast(index, np.int64) for index in indices if index is not None and index.dtype != bool]
    if len(present) < len(indices):
        raise NotImplementedError("a mask, or a slice before several indices")
    shape = builder.apply_elementwise("Max", *present).shape
    columns = [Value(builder.expand(index, shape).node, (*shape, 1)) for index in present]
    return builder.apply("Concat", *columns, shape=(*shape, len(columns)), axis=-1)


@register_translation("permute")
def translate_permute(builder: GraphBuilder, result: TensorType, x: Value, dims: Sequence[int]) -> Value:
    axes = [axis % len(x.shape) for axis in dims]
    moved_axes = [axis for axis in axes if x.shape[axis] != 1]
    if moved_axes == sorted(moved_axes):
        return Value(x.node, result.shape)
    return builder.apply("Transpose", x, shape=result.shape, perm=axes)


@register_translation("transpose", "t")
def translate_transpose(builder: GraphBuilder, result: TensorType, x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    axes = list(range(len(x.shape)))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return translate_permute(builder, result, x, axes)


def _apply_along_axis(
    builder: GraphBuilder, op_type: str, parts: Sequence[Value], axis: int, shape: Shape, *arguments: Any
) -> Value:
    """Apply Concat, Pad or Slice, keeping the other axes merged as they are in the first part's node."""
    axis %= len(shape)
    stored = parts[0].node.shape
    sizes = math.prod(shape[:axis]), parts[0].shape[axis], math.prod(shape[axis + 1 :])
    splits = [(stored[:index], size, stored[index + 1 :]) for index, size in enumerate(stored)]
    head, tail = next(
        ((head, tail) for head, size, tail in splits if (math.prod(head), size, math.prod(tail)) == sizes),
        (shape[:axis], shape[axis + 1 :]),
    )
    operands = [Value(part.node, (*head, part.shape[axis], *tail)) for part in parts]
    layout = (*head, shape[axis], *tail)
    if op_type == "Concat":
        return Value(builder.apply(op_type, *operands, shape=layout, axis=len(head)).node, shape)
    if op_type == "Pad":  # with pads for every axis: ONNX Runtime's optimizer misreads a Pad that lists its axes
        pads = np.outer(arguments[0], np.arange(len(layout)) == len(head)).ravel()
        return Value(builder.apply(op_type, *operands, pads, arguments[1], shape=layout).node, shape)
    return Value(builder.apply(op_type, *operands, *arguments, [len(head)], shape=layout).node, shape)


@register_translation("cat")
def translate_cat(builder: GraphBuilder, result: TensorType, parts: Sequence[Value], dim: int = 0) -> Value:
    nonempty_parts = [builder.cast(part, result.dtype) for part in parts if 0 not in part.shape]
    if len(nonempty_parts) == 1:
        return nonempty_parts[0]
    concatenated = _apply_along_axis(builder, "Concat", nonempty_parts, dim, result.shape)
    if (source := _find_sliced_source(concatenated.node)) is not None:
        return Value(source, result.shape)
    return _rewrite_as_gather(builder, concatenated.node, result.shape) or concatenated


def _find_sliced_source(concat: Node) -> Node | None:
    """Return the node that `concat` reassembles from consecutive slices, if there is one."""
    offset = 0
    for part in concat.inputs:
        if part.op_type != "Slice":
            return None
        source, (start, stop, axis) = part.inputs[0], (node.attributes["array"].item() for node in part.inputs[1:])
        if source is not concat.inputs[0].inputs[0] or start != offset or axis != concat.attributes["axis"]:
            return None
        offset = stop
    return source if source.shape == concat.shape else None


def _rewrite_as_gather(builder: GraphBuilder, concat: Node, shape: Shape) -> Value | None:
    """Replace a concatenation of shifted slices of one padded tensor, as in a convolution, with one Gather."""
    axis, first = concat.attributes["axis"] - 1, concat.inputs[0]
    if first.op_type != "Slice" or (padded := first.inputs[0]).op_type != "Pad":
        return None
    starts = []
    for part in concat.inputs:
        if part is padded.inputs[0]:
            starts.append(padded.inputs[1].attributes["array"][axis])
        elif part.op_type == "Slice" and part.inputs[0] is padded and part.inputs[3].attributes["array"] == [axis]:
            starts.append(part.inputs[1].attributes["array"].item())
    if len(starts) < len(concat.inputs) or any(part.shape != first.shape for part in concat.inputs):
        return None
    indices = np.add.outer(np.arange(first.shape[axis]), starts)
    layout = (*padded.shape[:axis], *indices.shape, *padded.shape[axis + 1 :])
    return Value(builder.apply("Gather", Value(padded, padded.shape), indices, shape=layout, axis=axis).node, shape)


def _replace_size(shape: Shape, dim: int, size: int) -> Shape:
    return tuple(size if axis == dim % len(shape) else other for axis, other in enumerate(shape))


def _resolve_slice(size: int, start: int | None, stop: int | None, step: int = 1) -> tuple[int, int]:
    if step != 1 or size < 0:
        raise NotImplementedError("a strided slice, or a slice of the batch axis")
    start, stop, _ = slice(start, stop).indices(size)
    return start, max(start, stop)


def _take_range(builder: GraphBuilder, x: Value, dim: int, start: int, stop: int) -> Value:
    if stop - start == x.shape[dim]:
        return x
    return _apply_along_axis(builder, "Slice", [x], dim, _replace_size(x.shape, dim, stop - start), [start], [stop])


def _pad_axis(builder: GraphBuilder, x: Value, dim: int, before: int, after: int, fill_value: float = 0) -> Value:
    if x.shape[dim] < 0:
        raise NotImplementedError("padding of the batch axis")
    shape = _replace_size(x.shape, dim, before + x.shape[dim] + after)
    return _apply_along_axis(builder, "Pad", [x], dim, shape, [before, after], builder.cast(fill_value, x.dtype))


@register_translation("slice")
def translate_slice(
    builder: GraphBuilder, result: TensorType, x: Value, dim: int = 0, start: Any = 0, stop: Any = None, step: int = 1
) -> Value:
    if x.shape == result.shape:
        return x
    return _take_range(builder, x, dim, *_resolve_slice(x.shape[dim], start, stop, step))


@register_translation("select")
def translate_select(builder: GraphBuilder, result: TensorType, x: Value, dim: int, index: int) -> Value:
    selected = _take_range(builder, x, dim, *_resolve_slice(x.shape[dim], index, index + 1 or None))
    return Value(selected.node, result.shape)


@register_translation("slice_scatter")
def translate_slice_scatter(
    builder: GraphBuilder, result: TensorType, x: Value, source: Value,
    dim: int = 0, start: Any = 0, stop: Any = None, step: int = 1,
) -> Value:  # fmt: skip
    if source.shape == x.shape:
        return source
    start, stop = _resolve_slice(x.shape[dim], start, stop, step)
    parts = [_take_range(builder, x, dim, 0, start), source, _take_range(builder, x, dim, stop, x.shape[dim])]
    return translate_cat(builder, result, parts, dim)


@register_translation("select_scatter")
def translate_select_scatter(
    builder: GraphBuilder, result: TensorType, x: Value, source: Value, dim: int, index: int
) -> Value:
    source = Value(source.node, _replace_size(x.shape, dim, 1))
    return translate_slice_scatter(builder, result, x, source, dim, index, index + 1 or None)


@register_translation("slice_backward")
def translate_slice_backward(
    builder: GraphBuilder, result: TensorType, x: Value, sizes: Any, dim: int, start: int, stop: Any, step: int = 1
) -> Value:
    if x.shape == result.shape:
        return x
    if step != 1 and result.shape[dim] > 0:  # each position reads its element of x, or a zero appended to x
        indices = np.full(result.shape[dim], x.shape[dim])
        indices[start:stop:step] = range(x.shape[dim])
        return builder.apply("Gather", _pad_axis(builder, x, dim, 0, 1), indices, shape=result.shape, axis=dim)
    start, stop = _resolve_slice(result.shape[dim], start, stop, step)
    return _pad_axis(builder, x, dim, start, result.shape[dim] - stop)


@register_translation("select_backward")
def translate_select_backward(
    builder: GraphBuilder, result: TensorType, x: Value, sizes: Any, dim: int, index: int
) -> Value:
    x = Value(x.node, _replace_size(result.shape, dim, 1))
    return translate_slice_backward(builder, result, x, sizes, dim, index, index + 1 or None)


@register_translation("constant_pad_nd")
def translate_constant_pad(
    builder: GraphBuilder, result: TensorType, x: Value, pads: Sequence[int], fill_value: float = 0
) -> Value:
    for axis_from_end, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        if before or after:
            x = _pad_axis(builder, x, -axis_from_end, before, after, fill_value)
    return x
