"""Reduce the node count around matrix products. Gemm computes α A B + β C in one node."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .graph import GraphBuilder, Node, Value, sort_topologically

# Beyond these, moving a factor could change where a product overflows, and Gemm skips a term whose factor is 0.
MIN_FACTOR, MAX_FACTOR = 1e-12, 1e12
MIN_MERGED_GEMMS = 3  # they become two nodes, a Gemm and a Split
STACKABLE_OPS, MAX_STACKED_DEPTH = ("Add", "Mul", "Sigmoid"), 3  # a sum and its SiLU

type _BiasUpdate = tuple[Node, NDArray[Any]]  # a Gemm, and the row to add to its constant C


def fuse_gemms(builder: GraphBuilder, output: Node) -> None:
    """Fuse additions, scalar factors and constant masks into the Gemms that `output` depends on, in place."""
    nodes = sort_topologically(output)
    use_counts = Counter(source for node in nodes for source in node.inputs)

    def is_unshared_gemm(node: Node) -> bool:
        return node.op_type == "Gemm" and use_counts[node] == 1

    def fuse_term(gemm: Node, term: Node) -> bool:
        """Add `term` to the C input of `gemm`, or of a Gemm that is its C input. Return whether that was possible."""
        if not (is_unshared_gemm(gemm) and _can_broadcast(term, gemm)):
            return False
        if len(gemm.inputs) == 2:
            gemm.attributes["beta"], source = _split_factor(term)
            gemm.inputs.append(source)
            return True
        bias, beta = gemm.inputs[2], gemm.attributes["beta"]
        if bias.array is not None and term.array is not None:
            gemm.inputs[2], gemm.attributes["beta"] = builder.add_constant(beta * bias.array + term.array).node, 1.0
            return True
        if beta == 1 and fuse_term(bias, term):
            return True
        if beta == 1 and fuse_term(term, bias):
            gemm.inputs[2] = term
            return True
        return False

    for node in nodes:
        if node.op_type == "Gemm":
            factor, node.inputs[0] = _split_factor(node.inputs[0])
            node.attributes["alpha"] *= factor
        elif node.op_type == "Reshape" and use_counts[node.inputs[0]] == 1:  # move a factor toward the next Gemm
            factor, source = _split_factor(node.inputs[0])
            if factor != 1:
                reshaped = builder.reshape(Value(source, node.shape))
                use_counts[reshaped] += 1
                node.op_type, node.inputs = "Mul", [reshaped, builder.add_constant(factor, node.dtype).node]
        elif node.op_type == "Mul":
            factor, gemm = _split_factor(node)
            if is_unshared_gemm(gemm):
                node.op_type, node.inputs = "Gemm", gemm.inputs
                node.attributes = {name: factor * value for name, value in gemm.attributes.items()}
        elif node.op_type == "Where" and is_unshared_gemm(gemm := node.inputs[2]) and _is_linear_layer(gemm):
            mask, fill = (source.array for source in node.inputs[:2])
            if mask is not None and fill is not None and not fill.any() and mask.shape == (1, gemm.shape[1]):
                masked = [builder.add_constant(np.where(mask, 0, x.attributes["array"])).node for x in gemm.inputs[1:]]
                if node.shape == gemm.shape:
                    node.op_type, node.inputs, node.attributes = "Gemm", [gemm.inputs[0], *masked], gemm.attributes
        elif node.op_type == "Add":
            for gemm, term in (node.inputs, node.inputs[::-1]):
                if fuse_term(gemm, term):
                    node.op_type, node.inputs, node.attributes = "Gemm", gemm.inputs, gemm.attributes
                    break


def fuse_residuals(builder: GraphBuilder, output: Node) -> None:
    """Rewrite h + (A B + bias) as one Gemm with C = h, in place, where the next layers can take over the bias."""
    nodes, consumers = sort_topologically(output), defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            consumers[source].append(node)

    def find_bias_updates(node: Node, offset: NDArray[Any]) -> list[_BiasUpdate | None]:
        """Return the updates that equal adding the row `offset` to `node`, with None where there is no such update."""
        updates: list[_BiasUpdate | None] = [None] if node is output else []
        for consumer in consumers[node]:
            others = [source for source in consumer.inputs if source is not node]
            if consumer.op_type == "Reshape" and (tiled := _tile_row(offset, consumer)) is not None:
                updates += find_bias_updates(consumer, tiled)
            elif len(others) != len(consumer.inputs) - 1:
                updates.append(None)
            elif consumer.op_type == "Gemm" and node is consumer.inputs[0] and (weights := others[0].array) is not None:
                updates.append(find_bias(consumer, consumer.attributes["alpha"] * offset @ weights))
            elif consumer.op_type == "Add" and others[0].shape == consumer.shape == node.shape:
                updates.append(find_unshared_bias(others[0], offset))
            else:
                updates.append(None)
        return updates

    def find_bias(gemm: Node, offset: NDArray[Any]) -> _BiasUpdate | None:
        if len(gemm.inputs) == 2:
            return None
        offset = offset / gemm.attributes["beta"]
        return (gemm, offset) if gemm.inputs[2].array is not None else find_unshared_bias(gemm.inputs[2], offset)

    def find_unshared_bias(node: Node, offset: NDArray[Any]) -> _BiasUpdate | None:
        if len(consumers[node]) > 1 or (tiled := _tile_row(offset, node)) is None:
            return None
        if node.op_type == "Reshape":
            return find_unshared_bias(node.inputs[0], tiled)
        return find_bias(node, tiled) if node.op_type == "Gemm" else None

    for node in nodes:
        for gemm, term in (node.inputs, node.inputs[::-1]) if node.op_type == "Add" else ():
            if (
                _is_linear_layer(gemm)
                and len(gemm.inputs) == 3
                and consumers[gemm] == [node]
                and _can_broadcast(term, gemm)
            ):
                updates = find_bias_updates(node, gemm.attributes["beta"] * gemm.inputs[2].attributes["array"])
                if None not in updates:
                    for layer, offset in filter(None, updates):
                        layer.inputs[2] = builder.add_constant(layer.inputs[2].attributes["array"] + offset).node
                    consumers[source := gemm.inputs[0]] = [node if x is gemm else x for x in consumers[source]]
                    node.op_type, node.inputs = "Gemm", [*gemm.inputs[:2], term]
                    node.attributes = gemm.attributes | {"beta": 1.0}
                    break


def merge_sibling_gemms(builder: GraphBuilder, output: Node) -> None:
    """Replace the linear layers that share an input with slices of one wider layer, in place.

    ONNX Runtime fuses those slices into one Split. Where such a layer is applied to several independent rows, as to
    the embedding of each denoising step, the rows are stacked, so that its weights are read once.
    """
    siblings, depths = defaultdict(list), dict[Node, int]()
    for node in sort_topologically(output):
        depths[node] = 1 + max((depths[source] for source in node.inputs), default=0)
        if _is_linear_layer(node):
            siblings[node.inputs[0], len(node.inputs), node.attributes["alpha"], node.attributes["beta"]].append(node)
    layers: dict[Any, list[list[Node]]] = defaultdict(list)
    for (source, _, *factors), gemms in siblings.items():
        if len(gemms) >= MIN_MERGED_GEMMS:
            # Nodes of equal depth cannot depend on each other.
            stack_key = depths[source] if source.shape[0] == 1 else source
            layers[stack_key, *factors, *(tuple(gemm.inputs[1:]) for gemm in gemms)].append(gemms)
    for (_, alpha, beta, *layer_parameters), rows in layers.items():
        parameters = zip(*layer_parameters, strict=True)
        sources = [gemms[0].inputs[0] for gemms in rows]
        stack = builder.expand(_stack_rows(builder, sources), (len(rows) * sources[0].shape[0], sources[0].shape[1]))
        merged = [builder.add_constant(np.hstack([node.attributes["array"] for node in nodes])) for nodes in parameters]
        shape, start = (stack.shape[0], merged[0].shape[1]), 0
        product = builder.apply("Gemm", stack, *merged, shape=shape, alpha=alpha, beta=beta)
        flattened = builder.reshape(product, (1, math.prod(shape)) if len(rows) > 1 else shape)
        for gemm in chain(*rows):
            bounds = [builder.add_constant([value], np.int64).node for value in (start, start + gemm.shape[1], 1)]
            gemm.op_type, gemm.inputs, gemm.attributes = "Slice", [flattened, *bounds], {}
            start += gemm.shape[1]


def _stack_rows(builder: GraphBuilder, rows: Sequence[Node], max_depth: int = MAX_STACKED_DEPTH) -> Value:
    """Concatenate nodes of one row each. Their last operators, if equal and elementwise, are applied to the stack."""
    first = rows[0]
    if all(row is first for row in rows):
        return Value(first, first.shape)  # it broadcasts
    if all(row.array is not None for row in rows):
        return builder.add_constant(np.vstack([row.attributes["array"] for row in rows]))
    is_stackable = all(row.op_type == first.op_type and {x.shape for x in row.inputs} == {first.shape} for row in rows)
    if max_depth and is_stackable and first.op_type in STACKABLE_OPS:
        operands = zip(*(row.inputs for row in rows), strict=True)
        return builder.apply_elementwise(first.op_type, *(_stack_rows(builder, x, max_depth - 1) for x in operands))
    return builder.apply("Concat", *(Value(row, row.shape) for row in rows), shape=(len(rows), first.shape[1]), axis=0)


def _tile_row(row: NDArray[Any], node: Node) -> NDArray[Any] | None:
    """Repeat `row` to the length of the last axis of `node`, or return None if that is no multiple of its length."""
    repeats, remainder = divmod(node.shape[-1] if node.shape else 0, row.shape[1])
    return np.tile(row, repeats) if repeats > 0 and not remainder else None


def _is_linear_layer(node: Node) -> bool:
    """Return whether `node` is a Gemm with constant weights, and a constant row as its bias if it has one."""
    has_constant_parameters = node.op_type == "Gemm" and all(source.array is not None for source in node.inputs[1:])
    return has_constant_parameters and all(bias.shape == (1, node.shape[1]) for bias in node.inputs[2:])


def _split_factor(node: Node) -> tuple[float, Node]:
    """Return `node` as a scalar times another node of the same shape."""
    if node.op_type == "Mul":
        for scalar, other in (node.inputs, node.inputs[::-1]):
            is_scalar = scalar.array is not None and scalar.array.size == 1 and other.shape == node.shape
            if is_scalar and MIN_FACTOR < abs(factor := float(scalar.attributes["array"].item())) < MAX_FACTOR:
                return factor, other
    return 1.0, node


def _can_broadcast(term: Node, gemm: Node) -> bool:
    size_pairs = zip(term.shape[::-1], gemm.shape[::-1], strict=False)
    return len(term.shape) <= 2 and term.dtype == np.float32 and all(size in (1, full) for size, full in size_pairs)
