"""The registry of translations from ATen operators to ONNX.

A translation takes the builder, the type of the first result, and the operator's own arguments, with a `Value` for
each tensor. It raises `NotImplementedError` for a form that it does not cover, which then goes to torch's exporter.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .graph import Shape, Value

EXAMPLE_BATCH_SIZE = 2


class TensorType(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


type Translation = Callable[..., Value | Sequence[Value]]

TRANSLATIONS: dict[str, Translation] = {}


def register_translation[Function: Translation](*operator_names: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a translation for all overloads of the named operators."""

    def register(translation: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(operator_names, translation))
        return translation

    return register


def to_numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def make_example_tensor(x: Value) -> torch.Tensor:
    """Return zeros with the type of `x`, and its shape at `EXAMPLE_BATCH_SIZE`."""
    shape = [size if size >= 0 else -size * EXAMPLE_BATCH_SIZE for size in x.shape]
    return torch.zeros(shape, dtype=getattr(torch, x.dtype.name))
