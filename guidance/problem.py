"""The description of what to sample."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

type SigmaFunction = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class SamplingProblem:
    """A distribution to sample from, and an objective to maximize. Exported as `diffplan.Problem`.

    Every function takes a tensor `x` of shape (particle_count, ...), and treats the particles independently.
    """

    denoiser: SigmaFunction
    """Maps `(x, sigma)` to the denoised sample, shaped like `x`."""
    objective: SigmaFunction | None = None
    """Maps `(x, sigma)` to J, of shape (particle_count,)."""
    paired_denoiser: Callable[[Tensor, float], tuple[Tensor, Tensor]] | None = None
    """Maps `(x, sigma)` to the conditional and the unconditional denoised sample, for classifier-free guidance."""
    conditioning: tuple[Tensor, Tensor] | None = None
    """For inpainting: a boolean mask, and the values that the masked elements keep. Both broadcast to `x`."""
    bounds: tuple[Tensor, Tensor] | None = None
    """The lower and upper bounds that the `clip` setting applies."""
    project: Callable[[Tensor], Tensor] | None = None
    """Projects each denoised sample onto a constraint set."""
    before_step: Callable[[Tensor], Tensor] | None = None
    """Transforms `x` before each denoising step, whatever the rule. A planner mixes in its actor's action here."""
    mean: Tensor | None = None
    """The mean of the distribution, around which sampling starts. By default, 0."""
    warm_start: Tensor | None = None
    """An earlier sample. Sampling then starts at that sample, noised to the first noise level, instead of at `mean`."""

    def apply_conditioning(self, x: Tensor) -> Tensor:
        """Return `x` with the masked elements set to their fixed values."""
        return x if self.conditioning is None else torch.where(*self.conditioning, x)
