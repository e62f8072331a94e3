"""Translate the operators of neural network layers, and their gradients with respect to the input."""

import math
from typing import Any

import numpy as np

from .elementwise_ops import translate_add, translate_mul, translate_rsqrt
from .graph import GraphBuilder, Value
from .reduction_ops import translate_reduction
from .registry import TensorType, register_translation


@register_translation("silu")
def translate_silu(builder: GraphBuilder, result: TensorType, x: Value) -> Value:
    return builder.apply_elementwise("Mul", x, builder.apply_elementwise("Sigmoid", x))


@register_translation("silu_backward")
def translate_silu_backward(builder: GraphBuilder, result: TensorType, gradient: Value, x: Value) -> Value:
    """Use silu′(x) = σ(x) (1 + x − silu(x)), which reuses both nodes of the forward pass."""
    apply = builder.apply_elementwise
    gate = apply("Sigmoid", x)
    return apply("Mul", gradient, apply("Mul", gate, apply("Add", apply("Sub", x, apply("Mul", x, gate)), 1)))


def _compute_mish_gate(builder: GraphBuilder, x: Value) -> tuple[Value, Value]:
    """Return tanh(softplus(x)) = 2 / (1 + q²) − 1 and q = σ(−x). ONNX Runtime's Softplus is not vectorized."""
    apply = builder.apply_elementwise
    q = apply("Sigmoid", apply("Neg", x))
    return apply("Sub", apply("Div", 2, apply("Add", apply("Mul", q, q), 1)), 1), q


@register_translation("mish")
def translate_mish(builder: GraphBuilder, result: TensorType, x: Value) -> Value:
    return builder.apply_elementwise("Mul", x, _compute_mish_gate(builder, x)[0])


@register_translation("mish_backward")
def translate_mish_backward(builder: GraphBuilder, result: TensorType, gradient: Value, x: Value) -> Value:
    """Use mish′(x) = t + x σ(x) (1 − t²), where t is the gate."""
    apply, (gate, q) = builder.apply_elementwise, _compute_mish_gate(builder, x)
    slope = apply("Mul", apply("Sub", 1, q), apply("Sub", 1, apply("Mul", gate, gate)))
    return apply("Mul", gradient, apply("Add", gate, apply("Mul", x, slope)))


@register_translation("bmm", "mv", "dot")
def translate_matmul(builder: GraphBuilder, result: TensorType, x: Value, y: Value) -> Value:
    return builder.apply("MatMul", x, y, shape=result.shape)


@register_translation("mm")
def translate_mm(builder: GraphBuilder, result: TensorType, x: Value, y: Value) -> Value:
    if x.dtype != np.float32:
        return translate_matmul(builder, result, x, y)
    return builder.apply("Gemm", x, y, shape=result.shape, alpha=1.0, beta=1.0)


@register_translation("addmm")
def translate_addmm(
    builder: GraphBuilder, result: TensorType, bias: Value, x: Value, y: Value, beta: float = 1, alpha: float = 1
) -> Value:
    product = translate_mul(builder, result, translate_mm(builder, result, x, y), alpha)
    return translate_add(builder, result, product, bias, beta) if beta else product


@register_translation("convolution")
def translate_convolution(
    builder: GraphBuilder, result: TensorType, x: Value, weight: Value, bias: Value | None, *geometry: Any
) -> Value:
    stride, padding, dilation, is_transposed, output_padding, groups = geometry
    attributes = {"strides": stride, "pads": padding * 2, "dilations": dilation, "group": groups}
    operands = (x, weight) if bias is None else (x, weight, bias)
    if is_transposed:
        attributes["output_padding"] = output_padding
    return builder.apply("ConvTranspose" if is_transposed else "Conv", *operands, shape=result.shape, **attributes)


@register_translation("native_layer_norm")
def translate_layer_norm(
    builder: GraphBuilder, result: TensorType, x: Value, sizes: Any, weight: Any, bias: Any, epsilon: float
) -> tuple[Value, Value, Value]:
    """Also return the mean and the reciprocal standard deviation, which the gradient needs."""
    apply, axes = builder.apply_elementwise, list(range(-len(sizes), 0))
    moment_type = TensorType(x.shape[: -len(sizes)] + (1,) * len(sizes), x.dtype)
    mean = translate_reduction("ReduceMean", builder, moment_type, x, axes)
    centered = apply("Sub", x, mean)
    variance = translate_reduction("ReduceMean", builder, moment_type, apply("Mul", centered, centered), axes)
    weight = weight or builder.add_constant(np.ones(sizes), x.dtype)
    bias = bias or builder.add_constant(np.zeros(sizes), x.dtype)
    normalized = builder.apply("LayerNormalization", x, weight, bias, shape=x.shape, axis=axes[0], epsilon=epsilon)
    return normalized, mean, translate_rsqrt(builder, moment_type, apply("Add", variance, epsilon))


def _view_by_group(x: Value, group_count: int) -> Value:
    return Value(x.node, (x.shape[0], group_count, math.prod(x.shape[1:]) // group_count))


def _view_by_channel(parameter: Value, x: Value) -> Value:
    return Value(parameter.node, (1, x.shape[1], *[1] * (len(x.shape) - 2)))


@register_translation("native_group_norm")
def translate_group_norm(
    builder: GraphBuilder, result: TensorType, x: Value, weight: Any, bias: Any, *arguments: Any
) -> tuple[Value, ...]:
    """Apply a layer norm to each group. Torch's decomposition is slow to record."""
    *_, group_count, epsilon = arguments
    grouped = _view_by_group(x, group_count)
    normalized, *moments = translate_layer_norm(builder, result, grouped, grouped.shape[2:], None, None, epsilon)
    normalized = Value(normalized.node, x.shape)
    for op_type, parameter in (("Mul", weight), ("Add", bias)):
        if parameter:
            normalized = builder.apply_elementwise(op_type, normalized, _view_by_channel(parameter, x))
    return normalized, *(Value(moment.node, grouped.shape[:2]) for moment in moments)


@register_translation("native_group_norm_backward")
def translate_group_norm_backward(
    builder: GraphBuilder, result: TensorType, gradient: Value, x: Value, *arguments: Any
) -> Value:
    """Compute (g − mean(g) − x̂ mean(g x̂)) / std in each group, where x̂ is the normalized input."""
    mean, inverse_std, weight, *_, group_count, output_mask = arguments
    if any(output_mask[1:]):
        raise NotImplementedError("gradients with respect to the parameters")
    apply, moment_type = builder.apply_elementwise, TensorType((x.shape[0], group_count, 1), x.dtype)
    mean, inverse_std = (Value(moment.node, moment_type.shape) for moment in (mean, inverse_std))
    normalized = apply("Mul", apply("Sub", _view_by_group(x, group_count), mean), inverse_std)
    gradient = _view_by_group(apply("Mul", gradient, _view_by_channel(weight, x)) if weight else gradient, group_count)
    offset, slope = (
        translate_reduction("ReduceMean", builder, moment_type, term, [2])
        for term in (gradient, apply("Mul", gradient, normalized))
    )
    centered = apply("Sub", apply("Sub", gradient, offset), apply("Mul", normalized, slope))
    return Value(apply("Mul", centered, inverse_std).node, x.shape)
