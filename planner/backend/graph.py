"""Build and serialize an ONNX graph. At batch size 1, latency grows with the node count, so the builder emits few.

In a shape, a negative size −k stands for k times the batch size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from ...utils.errors import DiffplanError

OPSET, IR_VERSION = 18, 8
MAX_BROADCAST_SIZE = 4096

type Shape = tuple[int, ...]


class UntraceableError(DiffplanError):
    """The function cannot run as a graph. The message is the reason, and starts with "it" or an operator's name."""


@dataclass(eq=False)
class Node:
    """One operator application. `op_type` is an ONNX operator, or Input, Constant or Subgraph."""

    op_type: str
    inputs: list[Node]
    shape: Shape
    dtype: np.dtype[Any]
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def array(self) -> NDArray[Any] | None:
        """The value of a Constant node, or None."""
        return self.attributes["array"] if self.op_type == "Constant" else None


class Value(NamedTuple):
    """A node's elements viewed with `shape`. A Reshape is emitted only when an operator needs that shape."""

    node: Node
    shape: Shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype


class GraphBuilder:
    """Creates nodes, and reuses an existing node for a repeated constant or subexpression."""

    def __init__(self) -> None:
        self.inputs: dict[str, Node] = {}
        self._nodes: dict[Any, Node] = {}

    def add_input(self, name: str, shape: Shape, dtype: DTypeLike) -> Value:
        self.inputs[name] = Node("Input", [], shape, np.dtype(dtype))
        return Value(self.inputs[name], shape)

    def add_constant(self, data: Any, dtype: DTypeLike | None = None) -> Value:
        with np.errstate(over="ignore"):  # a number beyond float32 becomes infinite, as in torch
            array = np.asarray(data, dtype)
        node = Node("Constant", [], array.shape, array.dtype, {"array": array})
        return Value(self._nodes.setdefault((array.dtype, array.shape, array.tobytes()), node), array.shape)

    def add_node(self, op_type: str, inputs: Sequence[Node], shape: Shape, dtype: DTypeLike, **attributes: Any) -> Node:
        node = Node(op_type, list(inputs), shape, np.dtype(dtype), attributes)
        return node if op_type == "Subgraph" else self._nodes.setdefault((op_type, *inputs, repr(attributes)), node)

    def apply(
        self, op_type: str, *inputs: Any, shape: Shape, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Value:
        """Apply an operator to values in their own shapes. Any other input is int64 data, such as axes."""
        nodes = [self.reshape(x if isinstance(x, Value) else self.add_constant(x, np.int64)) for x in inputs]
        return Value(self.add_node(op_type, nodes, shape, dtype or nodes[0].dtype, **attributes), shape)

    def apply_elementwise(
        self, op_type: str, *operands: Any, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Value:
        """Apply a broadcasting operator, if possible in the shape that an operand's node already has.

        A number takes the type of the last operand that is a value. So does the result, unless `dtype` is passed.
        """
        operand_dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.add_constant(x, operand_dtype) for x in operands]
        rank = max(len(x.shape) for x in values)
        shapes = [(1,) * (rank - len(x.shape)) + x.shape for x in values]
        shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))
        layouts = [x.node.shape for x in values if x.node.array is None and math.prod(x.shape) == math.prod(shape)]
        for layout in [*sorted(layouts, key=lambda layout: len(layout) != 2), shape]:  # a matrix suits the next Gemm
            fitted = [
                self._fit_operand(Value(x.node, sizes), shape, layout) for x, sizes in zip(values, shapes, strict=True)
            ]
            if None not in fitted:
                break
        nodes = [self.reshape(x) for x in fitted if x]
        return Value(self.add_node(op_type, nodes, layout, dtype or operand_dtype, **attributes), shape)

    def _fit_operand(self, x: Value, shape: Shape, layout: Shape) -> Value | None:
        """View `x` for a result of `shape` that is stored as `layout`. A small constant is broadcast if that helps."""
        fitted_shape = _fit_to_layout(x.shape, shape, layout)
        if fitted_shape is None and x.node.array is not None:
            full_shape = tuple(max(size, 1) for size in shape)
            if math.prod(full_shape) <= MAX_BROADCAST_SIZE:
                fitted_shape = _fit_to_layout(full_shape, shape, layout)
                x = self.add_constant(np.broadcast_to(x.node.array.reshape(x.shape), full_shape))
        return None if fitted_shape is None else Value(x.node, fitted_shape)

    def reshape(self, value: Value, shape: Shape | None = None) -> Node:
        """Return a node with the elements of `value` in `shape`, by default `value.shape`."""
        node, shape = value.node, value.shape if shape is None else shape
        if node.shape == shape:
            return node
        if node.op_type == "Reshape":
            return self.reshape(Value(node.inputs[0], shape))
        if node.array is not None:
            return self.add_constant(node.array.reshape(shape)).node
        sizes = self.add_constant([max(size, -1) for size in shape], np.int64)
        return self.add_node("Reshape", [node, sizes.node], shape, node.dtype)

    def cast(self, x: Any, dtype: DTypeLike) -> Value:
        """Convert a value or a Python number to `dtype`."""
        if not isinstance(x, Value):
            return self.add_constant(x, dtype)
        if x.dtype == dtype:
            return x
        if x.node.array is not None:
            return Value(self.add_constant(x.node.array, dtype).node, x.shape)
        tensor_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return Value(self.add_node("Cast", [x.node], x.node.shape, dtype, to=tensor_type), x.shape)

    def expand(self, x: Value, shape: Shape) -> Value:
        if math.prod(x.shape) == math.prod(shape):
            return Value(x.node, shape)
        return self.apply("Expand", x, self.compute_sizes(shape), shape=shape)

    def compute_sizes(self, shape: Shape) -> Value:
        """Return `shape` at the actual batch size, as an int64 vector."""
        sizes = self.add_constant([max(size, 0) for size in shape], np.int64)
        if min(shape) >= 0:
            return sizes
        first_input = next(iter(self.inputs.values()))
        batch_size = self.apply("Shape", Value(first_input, first_input.shape), shape=(1,), dtype=np.int64, end=1)
        batch_sizes = self.apply("Mul", batch_size, [max(-size, 0) for size in shape], shape=sizes.shape)
        return self.apply("Add", sizes, batch_sizes, shape=sizes.shape)


def _fit_to_layout(operand_shape: Shape, shape: Shape, layout: Shape) -> Shape | None:
    """Return the shape that an operand needs if a result of `shape` is stored as `layout`, or None if there is none."""
    if layout == shape:
        return operand_shape
    if operand_shape == shape:
        return layout
    for split in range(len(shape) + 1):
        for layout_split in range(len(layout) + 1):
            if math.prod(shape[:split]) == math.prod(layout[:layout_split]):
                if operand_shape == (1,) * split + shape[split:]:
                    return (1,) * layout_split + layout[layout_split:]
                if operand_shape == shape[:split] + (1,) * (len(shape) - split):
                    return layout[:layout_split] + (1,) * (len(layout) - layout_split)
    return None


def sort_topologically(output: Node) -> list[Node]:
    """Return the nodes that `output` depends on, each after its inputs."""
    ordered: dict[Node, None] = {}
    stack = [output]
    while stack:
        if missing := [node for node in stack[-1].inputs if node not in ordered]:
            stack += missing
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def serialize_graph(inputs: Mapping[str, Node], output: Node, output_name: str) -> bytes:
    """Return the ONNX model that computes `output` from `inputs`."""
    names = {node: name for name, node in inputs.items()}
    nodes, initializers = [], []
    for node in sort_topologically(output):
        name = names.setdefault(node, f"{node.op_type}_{len(names)}")
        input_names = [names[source] for source in node.inputs]
        if node.array is not None:
            initializers.append(numpy_helper.from_array(node.array, name))
        elif node.op_type == "Subgraph":
            subgraph = onnx.compose.add_prefix_graph(node.attributes["graph"], f"{name}_")
            for subgraph_input in subgraph.input:  # its name ends in its index
                index = int(subgraph_input.name.rpartition("_")[2])
                nodes.append(helper.make_node("Identity", [input_names[index]], [subgraph_input.name]))
            subgraph_output = subgraph.output[node.attributes["index"]].name
            nodes += [*subgraph.node, helper.make_node("Identity", [subgraph_output], [name])]
            initializers += subgraph.initializer
        elif node.op_type != "Input":
            nodes.append(helper.make_node(node.op_type, input_names, [name], **node.attributes))
    nodes.append(helper.make_node("Identity", [names[output]], [output_name]))

    def make_value_info(name: str, node: Node) -> onnx.ValueInfoProto:
        sizes = [size if size >= 0 else "batch" if size == -1 else None for size in node.shape]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), sizes)

    input_infos = [make_value_info(name, node) for name, node in inputs.items()]
    graph = helper.make_graph(nodes, "diffplan", input_infos, [make_value_info(output_name, output)], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return bytes(model.SerializeToString())
