"""Run traced graphs with ONNX Runtime. This module does not import torch, so that worker processes start quickly."""

import os
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...utils.errors import DiffplanError

# Only this variable, set before the import, stops ONNX Runtime from storing a device id and queueing events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()  # for Event Tracing for Windows, which ignores the variable

type FloatArray = NDArray[np.float32]
type ArrayFunction = Callable[..., FloatArray]

FATAL_SEVERITY = 4  # the only severity to log, since other errors are also raised as exceptions
# What the allocators of torch, ONNX Runtime and C++ say. They raise no exception class of their own.
ALLOCATION_ERROR_TEXTS = ("allocate memory", "bad_alloc", "bad allocation", "not enough memory", "out of memory")


class OutOfMemoryError(DiffplanError):
    """An allocation failed, on the CPU or on a GPU."""


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise `OutOfMemoryError` if `error` reports a failed allocation."""
    if isinstance(error, MemoryError) or any(text in str(error) for text in ALLOCATION_ERROR_TEXTS):
        raise OutOfMemoryError("out of memory; use a smaller batch size, fewer candidates or fewer workers") from None


class OnnxFunction:
    """A picklable function of arrays. It uses one thread, because episodes are what runs in parallel."""

    def __init__(self, model_bytes: bytes, reuse_memory: bool = True) -> None:
        self.model_bytes, self._reuse_memory = model_bytes, reuse_memory

    def __call__(self, *arrays: NDArray[Any]) -> FloatArray:
        try:
            session, input_names, output_names = self._session
            return session.run(output_names, dict(zip(input_names, arrays, strict=True)))[0]  # type: ignore[no-any-return]
        except Exception as error:
            raise_if_out_of_memory(error)
            raise GraphExecutionError(f"ONNX Runtime failed: {' '.join(str(error).split())[-200:]}") from None

    @cached_property
    def _session(self) -> tuple[onnxruntime.InferenceSession, list[str], list[str]]:
        session = _create_session(self.model_bytes, self._reuse_memory)
        return session, [node.name for node in session.get_inputs()], [node.name for node in session.get_outputs()]

    def __reduce__(self) -> tuple[type[OnnxFunction], tuple[bytes, bool]]:
        return OnnxFunction, (self.model_bytes, self._reuse_memory)


class GraphExecutionError(DiffplanError):
    """ONNX Runtime cannot load a graph, or cannot run it on these inputs."""


@lru_cache(maxsize=3)  # a worker's next job often has the same three graphs, and each session takes tens of MB
def _create_session(model_bytes: bytes, reuse_memory: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_SEVERITY
    options.enable_mem_reuse = reuse_memory
    # With `enable_fallback`, a failure is printed to stdout and then repeated.
    return onnxruntime.InferenceSession(model_bytes, options, providers=["CPUExecutionProvider"], enable_fallback=False)
