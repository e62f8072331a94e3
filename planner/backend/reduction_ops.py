"""Translate reductions and other operators along an axis."""

from functools import partial
from typing import Any

import numpy as np

from .elementwise_ops import translate_isnan
from .graph import GraphBuilder, Value
from .registry import TRANSLATIONS, TensorType, register_translation


def translate_reduction(
    op_type: str,
    builder: GraphBuilder,
    result: TensorType,
    x: Value,
    dim: Any = None,
    keepdim: Any = 0,
    dtype: Any = None,
) -> Value:
    axes = [axis % len(x.shape) for axis in dim or range(len(x.shape))] if x.shape else []
    kept_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    x = builder.cast(x, result.dtype)
    reduced = x if kept_shape == x.shape else builder.apply(op_type, x, axes, shape=kept_shape, keepdims=1)
    return Value(reduced.node, result.shape)


def translate_extremum(
    op_type: str, builder: GraphBuilder, result: TensorType, x: Value, dim: Any = None, keepdim: bool = False
) -> Value:
    """Propagate NaN, which ONNX Runtime's ReduceMax and ReduceMin may skip."""
    extremum = translate_reduction(op_type, builder, result, x, dim)
    if x.dtype.kind != "f":
        return extremum
    nans = builder.apply_elementwise("Where", translate_isnan(builder, result, x), x, 0)
    return builder.apply_elementwise("Add", extremum, translate_reduction("ReduceSum", builder, result, nans, dim))


def translate_extremum_index(
    op_type: str, builder: GraphBuilder, result: TensorType, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value:
    """Return the index of the first NaN if there is one, as torch does."""
    if dim is None:
        x, dim = Value(x.node, (int(np.prod(x.shape)),)), 0
    kept_shape = tuple(1 if axis == dim % len(x.shape) else size for axis, size in enumerate(x.shape))
    find_index = partial(builder.apply, shape=kept_shape, dtype=np.int64, axis=dim, keepdims=1)
    index = find_index(op_type, x)
    if x.dtype.kind == "f":
        is_nan = builder.cast(translate_isnan(builder, result, x), x.dtype)
        has_nan = builder.cast(builder.apply("ReduceMax", is_nan, [dim], shape=kept_shape, keepdims=1), bool)
        index = builder.apply_elementwise("Where", has_nan, find_index("ArgMax", is_nan), index)
    return Value(index.node, result.shape)


TRANSLATIONS.update(
    sum=partial(translate_reduction, "ReduceSum"),
    mean=partial(translate_reduction, "ReduceMean"),
    amax=partial(translate_extremum, "ReduceMax"),
    amin=partial(translate_extremum, "ReduceMin"),
    argmax=partial(translate_extremum_index, "ArgMax"),
    argmin=partial(translate_extremum_index, "ArgMin"),
)


@register_translation("cumsum")
def translate_cumsum(builder: GraphBuilder, result: TensorType, x: Value, dim: int, dtype: Any = None) -> Value:
    return builder.apply("CumSum", builder.cast(x, result.dtype), dim, shape=result.shape)


@register_translation("_softmax")
def translate_softmax(builder: GraphBuilder, result: TensorType, x: Value, dim: int, half_to_float: bool) -> Value:
    return builder.apply("Softmax", x, shape=result.shape, axis=dim)
