"""The search for a rule's guidance scale: batched Bayesian optimization on a logarithmic grid.

The first round covers the grid coarsely. Each later round adds episodes to the points with the highest upper
confidence bound under a Gaussian process, which may lie between or beyond the points tried so far. All points run the
same seeds in the same order. The result maximizes the smoothed curve, which favors the middle of a plateau.

The constants were chosen on the synthetic score surfaces of tests/evaluate/test_scale_search.py.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ...guidance.config import SamplerConfig
from ..config import compute_tuning_budget
from ..statistics.estimates import Array
from .surrogate import find_outlier_floor, predict_means

ROUND_FRACTIONS = (1 / 3, 1 / 6, 1 / 6, 1 / 6, 1 / 6)  # of the budget
ROUND_COUNT = len(ROUND_FRACTIONS)
POINTS_PER_ROUND = 4  # after the first round
MIN_INITIAL_EPISODES = 2  # for each point of the first round, if options multiply the points

GRID_RATIO = math.sqrt(2)
INITIAL_SCALE_INDICES = (0, 2, -2, 4, -4, 6, -6)  # from 1/8 to 8 times the untuned scale, in steps of 2
NEIGHBOR_OFFSETS = (1, -1, 2, -2)
EXTENSION_OFFSETS = (2, 4)  # beyond the edge of the tried range
# The center of the grid if the untuned scale is 0. Value gradients are calibrated, so this suits most datasets.
FALLBACK_GUIDANCE_WEIGHT = 0.6

LENGTH_SCALE = 3.0  # of the Matérn 3/2 kernel, in grid steps
OPTION_CORRELATION = 0.6  # the kernel's factor for each option in which two points differ
EXPLORATION = 1.0  # standard deviations in the upper confidence bound
SMOOTHING_WEIGHTS = {-1: 0.15, 0: 0.7, 1: 0.15}  # by offset in grid steps
GOOD_RANGE_FRACTION = 0.1  # of the smoothed curve's range of scores


@dataclass(frozen=True)
class Trial:
    """Episodes to run with one sampler config."""

    sampler_config: SamplerConfig
    episodes: range  # indices into the tuning seeds


class _Point(NamedTuple):
    scale_index: int | None  # the exponent of GRID_RATIO; None for scale 0
    option_indices: tuple[int, ...]  # for each option, an index into its values

    def shift(self, offset: int) -> _Point:
        return self if self.scale_index is None else self._replace(scale_index=self.scale_index + offset)


class ScaleSearch:
    """For each of `ROUND_COUNT` rounds, call `propose_trials` and `record` each trial. Then call `select_best`.

    Args:
        initial_config: The untuned config, whose scale is the center of the grid.
        options: The values to try for each setting or parameter other than the scale.
        tuning_episodes: Determines the budget; see `compute_tuning_budget`.
        has_scale: False for a rule that has only `options`.
    """

    def __init__(
        self,
        initial_config: SamplerConfig,
        options: Mapping[str, Sequence[Any]],
        tuning_episodes: int | None,
        has_scale: bool = True,
    ) -> None:
        self.initial_config = initial_config
        self.options = {name: list(dict.fromkeys(values)) for name, values in options.items()}
        self.scores: dict[SamplerConfig, list[float]] = {}
        self._budget, self._has_scale = compute_tuning_budget(tuning_episodes), has_scale
        self._configs: dict[_Point, SamplerConfig] = {}
        self._violations: dict[SamplerConfig, list[float]] = {}
        self._leaders = {0: initial_config}  # by the number of episodes run
        self._center_weight = compute_middle_weight(initial_config) or FALLBACK_GUIDANCE_WEIGHT
        # The untuned value of an option is always tried, but only declared values are combined with other scales.
        self._values = {
            name: list(dict.fromkeys([*values, initial_config.get_value(name)])) for name, values in options.items()
        }
        self._initial_options = tuple(
            values.index(initial_config.get_value(name)) for name, values in self._values.items()
        )

    def propose_trials(self, round_index: int) -> list[Trial]:
        """Return the trials of a round. Every earlier trial must have been recorded."""
        episode_count = round(self._budget * ROUND_FRACTIONS[round_index])
        if round_index == 0:
            points = self._list_initial_points(episode_count)
        else:
            self._leaders[self._count_episodes()] = self.select_best()
            points = self._select_next_points()
        trials = []
        quotient, remainder = divmod(episode_count, len(points))
        for index, point in enumerate(points):
            config = self._configs.setdefault(point, self._build_config(point))
            start = len(self.scores.setdefault(config, []))
            trials.append(Trial(config, range(start, start + quotient + (index < remainder))))
        return trials

    def record(self, trial: Trial, scores: Sequence[float], violations: Sequence[float] | None = None) -> None:
        """Record a trial's `scores` (-inf for a diverged episode), and by how much each episode exceeded a limit."""
        self.scores[trial.sampler_config] += scores
        self._violations.setdefault(trial.sampler_config, []).extend(violations or [0.0] * len(scores))

    def select_best(self) -> SamplerConfig:
        """Return the tried config with the best smoothed score, among those that are stable and within the limit."""
        return self._configs[self._rank_tried_points()[0]]

    def satisfies_limit(self, config: SamplerConfig) -> bool:
        return fmean(self._violations[config]) <= 0

    def compute_smoothed_scores(self) -> dict[SamplerConfig, float]:
        """Return the smoothed score of each tried config."""
        points = list(self._configs)
        shifted = [point.shift(offset) for offset in SMOOTHING_WEIGHTS for point in points]
        means, _ = self._predict_scores(shifted)
        smoothed = np.array([*SMOOTHING_WEIGHTS.values()]) @ means.reshape(len(SMOOTHING_WEIGHTS), -1)
        return dict(zip(self._configs.values(), smoothed.tolist(), strict=True))

    def find_good_scale_range(self) -> tuple[float, float] | None:
        """Return the lowest and highest scale around the best one whose predicted score is close to its score.

        The tolerance is `GOOD_RANGE_FRACTION` of the difference between the best and the worst predicted score.
        Returns None if the rule has no scale, or if the best scale is 0.
        """
        best = self._rank_tried_points()[0]
        if best.scale_index is None or not self._has_scale:
            return None
        lowest, highest = self._get_scale_index_range()
        line = [best._replace(scale_index=index) for index in range(lowest, highest + 1)]
        means, _ = self._predict_scores(line)
        first = last = line.index(best)
        is_good = means >= means[first] - GOOD_RANGE_FRACTION * np.ptp(means)
        is_good &= [not self._is_unstable(point) for point in line]
        while first > 0 and is_good[first - 1]:
            first -= 1
        while last < len(line) - 1 and is_good[last + 1]:
            last += 1
        return self._build_config(line[first]).scale, self._build_config(line[last]).scale

    def is_best_at_edge(self) -> bool:
        """Return whether the best scale is the lowest or the highest positive scale that was tried."""
        return self._has_scale and self._rank_tried_points()[0].scale_index in self._get_scale_index_range()

    def get_progress(self) -> list[tuple[int, float]]:
        """Return, for the start and each round, the episodes run so far and the final mean score of the leader."""
        leaders = self._leaders | {self._count_episodes(): self.select_best()}
        return [(count, fmean(self.scores[config])) for count, config in leaders.items() if config in self.scores]

    def _list_initial_points(self, episode_count: int) -> list[_Point]:
        """Return the untuned point, scale 0, and a coarse grid over which the values of each option take turns."""
        scale_indices = INITIAL_SCALE_INDICES if self._has_scale else (0,)
        shuffler = random.Random(0)  # otherwise two options with equally many values would always vary together
        option_sequences = [
            chain.from_iterable(shuffler.sample(range(count), count) for count in cycle([len(values)]))
            for values in self.options.values()
        ]
        points = [_Point(0, self._initial_options), _Point(None if self._has_scale else 0, self._initial_options)]
        points += [
            _Point(scale_index, tuple(map(next, option_sequences)))
            for scale_index in islice(cycle(scale_indices[1:] + scale_indices[:1]), episode_count)
        ]
        return list(dict.fromkeys(points))[: max(episode_count // MIN_INITIAL_EPISODES, 1 + len(scale_indices))]

    def _select_next_points(self) -> list[_Point]:
        ranked = self._rank_tried_points()
        neighbors = (neighbor for point in ranked[:POINTS_PER_ROUND] for neighbor in self._iterate_neighbors(point))
        lower, upper = self._list_extensions(ranked[0])
        candidates = list(dict.fromkeys([*ranked, *neighbors, *lower, *upper]))
        means, stds = self._predict_scores(candidates)
        violations, _ = self._predict(self._violations, candidates)
        losses = {
            point: (self._is_unstable(point), max(violation, 0.0), -bound)
            for point, violation, bound in zip(candidates, violations, means + EXPLORATION * stds, strict=True)
        }
        required = [ranked[0]]
        if self.is_best_at_edge() or ranked[0].scale_index is None:
            required += upper if ranked[0].scale_index == self._get_scale_index_range()[1] else lower[:1]
        return list(dict.fromkeys([*required, *sorted(candidates, key=losses.__getitem__)]))[:POINTS_PER_ROUND]

    def _list_extensions(self, leader: _Point) -> tuple[list[_Point], list[_Point]]:
        """Return points with the options of `leader` below the tried range of scales, and points above it."""
        lowest, highest = self._get_scale_index_range()
        offsets = EXTENSION_OFFSETS if self._has_scale else ()
        return (
            [leader._replace(scale_index=lowest - offset) for offset in offsets],
            [leader._replace(scale_index=highest + offset) for offset in offsets],
        )

    def _iterate_neighbors(self, point: _Point) -> Iterator[_Point]:
        if point.scale_index is None:
            return
        if self._has_scale:
            yield from map(point.shift, NEIGHBOR_OFFSETS)
        indices = point.option_indices
        for axis, values in enumerate(self.options.values()):
            for index in range(len(values)):
                yield point._replace(option_indices=(*indices[:axis], index, *indices[axis + 1 :]))

    def _rank_tried_points(self) -> list[_Point]:
        """Sort by stability, then by the violation of the limit, and then by smoothed score. Ties keep their order."""
        smoothed_scores, floor = self.compute_smoothed_scores(), find_outlier_floor(list(self.scores.values()))

        def compute_loss(point: _Point) -> tuple[bool, bool, float, float]:
            config = self._configs[point]
            mean = fmean(self.scores[config])
            score = mean if -math.inf < mean < floor else smoothed_scores[config]  # clipping hides a rare outlier
            violation = max(fmean(self._violations[config]), 0.0)
            return -math.inf in self.scores[config], self._is_unstable(point), violation, -score

        return sorted(self._configs, key=compute_loss)

    def _is_unstable(self, point: _Point) -> bool:
        """Return whether a scale at most one grid step above `point` diverged. It might diverge on a rarer state."""
        return any(
            other.option_indices == point.option_indices
            and (other == point or (None not in (other[0], point[0]) and other.shift(-1) <= point))
            for other, config in self._configs.items()
            if -math.inf in self.scores[config]
        )

    def _predict_scores(self, points: Sequence[_Point]) -> tuple[Array, Array]:
        floor = find_outlier_floor(list(self.scores.values()))
        clipped = {config: [max(score, floor) for score in scores] for config, scores in self.scores.items()}
        return self._predict(clipped, points)

    def _predict(
        self, observations: Mapping[SamplerConfig, list[float]], points: Sequence[_Point]
    ) -> tuple[Array, Array]:
        """Return the posterior mean and standard deviation at `points` of a quantity that each episode measured."""
        tried = list(self._configs)
        every_point = [*tried, *points]
        is_zero = np.array([point.scale_index is None for point in every_point])
        scale_indices = np.array([point.scale_index or 0 for point in every_point])
        option_indices = np.array([point.option_indices for point in every_point])
        count = len(tried)
        distances = math.sqrt(3) * np.abs(scale_indices[:, None] - scale_indices[:count]) / LENGTH_SCALE
        correlations = (1 + distances) * np.exp(-distances) * (is_zero[:, None] == is_zero[:count])
        correlations *= OPTION_CORRELATION ** (option_indices[:, None] != option_indices[:count]).sum(axis=2)
        samples = [observations[config] for config in self._configs.values()]
        return predict_means(samples, correlations[:count], correlations[count:])

    def _build_config(self, point: _Point) -> SamplerConfig:
        indexed_values = zip(self._values.items(), point.option_indices, strict=True)
        config = self.initial_config.replace(**{name: values[index] for (name, values), index in indexed_values})
        if point.scale_index is None:
            return config.replace(scale=0)
        if not self._has_scale or (point == (0, self._initial_options) and config.scale):
            return config
        weight = self._center_weight * GRID_RATIO**point.scale_index
        return config.replace(scale=float(f"{weight / compute_middle_weight(config.replace(scale=1)):.3g}"))

    def _get_scale_index_range(self) -> tuple[int, int]:
        indices = [point.scale_index for point in self._configs if point.scale_index is not None]
        return min(indices), max(indices)

    def _count_episodes(self) -> int:
        return sum(map(len, self.scores.values()))


def compute_middle_weight(config: SamplerConfig) -> float:
    """Return the guidance weight η at the middle sampling step, which is comparable across guidance schedules."""
    return config.get_guidance_weights()[config.steps // 2]
