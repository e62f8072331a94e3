"""Reject settings that would have no effect or would not fit in memory, before any work is done."""

import math
import sys
from numbers import Real
from typing import Literal

import psutil

from ..utils.errors import DiffplanError
from ..utils.validation import check_integer
from .checkpoint import Checkpoint
from .model import Model
from .planning_function import PlanningFunction

FLOAT_BYTES = 4
MAX_NOISE_BYTES = 2**26  # for one observation
LIVE_LAYER_COUNT = 16  # roughly the number of layers whose activations exist at once, including gradients


def check_planning_function(checkpoint: Checkpoint, function: PlanningFunction) -> None:
    """Raise `DiffplanError` if the model or the rule cannot use the objective or the settings of `function`."""
    rule, config = function.rule, function.config
    has_objective = function.objective_spec.objective is not None
    if has_objective and rule.is_builtin and not rule.follows_gradient and config.candidates == 1:
        raise DiffplanError(f"guidance {rule.label} ignores an objective; use a gradient rule or several candidates")
    if config.proposal and not checkpoint.model.can_mix_actor:
        cause = "its plans contain only states" if checkpoint.model.has_actor else "it has no actor"
        raise DiffplanError(f"proposal must be 0 for {checkpoint.name}, because {cause}")
    if (noise_bytes := FLOAT_BYTES * math.prod(function.noise_shape)) > MAX_NOISE_BYTES:
        raise DiffplanError(
            f"one plan would need {noise_bytes / 1e6:,.0f} MB of noise, over the limit of {MAX_NOISE_BYTES / 1e6:.0f}; "
            "use fewer candidates or steps, or a solver other than ddpm"
        )
    check_memory(checkpoint.model, function, batch_size=1, chunk_size=1)


def check_memory(model: Model, function: PlanningFunction, batch_size: int, chunk_size: int) -> None:
    """Raise `DiffplanError` if the noise of a batch and the activations of a chunk exceed half of the memory."""
    hidden_dim = model.config.components["denoiser"].hidden_dims[0]
    activation_count = function.config.candidates * model.spec.horizon * hidden_dim * LIVE_LAYER_COUNT
    float_count = batch_size * math.prod(function.noise_shape) + min(batch_size, chunk_size) * activation_count
    required_bytes = FLOAT_BYTES * float_count
    if required_bytes > MAX_NOISE_BYTES and required_bytes > (total_bytes := psutil.virtual_memory().total) / 2:
        raise DiffplanError(
            f"planning would need about {required_bytes / 1e9:,.1f} GB of memory, and the machine has "
            f"{total_bytes / 1e9:,.1f} GB; use fewer candidates, or a smaller batch"
        )


def check_replan_threshold(threshold: float | None) -> float | None:
    """Return `threshold` if it is None or a positive, finite number."""
    if threshold is None:
        return None
    if not isinstance(threshold, Real) or isinstance(threshold, bool) or not 0 < float(threshold) < math.inf:
        raise DiffplanError(f"replan_threshold must be a finite number above 0, got {threshold!r:.40}")
    return float(threshold)


def resolve_replan_interval(checkpoint: Checkpoint, replan_every: int | Literal["never"] | None) -> int:
    """Return the number of environment steps to execute from each plan. None means the checkpoint's interval."""
    if replan_every is None:
        replan_every = checkpoint.metadata.replan_every
    is_never = isinstance(replan_every, str) and replan_every == "never"
    interval = sys.maxsize if is_never else check_integer("replan_every", replan_every, minimum=1)
    spec = checkpoint.model.spec
    if interval > spec.horizon and not spec.uses_inverse_dynamics:
        raise DiffplanError(
            f"replan_every must be between 1 and the horizon, {spec.horizon}, got {replan_every}; "
            "only a strided or state-only plan can be followed for longer"
        )
    return interval
