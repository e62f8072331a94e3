import math
import random
from statistics import fmean

import numpy as np
import pytest
from score_surfaces import INITIAL_CONFIG, SURFACE_KINDS, ScoreSurface, get_log_scale, run_search

from diffplan.evaluate.config import compute_tuning_budget
from diffplan.evaluate.tuning.search import compute_middle_weight
from diffplan.evaluate.tuning.surrogate import find_outlier_floor, predict_means
from diffplan.guidance.schedules import GUIDANCE_SCHEDULES

TARGETS = (0.25, 0.5, 1.0, 2.0, 4.0)
HALF_GRID_STEP = math.log(2) / 4 + 0.01


def compute_mean_regret(kind, surface_count, targets=(0.0,)):
    options, initial_config = {"target": targets}, INITIAL_CONFIG.replace(target=targets[len(targets) // 2])
    surfaces = [ScoreSurface(kind, seed, targets) for seed in range(surface_count)]
    return fmean(s.compute_regret(run_search(s.sample_score, options, initial_config).select_best()) for s in surfaces)


@pytest.mark.parametrize("kind", SURFACE_KINDS)
def test_search_regret_is_below_three_points(kind):
    assert compute_mean_regret(kind, 30) < 3


def test_search_regret_is_below_three_points_with_second_setting():
    assert fmean(compute_mean_regret(kind, 10, TARGETS) for kind in SURFACE_KINDS) < 3


@pytest.mark.parametrize("episodes", [1, 3, 8, 20])
@pytest.mark.parametrize(
    ("options", "has_scale"),
    [({}, True), ({"target": TARGETS, "blend": (0.0, 1.0)}, True), ({"blend": (1.0, 20.0)}, False), ({}, False)],
)
def test_search_spends_exact_budget(episodes, options, has_scale):
    generator = random.Random(episodes)
    search = run_search(lambda config, seed: generator.random(), options, episodes=episodes, has_scale=has_scale)
    assert sum(map(len, search.scores.values())) == compute_tuning_budget(episodes) == 24 * episodes
    assert INITIAL_CONFIG in search.scores
    scales = {config.scale for config in search.scores}
    assert 0 in scales if has_scale else scales == {INITIAL_CONFIG.scale}


def test_search_varies_scale_alone_on_common_seeds():
    search = run_search(lambda config, seed: seed)
    assert {config.replace(scale=INITIAL_CONFIG.scale) for config in search.scores} == {INITIAL_CONFIG}
    assert all(scores == list(range(len(scores))) for scores in search.scores.values())
    assert search.select_best() == INITIAL_CONFIG
    assert not search.is_best_at_edge()


@pytest.mark.parametrize("peak", [-4.0, -1.5, 0.3, 2.0, 4.5])
def test_search_finds_peak_beyond_initial_range(peak):
    search = run_search(lambda config, seed: -abs(get_log_scale(config) - peak))
    assert get_log_scale(search.select_best()) == pytest.approx(peak, abs=HALF_GRID_STEP)
    assert not search.is_best_at_edge()


def test_search_finds_plateau_when_initial_range_is_past_drop():
    search = run_search(lambda config, seed: 10 if (x := get_log_scale(config)) > -2.5 else 100 if x > -4 else 50)
    assert -4 < get_log_scale(search.select_best()) <= -2.5


def test_search_reports_edge_after_extending_range():
    search = run_search(lambda config, seed: get_log_scale(config))
    assert search.select_best().scale > 1000 * INITIAL_CONFIG.scale
    assert search.is_best_at_edge()


def test_search_prefers_middle_of_plateau_and_reports_its_width():
    """The plateau spans a factor of 4, and its upper edge scores slightly higher than its middle."""
    search = run_search(lambda config, seed: 100 + x if -0.01 < (x := get_log_scale(config)) < 1.39 else 20)
    assert 0.2 < get_log_scale(search.select_best()) < 1.2
    assert search.find_good_scale_range() == pytest.approx((0.6, 2.4))


def test_search_is_not_misled_by_seed_difficulty():
    search = run_search(lambda config, seed: 50 * (seed > 8) - abs(get_log_scale(config) - 0.35))
    assert get_log_scale(search.select_best()) == pytest.approx(0.35, abs=HALF_GRID_STEP)


def test_search_optimizes_declared_parameter_blend_and_shape():
    def compute_score(config, seed):
        log_weight = math.log(compute_middle_weight(config) / 0.6) if config.scale else -9
        return 5 * config.get_value("momentum") + config.blend / 5 + 4 * (config.shape == "state") - abs(log_weight)

    options = {"shape": tuple(GUIDANCE_SCHEDULES), "momentum": (0.0, 0.5, 0.9), "blend": (0.0, 1.0, 20.0)}
    best = run_search(compute_score, options, INITIAL_CONFIG.replace(parameters={"momentum": 0.5})).select_best()
    assert (best.parameters, best.blend, best.shape) == ({"momentum": 0.9}, 20, "state")


def test_search_selects_scale_zero_when_guidance_hurts():
    search = run_search(lambda config, seed: -math.inf if get_log_scale(config) > 0.5 else -10.0 * bool(config.scale))
    assert search.select_best().scale == 0
    assert search.find_good_scale_range() is None


def test_search_keeps_distance_from_diverged_scale():
    search = run_search(lambda config, seed: -math.inf if (x := get_log_scale(config)) > 0.9 else x)
    nearest = min(get_log_scale(config) for config, scores in search.scores.items() if -math.inf in scores)
    assert 0 < get_log_scale(search.select_best()) < nearest - 0.5


OUTLIER_COSTS = {
    "cliff": lambda excess, seed: 1e6,
    "exponential": lambda excess, seed: math.expm1(min(8 * excess, 50)),
    "rare": lambda excess, seed: 1e6 * (seed % 4 == 1),
}


@pytest.mark.parametrize("kind", OUTLIER_COSTS)
def test_search_finds_peak_despite_outliers_at_large_scales(kind):
    def compute_regret(peak):
        generator = random.Random(0)

        def compute_cost(config, seed, noise=0.3):
            distance = max(get_log_scale(config) - peak, -3)
            outlier_cost = OUTLIER_COSTS[kind](distance - 1, seed) if distance > 1 else 0
            return 10 + 2 * distance**2 + generator.gauss(0, noise) + outlier_cost

        return compute_cost(run_search(lambda config, seed: -compute_cost(config, seed)).select_best(), 1, 0) - 10

    assert max(map(compute_regret, (-3.0, -1.7, -0.5, 0.3, 1.0))) < 0.5


def test_outlier_floor_is_absent_for_bounded_scores():
    assert find_outlier_floor([[100, 100.1], [99.9, 100], [100, 3], [2, -math.inf]]) == -math.inf


def test_search_satisfies_limit_before_score():
    search = run_search(lambda c, seed: get_log_scale(c), compute_violation=lambda c: get_log_scale(c) - 0.5)
    assert 0.2 < get_log_scale(search.select_best()) <= 0.5
    assert search.satisfies_limit(search.select_best())


def test_search_progress_runs_from_untuned_to_best():
    progress = run_search(lambda config, seed: -abs(get_log_scale(config) - 1)).get_progress()
    assert [episode_count for episode_count, _ in progress] == [0, 64, 96, 128, 160, 192]
    assert progress[0][1] == pytest.approx(-1, abs=0.01)
    assert progress[-1][1] > -0.1


def test_predict_means_recovers_differences_with_unequal_episode_counts():
    generator = np.random.default_rng(0)
    seed_effects, means = generator.normal(0, 50, 400), [0, 3, 6]
    samples = [
        mean + seed_effects[:n] + generator.normal(0, 1, n) for mean, n in zip(means, (400, 30, 100), strict=True)
    ]
    predicted, _ = predict_means(samples, np.eye(3), np.eye(3))
    assert predicted - predicted[0] == pytest.approx(means, abs=0.5)
