"""Manifold-preserving guided diffusion (He et al., 2024), in its form without an autoencoder."""

from torch import Tensor

from ..context import GuidanceContext
from ..rule import rule


@rule(label="mpgd", elementwise=True)
def apply_mpgd(x: Tensor, step: GuidanceContext) -> tuple[Tensor, Tensor]:
    """Move the denoised sample along the objective's gradient at that sample.

    `x` gets the same shift, so the solver uses the unguided noise estimate (x − D(x)) / σ.
    """
    denoised = step.denoise(x)
    shift = step.strength * step.pull_back(step.clean_value, denoised)
    return x + shift, denoised + shift
