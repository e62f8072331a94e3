"""Classifier-free guidance (Ho and Salimans, 2022)."""

from torch import Tensor

from ...utils.errors import DiffplanError
from ..context import GuidanceContext
from ..rule import rule


@rule(
    label="cfg",
    owns=("scale", "target"),
    search={"target": (0.25, 0.5, 1.0, 2.0, 4.0)},
    defaults=lambda base_config: {"scale": 1, "target": base_config.target or 1},
    elementwise=True,
)
def apply_cfg(x: Tensor, step: GuidanceContext) -> tuple[Tensor, Tensor]:
    """Extrapolate from the unconditional denoised sample through the conditional one."""
    if step.problem.paired_denoiser is None:
        raise DiffplanError("cfg needs a denoiser that was trained with a condition on the planner's own value")
    conditional, unconditional = step.problem.paired_denoiser(x, step.sigma)
    return x, conditional + step.strength * (conditional - unconditional)
