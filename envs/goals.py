"""Read the current goal of an environment. Every goal-conditioned family exposes it as `desired_goal`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..utils.errors import DiffplanError
from .registry import Env


def find_goal_owner(env: Any) -> Any:
    """Return the outermost of `env` and the environments that it wraps that has `desired_goal`, or None."""
    while env is not None and not hasattr(env, "desired_goal"):
        env = env.env if env is not env.unwrapped else None
    return env


def get_goal(env: Env) -> NDArray[np.float64] | None:
    """Return a copy of the current goal of `env`, shape (goal_dim,), or None if it has no goals."""
    owner = find_goal_owner(env)
    return None if owner is None else np.array(owner.desired_goal, float)


goal_of = get_goal  # the public name


def parse_coordinates(name: str, value: ArrayLike, dim: int, allow_batch: bool = False) -> NDArray[np.float64]:
    """Return `value` as finite numbers of shape (dim,), or (batch_size, dim) if `allow_batch`."""
    try:
        coordinates = np.array(value, float)
    except TypeError, ValueError, OverflowError:
        coordinates = np.empty(0)
    if coordinates.shape[-1:] != (dim,) or coordinates.ndim > 1 + allow_batch or not np.isfinite(coordinates).all():
        raise DiffplanError(f"{name} must be {dim} finite numbers, got {' '.join(repr(value).split()):.60}")
    return coordinates
