"""The unguided sampler, and the rules that differ from it only in where they add the objective's gradient."""

from torch import Tensor

from ...utils.errors import DiffplanError
from ..context import GuidanceContext
from ..rule import rule

MAX_GUIDANCE_STEPS = 100


@rule(label="none", owns=(), elementwise=True)
def denoise_unguided(x: Tensor, step: GuidanceContext) -> tuple[Tensor, Tensor]:
    """Apply no guidance."""
    return x, step.denoise(x)


@rule(label="pdg", elementwise=True)
def apply_pdg(x: Tensor, step: GuidanceContext) -> tuple[Tensor, Tensor]:
    """Add the guidance step to the denoiser's output: post-denoising guidance."""
    return x, step.denoise(x) + step.push(x)


@rule(label="dcg", elementwise=True)
def apply_dcg(x: Tensor, step: GuidanceContext) -> tuple[Tensor, Tensor]:
    """Add the guidance step to the denoiser's input: denoising-corrected guidance (Zhang et al., 2026)."""
    return x, step.denoise(x + step.push(x))


@rule(label="diffuser", elementwise=True)
def apply_diffuser_guidance(
    x: Tensor, step: GuidanceContext, pushes: int = 1, t_stopgrad: int = 0
) -> tuple[Tensor, Tensor]:
    """Add `pushes` guidance steps to the sample, then denoise it. The last `t_stopgrad` steps are unguided.

    This is the rule of Janner et al. (2022), whose released settings are 2 for both parameters.
    """
    if pushes not in range(1, MAX_GUIDANCE_STEPS + 1):
        raise DiffplanError(f"pushes must be an integer between 1 and {MAX_GUIDANCE_STEPS}, got {pushes}")
    if t_stopgrad < 0 or t_stopgrad % 1:
        raise DiffplanError(f"t_stopgrad must be an integer of at least 0, got {t_stopgrad}")
    for _ in range(int(pushes) if step.index < step.config.steps - t_stopgrad else 0):
        x = x + step.push(x)
    return x, step.denoise(x)


@rule(label="dps", elementwise=True)
def apply_dps(x: Tensor, step: GuidanceContext) -> tuple[Tensor, Tensor]:
    """Differentiate the objective through the denoiser: diffusion posterior sampling (Chung et al., 2023)."""
    return x, step.denoise(x) + step.strength * step.pull_back(lambda x: step.clean_value(step.denoise(x)), x)
