"""Gaussian process regression on episodes with common seeds."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ..statistics.estimates import Array

MIN_NOISE_FRACTION = 0.05  # of the standard deviation of the points' means; keeps the linear system well conditioned
OUTLIER_RATIO = 10.0
CLIP_RATIO = 3.0


def find_outlier_floor(samples: Sequence[Sequence[float]]) -> float:
    """Return the value at which to clip `samples` from below, or -inf if they have no outliers.

    Without clipping, a cost of 1e6 at one point would dominate the fit at all others. The spread is the range of the
    best third of the points' means, or the best point's standard deviation if that is larger. An outlier is below the
    best mean by `OUTLIER_RATIO` times both the spread and that mean's magnitude, so bounded scores are never clipped.
    """
    finite = sorted((sample for sample in samples if np.isfinite(sample).all()), key=fmean, reverse=True)
    if not finite:
        return -np.inf
    best = fmean(finite[0])
    spread = max(best - fmean(finite[len(finite) // 3]), float(np.std(finite[0])))
    values = np.concatenate(samples)
    has_outliers = best - values[np.isfinite(values)].min() > OUTLIER_RATIO * max(spread, abs(best))
    return best - CLIP_RATIO * spread if has_outliers else -np.inf


def predict_means(samples: Sequence[Sequence[float]], correlations: Array, cross: Array) -> tuple[Array, Array]:
    """Return the posterior mean and standard deviation of the expected value at each query point.

    The model of an episode is: the expected value at its point, plus an effect of its seed, plus noise. Points with
    different episode counts are therefore comparable even if some seeds are much easier than others.

    Args:
        samples: For each tried point, its values on the seeds 0, 1, and so on. -inf counts as the lowest finite value.
        correlations: The prior correlations between the tried points, shape (point_count, point_count).
        cross: The prior correlations of the query points with the tried points, shape (query_count, point_count).
    """
    counts = np.array([len(sample) for sample in samples])
    mask = np.arange(counts.max())[:, None] < counts  # (seed_count, point_count)
    values = np.zeros(mask.shape)
    values.T[mask.T] = np.concatenate(samples)
    finite_values = values[mask & np.isfinite(values)]
    values[np.isinf(values)] = finite_values.min() if finite_values.size else 0.0
    if (values == values.max(axis=1, where=mask, initial=-np.inf, keepdims=True))[mask].all():
        return np.full(len(cross), values[mask].mean()), np.zeros(len(cross))  # all points tie on every seed

    signal_variance, seed_variance, noise_variance = _estimate_variances(values, mask)
    prior_mean = (values.sum(axis=0) / counts).mean()
    shrinkage = seed_variance / (noise_variance + mask.sum(axis=1) * seed_variance)
    precision, information = _build_normal_equations((values - prior_mean) * mask, mask, shrinkage)
    gain = np.linalg.inv(np.eye(len(counts)) * noise_variance / signal_variance + precision @ correlations)
    explained_fraction = (cross @ gain @ precision * cross).sum(axis=1)
    return prior_mean + cross @ gain @ information, np.sqrt(signal_variance * (1 - explained_fraction).clip(0))


def _build_normal_equations(values: Array, mask: NDArray[np.bool_], shrinkage: Array) -> tuple[Array, Array]:
    """Return the generalized least squares system for the points' means, with the seed effects eliminated."""
    weighted_mask = mask.T * shrinkage
    precision = np.diag(mask.sum(axis=0)) - weighted_mask @ mask
    return precision, values.sum(axis=0) - weighted_mask @ values.sum(axis=1)


def _estimate_variances(values: Array, mask: NDArray[np.bool_]) -> tuple[float, float, float]:
    """Return the variances of the points' means, the seed effects and the noise, from a two-way fixed-effects fit."""
    (seed_count, point_count), points_per_seed = mask.shape, mask.sum(axis=1)
    point_effects = np.linalg.lstsq(*_build_normal_equations(values, mask, 1 / points_per_seed), rcond=1e-10)[0]
    centered = (values - point_effects) * mask
    seed_effects = centered.sum(axis=1) / points_per_seed
    residuals = (centered - seed_effects[:, None])[mask]
    noise_variance = np.square(residuals).sum() / max(mask.sum() - seed_count - point_count + 1, 1)
    signal_variance = max(point_effects.var(), noise_variance / mask.sum(axis=0).mean())
    noise_variance = max(noise_variance, MIN_NOISE_FRACTION**2 * signal_variance)
    return signal_variance, max(centered[mask].var() - noise_variance, 0.0), noise_variance
