"""Translate a single operator with `torch.onnx.export`, for those that have no registered translation.

Its TorchScript mode needs no other package and takes milliseconds. The default mode needs onnxscript, and seconds.
"""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from .graph import OPSET, GraphBuilder, UntraceableError, Value
from .registry import TensorType, make_example_tensor


class OperatorExporter:
    """Adds exported operators to a graph as Subgraph nodes."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._subgraphs: dict[Any, onnx.GraphProto] = {}  # each denoising step repeats the same operations

    def translate(self, operator: Any, args: Any, kwargs: Any, result_types: Sequence[TensorType]) -> list[Value]:
        leaves, structure = tree_flatten((args, kwargs), is_leaf=lambda x: isinstance(x, Value))
        variables = [x for x in leaves if isinstance(x, Value) and x.node.array is None]
        key = (
            operator,
            repr(structure),
            *((x.shape, x.dtype, x.node.array is None or x.node) if isinstance(x, Value) else repr(x) for x in leaves),
        )
        if key not in self._subgraphs:
            try:
                self._subgraphs[key] = _export_module(_OperatorModule(operator, leaves, structure), variables)
            except Exception as error:
                raise UntraceableError(f"{operator._opname} has no ONNX translation") from error
        inputs, subgraph = [self._builder.reshape(x) for x in variables], self._subgraphs[key]
        return [
            Value(self._builder.add_node("Subgraph", inputs, shape, dtype, graph=subgraph, index=index), shape)
            for index, (shape, dtype) in enumerate(result_types)
        ]


class _OperatorModule(nn.Module):
    def __init__(self, operator: Any, leaves: list[Any], structure: Any) -> None:
        super().__init__()
        self._operator, self._leaves, self._structure = operator, leaves, structure

    def forward(self, *tensors: Tensor) -> Any:
        # `torch.onnx.export` has just enabled this log, whatever `verbose` is. On failure it prints the IR to stdout.
        torch._C._jit_set_onnx_log_enabled(False)
        variables = iter(tensors)

        def get_tensor(x: Value) -> Tensor:
            return next(variables) if x.node.array is None else torch.tensor(x.node.array).reshape(x.shape)

        leaves = [get_tensor(x) if isinstance(x, Value) else x for x in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        return self._operator(*args, **kwargs)


def _export_module(module: nn.Module, inputs: Sequence[Value]) -> onnx.GraphProto:
    dynamic_axes = {f"input_{i}": [axis for axis, size in enumerate(x.shape) if size < 0] for i, x in enumerate(inputs)}
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(map(make_example_tensor, inputs)),
            file,
            dynamo=False,
            opset_version=OPSET,
            input_names=list(dynamic_axes),
            dynamic_axes=dynamic_axes,
        )
    return onnx.load_from_string(file.getvalue()).graph
