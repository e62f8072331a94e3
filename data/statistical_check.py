"""Validate transitions that cannot be replayed, by comparing them with the task's spaces and random episodes."""

import numpy as np
from gymnasium.spaces import Box

from ..utils.provenance import Task
from .column_order import check_derivative_columns
from .diagnosis import (
    JUMP_CAUSES,
    MIN_JUMP_ERROR,
    NOT_CONSECUTIVE,
    OUTLIER_FACTOR,
    STANDARDIZED,
    is_out_of_order,
    is_standardized,
)
from .linear_dynamics import MIN_STEP_COUNT, check_linear_dynamics
from .probe import Probe, probe_task
from .start_states import check_start_states
from .statistics import compute_distance_ratio, compute_jump_sizes, compute_upper_quartile
from .step_index import StepIndex
from .transitions import Floats, Indices, Mask
from .validation_report import ValidationReport

MAX_OUTSIDE_FRACTION = 0.05
# Many tools store actions before the environment clips them, so only a majority far outside the space is an error.
MAX_OUTSIDE_ACTION_FRACTION = 0.5
ACTION_MARGIN_FRACTION = 0.5  # of the width of the action space
MAX_ORDERED_DISTANCE_RATIO = 0.7  # above it, the task's own steps look shuffled
MIN_JUMPING_EPISODE_FRACTION = 0.8
MIN_JUMPING_EPISODES = 40  # is enough among the longest steps, since one corrupt row makes two long steps
MIN_OFFSET_RATIO = 1000  # of a column's magnitude to its range
MAX_ROUNDING_FRACTION = 0.25  # of a typical step


def check_statistics(steps: StepIndex, task: Task) -> ValidationReport:
    """Return the first contradiction between `steps` and `task`, or notes on what remains unchecked."""
    report = ValidationReport(notes=(f"The transitions cannot be replayed in {task.name}, so rewards are unchecked.",))
    if len(steps.indices) < MIN_STEP_COUNT:
        return report
    probe = probe_task(task)
    start_error, start_notes = check_start_states(steps, probe, task)
    is_task_rounded = (probe.observations.astype(np.float32) == probe.observations).all(axis=0)
    is_task_outside = _find_outside_observations(probe.observations, probe.observation_space).any()
    error = (
        check_precision(steps, np.abs(probe.deltas).mean(axis=0) * ~is_task_rounded)
        or _check_order(steps, probe)
        or _check_standardization(steps, probe)
        or check_derivative_columns(steps, probe)
        or start_error
        or (None if is_task_outside else check_observation_space(steps, probe.observation_space, task))
        or check_action_space(steps, probe.action_space, task)
        or check_linear_dynamics(steps, probe)
        or check_jumps(steps, _find_jumps(steps, probe))
    )
    return ValidationReport(errors=(error,)) if error else report.add_notes(*start_notes)


def check_precision(steps: StepIndex, task_steps: Floats) -> str | None:
    """Detect coordinates far from the origin whose mean changes, `task_steps`, were lost in a conversion to float32."""
    observations = steps.transitions.observations[steps.measured_indices]
    magnitudes = np.abs(observations).max(axis=0)
    spacings = np.spacing(magnitudes.astype(np.float32))
    is_rounded = (observations.astype(np.float32) == observations).all(axis=0)
    has_offset = magnitudes > MIN_OFFSET_RATIO * np.ptp(observations, axis=0)
    is_coarse = (task_steps > 0) & (spacings > MAX_ROUNDING_FRACTION * task_steps)
    if not len(columns := np.flatnonzero(is_rounded & has_offset & is_coarse)):
        return None
    column = columns[0]
    return (
        f"column {column} of 'observations' was rounded to float32, whose spacing near {magnitudes[column]:.3g} is "
        f"{spacings[column]:.2g}, while a step moves it by about {task_steps[column]:.2g}; record it as float64"
    )


def _check_order(steps: StepIndex, probe: Probe) -> str | None:
    is_task_ordered = compute_distance_ratio(probe.observations, probe.next_observations) < MAX_ORDERED_DISTANCE_RATIO
    return NOT_CONSECUTIVE if is_task_ordered and is_out_of_order(steps) else None


def _check_standardization(steps: StepIndex, probe: Probe) -> str | None:
    is_task_standardized = np.abs(probe.observations.std(axis=0) - 1).max() <= 0.5
    return STANDARDIZED if not is_task_standardized and is_standardized(steps.transitions.observations) else None


def _find_outside(values: Floats, space: Box, margin: Floats) -> Mask:
    return (values + margin < space.low.ravel()) | (values - margin > space.high.ravel())


def _find_outside_observations(observations: Floats, space: Box) -> Mask:
    return _find_outside(observations, space, 1e-2 * np.abs(observations) + 1e-6)  # allows for rounding


def check_observation_space(steps: StepIndex, space: Box, task: Task) -> str | None:
    """Return the cause if more than `MAX_OUTSIDE_FRACTION` of the observations lie outside `space`."""
    is_outside = _find_outside_observations(steps.transitions.observations[steps.measured_indices], space)
    if (fraction := is_outside.any(axis=1).mean()) <= MAX_OUTSIDE_FRACTION:
        return None
    return (
        f"{fraction:.0%} of the observations lie outside the observation space of {task.name}, in columns "
        f"{np.flatnonzero(is_outside.any(axis=0)).tolist()}; they may be in other units or another order"
    )


def check_action_space(steps: StepIndex, space: Box, task: Task) -> str | None:
    """Return the cause if most actions of a column lie far outside `space`."""
    actions = steps.transitions.actions[steps.measured_indices]
    width = (space.high.astype(float) - space.low).ravel() if space.is_bounded() else np.zeros(actions.shape[1])
    fractions = _find_outside(actions, space, ACTION_MARGIN_FRACTION * width).mean(axis=0)
    if fractions[column := fractions.argmax()] <= MAX_OUTSIDE_ACTION_FRACTION:
        return None
    return (
        f"{fractions[column]:.0%} of column {column} of 'actions' lies far outside the action space of {task.name}, "
        f"[{space.low.flat[column]:g}, {space.high.flat[column]:g}]; store the actions in the environment's units, "
        "clipped as it clips them"
    )


def _find_jumps(steps: StepIndex, probe: Probe) -> Indices:
    """Return the outliers among the longest steps, unless the task makes such steps too."""

    def measure_jumps(deltas: Floats) -> Floats:
        return compute_jump_sizes(np.abs(deltas) / steps.scale)

    compute_deltas, longest = steps.transitions.compute_deltas, steps.find_longest_steps()
    threshold = OUTLIER_FACTOR * compute_upper_quartile(measure_jumps(compute_deltas(steps.measured_indices)))
    jumps = longest[measure_jumps(compute_deltas(longest)) > max(MIN_JUMP_ERROR, threshold)]
    return jumps[:0] if measure_jumps(probe.deltas).max() > threshold else jumps


def check_jumps(steps: StepIndex, jumps: Indices) -> str | None:
    """Return the cause if most episodes contain one of `jumps`."""
    # A task may jump occasionally, and no replay can confirm it. So only jumps in most episodes are an error.
    min_episodes = max(2, min(MIN_JUMPING_EPISODES, MIN_JUMPING_EPISODE_FRACTION * len(steps.episode_starts)))
    if steps.count_episodes(jumps) < min_episodes:
        return None
    return f"row {jumps.min() + 1:,} and others jump from the row before; {JUMP_CAUSES}"
