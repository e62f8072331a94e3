"""Validate transitions with a linear model of the task, in the dimensions where such a model fits.

The model stands in for a simulator whose state cannot be restored. A point mass is linear in every dimension,
and so are the positions of any system with Euler integration.
"""

import numpy as np

from .diagnosis import MAX_DYNAMICS_ERROR, OTHER_CAUSES, diagnose_actions
from .probe import Probe
from .statistics import compute_rms, subsample_indices
from .step_index import SAMPLED_STEP_COUNT, StepIndex
from .transitions import Floats, Mask

# The limit on the validation error of a dimension, relative to its change in one step.
MAX_EXACT_FIT_ERROR = 0.02
MIN_SAMPLES_PER_INPUT = 8
MIN_DIAGNOSED_ERROR = 0.1
MIN_STEP_COUNT = 50


class LinearDynamics:
    """A least-squares fit of the observation's change in one step, from the observation and the action."""

    def __init__(self, probe: Probe) -> None:
        inputs, deltas = np.hstack([probe.observations, probe.actions]), probe.deltas
        self._mean, self._std = inputs.mean(axis=0), np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), np.inf)
        self._action_space = probe.action_space
        features, split = self._compute_features(probe.observations, probe.actions), 2 * len(inputs) // 3
        self._weights = np.linalg.lstsq(features[:split], deltas[:split])[0]
        errors = compute_rms(features[split:] @ self._weights - deltas[split:], axis=0)
        self.is_exact: Mask = errors < MAX_EXACT_FIT_ERROR * deltas[split:].std(axis=0)

    def predict_deltas(self, observations: Floats, actions: Floats) -> Floats:
        """Return the predicted change of `observations`, with `actions` clipped to the action space."""
        actions = actions.clip(self._action_space.low.ravel(), self._action_space.high.ravel())
        return self._compute_features(observations, actions) @ self._weights  # type: ignore[no-any-return]

    def _compute_features(self, observations: Floats, actions: Floats) -> Floats:
        inputs = (np.hstack([observations, actions]) - self._mean) / self._std
        return np.column_stack([inputs, np.ones(len(inputs))])


def check_linear_dynamics(steps: StepIndex, probe: Probe) -> str | None:
    """Return the cause if a linear model that fits `probe` contradicts `steps`."""
    if len(probe.actions) < MIN_SAMPLES_PER_INPUT * (probe.observations.shape[1] + probe.actions.shape[1]):
        return None
    model, transitions = LinearDynamics(probe), steps.transitions
    if not model.is_exact.any():
        return None
    indices = subsample_indices(steps.measured_indices, SAMPLED_STEP_COUNT)
    observations, deltas = transitions.observations[indices], transitions.compute_deltas(indices)

    def compute_errors(actions: Floats) -> Floats:
        return compute_rms(((model.predict_deltas(observations, actions) - deltas) / steps.scale)[:, model.is_exact])

    def compute_error(actions: Floats) -> float:
        return float(np.median(compute_errors(actions)))

    errors = compute_errors(transitions.actions[indices])
    if (error := float(np.median(errors))) > MIN_DIAGNOSED_ERROR and (
        cause := diagnose_actions(transitions, indices, probe.action_space, error, compute_error)
    ):
        return cause
    # Without an explanation, trust the model only where it was fitted: elsewhere, a limit or a contact may apply.
    low, high = probe.observations.min(axis=0), probe.observations.max(axis=0)
    is_interpolated = ((low - 1e-6 <= observations) & (observations <= high + 1e-6)).all(axis=1)
    if is_interpolated.sum() >= MIN_STEP_COUNT and np.median(errors[is_interpolated]) > MAX_DYNAMICS_ERROR:
        columns = np.flatnonzero(model.is_exact).tolist()
        return f"the observations in columns {columns} do not respond to the actions as the task's do; {OTHER_CAUSES}"
    return None
