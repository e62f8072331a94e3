"""Synthetic score surfaces whose expected values are known, for the tests of the scale search."""

import math
import random

import numpy as np

from diffplan.evaluate.tuning.search import ROUND_COUNT, ScaleSearch
from diffplan.guidance.config import SamplerConfig

INITIAL_CONFIG = SamplerConfig(steps=4, scale=0.6)
SURFACE_KINDS = ("plateau", "weak", "smooth", "rugged", "maze")


def run_search(compute_score, options=None, initial_config=INITIAL_CONFIG, episodes=8, compute_violation=None, **flags):
    search = ScaleSearch(initial_config, options or {}, episodes, **flags)
    for round_index in range(ROUND_COUNT):
        for trial in search.propose_trials(round_index):
            config = trial.sampler_config
            violations = compute_violation and [compute_violation(config)] * len(trial.episodes)
            search.record(trial, [compute_score(config, seed) for seed in trial.episodes], violations)
    return search


def get_log_scale(config):
    return math.log(config.scale / INITIAL_CONFIG.scale) if config.scale else -20


def compute_sigmoid(z):
    return (1 + math.tanh(z / 2)) / 2


class ScoreSurface:
    """The score rises over a decade of scale, is nearly level over a factor of 2 to 4, and then drops steeply.

    An episode either runs to its time limit or terminates at a uniform time. The kinds are: plateau (the best scale
    almost never terminates), weak (it terminates in 30% to 70% of episodes), smooth (no terminations before the drop),
    rugged (local minima), and maze (seeds differ widely). Each value of `target` shifts and lowers the curve.
    """

    def __init__(self, kind, seed, targets=(0.0,)):
        self.kind, self.generator = kind, random.Random(seed)
        gauss, uniform = self.generator.gauss, self.generator.uniform
        center = gauss(0.4, 1.0)
        self.half_width = math.log(uniform(2, 4)) / 2
        self.centers = {target: center + gauss(0, 0.3) for target in targets}
        self.heights = {target: 1 - abs(gauss(0, 0.15)) * (len(targets) > 1) for target in targets}
        self.min_termination_rate = uniform(0.3, 0.7) if kind == "weak" else uniform(0, 0.15)
        self.phase = uniform(0, math.tau)
        self.seed_effects = [gauss(0, 30 if kind == "maze" else 0) for _ in range(1000)]

    def compute_parameters(self, target, log_scale):
        """Return the score of a complete episode, the probability of termination, and the noise."""
        offset = log_scale - self.centers[target]
        knots = [-self.half_width - math.log(10), -self.half_width, self.half_width]
        rise = self.heights[target] * float(np.interp(offset, knots, [0, 0.9, 1]))
        stability = compute_sigmoid(-8 * (offset - self.half_width - 0.35))
        if self.kind == "smooth":
            return 41 + 19 * rise, 1 - stability, 1
        if self.kind == "maze":
            return 120 + 40 * rise, 1 - stability, 8
        dip = max(0, math.sin(3 * offset + self.phase)) ** 2 / 3 if self.kind == "rugged" else 0
        survival_rate = rise * stability * (1 - self.min_termination_rate) * (1 - dip)
        return (90 + 10 * rise) * (0.3 + 0.7 * stability), 1 - survival_rate, 2

    def compute_expected_score(self, target, log_scale):
        score, termination_rate, _ = self.compute_parameters(target, log_scale)
        return score * (1 - termination_rate / 2)

    def sample_score(self, config, seed):
        score, termination_rate, noise = self.compute_parameters(config.target, get_log_scale(config))
        fraction = self.generator.random() if self.generator.random() < termination_rate else 1
        return score * fraction + self.generator.gauss(0, noise) + self.seed_effects[seed]

    def compute_regret(self, config):
        """Return the expected score that `config` loses against the best point of a dense grid."""
        best = max(self.compute_expected_score(target, x / 20) for target in self.centers for x in range(-140, 140))
        return best - self.compute_expected_score(config.target, get_log_scale(config))
