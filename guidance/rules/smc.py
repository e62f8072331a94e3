"""Feynman-Kac steering (Singhal et al., 2025): sequential Monte Carlo with the difference potential."""

import math
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import DiffplanError
from ..config import SamplerConfig
from ..context import GuidanceContext
from ..rule import rule
from ..solvers import find_solver

DEFAULT_PARTICLE_COUNT = 16
# λ is an inverse temperature, not a step size. A calibrated value differs by about 0.1 among a planner's particles.
DEFAULT_SCALE = 10.0


def _get_defaults(base_config: SamplerConfig) -> dict[str, Any]:
    """Keep the planner's solver and candidate count where they are usable."""
    return {
        "scale": DEFAULT_SCALE,
        "solver": base_config.solver if find_solver(base_config.solver).is_stochastic else "ddpm",
        "candidates": base_config.candidates if base_config.candidates > 1 else DEFAULT_PARTICLE_COUNT,
    }


@rule(label="smc", owns=("scale",), defaults=_get_defaults, noise_draws=1, ranks_at_zero_scale=False)
def apply_smc(x: Tensor, step: GuidanceContext) -> tuple[Tensor, Tensor]:
    """Resample the particles with weights exp(λ (J(D(x)) − the previous step's J)), where λ is the scale.

    The weights of a particle's ancestors multiply to exp(λ J), so the samples follow p(x) exp(λ J(x)).
    """
    if not find_solver(step.config.solver).is_stochastic:
        raise DiffplanError(f"smc needs a stochastic solver such as ddpm, got solver={step.config.solver!r}")
    if step.particle_count < 2:
        raise DiffplanError(f"smc needs at least 2 particles, got candidates={step.particle_count}")
    denoised = step.denoise(x)
    log_potentials = (step.strength * step.clean_value(denoised).reshape(-1, *[1] * (x.ndim - 1))).flatten()
    weights = (log_potentials - step.memory.get("log_potentials", 0)).softmax(dim=0)
    step.memory["log_potentials"] = log_potentials
    uniform = (1 + torch.erf(step.draw_noise().flatten()[0] / math.sqrt(2))) / 2
    x, denoised = step.resample(_select_ancestors(weights, uniform), x, denoised)
    return x, denoised


def _select_ancestors(weights: Tensor, uniform: Tensor) -> Tensor:
    """Return the indices of systematic resampling, from normalized `weights` and one `uniform` number in [0, 1]."""
    particle_count = weights.shape[0]
    positions = torch.arange(particle_count, dtype=weights.dtype, device=weights.device) + uniform
    boundaries = (particle_count * weights[:-1]).cumsum(dim=0)
    return torch.searchsorted(boundaries, positions, right=True)
