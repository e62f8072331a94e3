"""Run a function of tensors in eager PyTorch, on any device."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, lru_cache
from typing import Any

import torch
from numpy.typing import NDArray

from .cpu_kernels import FastCpuKernels
from .devices import CudaGraphFunction, translate_device_errors
from .runtime import FloatArray

type FunctionBuilder = Callable[[torch.device], Callable[..., Any]]

MAX_CUDA_GRAPHS = 8


class EagerFunction:
    """A function of arrays. It is pickled as its builder, so that a worker moves the weights to its own device.

    Args:
        build: Returns the function of tensors, with its weights on the given device.
        device: Where to compute.
        use_cuda_graphs: Replay one CUDA graph per batch size. A replay ignores changes to closed-over values.
        use_cpu_kernels: Run under `FastCpuKernels`, whose overhead only large layers repay.
    """

    def __init__(
        self, build: FunctionBuilder, device: torch.device, use_cuda_graphs: bool = False, use_cpu_kernels: bool = False
    ) -> None:
        self._build, self._device = build, device
        self._use_cuda_graphs, self._use_cpu_kernels = use_cuda_graphs, use_cpu_kernels

    def __call__(self, *arrays: NDArray[Any]) -> FloatArray:
        return self.compute_tensors(*arrays).numpy(force=True)  # type: ignore[no-any-return]

    def compute_tensors(self, *arrays: NDArray[Any]) -> Any:
        """Return the function's own result, which stays on the device."""
        kernels = FastCpuKernels() if self._use_cpu_kernels else nullcontext()
        # Guidance takes gradients even if the caller is in inference mode, so `build` must also run outside it.
        with translate_device_errors(), torch.inference_mode(False), torch.no_grad(), kernels:
            return self._get_function(len(arrays[0]))(*(torch.tensor(array, device=self._device) for array in arrays))

    @cached_property
    def _get_function(self) -> Callable[[int], Callable[..., Any]]:
        function, device = self._build(self._device), self._device
        if not self._use_cuda_graphs:
            return lambda batch_size: function
        return lru_cache(MAX_CUDA_GRAPHS)(lambda batch_size: CudaGraphFunction(function, device))

    def __reduce__(self) -> tuple[type[EagerFunction], tuple[Any, ...]]:
        return EagerFunction, (self._build, self._device, self._use_cuda_graphs, self._use_cpu_kernels)
