"""Identify the likely cause of a mismatch between stored transitions and their task."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

from .statistics import compute_distance_ratio, subsample_indices
from .step_index import MEASURED_STEP_COUNT, SAMPLED_STEP_COUNT, StepIndex
from .transitions import Floats, Indices, Transitions

# Errors are in units of a typical step. On D4RL's locomotion data, other masses, gravity, friction or motors leave the
# upper quartile below 0.2. Shuffled, subsampled or standardized rows, and shifted actions, raise it above 0.5.
MAX_DYNAMICS_ERROR = 0.35
# Another interpretation of the data is the correct one if it divides the error by this factor.
MIN_IMPROVEMENT_FACTOR = 3
MIN_JUMP_ERROR = 0.4
OUTLIER_FACTOR = 6  # relative to the upper quartile
MIN_SHUFFLED_DISTANCE_RATIO = 0.85
MAX_INTERLEAVED_ENVS = 64
STANDARDIZED_TOLERANCE = 0.02  # on a mean of 0 and a standard deviation of 1

NOT_CONSECUTIVE = "the rows are not consecutive: they appear to be shuffled, or interleaved from parallel environments"
STANDARDIZED = "the observations appear to be standardized; store them in the environment's units"
JUMP_CAUSES = "likely causes are resets that no flag marks (check --time-limit), padding rows, or corruption"
OTHER_CAUSES = "they may be in other units or another order, subsampled, or from another task or other --env-arguments"


def diagnose_actions(
    transitions: Transitions, indices: Indices, space: Box, error: float, compute_error: Callable[[Floats], float]
) -> str | None:
    """Return the cause if another interpretation of the actions explains the steps much better.

    Args:
        transitions: The stored data.
        indices: The steps to examine.
        space: The task's action space.
        error: The error with the actions as they are stored.
        compute_error: Maps actions of shape (len(indices), action_dim) to the error with those actions.
    """
    actions, low, high = transitions.actions, space.low.ravel(), space.high.ravel()
    hypotheses: dict[str, NDArray[Any]] = {
        "each action appears to be stored one row late": actions[indices + 1],
        "each action appears to be stored one row early": actions[indices - 1],
    }
    if space.is_bounded():
        center, radius = (low + high) / 2, (high - low) / 2
        hypotheses |= {
            "the actions appear to be scaled to -1..1; store them in the environment's units": (
                center + radius * actions[indices]
            ),
            "the actions appear to be stored before their tanh": center + radius * np.tanh(actions[indices]),
        }
    causes = (cause for cause, values in hypotheses.items() if MIN_IMPROVEMENT_FACTOR * compute_error(values) < error)
    return next(causes, None)


def diagnose_observations(steps: StepIndex) -> str:
    """Return the most likely cause of observations that the simulator contradicts."""
    if is_standardized(steps.transitions.observations):
        return STANDARDIZED
    return NOT_CONSECUTIVE if is_out_of_order(steps) else OTHER_CAUSES


def is_out_of_order(steps: StepIndex) -> bool:
    """Detect shuffled rows, which resemble no neighbor, and n interleaved environments, which resemble the n-th."""
    observations = steps.transitions.observations
    indices = subsample_indices(steps.measured_indices, SAMPLED_STEP_COUNT)
    max_lag = min(MAX_INTERLEAVED_ENVS, len(observations) // 2 + 1)  # a larger lag wraps around to the neighbors
    ratio, *lagged_ratios = (
        compute_distance_ratio(observations[indices], observations.take(indices + lag, axis=0, mode="wrap"))
        for lag in range(1, max_lag + 1)
    )
    return ratio > MIN_SHUFFLED_DISTANCE_RATIO or MIN_IMPROVEMENT_FACTOR * min(lagged_ratios, default=1) < ratio


def is_standardized(observations: Floats) -> bool:
    """Return whether every varying dimension has a mean of 0 and a standard deviation of 1."""
    sample = observations[subsample_indices(np.arange(len(observations)), 10 * MEASURED_STEP_COUNT)].astype(float)
    varying = sample[:, sample.std(axis=0) > 0]
    return bool(varying.size and np.abs([varying.mean(axis=0), varying.std(axis=0) - 1]).max() < STANDARDIZED_TOLERANCE)
