"""Fit a method's sampler config to a budget of network evaluations."""

from bisect import bisect_right
from collections.abc import Collection

from ..planner.planner import Planner
from ..utils.errors import DiffplanError

MAX_VALUES = {"candidates": 4096, "steps": 1000}  # the limits of `SamplerConfig`, in order of preference


def fit_budget(planner: Planner, budget: float, replan_every: int, fixed_names: Collection[str]) -> dict[str, int]:
    """Return the largest `candidates`, or else `steps`, at which `planner` stays within `budget`.

    Args:
        planner: Supplies the rule and all other settings.
        budget: Denoiser plus value evaluations for each environment step.
        replan_every: The environment steps that share one plan.
        fixed_names: The settings that must not change.

    Raises:
        DiffplanError: If both settings are fixed, or if a value of 1 already exceeds `budget`.
    """
    name = next((name for name in MAX_VALUES if name not in fixed_names), None)
    if name is None:
        raise DiffplanError("budget sets candidates or steps, so at most one of them can be specified")
    config = planner.settings
    if "scale" in planner.rule.config_fields and not config.scale:
        config = config.replace(scale=1)  # tuning may enable guidance, and with it refinement steps

    def compute_cost(value: int) -> float:
        return planner.count_evaluations(config.replace(**{name: value})).total / replan_every

    low, high = 0, max(config.get_value(name), 2)
    while high <= MAX_VALUES[name] and compute_cost(high) <= budget:
        low, high = high, 2 * high
    value = low + bisect_right(range(low + 1, min(high, MAX_VALUES[name] + 1)), budget, key=compute_cost)
    if not value:
        raise DiffplanError(
            f"{planner.label} needs {compute_cost(1):g} evaluations for each environment step with {name}=1, "
            f"which exceeds budget={budget:g}; raise budget, or lower {'steps' if name != 'steps' else 'candidates'}"
        )
    return {name: value}
