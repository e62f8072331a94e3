"""Count the passes through a sampling problem's denoiser and objective while a rule runs."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .problem import SamplingProblem


class EvaluationCounter(TorchFunctionMode):
    """Counts one evaluation for each particle of each forward or backward pass. Use it as a context manager.

    A pass that repeats an earlier one is not counted, as a traced graph computes it once. Equal input values do not
    identify a repetition, because resampling or clipping can leave values unchanged by chance. So the counter also
    records which operations produced each tensor (value numbering).
    """

    def __init__(self) -> None:
        self._counts: dict[str, dict[Hashable, int]] = {"denoiser": {}, "objective": {}}
        self._expressions: Any = WeakIdKeyDictionary()
        self._leaf_ids = itertools.count()

    def wrap_problem(self, problem: SamplingProblem) -> SamplingProblem:
        """Return `problem` with functions that report to this counter."""
        return replace(
            problem,
            denoiser=self._wrap_function("denoiser", problem.denoiser),
            paired_denoiser=problem.paired_denoiser and self._wrap_function("denoiser", problem.paired_denoiser),
            objective=problem.objective and self._wrap_function("objective", problem.objective),
        )

    def get_counts(self) -> list[int]:
        """Return the number of evaluations of the denoiser and of the objective."""
        return [sum(counts.values()) for counts in self._counts.values()]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, arguments = getattr(func, "__name__", ""), self._describe([args, list((kwargs or {}).items())])
        result = func(*args, **kwargs or {})
        for index, output in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(output, Tensor):
                is_identity = name in ("detach", "clone", "requires_grad_")
                self._expressions[output] = self._describe(args[0]) if is_identity else hash((name, arguments, index))
        return result

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return self._expressions.setdefault(value, ("leaf", next(self._leaf_ids)))  # type: ignore[no-any-return]
        return tuple(map(self._describe, value)) if isinstance(value, tuple | list) else repr(value)

    def _wrap_function(self, kind: str, function: Callable[[Tensor, float], Any]) -> Callable[[Tensor, float], Any]:
        def record_pass(key: Hashable, tensor: Tensor, evaluation_count: int) -> Hashable:
            values = torch.func.debug_unwrap(tensor)  # under vmap, it has more axes
            with torch._C._DisableFuncTorch():
                key = key, hash(values.numpy(force=True).tobytes())
            self._counts[kind][key] = evaluation_count * values.numel() // tensor.numel()
            return key

        def call_function(x: Tensor, sigma: float) -> Any:
            result = function(x, sigma)
            outputs = result if isinstance(result, tuple) else [result]
            evaluation_count = len(x) * len(outputs)  # a paired denoiser doubles the batch
            forward_key = record_pass((function, self._describe(x), sigma), x, evaluation_count)

            def record_backward_pass(gradient: Tensor) -> None:
                record_pass(forward_key, gradient, evaluation_count)

            if outputs[0].requires_grad:
                torch.autograd.graph.register_multi_grad_hook(outputs, record_backward_pass, mode="any")
            return result

        return call_function
