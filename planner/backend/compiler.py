"""Select the execution backend and cache traced graphs.

A graph that contains user-defined functions is reused only while their code and the values they use are unchanged.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...utils.progress import console, logger
from ...utils.source_hash import CodeSnapshot, UnhashableError
from ...utils.user_code import PickleByValue
from .eager import EagerFunction, FunctionBuilder
from .graph import UntraceableError
from .recording import LargeConvolutionError
from .runtime import ArrayFunction, FloatArray, OnnxFunction
from .tracing import ExampleFactory, trace_function

CPU = torch.device("cpu")
MAX_CACHE_SIZE = 16
# Tracing takes about as long as this many eager calls. Code that keeps changing must stay unchanged for as many.
MAX_RETRACE_THRESHOLD = 64
# Multiplications in one convolution of one batch element. `FastCpuKernels` overtakes ONNX Runtime at about this size,
# which is 12 candidates of Diffuser's networks. A count, unlike a timing, selects the same backend in every run.
MAX_TRACED_CONVOLUTION_COST = 2**24


@dataclass(frozen=True)
class Program:
    """A function of tensors, and what is needed to trace and cache it.

    Attributes:
        build: Returns the function, with its weights on the given device. It must be picklable by cloudpickle.
        make_examples: Returns random inputs of a batch size, by name and in argument order. Axis 0 is the batch.
        key: Everything other than `user_code` that determines the computation.
        user_code: The user-defined callables that the function calls.
    """

    build: FunctionBuilder
    make_examples: ExampleFactory
    key: Hashable
    user_code: tuple[Any, ...] = ()


class Compiler:
    """Runs programs on `device`: as ONNX graphs on the CPU where that is possible and faster, and else in PyTorch."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device
        self._functions: dict[Hashable, ArrayFunction] = {}
        self._untraceable_code: dict[Hashable, Any] = {}  # by ids, which stay valid because the values are kept
        self._eager_call_counts: Counter[Hashable] = Counter()  # of each version of user code that has no graph yet
        self._large_program_keys: set[Hashable] = set()
        self._retrace_threshold = 0
        self._emitted_warnings: set[str] = set()

    def compile(self, program: Program, batch_size: int | None = None) -> ArrayFunction:
        """Return `program` as a picklable function of arrays. A graph holds the current values of its user code.

        Args:
            program: What to compile.
            batch_size: The only batch size to support, which gives a smaller graph, or None for any.
        """
        snapshot = self._take_snapshot(program)
        state = _get_state(snapshot) if snapshot else _get_code_ids(program)
        key = program.key, batch_size, state
        if (function := self._functions.get(key)) is None:
            graph = self._trace_program(program, batch_size) if snapshot else None
            if graph and self._has_changed(program, state):
                graph = None
            function = graph or PickleByValue(self._make_eager_function(program))
            _store_bounded(self._functions, key, function)
        return function

    def run(self, program: Program, *arrays: NDArray[Any], batch_size: int | None = None) -> FloatArray:
        """Call `program`, with its user code as it is now. The tensors that this code uses are inputs of the graph."""
        if not program.user_code:
            return self.compile(program, batch_size)(*arrays)
        if (snapshot := self._take_snapshot(program)) is None:
            return self._make_eager_function(program)(*arrays)
        key = program.key, batch_size, tuple(snapshot.parts)
        if isinstance(function := self._functions.get(key), OnnxFunction):
            return function(*arrays, *[tensor.numpy(force=True) for tensor in snapshot.tensors])
        state, eager_function = _get_state(snapshot), self._make_eager_function(program)
        result = eager_function(*arrays)  # before tracing, so that errors and side effects come from the real call
        if function is None and not self._has_changed(program, state) and self._should_trace(key):
            graph = self._trace_program(program, batch_size, snapshot.tensors)
            _store_bounded(self._functions, key, graph or eager_function)
        return result

    def is_large(self, program: Program) -> bool:
        """Return whether `program` has been found to be faster in eager PyTorch than as a graph."""
        return program.key in self._large_program_keys

    def _make_eager_function(self, program: Program) -> EagerFunction:
        return EagerFunction(program.build, self._device, not program.user_code, self.is_large(program))

    def _trace_program(
        self, program: Program, batch_size: int | None, closed_over: Sequence[Tensor] = ()
    ) -> OnnxFunction | None:
        try:
            with console.status("tracing the planner"):
                return trace_function(
                    program.build(CPU),
                    program.make_examples,
                    batch_size=batch_size,
                    closed_over=closed_over,
                    max_convolution_cost=MAX_TRACED_CONVOLUTION_COST,
                )
        except LargeConvolutionError:
            self._large_program_keys.add(program.key)
        except UntraceableError as error:
            self._warn_once(str(error))
        return None

    def _take_snapshot(self, program: Program) -> CodeSnapshot | None:
        """Return a snapshot of the user code, or None if the program must run in eager PyTorch."""
        if self._device != CPU or (self._untraceable_code and _get_code_ids(program) in self._untraceable_code):
            return None
        try:
            snapshot = CodeSnapshot(program.user_code)
        except UnhashableError as error:
            self._fall_back_to_eager(program, f"{error}, so changes to it cannot be detected")
            return None
        if "random" in snapshot.names:
            self._fall_back_to_eager(program, "it draws random numbers")
            return None
        return snapshot

    def _has_changed(self, program: Program, previous_state: Hashable) -> bool:
        """Return whether running the user code has changed the values that it uses, and if so stop tracing it."""
        snapshot = self._take_snapshot(program)
        if has_changed := snapshot is None or _get_state(snapshot) != previous_state:
            self._fall_back_to_eager(program, "it modifies values that it closes over")
        return has_changed

    def _should_trace(self, key: Hashable) -> bool:
        """Count an eager call. The number of calls needed before a trace doubles with each trace."""
        self._eager_call_counts[key] += 1
        if self._eager_call_counts[key] > self._retrace_threshold:
            self._retrace_threshold = min(2 * self._retrace_threshold + 1, MAX_RETRACE_THRESHOLD)
            del self._eager_call_counts[key]
            return True
        if len(self._eager_call_counts) > MAX_RETRACE_THRESHOLD:
            self._warn_once("a number that it closes over keeps changing; store it in a tensor")
            self._eager_call_counts.clear()
        return False

    def _fall_back_to_eager(self, program: Program, reason: str) -> None:
        self._warn_once(reason)
        _store_bounded(self._untraceable_code, _get_code_ids(program), program.user_code)

    def _warn_once(self, reason: str) -> None:
        if reason not in self._emitted_warnings:
            self._emitted_warnings.add(reason)
            logger.info("user code runs in eager PyTorch, which is slower: %s", reason)


def export_onnx(function: Callable[..., Tensor], make_examples: ExampleFactory, output_name: str) -> bytes:
    """Return `function` as a serialized ONNX model for any batch size. Closed-over values become constants.

    Raises:
        UntraceableError: If the function cannot be traced.
    """
    return trace_function(function, make_examples, output_name=output_name).model_bytes


def _get_state(snapshot: CodeSnapshot) -> Hashable:
    return tuple(snapshot.parts), snapshot.get_tensor_bytes()


def _get_code_ids(program: Program) -> Hashable:
    return tuple(map(id, program.user_code))


def _store_bounded(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    if len(cache) > MAX_CACHE_SIZE:
        del cache[next(iter(cache))]
