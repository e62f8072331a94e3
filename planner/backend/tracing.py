"""Trace a torch function, including its gradients, to an ONNX graph, and check the graph against the function.

`torch.onnx.export` would take about ten seconds for each planner and rule.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import DiffplanError
from ...utils.user_code import format_exception
from .devices import translate_device_errors
from .graph import UntraceableError
from .recording import record_tape
from .runtime import GraphExecutionError, OnnxFunction
from .translation import RECORDED_BATCH_SIZES, TapeTranslator

type ExampleFactory = Callable[[int, torch.Generator], Mapping[str, Tensor]]

# A graph for any batch size is checked at this one, or at 1 if one batch element has more than this many inputs.
CHECK_BATCH_SIZE, MAX_CHECK_INPUT_SIZE = 5, 4096
RELATIVE_TOLERANCE = 1e-3  # of the largest output


def trace_function(
    function: Callable[..., Tensor],
    make_examples: ExampleFactory,
    *,
    output_name: str = "result",
    batch_size: int | None = None,
    closed_over: Sequence[Tensor] = (),
    max_convolution_cost: float = math.inf,
) -> OnnxFunction:
    """Trace `function`, and check the graph against it on other inputs.

    Args:
        function: Takes tensors whose first axis is the batch, and returns one tensor.
        make_examples: Returns random inputs of a batch size, by name and in argument order.
        output_name: The name of the graph's output.
        batch_size: The only batch size to support, or None for any.
        closed_over: Tensors that `function` reads. They become the graph's last inputs.
        max_convolution_cost: See `record_tape`. It applies to each batch element.

    Raises:
        UntraceableError: If the function cannot be traced, or the graph gives different results.
    """
    generator = torch.Generator().manual_seed(0)

    def make_inputs(size: int) -> list[Tensor]:
        return list(make_examples(size, generator).values())

    try:
        with translate_device_errors(), torch.inference_mode(False), torch.no_grad():
            example = make_examples(1, generator)
            sizes = [batch_size] if batch_size else RECORDED_BATCH_SIZES
            tapes = [
                record_tape(function, make_inputs(size), closed_over, size * max_convolution_cost) for size in sizes
            ]
            input_names = [*example, *(f"closed_over_{index}" for index in range(len(closed_over)))]
            model_bytes = TapeTranslator(tapes[0], tapes[-1]).build_model(input_names, output_name)
            graph = OnnxFunction(model_bytes, reuse_memory=batch_size != 1)  # at 1, reuse costs more than it saves
            is_large = sum(tensor.numel() for tensor in example.values()) > MAX_CHECK_INPUT_SIZE
            inputs = make_inputs(batch_size or (1 if is_large else CHECK_BATCH_SIZE))
            actual = graph(*(tensor.numpy(force=True) for tensor in [*inputs, *closed_over]))
            expected = function(*inputs).numpy(force=True)
    except Exception as error:
        if isinstance(error, DiffplanError) and not isinstance(error, GraphExecutionError):
            raise
        # Eager PyTorch will either run the function or raise the user's own exception.
        raise UntraceableError(f"it could not be traced ({format_exception(error)})") from error
    tolerance = RELATIVE_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1)
    if actual.shape != expected.shape or not np.allclose(actual, expected, 0, tolerance, equal_nan=True):
        raise UntraceableError("its graph gave different results than torch")
    return graph
