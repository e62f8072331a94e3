import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from diffplan.evaluate.statistics.estimates import (
    compute_interquartile_mean,
    compute_performance_profile,
    compute_stratified_mean,
    compute_units,
    estimate_by_bootstrap,
    estimate_mean,
    estimate_probability_of_improvement,
)
from diffplan.evaluate.statistics.hypothesis_tests import run_paired_test, run_paired_tests


def test_estimate_mean_matches_scipy():
    generator = np.random.default_rng(0)
    first, second = generator.normal(3, 1, 12), generator.normal(1, 4, 5)
    assert estimate_mean([first]).bounds == pytest.approx(stats.ttest_1samp(first, 0).confidence_interval())
    welch = stats.ttest_ind(first / 2, -second / 2, equal_var=False).confidence_interval()
    assert estimate_mean([first, second]).bounds == pytest.approx(welch)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 5), st.integers(1, 30), st.integers(0, 100))
def test_interquartile_mean_matches_scipy_trim_mean(stratum_count, unit_count, seed):
    scores = np.random.default_rng(seed).exponential(size=(stratum_count, 2, unit_count))
    expected = stats.trim_mean(np.concatenate(scores, axis=-1), 0.25, axis=-1)
    assert compute_interquartile_mean(*scores) == pytest.approx(expected)


def test_interquartile_mean_weights_strata_equally():
    first, second = np.random.default_rng(0).exponential(size=(2, 10))
    expected = stats.trim_mean(np.append(first, second), 0.25)
    assert compute_interquartile_mean(np.repeat(first, 7), second) == pytest.approx(expected)


def test_bootstrap_resamples_within_strata():
    assert estimate_by_bootstrap([np.zeros(5), np.full(5, 100.0)], compute_stratified_mean).bounds == (50, 50)
    scores = np.random.default_rng(0).normal(size=400)
    expected = estimate_mean([scores]).bounds
    assert estimate_by_bootstrap([scores], compute_stratified_mean).bounds == pytest.approx(expected, abs=0.01)


def test_interval_over_training_seeds_ignores_duplicated_episodes():
    scores = np.random.default_rng(0).normal(size=(3, 20))
    original, duplicated = (estimate_mean([compute_units(np.tile(scores, copies))]) for copies in (1, 50))
    assert duplicated.bounds == pytest.approx(original.bounds)


def test_improvement_and_profile_match_closed_form():
    assert estimate_probability_of_improvement([np.array([1.0, 2, 0, -1]), np.array([3.0, 3])]).value == 0.8125
    profile = compute_performance_profile([np.array([1.0, 2, 3, 4]), np.array([4.0])], np.array([0, 2, 4]))
    assert profile.tolist() == [1, 0.75, 0]


@pytest.mark.parametrize(("task_count", "unit_count", "pair_count"), [(1, 50, 1), (1, 3, 3), (3, 3, 3), (2, 20, 4)])
def test_false_positive_rate_is_within_five_percent(task_count, unit_count, pair_count):
    """All methods are equal, and 20% of episodes terminate early. The first method is tested against the others."""
    generator, trial_count = np.random.default_rng(0), 600
    shape = (trial_count, 1 + pair_count, task_count, unit_count, 30 if unit_count == 3 else 1)
    terminated = generator.random(shape) < 0.2
    scores = np.where(terminated, generator.uniform(10, 90, shape), generator.normal(100, 2, shape)).mean(-1)
    false_positive_count = sum(
        any(result.outcome in ("better", "worse") for result in run_paired_tests(study[0] - study[1:], 1e-9))
        for study in scores
    )
    assert 0.01 < false_positive_count / trial_count < 0.05 + 2 * math.sqrt(0.05 * 0.95 / trial_count)


def test_holm_correction_matches_closed_testing():
    """Holm's method rejects a hypothesis exactly when Bonferroni's rejects every subset that contains it."""
    generator, extra_rejection_count = np.random.default_rng(0), 0
    subsets = [list(subset) for size in range(1, 5) for subset in itertools.combinations(range(4), size)]
    for differences in generator.normal(generator.uniform(-1.3, 1.3, (100, 4, 1)), 1, (100, 4, 12)):
        p_values = stats.ttest_1samp(differences, 0, axis=1).pvalue
        for index, result in enumerate(run_paired_tests(differences[:, None], 0)):
            is_rejected = all(p_values[subset].min() < 0.05 / len(subset) for subset in subsets if index in subset)
            assert (result.outcome != "inconclusive") == is_rejected
            assert (result.corrected_difference.low < 0 < result.corrected_difference.high) != is_rejected
            assert result.p_value == pytest.approx(p_values[index])
            expected = stats.ttest_1samp(differences[index], 0).confidence_interval(result.confidence)
            assert result.corrected_difference.bounds == pytest.approx(expected)
            extra_rejection_count += is_rejected and p_values[index] > 0.05 / 4
    assert extra_rejection_count > 5


@pytest.mark.parametrize(
    ("mean", "std", "outcome"),
    [(3, 1, "better"), (-3, 1, "worse"), (0, 1, "equivalent"), (0, 0, "equivalent"), (1, 9, "inconclusive")],
)
def test_paired_test_returns_expected_outcome(mean, std, outcome):
    assert run_paired_test([mean + std * np.tile([-1.0, 1], 25)], 1).outcome == outcome


def test_required_unit_count_reaches_stated_power():
    unit_count = run_paired_test([2 + 9 * np.tile([-1.0, 1], 15)], 1).required_unit_count
    samples = np.random.default_rng(0).normal(2, 9, (400, unit_count))
    assert 0.72 < np.mean([run_paired_test([sample], 1).outcome == "better" for sample in samples]) < 0.92


def test_required_unit_count_is_none_for_zero_difference_and_margin():
    assert run_paired_test([np.tile([-1.0, 1], 5)], 0).required_unit_count is None
