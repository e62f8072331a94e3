"""The tracking cost, and its minimum over a vehicle's bounded actions under the true dynamics."""

from typing import Any

import numpy as np
from scipy import optimize

from ..envs.vehicles import HORIZON, Array, Vehicle

COMPLEX_STEP = 1e-20  # the complex-step derivative subtracts nothing, so its step can be this small
PREFIX_INCREMENT = HORIZON // 8


def compute_tracking_cost(states: Any, positions: Any) -> Any:
    """Return the mean squared position error of arrays or tensors of shape (..., step_count, 2 or more)."""
    return ((states[..., :2] - positions) ** 2).sum(-1).mean(-1)


def compute_optimal_states(vehicle: Vehicle, starts: Array, positions: Array) -> Array:
    """Return the states, (count, HORIZON, 4), that track `positions`, (count, HORIZON, 2), best from `starts`."""
    shape = (len(starts), HORIZON, 2)
    low, high = (np.broadcast_to(bound, shape).ravel() for bound in (vehicle.action_low, vehicle.action_high))

    def compute_cost_and_gradient(flat_actions: Array, step_count: int) -> tuple[float, Array]:
        """Use the adjoint method: λ_t = ∂cost/∂s_t + λ_t+1 ∂f/∂s_t, and ∂cost/∂a_t = λ_t+1 ∂f/∂a_t."""
        actions, gradient = flat_actions.reshape(shape)[:, :step_count], np.zeros(shape)
        states = vehicle.simulate(starts, actions)
        jacobians, adjoints = _compute_jacobians(vehicle, states, actions), np.zeros_like(states)
        adjoints[..., :2] = 2 * (states[..., :2] - positions[:, :step_count]) / step_count
        for step in reversed(range(step_count - 1)):
            vjp = np.einsum("ibs,bs->bi", jacobians[:, :, step], adjoints[:, step + 1])
            adjoints[:, step] += vjp[:, :4]
            gradient[:, step] = vjp[:, 4:]
        return compute_tracking_cost(states, positions[:, :step_count]).sum(), gradient.ravel()

    # Optimizing increasingly long prefixes keeps the unicycle out of local optima with an extra loop.
    solution, bounds = (low + high) / 2, optimize.Bounds(low, high)
    for step_count in range(PREFIX_INCREMENT, HORIZON + 1, PREFIX_INCREMENT):
        # The default tolerances are absolute for a cost below 1, and would stop wherever rounding stalls progress.
        options = {"maxiter": 300 if step_count == HORIZON else 25, "maxcor": 50, "ftol": 0, "gtol": 0}
        solution = optimize.minimize(
            compute_cost_and_gradient, solution, (step_count,), jac=True, bounds=bounds, options=options
        ).x
    return vehicle.simulate(starts, solution.reshape(shape))  # type: ignore[no-any-return]


def _compute_jacobians(vehicle: Vehicle, states: Array, actions: Array) -> Array:
    """Return ∂f/∂(state, action), with axes (input, batch, step, next state), as Im f(x + ih) / h."""
    inputs = np.concatenate([states, actions], axis=-1) + 1j * COMPLEX_STEP * np.eye(6)[:, None, None]
    return vehicle.dynamics(inputs[..., :4], inputs[..., 4:], np).imag / COMPLEX_STEP  # type: ignore[no-any-return]
