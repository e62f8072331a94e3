"""Find where episodes end, and whether each end is a termination or a truncation."""

from dataclasses import dataclass, replace

import numpy as np

from ..envs.locomotion_specs import LOCOMOTION_SPECS, LocomotionSpec
from ..envs.tasks import get_family
from ..utils.provenance import Task
from .simulator import Simulator
from .statistics import subsample_indices
from .transitions import Floats, Indices, Mask, Transitions

# This many ends of each kind are replayed. If more than MAX_WRONG_FRACTION are flagged wrongly, all of that kind are.
SAMPLED_END_COUNT = 20
MAX_WRONG_FRACTION = 0.25


@dataclass(frozen=True)
class EpisodeBoundaries:
    """One element for each episode. An episode that is neither terminated nor truncated is unfinished."""

    last_indices: Indices
    terminated: Mask
    truncated: Mask

    @property
    def lengths(self) -> Indices:
        return np.diff(self.last_indices, prepend=-1)

    @property
    def first_indices(self) -> Indices:
        return np.append(0, self.last_indices[:-1] + 1)


def find_boundaries(transitions: Transitions, task: Task) -> EpisodeBoundaries:
    """Return the boundaries that the flags, the discontinuities and the task's time limit imply."""
    locomotion_spec = LOCOMOTION_SPECS.get(task.name)
    time_limit = task.time_limit if get_family(task).data_layout == "episodic" else None
    is_last = transitions.is_last
    if transitions.discontinuities is None and locomotion_spec is not None:
        is_last[_find_locomotion_resets(transitions.observations, locomotion_spec)] = True
    is_last[-1] = True
    if time_limit and not transitions.timeouts.any():
        stops = np.flatnonzero(is_last) + 1
        starts = np.append(0, stops[:-1])
        exceeds_limit = stops - starts > time_limit
        for start, stop in zip(starts[exceeds_limit], stops[exceeds_limit], strict=True):
            is_last[start + time_limit - 1 : stop : time_limit] = True

    last_indices = np.flatnonzero(is_last)
    lengths = np.diff(last_indices, prepend=-1)
    terminated, has_timeout = transitions.terminals[last_indices], transitions.timeouts[last_indices]
    if terminated.any() and (terminated == has_timeout).all():
        # Both keys only mark the end, so the length must give its kind. Terminated episodes seldom tie for longest.
        has_timeout = has_timeout & (lengths == lengths.max()) & ((lengths == lengths.max()).sum() > 1)
    is_out_of_time = has_timeout | (lengths == time_limit)
    # Some tools store "done" as the terminal flag. Real terminations do not all occur on the last step.
    never_terminates = locomotion_spec is not None and not locomotion_spec.healthy_reward
    if never_terminates or (is_out_of_time.sum() > 1 and terminated[is_out_of_time].all()):
        terminated &= ~is_out_of_time
    return EpisodeBoundaries(last_indices, terminated, is_out_of_time & ~terminated)


def resolve_boundaries(boundaries: EpisodeBoundaries, simulator: Simulator) -> EpisodeBoundaries:
    """Replace the flags with the simulator's result, for each kind of end whose flags it contradicts."""
    terminated = boundaries.terminated.copy()
    is_longest = boundaries.lengths == boundaries.lengths.max()
    kinds = np.column_stack([boundaries.terminated, boundaries.truncated, is_longest]) @ (4, 2, 1)
    for kind in np.unique(kinds):
        episodes = np.flatnonzero(kinds == kind)
        sample = subsample_indices(episodes, SAMPLED_END_COUNT)
        steps = simulator.replay_steps(boundaries.last_indices[sample])
        is_wrong = steps.terminated != boundaries.terminated[sample]
        # A step from a clipped observation may just miss a termination, so those count only as a majority.
        is_majority_wrong = is_wrong.sum() > 1 and is_wrong.mean() > 2 * MAX_WRONG_FRACTION
        if is_majority_wrong or (is_wrong & ~steps.is_clipped).mean() > MAX_WRONG_FRACTION:
            terminated[episodes] = simulator.replay_steps(boundaries.last_indices[episodes]).terminated
    return replace(
        boundaries, terminated=terminated, truncated=(boundaries.truncated | boundaries.terminated) & ~terminated
    )


def infer_time_limit(boundaries: EpisodeBoundaries) -> int | None:
    """Return the length at which the episodes were truncated, or None unless it is the same for all."""
    lengths = boundaries.lengths[:-1][~boundaries.terminated[:-1]]  # the file may end anywhere in the last episode
    is_uniform = boundaries.truncated.sum() > 1 and len(lengths) and (lengths == boundaries.lengths.max()).all()
    return int(lengths[0]) if is_uniform else None


def _find_locomotion_resets(observations: Floats, spec: LocomotionSpec) -> Indices:
    """Find the rows after which a moving body is suddenly at rest in its initial pose."""
    position_dim = spec.observation_dim // 2
    max_initial_speed = 5 * (spec.reset_velocity_std or spec.reset_noise)  # five standard deviations
    indices = np.flatnonzero(np.abs(observations[1:, position_dim]) <= max_initial_speed)
    before, after = np.abs(observations[indices]), np.abs(observations[indices + 1])
    has_initial_pose = after[:, 1:position_dim].max(axis=1) <= 1.001 * spec.reset_noise  # allows for rounding
    was_moving = before[:, position_dim:].max(axis=1) > 3 * max_initial_speed
    is_at_rest = after[:, position_dim:].max(axis=1) <= max_initial_speed
    return indices[has_initial_pose & was_moving & is_at_rest]
