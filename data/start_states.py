"""Compare the first observations of stored episodes, and the range of the data, with the task's starts and goals."""

import numpy as np

from ..utils.provenance import Task
from .column_order import MAX_MATCHED_COLUMNS, format_column_order
from .probe import Probe
from .statistics import subsample_indices
from .step_index import StepIndex
from .transitions import Floats, Mask

MIN_EPISODE_COUNT = 8
MAX_EPISODE_COUNT = 1000
# Two samples differ if their standard deviations have this ratio, or their means are this many deviations apart.
MAX_STD_RATIO = 3
MAX_MEAN_DISTANCE = 2
NEGLIGIBLE_FRACTION = 1e-3  # of a column's standard deviation
MAX_SCALE_DISAGREEMENT = 2
RANGE_MARGIN_FRACTION = 0.1
MIN_COVERED_GOAL_FRACTION = 0.5


def check_start_states(steps: StepIndex, probe: Probe, task: Task) -> tuple[str | None, list[str]]:
    """Return the cause of a contradiction between `steps` and `probe`, if any, and notes on other differences.

    Data may legitimately start elsewhere than the task. So different starts are an error only if another column order
    or other units explain them, or if the data never comes near the task's states.
    """
    observations = steps.transitions.observations[steps.measured_indices].astype(float)
    notes = _check_goal_coverage(observations, probe, task)
    if len(steps.episode_starts) >= MIN_EPISODE_COUNT:
        starts = steps.transitions.observations[subsample_indices(steps.episode_starts, MAX_EPISODE_COUNT)]
        starts, tolerance = starts.astype(float), NEGLIGIBLE_FRACTION * observations.std(axis=0) + 1e-6
        is_different = _compare_columns(starts, probe.start_states, tolerance)
        if is_different.any():
            if cause := _diagnose_order(starts, probe, tolerance) or _diagnose_units(
                steps, starts, probe, is_different
            ):
                return cause, []
            notes.append(
                f"The dataset's episodes start in other states than those of {task.name}, "
                f"in columns {np.flatnonzero(is_different).tolist()}."
            )
    return _check_range(observations, probe, len(steps.episode_starts)), notes


def _compare_columns(actual: Floats, expected: Floats, tolerance: Floats) -> Mask:
    """Return whether the distributions along axis 0 differ. The other axes broadcast."""
    stds = np.broadcast_arrays(actual.std(axis=0) + tolerance, expected.std(axis=0) + tolerance)
    larger, smaller = np.maximum(*stds), np.minimum(*stds)
    distance = np.abs(actual.mean(axis=0) - expected.mean(axis=0))
    return (larger > MAX_STD_RATIO * smaller) | (distance > MAX_MEAN_DISTANCE * larger)  # type: ignore[no-any-return]


def _diagnose_order(starts: Floats, probe: Probe, tolerance: Floats) -> str | None:
    from scipy.optimize import linear_sum_assignment  # slow to import

    if (column_count := starts.shape[1]) > MAX_MATCHED_COLUMNS:
        return None
    # Element [i, j] compares the task's column i with the stored column j.
    is_different = _compare_columns(starts[:, None, :], probe.start_states[:, :, None], tolerance)
    # Among columns with equal distributions, the squared displacement keeps the stored order.
    displacements = np.subtract.outer(np.arange(column_count), np.arange(column_count))
    rows, order = linear_sum_assignment(is_different * column_count**3 + displacements**2)
    return None if is_different[rows, order].any() else f"judging by the start states, {format_column_order(order)}"


def _diagnose_units(steps: StepIndex, starts: Floats, probe: Probe, is_different: Mask) -> str | None:
    """Detect columns whose start states and steps are both scaled by one factor."""
    deltas = steps.transitions.compute_deltas(steps.measured_indices)
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = starts.std(axis=0) / probe.start_states.std(axis=0)
        step_factors = np.quantile(np.abs(deltas), 0.99, axis=0) / np.quantile(np.abs(probe.deltas), 0.99, axis=0)
        is_scaled = (np.abs(np.log(factors)) > np.log(MAX_STD_RATIO)) & (
            np.abs(np.log(step_factors / factors)) < np.log(MAX_SCALE_DISAGREEMENT)
        )
    if not is_scaled[is_different].all():
        return None
    return (
        f"the start states and steps in columns {np.flatnonzero(is_different).tolist()} of 'observations' are about "
        f"{np.median(factors[is_different]):.2g} times the task's; store them in the environment's units"
    )


def _check_range(observations: Floats, probe: Probe, episode_count: int) -> str | None:
    """Detect a column whose stored values are far from all those of the task."""
    low, high = observations.min(axis=0), observations.max(axis=0)
    task_low, task_high = probe.observations.min(axis=0), probe.observations.max(axis=0)
    gaps = np.maximum(low - task_high, task_low - high)
    rounding = 1e-6 + 1e-3 * np.abs(task_low) * (task_low == task_high)
    # A few episodes may be a short excerpt of a long trajectory, which can be anywhere.
    widths = np.maximum(high - low, task_high - task_low) * (0.5 if episode_count >= MIN_EPISODE_COUNT else 100)
    if not len(columns := np.flatnonzero(gaps > widths + rounding)):
        return None
    column = columns[0]
    return (
        f"column {column} of 'observations' lies in [{low[column]:.8g}, {high[column]:.8g}], far from the task's start "
        f"states in [{task_low[column]:.8g}, {task_high[column]:.8g}]; it may have another origin, other units or "
        "another position in the observation, or the data may be from another task"
    )


def _check_goal_coverage(observations: Floats, probe: Probe, task: Task) -> list[str]:
    if probe.goals is None or not task.has_goal:
        return []
    achieved_goals = observations[:, task.goal_indices]
    low, high = achieved_goals.min(axis=0), achieved_goals.max(axis=0)
    margin = RANGE_MARGIN_FRACTION * (high - low) + (task.goal_radius or 0)
    fraction = ((low - margin <= probe.goals) & (probe.goals <= high + margin)).all(axis=1).mean()
    if fraction >= MIN_COVERED_GOAL_FRACTION:
        return []
    return [
        f"Only {fraction:.0%} of the goals of {task.name} lie within the range of the dataset's goal columns "
        f"{list(task.goal_indices)}; check that these columns hold 'achieved_goal'."
    ]
