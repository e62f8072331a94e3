"""Point and interval estimates.

Scores are passed as one array for each dataset (a stratum), with one entry for each statistical unit. The unit is the
training seed if there are several, and otherwise the episode.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

type Array = NDArray[np.float64]

ALPHA = 0.05
RESAMPLE_COUNT = 2000
MAX_RESAMPLED_VALUES = 1_000_000  # in one batch, which bounds the memory of the bootstrap


@dataclass(frozen=True)
class IntervalEstimate:
    """An estimate with its confidence interval, whose bounds are None if there are fewer than two units."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def bounds(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)


class MeanStatistics(NamedTuple):
    mean: float
    standard_error: float
    degrees_of_freedom: float


def compute_units(scores: Array) -> Array:
    """Reduce `scores` (training_seed_count, episode_count) to one value for each statistical unit."""
    units: Array = scores[0] if len(scores) == 1 else scores.mean(axis=1)
    return units


def compute_mean_statistics(strata: Sequence[Array]) -> MeanStatistics | None:
    """Return the stratified mean with Welch-Satterthwaite degrees of freedom, or None if a stratum has one unit."""
    counts = np.array([len(stratum) for stratum in strata])
    if counts.min() < 2:
        return None
    variances = np.array([stratum.var(ddof=1) for stratum in strata]) / counts / len(strata) ** 2
    freedom = 1 / ((variances / variances.sum()) ** 2 / (counts - 1)).sum() if variances.any() else math.inf
    return MeanStatistics(float(compute_stratified_mean(*strata)), math.sqrt(variances.sum()), float(freedom))


def estimate_mean(strata: Sequence[Array], alpha: float = ALPHA) -> IntervalEstimate:
    """Return the stratified mean with a t interval at confidence 1 - `alpha`."""
    statistics = compute_mean_statistics(strata)
    if statistics is None:
        return IntervalEstimate(float(compute_stratified_mean(*strata)))
    half_width = float(stdtrit(statistics.degrees_of_freedom, 1 - alpha / 2) * statistics.standard_error)
    return IntervalEstimate(statistics.mean, statistics.mean - half_width, statistics.mean + half_width)


def compute_standard_error(strata: Sequence[Array]) -> float | None:
    """Return the standard error of the stratified mean, or None if a stratum has one unit."""
    statistics = compute_mean_statistics(strata)
    return statistics.standard_error if statistics else None


def estimate_by_bootstrap(strata: Sequence[Array], statistic: Callable[..., Any]) -> IntervalEstimate:
    """Return `statistic(*strata, axis=-1)` with a stratified 95% percentile bootstrap interval."""
    value = float(statistic(*strata, axis=-1))
    if min(map(len, strata)) < 2:
        return IntervalEstimate(value)
    from scipy import stats  # slow to import, and `evaluate` does not need it

    batch_size = 1 + MAX_RESAMPLED_VALUES // sum(map(len, strata))
    result = stats.bootstrap(
        strata, statistic, n_resamples=RESAMPLE_COUNT, batch=batch_size, method="percentile", rng=0
    )
    return IntervalEstimate(value, *map(float, result.confidence_interval))


def compute_stratified_mean(*strata: Array, axis: int = -1) -> Any:
    """Return the mean of the strata's means."""
    return np.mean([stratum.mean(axis=axis) for stratum in strata], axis=0)


def compute_interquartile_mean(*strata: Array, axis: int = -1) -> Any:
    """Return the 25% trimmed mean of all units, with equal total weight for each stratum.

    For strata of equal size this is `scipy.stats.trim_mean(units, 0.25)`, which trims a whole number of units.
    """
    values = np.concatenate([np.moveaxis(stratum, axis, -1) for stratum in strata], axis=-1)
    order = values.argsort(axis=-1)
    sizes = np.array([stratum.shape[axis] for stratum in strata])
    weights = np.repeat(1 / (len(sizes) * sizes), sizes)[order]
    cut = sizes.sum() // 4 / sizes.sum()
    cumulative = weights.cumsum(axis=-1)
    kept_weights = cumulative.clip(cut, 1 - cut) - (cumulative - weights).clip(cut, 1 - cut)
    return np.average(np.take_along_axis(values, order, axis=-1), axis=-1, weights=kept_weights)


def estimate_probability_of_improvement(differences: Sequence[Array]) -> IntervalEstimate:
    """Return the fraction of paired `differences` that are positive. A tie counts as one half."""
    return estimate_by_bootstrap([(np.sign(stratum) + 1) / 2 for stratum in differences], compute_stratified_mean)


def compute_performance_profile(strata: Sequence[Array], thresholds: Array) -> Array:
    """Return the fraction of units above each of `thresholds`, averaged over the strata."""
    fractions = [1 - np.searchsorted(np.sort(stratum), thresholds, side="right") / len(stratum) for stratum in strata]
    profile: Array = np.mean(fractions, axis=0)
    return profile
