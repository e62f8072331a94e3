"""Device selection, CUDA graph capture and out-of-memory errors. Mocks replace the GPU."""

from unittest import mock

import numpy as np
import pytest
import torch

from diffplan import DiffplanError
from diffplan.planner.backend import devices
from diffplan.planner.backend.compiler import Compiler, Program
from diffplan.planner.backend.eager import EagerFunction
from diffplan.planner.backend.tracing import trace_function

IMPOSSIBLE_SIZE = 2**58  # beyond any address space, so the allocation fails at once


def make_examples(batch_size, generator):
    return {"x": torch.randn(batch_size, 1, generator=generator)}


@pytest.mark.parametrize(("version", "registers_generator"), [("2.13.0", True), ("2.14.0", False)])
def test_capture_uses_stream_of_its_device(monkeypatch, version, registers_generator):
    cuda, device = mock.MagicMock(), torch.device("cuda:1")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(torch, "__version__", type(torch.__version__)(version))
        function = devices.CudaGraphFunction(torch.neg, device, torch.Generator())
        for _ in range(function.WARMUP_CALLS + 2):
            function(torch.ones(1))
    cuda.graph.assert_called_once_with(cuda.CUDAGraph(), stream=cuda.Stream.return_value)
    assert {call.args for call in cuda.Stream.call_args_list} == {(device,)}
    assert cuda.CUDAGraph().register_generator_state.called == registers_generator


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "cpu:1", "", "cuda:"])
def test_unavailable_device_is_rejected(name):
    with pytest.raises(DiffplanError, match="is not available; choose from auto"):
        devices.select_device(name)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), "GPU is out of memory"),
        (RuntimeError("MPS backend out of memory (MPS allocated: 1 GB)"), "out of memory"),
        (torch.AcceleratorError("CUDA error: no kernel image is available for execution\nmore"), "not support the GPU"),
        (torch.AcceleratorError("CUDA error: busy\nmore"), r"failed \(CUDA error: busy\)"),
    ],
)
def test_gpu_error_is_one_line(monkeypatch, error, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error))
    with pytest.raises(DiffplanError, match=message):
        devices.select_device("auto")


def test_other_runtime_error_is_not_translated():
    with pytest.raises(RuntimeError, match="size of tensor"), devices.translate_device_errors():
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize(
    "function", [lambda x: x + torch.empty(IMPOSSIBLE_SIZE), lambda x: x + torch.tensor(np.empty(IMPOSSIBLE_SIZE))]
)
def test_failed_cpu_allocation_is_one_error(capfd, function):
    with pytest.raises(DiffplanError, match=r"^out of memory; .*workers$"):
        EagerFunction(lambda device: function, torch.device("cpu"))(np.ones(1))
    with pytest.raises(DiffplanError, match=r"^out of memory; .*workers$"):
        Compiler().compile(Program(lambda device: function, make_examples, None))
    assert capfd.readouterr() == ("", "")


def test_failed_onnxruntime_allocation_is_one_error(capfd):
    """The input has no elements, but its batch size makes the output impossibly large."""
    graph = trace_function(lambda x: x.new_ones(len(x), 2), lambda size, generator: {"x": torch.zeros(size, 0)})
    with pytest.raises(DiffplanError, match=r"^out of memory; .*workers$"):
        graph(np.zeros((IMPOSSIBLE_SIZE, 0), np.float32))
    assert capfd.readouterr() == ("", "")


def test_program_is_built_on_its_device_outside_inference_mode():
    def build(device):
        weight = torch.ones(1, device=device)
        assert not weight.is_inference()
        return lambda x: x * weight

    compiled = Compiler(torch.device("meta")).compile(Program(build, make_examples, None))
    with torch.inference_mode():
        assert compiled.function.compute_tensors(np.ones((2, 1), np.float32)).device.type == "meta"
