"""Record the ATen operations of a function, including its gradients, as a tape with no in-place writes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from .decompositions import DECOMPOSITIONS
from .graph import UntraceableError
from .indexing_ops import RESHAPE_OPS
from .registry import TRANSLATIONS

aten = torch.ops.aten

# These read only the shape of their tensor argument.
FACTORY_OPS = frozenset({
    "empty_like", "full_like", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros", "ones_like",
    "zeros_like",
})  # fmt: skip
PYTHON_CONVERSIONS = frozenset({
    "__array__", "__bool__", "__deepcopy__", "__dlpack__", "__float__", "__format__", "__index__", "__int__",
    "__reduce_ex__", "__repr__", "numpy", "tolist",
})  # fmt: skip
CONVERSION_REASON = "it converts a tensor to Python or numpy values, as `if`, `item` and `numpy` do"


class LargeConvolutionError(UntraceableError):
    """The function has a convolution that is faster in eager PyTorch than in a graph."""


@dataclass(frozen=True, eq=False)
class Slot:
    """One version of a tensor's contents, as in static single assignment. Only a constant stores them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    constant: Tensor | None = None


class Operation(NamedTuple):
    """One call of an ATen operator, with a slot in place of each tensor."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[Slot | None]


class Tape(NamedTuple):
    inputs: list[Slot]
    operations: list[Operation]
    output: Slot


class _View(NamedTuple):
    base: Tensor
    operator: Any
    args: tuple[Any, ...]


def record_tape(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    closed_over: Sequence[Tensor],
    max_convolution_cost: float = math.inf,
) -> Tape:
    """Record `function(*inputs)`, without the operations that its output does not need.

    Whatever depends on neither `inputs` nor `closed_over` becomes a constant.

    Raises:
        LargeConvolutionError: At the first 1-D convolution with more than `max_convolution_cost` multiplications.
    """
    recorder = _Recorder(inputs, closed_over, max_convolution_cost)
    input_slots = [recorder.get_slot(tensor) for tensor in [*inputs, *closed_over]]
    # Without view tracking, the gradient of a write to a slice would be expressed with raw strides.
    with torch.autograd.grad_mode._force_original_view_tracking(True), _ConversionGuard(recorder), recorder:
        result = function(*inputs)
    output = recorder.get_slot(result)
    live_operations, live_slots = [], {output}
    for operation in reversed(recorder.operations):
        if not live_slots.isdisjoint(operation.results):
            live_operations.append(operation)
            live_slots.update(
                leaf for leaf in tree_leaves([operation.args, operation.kwargs]) if isinstance(leaf, Slot)
            )
    return Tape(input_slots, live_operations[::-1], output)


class _ConversionGuard(TorchFunctionMode):
    """Rejects conversions of variable tensors to Python values, which would be recorded as constants."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("tensor", "as_tensor", "asarray", "new_tensor") or name in PYTHON_CONVERSIONS:
            sources = [*args, *(kwargs or {}).values()]
            if name not in PYTHON_CONVERSIONS:  # these dispatch an operation for a tensor, but not for a list of them
                sources = [source for source in sources if isinstance(source, list | tuple)]
            tensors = [torch.func.debug_unwrap(leaf) for leaf in tree_leaves(sources) if isinstance(leaf, Tensor)]
            if self._recorder.has_variable(tensors):
                raise UntraceableError(CONVERSION_REASON)
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Records the operations on variables, which are the tensors that depend on an input."""

    def __init__(self, inputs: Sequence[Tensor], closed_over: Sequence[Tensor], max_convolution_cost: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._max_convolution_cost = max_convolution_cost
        self.operations: list[Operation] = []
        self._input_ids = {id(tensor) for tensor in [*inputs, *closed_over]}
        self._closed_over_addresses = {_get_address(tensor) for tensor in closed_over if tensor.numel()}
        # Of all variables except views.
        self._slots: Any = WeakIdKeyDictionary({tensor: _make_slot(tensor) for tensor in [*inputs, *closed_over]})
        self._views: Any = WeakIdKeyDictionary()
        # By storage address, which stays valid because the tensor is kept.
        self._constants: dict[int, dict[Any, tuple[Slot, Tensor]]] = {}
        self._active_decompositions: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against torch.compile would import it, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._opname
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise UntraceableError("it draws random numbers")
        if name == "convolution" and args[0].ndim == 3:
            batch_size, _, length = args[0].shape
            if (cost := batch_size * length * args[1].numel()) > self._max_convolution_cost:
                raise LargeConvolutionError(f"it has a convolution of {cost:,} multiplications")
        is_variable = name not in FACTORY_OPS and self.has_variable([*args, *kwargs.values()])
        if func._schema.is_mutable:
            return self._record_mutation(func, args, kwargs, is_variable)
        if (is_variable or func.is_view) and (result := self._decompose(func, args, kwargs)) is not NotImplemented:
            return result
        if is_variable and (torch.Tag.data_dependent_output in func.tags or _has_data_dependent_shape(func, args)):
            is_item = name == "_local_scalar_dense"
            raise UntraceableError(CONVERSION_REASON if is_item else f"{name} has a data-dependent result")
        result = func(*args, **kwargs)
        if func.is_view and isinstance(result, Tensor):
            if result is not args[0]:
                self._views[result] = _View(args[0], func, args[1:])
        elif is_variable:
            tensors = result if isinstance(result, list | tuple) else [result]
            for tensor, slot in zip(tensors, self._append_operation(func, args, kwargs, tensors), strict=True):
                if slot is not None:
                    self._slots[tensor] = slot
        elif "empty" in name:
            result.zero_()  # so that two recordings have the same constants
        return result

    def has_variable(self, values: Sequence[Any]) -> bool:
        return any(
            self.has_variable(value) if isinstance(value, list | tuple) else self._is_variable(value)
            for value in values
            if isinstance(value, Tensor | list | tuple)
        )

    def get_slot(self, tensor: Tensor) -> Slot:
        """Return the slot that holds the current contents of `tensor`."""
        if not self._is_variable(tensor):
            constants = self._constants.setdefault(_get_address(tensor), {})
            key = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            if key not in constants:  # every denoising step reuses the same weights
                constants[key] = Slot(tuple(tensor.shape), tensor.dtype, tensor.detach().clone()), tensor
            return constants[key][0]
        if view := self._views.get(tensor):  # recorded on each use, since its base may have been written to
            return self._append_unary_result(view.operator, (view.base, *view.args), tensor)
        return self._slots[tensor]  # type: ignore[no-any-return]

    def _is_variable(self, tensor: Tensor) -> bool:
        if self._get_root(tensor) in self._slots:
            return True
        if self._closed_over_addresses and _get_address(tensor) in self._closed_over_addresses:
            raise UntraceableError("it reads a closed-over tensor through another tensor that shares its memory")
        return False

    def _get_root(self, tensor: Tensor) -> Tensor:
        while view := self._views.get(tensor):
            tensor = view.base
        return tensor

    def _append_operation(
        self, operator: Any, args: Any, kwargs: Any, results: Sequence[Tensor | None]
    ) -> list[Slot | None]:
        def replace_tensors(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [replace_tensors(item) for item in value]
            return self.get_slot(value) if isinstance(value, Tensor) else value

        slots = [None if tensor is None else _make_slot(tensor) for tensor in results]
        self.operations.append(Operation(operator, replace_tensors(args), tree_map(replace_tensors, kwargs), slots))
        return slots

    def _append_unary_result(self, operator: Any, args: Any, result: Tensor) -> Slot:
        (slot,) = self._append_operation(operator, args, {}, [result])
        assert slot is not None
        return slot

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator that has no translation as simpler ones, or return NotImplemented."""
        if func._opname in TRANSLATIONS or func in self._active_decompositions:
            return NotImplemented
        decomposition = DECOMPOSITIONS.get(func._opname) or getattr(func, "impl_aten", None)
        # Core operators, except the norms, have no simpler form. They go to torch's exporter.
        if decomposition is None and (torch.Tag.core not in func.tags or "_norm" in func._opname):
            decomposition = decomposition_table.get(func)
        self._active_decompositions.add(func)
        try:
            with self:
                return (decomposition or func.decompose)(*args, **kwargs)
        finally:
            self._active_decompositions.remove(func)

    def _record_mutation(self, func: Any, args: Any, kwargs: Any, is_variable: bool) -> Any:
        """Record `x.add_(y)` as `x.add(y)`, and as the new contents of any tensor that x is a view of."""
        if is_variable:
            target, name = args[0], func._opname.removesuffix("_")
            functional = getattr(getattr(aten, name, None), func._overloadname, None) if name != func._opname else None
            if functional is None or torch.Tag.inplace_view in func.tags:
                return self._record_inplace_reshape(func, args, kwargs)
            if id(self._get_root(target)) in self._input_ids:
                raise UntraceableError("it writes to an argument or a closed-over tensor")
            with self:
                contents = functional(*args, **kwargs).to(target.dtype)
            self._assign_slot(target, self.get_slot(contents))
        for tensor in tree_leaves([args[:1], kwargs]):
            if isinstance(tensor, Tensor):
                self._constants.pop(_get_address(tensor), None)
        return func(*args, **kwargs)

    def _record_inplace_reshape(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Record the `squeeze_` that `matmul` applies to its own result."""
        if func._opname not in ("squeeze_", "unsqueeze_") or args[0] not in self._slots:
            raise UntraceableError(f"{func._opname} cannot be recorded")
        previous, result = self.get_slot(args[0]), func(*args, **kwargs)
        self._slots[result] = self._append_unary_result(aten.view.default, (previous,), result)
        return result

    def _assign_slot(self, tensor: Tensor, contents: Slot) -> None:
        if (view := self._views.get(tensor)) is None:
            self._slots[tensor] = contents
            return
        name = view.operator._opname
        if name in ("slice", "select"):
            inverse = getattr(aten, f"{name}_scatter").default, (view.base, contents, *view.args)
        elif name in RESHAPE_OPS:
            inverse = aten.view.default, (contents,)
        elif name in ("t", "transpose"):
            inverse = view.operator, (contents, *view.args)
        elif name == "permute":
            axes = [axis % tensor.ndim for axis in view.args[0]]
            inverse = view.operator, (contents, [axes.index(axis) for axis in range(tensor.ndim)])
        else:
            raise UntraceableError(f"it writes to the result of {name}")
        self._assign_slot(view.base, self._append_unary_result(*inverse, view.base))


def _make_slot(tensor: Tensor) -> Slot:
    return Slot(tuple(tensor.shape), tensor.dtype)


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _has_data_dependent_shape(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags
