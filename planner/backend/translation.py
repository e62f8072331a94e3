"""Translate recorded tapes to an ONNX model. Two tapes of different batch sizes show which sizes follow the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from . import elementwise_ops, indexing_ops, layer_ops, reduction_ops  # noqa: F401 - they register translations
from .fusion import fuse_gemms, fuse_residuals, merge_sibling_gemms
from .graph import GraphBuilder, UntraceableError, Value, serialize_graph
from .recording import Slot, Tape
from .registry import TRANSLATIONS, TensorType, to_numpy_dtype
from .slice_fusion import fuse_slices_and_pads
from .torch_exporter import OperatorExporter

RECORDED_BATCH_SIZES = 2, 3  # not 1, which torch treats specially
BATCH_DEPENDENCE_REASON = "it computes differently at each batch size, or from call to call"
# Replaces an argument that differs between the tapes. A translation that uses it raises TypeError.
BATCH_DEPENDENT_ARGUMENT = object()


class TapeTranslator:
    """Reads two tapes, recorded at `RECORDED_BATCH_SIZES`, in step. For a fixed batch size they are the same tape."""

    def __init__(self, first: Tape, second: Tape) -> None:
        self._first, self._second = first, second
        self._builder = GraphBuilder()
        self._exporter = OperatorExporter(self._builder)
        self._values: dict[tuple[Slot, Slot], Value] = {}

    def build_model(self, input_names: Sequence[str], output_name: str) -> bytes:
        """Return the serialized ONNX model."""
        first, second, builder = self._first, self._second, self._builder
        if [item.operator for item in first.operations] != [item.operator for item in second.operations]:
            raise UntraceableError(BATCH_DEPENDENCE_REASON)
        for name, slot, other_slot in zip(input_names, first.inputs, second.inputs, strict=True):
            self._values[slot, other_slot] = builder.add_input(name, *_infer_type(slot, other_slot))
        for operation, other in zip(first.operations, second.operations, strict=True):
            slot_pairs = [(a, b) for a, b in zip(operation.results, other.results, strict=True) if a and b]
            args = self._merge_arguments(operation.args, other.args)
            kwargs = {
                name: self._merge_arguments(value, other.kwargs[name]) for name, value in operation.kwargs.items()
            }
            values = self._translate_operation(operation.operator, args, kwargs, [_infer_type(*p) for p in slot_pairs])
            self._values.update(zip(slot_pairs, values, strict=True))
        output = builder.reshape(self._merge_arguments(first.output, second.output))
        for optimize_graph in (fuse_slices_and_pads, fuse_gemms, fuse_residuals, merge_sibling_gemms):
            optimize_graph(builder, output)
        return serialize_graph(builder.inputs, output, output_name)

    def _translate_operation(self, operator: Any, args: Any, kwargs: Any, types: list[TensorType]) -> Sequence[Value]:
        try:
            values = TRANSLATIONS[operator._opname](self._builder, types[0], *args, **kwargs)
        except KeyError, NotImplementedError, TypeError:  # no translation, or none for this form of the operator
            if any(leaf is BATCH_DEPENDENT_ARGUMENT for leaf in tree_leaves([args, kwargs])):
                raise UntraceableError(f"{BATCH_DEPENDENCE_REASON} ({operator._opname})") from None
            return self._exporter.translate(operator, args, kwargs, types)
        return [values] if isinstance(values, Value) else values

    def _merge_arguments(self, first: Any, second: Any) -> Any:
        """Return one argument for a translation from its two recorded forms."""
        if isinstance(first, list):
            return [self._merge_arguments(*pair) for pair in zip(first, second, strict=True)]
        if not isinstance(first, Slot):
            return first if repr(first) == repr(second) else BATCH_DEPENDENT_ARGUMENT
        if (first, second) not in self._values:
            self._values[first, second] = self._merge_constants(first, second)
        return self._values[first, second]

    def _merge_constants(self, first: Slot, second: Slot) -> Value:
        """A constant with a batch axis must repeat one element along it, or count along it as `torch.vmap` does."""
        if first.constant is None or second.constant is None:
            raise UntraceableError(BATCH_DEPENDENCE_REASON)
        builder, (shape, dtype) = self._builder, _infer_type(first, second)
        arrays = first.constant.numpy(), second.constant.numpy()
        element = np.asarray(arrays[0][tuple(slice(1 if size < 0 else None) for size in shape)])
        if first is second or all(np.array_equal(np.broadcast_to(element, x.shape), x, True) for x in arrays):
            return builder.expand(builder.add_constant(element), shape)
        for axis, size in enumerate(shape):
            if size < 0 and all(np.array_equal(np.indices(x.shape)[axis], x) for x in arrays):
                indices = builder.apply("Range", 0, Value(builder.compute_sizes((size,)).node, ()), 1, shape=(size,))
                column = Value(indices.node, (size, *[1] * (len(shape) - axis - 1)))
                return builder.expand(builder.cast(column, dtype), shape)
        raise UntraceableError(BATCH_DEPENDENCE_REASON)


def _infer_type(first: Slot, second: Slot) -> TensorType:
    """At most one axis may differ between the slots, and it must be proportional to the batch size."""
    small, large = RECORDED_BATCH_SIZES
    size_pairs = list(zip(first.shape, second.shape, strict=True))
    batch_pairs = [(a, b) for a, b in size_pairs if a != b]
    if len(batch_pairs) > 1 or any(a * large != b * small for a, b in batch_pairs):
        raise UntraceableError(BATCH_DEPENDENCE_REASON)
    shape = tuple(a if a == b else -a // small for a, b in size_pairs)
    return TensorType(shape, to_numpy_dtype(first.dtype))
