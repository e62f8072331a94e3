"""Noise schedules, and guidance schedules: how the guidance weight η depends on the noise level σ."""

import math
from collections.abc import Callable
from typing import Literal

NoiseSchedule = Literal["exponential", "cosine"]
GuidanceSchedule = Literal["constant", "sigma", "sigma2", "posterior", "state", "ddpm"]


def compute_ddpm_weight(sigma: float, next_sigma: float) -> float:
    """Return the η that equals the variance of a DDPM step, for a gradient and a step in z = x / √(1 + σ²)."""
    variance = next_sigma**2 * (1 - (next_sigma / sigma) ** 2) / (1 + next_sigma**2)
    return variance * (1 + sigma**2)


# Each maps (sigma, next_sigma) to η at scale 1. The posterior variance assumes normalized data, of variance 1.
GUIDANCE_SCHEDULES: dict[GuidanceSchedule, Callable[[float, float], float]] = {
    "constant": lambda sigma, next_sigma: 1.0,
    "sigma": lambda sigma, next_sigma: sigma,
    "sigma2": lambda sigma, next_sigma: sigma**2,
    "posterior": lambda sigma, next_sigma: sigma**2 / (sigma**2 + 1),
    "state": lambda sigma, next_sigma: 1 / (1 - next_sigma / sigma),
    "ddpm": compute_ddpm_weight,
}


def get_sigmas(schedule: NoiseSchedule, step_count: int, sigma_max: float, sigma_min: float) -> list[float]:
    """Return the noise level of each of `step_count` denoiser calls, from `sigma_max` down to `sigma_min`."""
    # A cosine schedule has signal cos θ and noise sin θ at evenly spaced θ, so σ = tan θ.
    transform, inverse = (math.log, math.exp) if schedule == "exponential" else (math.atan, math.tan)
    start, stop = transform(sigma_max), transform(sigma_min)
    return [inverse(start + (stop - start) * index / max(step_count - 1, 1)) for index in range(step_count)]


def get_initial_std(schedule: NoiseSchedule, sigma_max: float) -> float:
    """Return the standard deviation of the initial sample at temperature 1.

    A variance-preserving state z has unit variance, and the sampler represents it as x = z √(1 + σ²).
    """
    return sigma_max if schedule == "exponential" else math.hypot(1, sigma_max)
