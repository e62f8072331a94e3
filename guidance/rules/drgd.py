"""Denoising Riemannian gradient descent (Kharitenko et al., arXiv:2509.23357)."""

from typing import Any

from torch import Tensor

from ..config import SamplerConfig
from ..context import GuidanceContext
from ..rule import rule
from ..schedules import GUIDANCE_SCHEDULES


def _get_defaults(base_config: SamplerConfig) -> dict[str, Any]:
    """Use the guidance weight that the other rules have at `refine_sigma`."""
    scale = base_config.scale * GUIDANCE_SCHEDULES[base_config.shape](base_config.refine_sigma, 0.0)
    return {"scale": scale, "refinements": base_config.refinements or 2}


@rule(
    label="drgd",
    owns=("scale", "refine_sigma", "refinements"),
    search={"refine_sigma": (0.03, 0.08, 0.2, 0.5, 1.2)},
    defaults=_get_defaults,
    elementwise=True,
)
def apply_drgd(x: Tensor, step: GuidanceContext) -> tuple[Tensor, Tensor]:
    """Sample unguided, then ascend on the data manifold: the denoiser's Jacobian projects ∇J to its tangent space."""
    if not step.is_refining:
        return x, step.denoise(x)
    return x, step.denoise(x + step.strength * step.pull_back(step.denoise, x, step.gradient(x)))
