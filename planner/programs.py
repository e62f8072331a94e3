"""Describe functions of a model to the compiler: how to place them on a device, and inputs to trace them with."""

import copy
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .backend.compiler import Program
from .model import Model

type ExampleFunction = Callable[[int, torch.Generator], dict[str, Tensor]]

_device_copies: weakref.WeakKeyDictionary[Model, dict[torch.device, Model]] = weakref.WeakKeyDictionary()


def make_program(
    model: Model,
    function: Callable[..., Any],
    make_examples: ExampleFunction,
    key: Hashable,
    user_code: tuple[Any, ...] = (),
) -> Program:
    """Return the program for `function(model, *tensors)`. The other arguments are those of `Program`."""
    return Program(partial(bind_model, function, model), make_examples, key, user_code)


def make_example_plans(model: Model, batch_size: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Return random centered plans near the data's mean, as the input "plans"."""
    noise = torch.randn(batch_size, model.spec.horizon, model.spec.transition_dim, generator=generator)
    return {"plans": model.normalizer.unnormalize(noise / 2)}


def make_example_condition(model: Model, batch_size: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Return random centered conditions near the data's mean, as the input "condition"."""
    plans = make_example_plans(model, batch_size, generator)["plans"]
    return {"condition": model.condition_encoder.extract_condition(plans).contiguous()}


def bind_model(function: Callable[..., Any], model: Model, device: torch.device) -> Callable[..., Any]:
    """Return `function` with `model`, on `device`, as its first argument."""
    if device.type != "cpu":  # the checkpoint's own model stays on the CPU
        copies = _device_copies.setdefault(model, {})
        if device not in copies:
            copies[device] = copy.deepcopy(model).to(device)
        model = copies[device]
    return partial(function, model)
