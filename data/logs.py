"""Read and validate the log of a system that has no simulator, from the data and any declared spaces alone."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from ..utils.provenance import Task
from .diagnosis import MIN_JUMP_ERROR, NOT_CONSECUTIVE, OUTLIER_FACTOR, is_out_of_order
from .episodes import EpisodeBoundaries, find_boundaries
from .linear_dynamics import MIN_STEP_COUNT
from .statistical_check import check_action_space, check_jumps, check_observation_space, check_precision
from .statistics import compute_distance_ratio, compute_jump_sizes, compute_upper_quartile
from .step_index import StepIndex
from .terminal_flags import MAX_DISTANCE_RATIO
from .transitions import Indices, Transitions
from .validation_report import ValidationReport


def find_log_boundaries(transitions: Transitions, task: Task) -> tuple[EpisodeBoundaries, list[str]]:
    """Return the episodes of a log, and notes on their interpretation. A log may stop for any reason."""
    notes = []
    if not transitions.has_terminals:
        transitions = replace(transitions, terminals=np.zeros(len(transitions), bool), timeouts=transitions.is_flagged)
    elif transitions.terminals.any() and not transitions.timeouts.any() and not task.time_limit:
        transitions = replace(transitions, timeouts=transitions.terminals)  # "done": the longest ran out of time
    boundaries = find_boundaries(transitions, task)
    is_unmarked = not transitions.is_flagged.any() and len(transitions) - len(boundaries.lengths) >= MIN_STEP_COUNT
    if is_unmarked and len(resets := _find_resets(StepIndex(transitions, boundaries, task))):
        timeouts = np.isin(np.arange(len(transitions)), [*resets, *boundaries.last_indices[boundaries.truncated]])
        boundaries = find_boundaries(replace(transitions, timeouts=timeouts), task)
        notes.append(f"{len(resets):,} jumps, the first at row {resets[0] + 1:,}, are read as resets.")
    if count := boundaries.terminated.sum():
        notes.append(f"{count:,} episodes are read as terminations, with no later reward; 'timeouts' marks other ends.")
    return boundaries, notes


def check_log(steps: StepIndex, task: Task, spaces: tuple[Box, Box] | None) -> ValidationReport:
    """Run the checks that need no simulator. `spaces` are those of an environment that cannot step."""
    if len(steps.indices) < MIN_STEP_COUNT:
        return ValidationReport()
    observations, indices = steps.transitions.observations, steps.measured_indices
    # A periodic column, such as the hour of the day, resembles interleaving, but leaves most columns continuous.
    is_continuous = compute_distance_ratio(observations[indices], observations[indices + 1], 0.5) < MAX_DISTANCE_RATIO
    error = (
        check_precision(steps, np.abs(steps.transitions.compute_deltas(indices)).mean(axis=0))
        or (NOT_CONSECUTIVE if not is_continuous and is_out_of_order(steps) else None)
        or (spaces and (check_observation_space(steps, spaces[0], task) or check_action_space(steps, spaces[1], task)))
        or check_jumps(steps, _find_resets(steps))
    )
    actions, notes = steps.transitions.actions[indices], []
    if columns := np.flatnonzero((actions % 1 == 0).all(axis=0) & (np.ptp(actions, axis=0) > 0)).tolist():
        notes.append(f"The actions in columns {columns} are integers, but a planner returns real numbers: round them.")
    return ValidationReport(errors=(error,) if error else (), notes=tuple(notes))


def _find_resets(steps: StepIndex) -> Indices:
    """Return the outlying steps, if the states after them are independent of the states before them."""
    observations, deltas = steps.transitions.observations, steps.transitions.compute_deltas(steps.indices)
    if not (is_varying := deltas.any(axis=0)).any():
        return steps.indices[:0]
    sizes = compute_jump_sizes((np.abs(deltas) / steps.scale)[:, is_varying])
    jumps = steps.indices[sizes > max(MIN_JUMP_ERROR, OUTLIER_FACTOR * compute_upper_quartile(sizes))]
    if not len(jumps) or compute_distance_ratio(observations[jumps], observations[jumps + 1], 0.5) < MAX_DISTANCE_RATIO:
        return jumps[:0]
    return jumps
