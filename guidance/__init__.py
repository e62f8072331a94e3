"""The sampler, with its guidance rules, solvers and schedules. Nothing here depends on a task."""

from typing import TYPE_CHECKING

from ..utils.lazy import make_lazy_exports

if TYPE_CHECKING:
    from .rules import RULES
    from .solvers import SOLVERS

__all__ = ["RULES", "SOLVERS"]
__getattr__ = make_lazy_exports(__name__, {"rules": ["RULES"], "solvers": ["SOLVERS"]})
