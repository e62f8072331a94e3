"""Small array statistics that the validation checks share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .transitions import Floats, Indices

UPPER_QUARTILE = 0.75
# A difference in contact physics changes velocities. Only a discontinuity changes this fraction of all dimensions.
JUMP_DIMENSION_FRACTION = 0.6


def subsample_indices(indices: Indices, count: int) -> Indices:
    """Return at most `count` of `indices`, in order. The draw is random, since a stride could alias with episodes."""
    if len(indices) <= count:
        return indices
    return indices[np.sort(np.random.default_rng(0).choice(len(indices), count, replace=False))]


def find_largest(values: NDArray[Any], count: int) -> Indices:
    """Return the indices of the `count` largest `values`, in no particular order."""
    return np.argpartition(values, -count)[-count:] if count < len(values) else np.arange(len(values))


def compute_rms(values: Floats, axis: int = 1) -> Floats:
    """Return the root mean square of `values` along `axis`, in float64."""
    return np.sqrt(np.square(values, dtype=float).mean(axis=axis))  # type: ignore[no-any-return]


def compute_upper_quartile(values: Floats) -> float:
    """Return the upper quartile of `values`, without interpolation, so that infinities stay valid."""
    return float(np.quantile(values, UPPER_QUARTILE, method="higher"))


def compute_jump_sizes(errors: Floats) -> Floats:
    """Return, for each row of `errors`, the value that most of its dimensions exceed."""
    return np.quantile(errors, 1 - JUMP_DIMENSION_FRACTION, axis=1, method="lower")


def compute_distance_ratio(observations: Floats, next_observations: Floats, quantile: float = 0.0) -> float:
    """Return the mean distance within pairs over that within shuffled pairs, at a `quantile` of the dimensions.

    The ratio is about 1 if `next_observations` is independent of `observations`.
    """
    shuffled = np.random.default_rng(0).permutation(next_observations)
    paired, unpaired = (np.abs(targets - observations).mean(axis=0) for targets in (next_observations, shuffled))
    ratios = np.sort(paired[unpaired > 0] / unpaired[unpaired > 0])
    return float(ratios[int(quantile * len(ratios))]) if len(ratios) else 0.0
