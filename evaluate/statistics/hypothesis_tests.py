"""Paired t tests on stratified differences, with Holm's correction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal

import numpy as np
from scipy.special import stdtr, stdtrit

from .estimates import ALPHA, Array, IntervalEstimate, compute_mean_statistics, estimate_mean

Outcome = Literal["better", "worse", "equivalent", "inconclusive", "guidance off"]

GUIDANCE_OFF: Final = "guidance off"
POWER = 0.8
MAX_REQUIRED_UNITS = 1_000_000


@dataclass(frozen=True)
class HypothesisTestResult:
    """The verdict on the difference between two methods."""

    outcome: Outcome
    """Whether the first method is better. "guidance off" means that both methods ran at scale 0."""
    difference: IntervalEstimate
    """The mean difference with a 95% interval."""
    corrected_difference: IntervalEstimate
    """The mean difference with the interval that determined `outcome`."""
    required_unit_count: int | None
    """The number of units for each dataset that would decide an inconclusive comparison with 80% power."""
    confidence: float | None = None
    """The confidence level of `corrected_difference`."""
    p_value: float | None = None
    """Two-sided, before any correction."""


def compute_p_value(differences: Sequence[Array]) -> float | None:
    """Return the two-sided p-value of a mean difference of 0, or None if a stratum has one unit."""
    if (statistics := compute_mean_statistics(differences)) is None:
        return None
    mean, standard_error, degrees_of_freedom = statistics
    return float(2 * stdtr(degrees_of_freedom, -abs(mean) / standard_error) if standard_error else mean == 0)


def compute_holm_levels(p_values: Sequence[float]) -> list[float]:
    """Return the level at which Holm's method (1979) tests each hypothesis.

    From the smallest of m p-values up, the levels are α/m, α/(m − 1), and so on. The method stops at the first
    hypothesis that it does not reject, and all later ones keep that level. A hypothesis is therefore rejected exactly
    when its p-value is below its level.
    """
    levels, remaining_count = [ALPHA] * len(p_values), len(p_values)
    for index in np.argsort(p_values).tolist():
        levels[index] = ALPHA / remaining_count
        if p_values[index] < levels[index]:
            remaining_count -= 1
    return levels


def run_paired_tests(family: Sequence[Sequence[Array]], margin: float) -> list[HypothesisTestResult]:
    """Test each entry of `family`, which holds stratified differences, with Holm's correction over the family."""
    p_values = [1.0 if (p_value := compute_p_value(differences)) is None else p_value for differences in family]
    levels = compute_holm_levels(p_values)
    return [run_paired_test(differences, margin, alpha) for differences, alpha in zip(family, levels, strict=True)]


def run_paired_test(differences: Sequence[Array], margin: float, alpha: float = ALPHA) -> HypothesisTestResult:
    """Test stratified `differences` at level `alpha`, with an equivalence `margin` in their units.

    The test uses a t interval, because a bootstrap interval over three training seeds is far too narrow.
    """
    difference, corrected = estimate_mean(differences), estimate_mean(differences, alpha)
    outcome: Outcome = "inconclusive"
    required_unit_count = None
    if corrected.bounds is not None:
        low, high = corrected.bounds
        if low > 0 or high < 0:
            outcome = "better" if low > 0 else "worse"
        elif -margin <= low and high <= margin:
            outcome = "equivalent"
        else:
            required_unit_count = _estimate_required_units(differences, abs(difference.value), margin, alpha)
    p_value = compute_p_value(differences)
    return HypothesisTestResult(outcome, difference, corrected, required_unit_count, 1 - alpha, p_value)


def _estimate_required_units(differences: Sequence[Array], effect: float, margin: float, alpha: float) -> int | None:
    """Return the unit count at which the interval around a true `effect` excludes 0 or lies within `margin`."""
    half_width = max(effect, margin - effect)
    std = math.sqrt(sum(stratum.var(ddof=1) for stratum in differences)) / len(differences)
    unit_count = min(map(len, differences)) + 1
    while unit_count <= MAX_REQUIRED_UNITS:
        freedom = len(differences) * (unit_count - 1)
        if std * (stdtrit(freedom, 1 - alpha / 2) + stdtrit(freedom, POWER)) <= half_width * math.sqrt(unit_count):
            return unit_count
        unit_count += 1 + unit_count // 20  # steps of 5% are precise enough for a recommendation
    return None
