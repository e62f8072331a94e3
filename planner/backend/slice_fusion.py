"""Shorten the chains of slices, pads and constant factors with which an objective and its gradient index a plan."""

from collections import Counter

import numpy as np

from .graph import GraphBuilder, Node, Shape, Value, sort_topologically


def fuse_slices_and_pads(builder: GraphBuilder, output: Node) -> None:
    """Slice once, before any operators with a constant operand, and pad once, after any constant factors. In place."""
    nodes = sort_topologically(output)
    use_counts = Counter(source for node in nodes for source in node.inputs)

    def take_slice(x: Node, starts: np.ndarray, shape: Shape) -> Value:
        if use_counts[x] <= 1 and x.op_type == "Slice":
            return take_slice(x.inputs[0], starts + _get_starts(x), shape)
        if use_counts[x] <= 1 and x.op_type in ("Add", "Mul") and (operands := _split_constant(x)):
            variable, constant = operands
            sliced = take_slice(variable, starts, shape)
            return builder.apply(x.op_type, sliced, slice_constant(constant, starts, shape), shape=shape)
        axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
        return builder.apply("Slice", Value(x, x.shape), starts[axes], (starts + shape)[axes], axes, shape=shape)

    def slice_constant(constant: np.ndarray, starts: np.ndarray, shape: Shape) -> Value:
        bounds = zip(constant.shape, starts, shape, strict=True)
        index = tuple(slice(None) if size == 1 else slice(start, start + length) for size, start, length in bounds)
        return builder.add_constant(constant[index])

    def is_unshared_zero_pad(node: Node) -> bool:
        return use_counts[node] == 1 and _is_zero_pad(node)

    for node in nodes:
        if node.op_type == "Slice":
            replacement = take_slice(node.inputs[0], _get_starts(node), node.shape)
        elif _is_zero_pad(node) and is_unshared_zero_pad(pad := node.inputs[0]):
            pads = node.inputs[1].attributes["array"] + pad.inputs[1].attributes["array"]
            replacement = _apply_zero_pad(builder, Value(pad.inputs[0], pad.inputs[0].shape), pads, node.shape)
        elif node.op_type == "Mul" and (operands := _split_constant(node)) and is_unshared_zero_pad(operands[0]):
            pad, constant = operands
            if not np.isfinite(constant).all():  # its product with the padding is not 0
                continue
            x, pads = Value(pad.inputs[0], pad.inputs[0].shape), pad.inputs[1].attributes["array"]
            product = builder.apply("Mul", x, slice_constant(constant, pads[: len(x.shape)], x.shape), shape=x.shape)
            replacement = _apply_zero_pad(builder, product, pads, node.shape)
        else:
            continue
        node.op_type, node.inputs = replacement.node.op_type, list(replacement.node.inputs)


def _apply_zero_pad(builder: GraphBuilder, x: Value, pads: np.ndarray, shape: Shape) -> Value:
    return builder.apply("Pad", x, pads, builder.cast(0, x.dtype), shape=shape)


def _is_zero_pad(node: Node) -> bool:
    if node.op_type != "Pad":
        return False
    pads, fill_value = (source.array for source in node.inputs[1:])
    return pads is not None and pads.min() >= 0 and fill_value is not None and fill_value.item() == 0


def _get_starts(node: Node) -> np.ndarray:
    """Return the start of the Slice `node` along every axis."""
    starts = np.zeros(len(node.shape), np.int64)
    starts[node.inputs[3].attributes["array"]] = node.inputs[1].attributes["array"]
    return starts


def _split_constant(node: Node) -> tuple[Node, np.ndarray] | None:
    """Return the operand of a commutative `node` that has its shape, and the other one if it is a constant."""
    for variable, other in (node.inputs, node.inputs[::-1]):
        if other.array is not None and variable.shape == node.shape and len(other.shape) == len(node.shape):
            return variable, other.array
    return None
