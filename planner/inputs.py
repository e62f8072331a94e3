"""Validate the arguments of `act` and `plan`, and convert them to arrays. Does not import torch."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..utils.dict_observations import flatten_keys, format_observation_keys
from ..utils.errors import DiffplanError
from .trajectory_spec import Floats, TrajectorySpec

type Observation = ArrayLike | Mapping[str, ArrayLike]
type Pins = Mapping[int | tuple[int, int], ArrayLike]


class ObservationBatch(NamedTuple):
    observations: Floats  # (batch_size, observation_dim), as the caller passed them
    condition: Floats  # (batch_size, condition_dim), centered and in float32
    is_single: bool  # whether the caller passed one observation, with no batch axis


def parse_observations(spec: TrajectorySpec, observation: Observation, goal: ArrayLike | None) -> ObservationBatch:
    """Validate one observation or a batch, and one goal or one for each observation."""
    if not isinstance(observation, np.ndarray) and isinstance(observation, Mapping):
        if goal is None and spec.has_goal:
            goal = observation.get("desired_goal")
        observation = (_concatenate_parts if spec.observation_keys else _flatten_goal_observation)(spec, observation)
    observations = _parse_vectors(spec, "observation", observation, spec.observation_dim)
    if is_single := observations.ndim == 1:
        observations = observations[None]
    goals = None
    if spec.has_goal:
        if goal is None:
            raise DiffplanError(f"this planner needs a goal of {spec.goal_dim} numbers: pass goal=")
        goals = _parse_vectors(spec, "goal", goal, spec.goal_dim)
        if goals.ndim == 2 and len(goals) != len(observations):
            raise DiffplanError(f"got {len(goals)} goals for {len(observations)} observations")
    elif goal is not None:
        raise DiffplanError("this planner was trained without goals; use pins= to fix elements of its plans")
    return ObservationBatch(observations, spec.center_condition(observations, goals), is_single)


def parse_pins(spec: TrajectorySpec, pins: Pins, batch_size: int) -> Floats:
    """Return centered fixed values of shape (batch_size, horizon, channel_count), with NaN at free elements."""
    if not isinstance(pins, Mapping):
        raise DiffplanError(f"pins must be a dict from a step or (step, dimension) to its value, got {pins!r:.40}")
    fixed_values = np.full((batch_size, spec.horizon, spec.channel_count), np.nan, spec.input_dtype)
    for key, value in pins.items():
        values = convert_to_array(f"pins[{key!r}]", value, spec.input_dtype)
        if isinstance(key, tuple) and len(key) == 2:
            step = _check_index("step", key[0], spec.horizon)
            target = fixed_values[:, step, _check_index("dimension", key[1], spec.channel_count)]
        else:
            target = fixed_values[:, _check_index("step", key, spec.horizon)]
            if values.shape[-1:] != (spec.channel_count,):
                target = spec.get_observations(target)
        if values.shape not in (target.shape, target.shape[1:]) or np.isinf(values).any():
            raise DiffplanError(f"pins[{key!r}] must be finite, and have shape {target.shape[1:]} or {target.shape}")
        np.copyto(target, values, where=~np.isnan(values))
    if not np.isnan(spec.get_observations(fixed_values[:, 0])).all():
        raise DiffplanError("the state at step 0 is the observation, so pins cannot fix it")
    return spec.center(fixed_values)


def parse_noise(noise: ArrayLike, shape: tuple[int, ...]) -> Floats:
    """Return `noise` as float32 with `shape`. For one observation, it may lack the batch axis."""
    values = convert_to_array("noise", noise, np.float32)
    if shape not in (values.shape, (1, *values.shape)):
        raise DiffplanError(f"noise must have shape {shape}, got {values.shape}")
    return values.reshape(shape)


def is_finite(array: Floats) -> bool:
    """Return `np.isfinite(array).all()`, without a numpy reduction, which takes 2% of a small planning call."""
    return 0 not in np.isfinite(array).tobytes()


def convert_to_array(name: str, value: Any, dtype: type[np.floating[Any]]) -> Floats:
    """Convert an array-like, which may be or contain tensors that require grad or are on a GPU."""
    try:
        return np.asarray(value if isinstance(value, np.ndarray) else _detach_tensors(value), dtype)
    except TypeError, ValueError, OverflowError, RecursionError:
        raise DiffplanError(f"{name} must be an array of numbers, got {type(value).__name__}") from None


def _detach_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [item if type(item) is float else _detach_tensors(item) for item in value]
    return value.detach().cpu().double().numpy() if hasattr(value, "requires_grad") else value


def _check_index(name: str, index: Any, length: int) -> int:
    if not isinstance(index, int | np.integer) or isinstance(index, bool) or not -length <= index < length:
        raise DiffplanError(f"a {name} in pins must be an integer from 0 to {length - 1}, got {index!r:.40}")
    return operator.index(index)


def _concatenate_parts(spec: TrajectorySpec, parts: Mapping[str, ArrayLike]) -> Floats:
    """Concatenate the vectors of `spec.observation_keys`. One of size 1 may lack its axis. Other keys are ignored."""
    leaves, vectors = flatten_keys(parts), []
    for key, size in spec.observation_keys:
        if key not in leaves:
            expected = format_observation_keys(spec.observation_keys)
            raise DiffplanError(f"the observation lacks the key {key!r}; expected {expected}, got {list(leaves)!r:.80}")
        vector = convert_to_array(f"observation[{key!r}]", leaves[key], spec.input_dtype)
        if size == 1 and vector.ndim < 2 and vector.shape != (1,):
            vector = vector[..., None]
        vectors.append(_parse_vectors(spec, f"observation[{key!r}]", vector, size))
    if any(vector.ndim == 2 for vector in vectors):
        vectors = [np.atleast_2d(vector) for vector in vectors]
        batch_sizes = {key: len(vector) for (key, _), vector in zip(spec.observation_keys, vectors, strict=True)}
        if len(set(batch_sizes.values())) > 1:
            raise DiffplanError(f"the keys of the observation must have one batch size, got {batch_sizes}")
    return np.concatenate(vectors, axis=-1)


def _flatten_goal_observation(spec: TrajectorySpec, parts: Mapping[str, ArrayLike]) -> Floats:
    """Append `achieved_goal` where it is no part of `observation`, as training does."""
    if "observation" not in parts:
        raise DiffplanError(f"a dict observation needs the key 'observation', but has {list(parts)!r:.80}")
    observation = convert_to_array("observation", parts["observation"], spec.input_dtype)
    achieved_goal = convert_to_array("achieved_goal", parts.get("achieved_goal", ()), spec.input_dtype)
    if observation.ndim:
        missing_shape = *observation.shape[:-1], spec.observation_dim - observation.shape[-1]
        if achieved_goal.shape == missing_shape:
            return np.concatenate([observation, achieved_goal], axis=-1)
    return observation


def _parse_vectors(spec: TrajectorySpec, name: str, value: Any, length: int) -> Floats:
    vectors = convert_to_array(name, value, spec.input_dtype)
    if vectors.ndim not in (1, 2) or vectors.shape[-1] != length or not vectors.size:
        raise DiffplanError(f"{name} must have shape ({length},) or (batch_size, {length}), got {vectors.shape}")
    if not is_finite(vectors):
        raise DiffplanError(f"{name} must not contain NaN or infinity")
    return vectors
