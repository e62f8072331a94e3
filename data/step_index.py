"""Select the transitions that validation examines, and measure the size of a typical step."""

import numpy as np

from ..envs.tasks import has_continuous_data
from ..utils.provenance import Task
from .episodes import EpisodeBoundaries
from .statistics import compute_rms, find_largest, subsample_indices
from .transitions import Indices, Transitions

MEASURED_STEP_COUNT = 10_000
SAMPLED_STEP_COUNT = 500
LONGEST_STEP_COUNT = 100


class StepIndex:
    """The transitions whose next observation is the next row.

    Attributes:
        indices: All of them.
        measured_indices: A random subset for statistics.
        episode_starts: The first row of each episode. A continuous trajectory is split at the task's time limit.
        scale: The root mean square of each dimension's change in one step. Errors are divided by it.
    """

    def __init__(self, transitions: Transitions, boundaries: EpisodeBoundaries, task: Task) -> None:
        self.transitions, self.last_indices = transitions, boundaries.last_indices
        self.indices = np.delete(np.arange(len(transitions)), self.last_indices)
        self.episode_starts = boundaries.first_indices
        if has_continuous_data(task):
            self.episode_starts = np.union1d(self.episode_starts, np.arange(0, len(transitions), task.time_limit or 1))
        self.measured_indices = subsample_indices(self.indices, MEASURED_STEP_COUNT)
        scale = compute_rms(transitions.compute_deltas(self.measured_indices), axis=0)
        self.scale = np.where(scale > 0, scale, 1)

    def exclude_last_rows(self, indices: Indices) -> Indices:
        """Return the unique `indices` that are not the last row of an episode."""
        return np.setdiff1d(indices, self.last_indices)

    def find_longest_steps(self) -> Indices:
        """Return the indices of the `LONGEST_STEP_COUNT` steps with the largest scaled L1 length."""
        observations, lengths = self.transitions.observations, np.zeros(len(self.transitions), np.float32)
        weights, block_size = (1 / self.scale).astype(observations.dtype), MEASURED_STEP_COUNT
        for start in range(0, len(lengths) - 1, block_size):  # in blocks that fit the CPU cache
            distances = np.abs(np.diff(observations[start : start + block_size + 1], axis=0))
            lengths[start : start + len(distances)] = distances @ weights
        return self.indices[find_largest(lengths[self.indices], LONGEST_STEP_COUNT)]

    def sample_episodes(self, count: int, max_length: int) -> list[Indices]:
        """Return the first `max_length` steps of each of `count` random episodes."""
        starts, stops = self.episode_starts, np.append(self.episode_starts[1:], len(self.transitions))
        episodes = subsample_indices(np.flatnonzero(stops - starts > 1), count)
        return [self.exclude_last_rows(np.arange(starts[episode], stops[episode])[:max_length]) for episode in episodes]

    def count_episodes(self, indices: Indices) -> int:
        """Return the number of episodes that contain any of `indices`."""
        return len(np.unique(np.searchsorted(self.episode_starts, indices, "right")))
