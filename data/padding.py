"""Remove rows that other tools store between episodes and that are not transitions of the task."""

import numpy as np

from .transitions import Indices, Mask, Transitions

# A reset moves the observation at least this many times as far as the preceding step.
RESET_DISTANCE_FACTOR = 3
# If zeros are rarer than this elsewhere, a zero after every episode is not a coincidence.
RARE_FRACTION = 0.01


def remove_padding(transitions: Transitions) -> tuple[Transitions, list[str]]:
    """Return the real transitions, and a note for each kind of row that was removed."""
    detectors = {
        "zeros that pad an episode or the file": _find_zero_padding,
        "the step in which a vector environment resets": _find_autoreset_steps,
        "an episode's final observation, with no action": _find_final_observations,
    }
    notes = []
    for description, find_rows in detectors.items():
        is_padding = find_rows(transitions)
        if is_padding.any() and not is_padding.all():
            transitions = transitions.remove_rows(is_padding, move_flags=find_rows is _find_final_observations)
            notes.append(f"Removed {is_padding.sum():,} padding rows: {description}.")
    return transitions, notes


def _find_zero_padding(transitions: Transitions) -> Mask:
    is_zero: Mask = transitions.rewards == 0
    for values in (transitions.actions, transitions.observations):
        is_zero[is_zero] = ~values[is_zero].any(axis=1)
    # An episode may start at rest at the origin, so padding is a longer run of zeros, or a run at the file's end.
    starts, stops = np.flatnonzero(np.diff(is_zero, prepend=False, append=False)).reshape(-1, 2).T
    follows_episode = transitions.is_flagged[starts - 1] & (starts > 0)
    is_padding_run = (stops == len(is_zero)) | (follows_episode & (stops - starts > 1))
    is_zero[is_zero] = np.repeat(is_padding_run, stops - starts)
    return is_zero


def _find_autoreset_steps(transitions: Transitions) -> Mask:
    """Find the steps after each end in which a Gymnasium vector environment ignores the action and returns 0."""
    rewards, discontinuities = transitions.rewards, transitions.discontinuities
    is_candidate = np.append(False, transitions.is_flagged[:-1])
    indices = np.flatnonzero(is_candidate[:-1])
    if not len(indices) or rewards[is_candidate].any() or transitions.is_flagged[is_candidate].any():
        return np.zeros_like(is_candidate)

    def compute_median_distance(first_indices: Indices) -> float:
        return float(np.median(np.linalg.norm(transitions.compute_deltas(first_indices), axis=1)))

    are_zeros_rare = rewards[0] != 0 and (rewards[~is_candidate] == 0).mean() < RARE_FRACTION
    continues_episode = discontinuities is None or not discontinuities[indices - 1].any()
    precedes_jump = compute_median_distance(indices) > RESET_DISTANCE_FACTOR * compute_median_distance(indices - 1)
    return is_candidate if continues_episode and (are_zeros_rare or precedes_jump) else np.zeros_like(is_candidate)


def _find_final_observations(transitions: Transitions) -> Mask:
    """Find the rows in which RLDS stores each final observation, along with the episode's flag."""
    is_flagged = transitions.is_flagged
    if transitions.rewards[is_flagged].any() or transitions.actions[is_flagged].any():
        return np.zeros_like(is_flagged)
    other_actions = transitions.actions[~is_flagged]
    zero_action_count = len(other_actions) - np.count_nonzero(other_actions.any(axis=1))
    return is_flagged if zero_action_count < RARE_FRACTION * len(other_actions) else np.zeros_like(is_flagged)
