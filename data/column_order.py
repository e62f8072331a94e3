"""Detect observations whose columns are stored in another order than the task's."""

import numpy as np

from .probe import Probe
from .step_index import StepIndex
from .transitions import Floats, Indices

MAX_MATCHED_COLUMNS = 500
# A column is the derivative of another if it has this correlation with the other's change in the task's own steps.
MIN_TASK_CORRELATION = 0.8
# In the data, that relation holds above the first correlation, and is absent below the second.
MIN_HELD_CORRELATION, MAX_ABSENT_CORRELATION = 0.5, 0.25


def format_column_order(order: Indices) -> str:
    """Describe stored columns that match the task's after `observations[:, order]`."""
    return f"the columns of 'observations' are in another order than the task's; use observations[:, {order.tolist()}]"


def check_derivative_columns(steps: StepIndex, probe: Probe) -> str | None:
    """Return the cause if the task's position and velocity columns are related only after rotating the columns.

    Tools concatenate the parts of an observation in different orders, which is a rotation. Unlike the distribution of
    states, the relation between a position and its velocity does not depend on the policy or the start states.
    """
    if (column_count := probe.observations.shape[1]) > MAX_MATCHED_COLUMNS:
        return None
    expected = _correlate_deltas(probe.observations, probe.next_observations)
    positions = np.flatnonzero(expected.max(axis=1) > MIN_TASK_CORRELATION)
    velocities = expected.argmax(axis=1)[positions]
    observations, indices = steps.transitions.observations, steps.measured_indices
    actual = _correlate_deltas(observations[indices].astype(float), observations[indices + 1].astype(float))
    if not (actual[positions, velocities] < MAX_ABSENT_CORRELATION).any():
        return None
    orders = [np.roll(np.arange(column_count), shift) for shift in range(column_count)]
    correlations = [actual[order[positions], order[velocities]].min() for order in orders]
    return format_column_order(orders[np.argmax(correlations)]) if max(correlations) > MIN_HELD_CORRELATION else None


def _correlate_deltas(observations: Floats, next_observations: Floats) -> Floats:
    """Return the correlation of the change in column i with the midpoint of column j, at [i, j] for i != j."""
    deltas, midpoints = (
        (values - values.mean(axis=0)) / np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
        for values in (next_observations - observations, next_observations + observations)
    )
    return deltas.T @ midpoints / len(deltas) * (1 - np.eye(observations.shape[1]))  # type: ignore[no-any-return]
