"""Correct `terminals` flags that do not mark terminations, such as those set on every step at a goal."""

from dataclasses import replace

import numpy as np

from .statistics import compute_distance_ratio, compute_rms, subsample_indices
from .step_index import MEASURED_STEP_COUNT
from .transitions import Floats, Indices, Mask, Transitions

MIN_TERMINAL_COUNT = 10
MIN_UNFLAGGED_COUNT = 50
# A step is a reset if it is this many times as long as the 99th percentile.
RESET_DISTANCE_FACTOR = 2
# After real resets, the next observation is independent of the last one, and the distance ratio is about 1.
MAX_DISTANCE_RATIO = 0.5


def clear_continuing_terminals(transitions: Transitions) -> tuple[Transitions, list[str]]:
    """Clear the terminals after which the trajectory continues, if most do. Returns a note if any were cleared."""
    is_continuing = _find_continuing_terminals(transitions)
    if not is_continuing.any():
        return transitions, []
    # A remaining flag is a termination only if truncations have their own flag, and it does not end a run of flags.
    is_termination = transitions.timeouts.any() & ~transitions.timeouts & ~np.roll(is_continuing, 1)
    is_truncation = transitions.terminals & ~is_continuing & ~is_termination
    note = (
        f"Ignored {is_continuing.sum():,} 'terminals' flags after which the trajectory continues without a reset; "
        "they appear to mark success, not the end of an episode."
    )
    discontinuities = is_truncation | (False if transitions.discontinuities is None else transitions.discontinuities)
    terminals = transitions.terminals & ~is_continuing & ~is_truncation
    return replace(transitions, terminals=terminals, discontinuities=discontinuities), [note]


def clear_all_terminals(transitions: Transitions) -> Transitions:
    """Clear `terminals` in data whose episodes never terminate. They become timeouts if nothing else marks the ends."""
    if not transitions.timeouts.any() and transitions.discontinuities is None:
        transitions = replace(transitions, timeouts=transitions.terminals & ~_find_continuing_terminals(transitions))
    return replace(transitions, terminals=np.zeros_like(transitions.terminals))


def _find_continuing_terminals(transitions: Transitions) -> Mask:
    is_continuing = np.zeros(len(transitions), bool)
    terminal_indices = np.flatnonzero((transitions.terminals & ~transitions.timeouts)[:-1])
    unflagged_indices = subsample_indices(np.flatnonzero(~transitions.is_flagged[:-1]), MEASURED_STEP_COUNT)
    if len(terminal_indices) < MIN_TERMINAL_COUNT or len(unflagged_indices) < MIN_UNFLAGGED_COUNT:
        return is_continuing
    sample = subsample_indices(terminal_indices, MEASURED_STEP_COUNT)
    observations = transitions.observations
    if compute_distance_ratio(observations[sample], observations[sample + 1]) > MAX_DISTANCE_RATIO:
        return is_continuing

    # In a dimension that is constant within episodes, any change indicates a reset.
    step_scale = compute_rms(transitions.compute_deltas(unflagged_indices), axis=0) + np.finfo(np.float32).tiny

    def compute_step_lengths(indices: Indices) -> Floats:
        return compute_rms(transitions.compute_deltas(indices) / step_scale)

    max_length = RESET_DISTANCE_FACTOR * np.quantile(compute_step_lengths(unflagged_indices), 0.99)
    is_continuing[terminal_indices] = compute_step_lengths(terminal_indices) <= max_length
    if transitions.discontinuities is not None:
        is_continuing &= ~transitions.discontinuities
    return is_continuing if is_continuing.sum() > len(terminal_indices) / 2 else np.zeros_like(is_continuing)
