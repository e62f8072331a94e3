"""Translate elementwise operators."""

from functools import partial
from typing import Any

import numpy as np
import torch

from .graph import GraphBuilder, Value
from .registry import TRANSLATIONS, TensorType, make_example_tensor, register_translation, to_numpy_dtype

ELEMENTWISE_OPS = {
    "abs": "Abs", "atan": "Atan", "clamp_max": "Min", "clamp_min": "Max", "cos": "Cos", "exp": "Exp", "floor": "Floor",
    "log": "Log", "logical_and": "And", "logical_not": "Not", "logical_or": "Or", "maximum": "Max", "minimum": "Min",
    "neg": "Neg", "reciprocal": "Reciprocal", "relu": "Relu", "sin": "Sin", "sqrt": "Sqrt", "tanh": "Tanh",
}  # fmt: skip
COMPARISON_OPS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}


def translate_elementwise(op_type: str, builder: GraphBuilder, result: TensorType, *operands: Any) -> Value:
    return builder.apply_elementwise(op_type, *(builder.cast(x, result.dtype) for x in operands))


def translate_comparison(op_type: str, builder: GraphBuilder, result: TensorType, x: Value, y: Any) -> Value:
    """Compare in the type that torch promotes the operands to."""
    examples = [make_example_tensor(operand) if isinstance(operand, Value) else operand for operand in (x, y)]
    dtype = to_numpy_dtype(torch.result_type(*examples))
    return builder.apply_elementwise(op_type, builder.cast(x, dtype), builder.cast(y, dtype), dtype=bool)


TRANSLATIONS.update({name: partial(translate_elementwise, op_type) for name, op_type in ELEMENTWISE_OPS.items()})
TRANSLATIONS.update({name: partial(translate_comparison, op_type) for name, op_type in COMPARISON_OPS.items()})


@register_translation("isnan")
def translate_isnan(builder: GraphBuilder, result: TensorType, x: Value) -> Value:
    return builder.apply_elementwise("IsNaN", x if x.dtype.kind == "f" else builder.cast(x, np.float32), dtype=bool)


@register_translation("mul")
def translate_mul(builder: GraphBuilder, result: TensorType, x: Any, y: Any) -> Value:
    factors = [builder.cast(factor, result.dtype) for factor in (x, y)]
    for factor, other in (factors, factors[::-1]):
        if factor.node.array is not None and (factor.node.array == 1).all() and other.shape == result.shape:
            return other
    return builder.apply_elementwise("And" if result.dtype == bool else "Mul", *factors)


@register_translation("add")
def translate_add(
    builder: GraphBuilder, result: TensorType, x: Any, y: Any, alpha: float = 1, op: str = "Add"
) -> Value:
    y = y if alpha == 1 else translate_mul(builder, result, y, alpha)
    return translate_elementwise("Or" if result.dtype == bool else op, builder, result, x, y)


TRANSLATIONS["sub"] = partial(translate_add, op="Sub")
TRANSLATIONS["rsub"] = lambda builder, result, x, y, alpha=1: translate_add(builder, result, y, x, alpha, "Sub")


@register_translation("fmod")
def translate_fmod(builder: GraphBuilder, result: TensorType, x: Any, y: Any) -> Value:
    return builder.apply_elementwise("Mod", builder.cast(x, result.dtype), builder.cast(y, result.dtype), fmod=1)


def _is_rounded_up(builder: GraphBuilder, fmod: Value, divisor: Value) -> Value:
    """Return where the truncated quotient exceeds the exact one: where `fmod` and `divisor` have opposite signs."""
    apply = builder.apply_elementwise
    return apply("Less", apply("Mul", fmod, apply("Sign", divisor)), 0, dtype=bool)


@register_translation("remainder")
def translate_remainder(builder: GraphBuilder, result: TensorType, x: Any, y: Any) -> Value:
    apply, fmod, y = builder.apply_elementwise, translate_fmod(builder, result, x, y), builder.cast(y, result.dtype)
    return apply("Where", _is_rounded_up(builder, fmod, y), apply("Add", fmod, y), fmod)


@register_translation("div")
def translate_div(builder: GraphBuilder, result: TensorType, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    apply, x, y = builder.apply_elementwise, builder.cast(x, result.dtype), builder.cast(y, result.dtype)
    quotient, is_float = apply("Div", x, y), result.dtype.kind == "f"  # integer division truncates
    if rounding_mode == "trunc" and is_float:
        return apply("Mul", apply("Floor", apply("Abs", quotient)), apply("Sign", quotient))
    if rounding_mode != "floor":
        return quotient
    fmod = translate_fmod(builder, result, x, y)
    floor = apply(
        "Sub", apply("Div", apply("Sub", x, fmod), y), builder.cast(_is_rounded_up(builder, fmod, y), x.dtype)
    )
    return apply("Where", apply("Equal", y, 0, dtype=bool), quotient, apply("Round", floor)) if is_float else floor


TRANSLATIONS["floor_divide"] = partial(translate_div, rounding_mode="floor")


@register_translation("rsqrt")
def translate_rsqrt(builder: GraphBuilder, result: TensorType, x: Value) -> Value:
    return builder.apply_elementwise("Reciprocal", translate_elementwise("Sqrt", builder, result, x))


@register_translation("pow")
def translate_pow(builder: GraphBuilder, result: TensorType, base: Any, exponent: Any) -> Value:
    """Follow torch's special cases for a constant exponent, which differ from `pow` at −0 and −inf."""
    if exponent in (1, 2):
        return translate_mul(builder, result, base, base if exponent == 2 else 1)
    if exponent == 0.5:
        return translate_elementwise("Sqrt", builder, result, base)
    if exponent == -0.5:
        return translate_rsqrt(builder, result, base)
    return translate_elementwise("Pow", builder, result, base, exponent)


@register_translation("clamp")
def translate_clamp(builder: GraphBuilder, result: TensorType, x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else translate_elementwise("Max", builder, result, x, low)
    return x if high is None else translate_elementwise("Min", builder, result, x, high)


@register_translation("where")
def translate_where(builder: GraphBuilder, result: TensorType, condition: Value, x: Any, y: Any) -> Value:
    dtype = np.int64 if result.dtype == bool else result.dtype  # ONNX Runtime has no Where for booleans
    selected = builder.apply_elementwise("Where", condition, builder.cast(x, dtype), builder.cast(y, dtype))
    return builder.cast(selected, result.dtype)


@register_translation("masked_fill")
def translate_masked_fill(builder: GraphBuilder, result: TensorType, x: Value, mask: Value, fill_value: Any) -> Value:
    return translate_where(builder, result, mask, fill_value, x)


@register_translation("sgn", "sign")
def translate_sign(builder: GraphBuilder, result: TensorType, x: Value) -> Value:
    """Torch defines the sign of NaN as 0."""
    is_nan = translate_isnan(builder, result, x)
    return builder.apply_elementwise("Where", is_nan, 0, builder.apply_elementwise("Sign", x))
