"""Select a torch device, translate its errors, and replay CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ...utils.errors import DiffplanError
from .runtime import OutOfMemoryError, raise_if_out_of_memory


def select_device(name: str) -> torch.device:
    """Return the device `name`, such as "cpu" or "cuda:1". "auto" selects a GPU if there is one.

    Raises:
        DiffplanError: If the device is not available, or cannot run this build of torch.
    """
    if name == "cpu":  # without initializing a GPU driver
        return torch.device(name)
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device_types = [device_type for device_type, is_available in availability.items() if is_available]
    if name == "auto":
        name = device_types[0]
    if name not in device_types and name not in [f"cuda:{index}" for index in range(torch.cuda.device_count())]:
        raise DiffplanError(f"device {name!r} is not available; choose from auto, {', '.join(device_types)}")
    with translate_device_errors():
        torch.ones(1, device=name).add(1).cpu()  # fails on a GPU that is too old for this build of torch
    return torch.device(name)


@contextmanager
def translate_device_errors() -> Iterator[None]:
    """Convert GPU errors and failed allocations on any device to a one-line `DiffplanError`."""
    try:
        yield
    except torch.AcceleratorError as error:
        cause = str(error).partition("\n")[0]
        if "no kernel image" in cause:
            raise DiffplanError(
                "this build of torch does not support the GPU; install another build, or use the CPU"
            ) from None
        raise DiffplanError(f"the GPU failed ({cause}); use the CPU") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError) and "CPU" not in str(error):
            raise OutOfMemoryError(
                "the GPU is out of memory; use a smaller batch size, fewer candidates, or the CPU"
            ) from None
        raise_if_out_of_memory(error)
        raise


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


class CudaGraphFunction:
    """Calls a function of tensors. On CUDA, it captures a graph after `WARMUP_CALLS` calls and then replays it.

    The function must not read device values on the host, and the shapes of its arguments must not change.
    """

    WARMUP_CALLS = 3

    def __init__(
        self, function: Callable[..., Tensor], device: torch.device, generator: torch.Generator | None = None
    ) -> None:
        self._function, self._device, self._generator = function, device, generator
        self._call_count = 0

    def __call__(self, *arguments: Tensor) -> Tensor:
        if self._device.type != "cuda":
            return self._function(*arguments)
        self._call_count += 1
        with torch.cuda.device(self._device):
            if self._call_count <= self.WARMUP_CALLS:
                return self._run_warmup(arguments)
            if self._call_count == self.WARMUP_CALLS + 1:
                self._capture_graph(arguments)
            for static_input, argument in zip(self._static_inputs, arguments, strict=True):
                static_input.copy_(argument)
            self._graph.replay()
        return self._static_output.clone()

    def _run_warmup(self, arguments: tuple[Tensor, ...]) -> Tensor:
        stream = torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            output = self._function(*arguments)
        stream.synchronize()
        return output

    def _capture_graph(self, arguments: tuple[Tensor, ...]) -> None:
        self._static_inputs = [argument.clone() for argument in arguments]
        self._graph = torch.cuda.CUDAGraph()
        if self._generator is not None and torch.__version__ < "2.14":  # later versions register generators on capture
            self._graph.register_generator_state(self._generator)
        # The default capture stream belongs to the device that captured first.
        with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(self._device)):
            self._static_output = self._function(*self._static_inputs)
