"""Validate that transitions are consecutive steps of a task: by replay if possible, and otherwise statistically."""

from gymnasium.spaces import Box

from ..utils.provenance import Task
from .diagnosis import NOT_CONSECUTIVE
from .dynamics_check import check_dynamics
from .episodes import EpisodeBoundaries, resolve_boundaries
from .logs import check_log
from .simulator import open_simulator
from .statistical_check import check_statistics
from .step_index import StepIndex
from .transitions import Transitions
from .validation_report import ValidationReport


def validate_transitions(
    transitions: Transitions, boundaries: EpisodeBoundaries, task: Task, spaces: tuple[Box, Box] | None = None
) -> tuple[ValidationReport, EpisodeBoundaries]:
    """Return the report, and `boundaries` with the terminations that the simulator determines.

    `spaces` are those of a `task` whose environment cannot step.
    """
    last_indices = boundaries.last_indices
    # Most episodes would have one step, and end only because the next row is not their next observation.
    if len(last_indices) > max(1, len(transitions) / 2) and transitions.is_flagged[last_indices].mean() < 0.5:
        return ValidationReport(errors=(f"{NOT_CONSECUTIVE}, or 'next_observations' is in other units",)), boundaries
    if len(last_indices) == len(transitions):
        return ValidationReport(), boundaries
    steps = StepIndex(transitions, boundaries, task)
    if not task.has_simulator:
        return check_log(steps, task, spaces), boundaries
    with open_simulator(task, transitions) as simulator:
        report = check_dynamics(steps, simulator, task) if simulator else None
        if simulator and report and not report.errors and simulator.has_known_outcomes:
            resolved = resolve_boundaries(boundaries, simulator)
            if count := (resolved.terminated != boundaries.terminated).sum():
                note = f"{count:,} episodes are read as the simulator ends them, contrary to their flags."
                report, boundaries = report.add_notes(note), resolved
    return report or check_statistics(steps, task), boundaries
