"""Convert arrays in the layouts of D4RL and other offline-RL tools to `Transitions`, or name why that is impossible."""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from ..envs.dict_goals import GOAL_KEYS, find_goal_indices, flatten_observation
from ..utils.dict_observations import ObservationKeys, flatten_keys
from ..utils.errors import DiffplanError
from .array_io import Arrays, get_declared_shape, read_floats
from .transitions import Floats, Mask, Repair, Transitions

# The names that D4RL, Gymnasium, Stable-Baselines, d3rlpy, RLDS, LeRobot and others use. The first one present is read.
_DONE_KEYS = ("dones", "done", "dones_float")
KEY_ALIASES = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "is_terminal", *_DONE_KEYS),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated", "episode_terminals", "is_last", *_DONE_KEYS),
    "next_observations": ("next_observations", "next_observation", "next_obs", "obs_next", "next_states", "next_state"),
    "not_done": ("not_done", "not_dones"),
    "episode_starts": ("episode_starts", "episode_start", "is_first"),
    "episode_ids": ("episode_ids", "episode_id", "episode_index", "episode", "trajectory_id", "traj_id"),
    "episode_ends": ("episode_ends",),
    "episode_lengths": ("episode_lengths", "traj_lengths"),
}
# Encodings of episode boundaries. They are read only if there is no key for timeouts.
BOUNDARY_KEYS = ("episode_starts", "episode_ids", "episode_ends", "episode_lengths")
SCALAR_KEYS = ("rewards", "terminals", "timeouts", "not_done", "episode_starts", "episode_ids")
MAX_LISTED_KEYS = 12
GOAL_SAMPLE_COUNT = 1000
MAX_NAN_FRACTION = 0.5
# `next_observations` may have been rounded differently from `observations`, for example to float16.
ROUNDING_RTOL, ROUNDING_ATOL = 1e-3, 1e-5


def resolve_keys(arrays: Arrays) -> dict[str, str]:
    """Map each standard key to its name in `arrays`, or raise `DiffplanError` if a required one is missing."""
    keys: dict[str, str] = {}
    for key, aliases in KEY_ALIASES.items():
        is_redundant = (key in BOUNDARY_KEYS and keys.keys() & {"timeouts", *BOUNDARY_KEYS}) or (
            key == "not_done" and "terminals" in keys
        )
        if not is_redundant and (names := [name for name in aliases if name in arrays and name not in keys.values()]):
            keys[key] = names[0]
    for key in ("observations", "actions"):
        if key not in keys:
            groups = [name for name in islice(arrays, MAX_LISTED_KEYS) if isinstance(arrays[name], Mapping)]
            advice = (
                "; arrays in groups such as one for each episode are not read, so concatenate them at the top level, "
                "or pass a Minari dataset by its id"
            )
            raise DiffplanError(f"the key {key!r} is missing; found {_list_keys(arrays)}{advice if groups else ''}")
    return keys


def read_transitions(arrays: Arrays, discontinuities: Mask | None = None) -> Transitions:
    """Return the transitions in `arrays`. `discontinuities` marks the last row of each episode, if that is known."""
    arrays = _group_observation_keys(arrays)
    keys = resolve_keys(arrays)
    count = get_declared_shape(arrays, keys["actions"])[0]
    for key in (key for key in SCALAR_KEYS if key in keys):
        _check_scalar_shape(keys[key], get_declared_shape(arrays, keys[key]), keys["actions"], count)

    terminals, timeouts = (_read_flags(arrays, keys.get(key), count) for key in ("terminals", "timeouts"))
    if "not_done" in keys:
        terminals = ~_read_flags(arrays, keys["not_done"], count)
    if discontinuities is None:
        discontinuities = _read_episode_ends(arrays, keys, count)
    has_terminals = bool(keys.keys() & {"terminals", "not_done"})
    if "rewards" not in keys and "timeouts" not in keys:  # as in OGBench, where `terminals` marks each last row
        terminals, timeouts = timeouts, terminals
    elif discontinuities is not None and not has_terminals:
        # The kind of end is unspecified. As with "done" flags, the longest episodes ran out of time.
        last_indices = np.flatnonzero(discontinuities)
        lengths = np.diff(last_indices, prepend=-1)
        timeouts[last_indices] = lengths == lengths.max()
        terminals[last_indices[:-1]] = lengths[:-1] < lengths.max()

    observations, goal_indices, observation_keys = _read_observations(arrays, keys["observations"])
    if len(observations) != count:
        is_last = np.append((terminals | timeouts if discontinuities is None else discontinuities)[:-1], True)
        if len(observations) != count + is_last.sum():
            raise DiffplanError(
                f"{keys['actions']!r} has {count} rows, but {keys['observations']!r} has {len(observations)}; "
                f"expected as many, or one more for each of the {is_last.sum()} episodes"
            )
        observations = observations[np.arange(count) + np.cumsum(is_last) - is_last]  # without final observations
    repairs = []
    if "next_observations" in keys:
        next_observations = _read_observations(arrays, keys["next_observations"])[0]
        if next_observations.shape != observations.shape:
            raise DiffplanError(
                f"{keys['next_observations']!r} has shape {next_observations.shape}, expected {observations.shape}"
            )
        if np.isnan(next_observations.min()):
            error = _format_nan_error(keys["next_observations"], np.isnan(next_observations))
            repairs.append(Repair(error, f"An episode ends wherever {keys['next_observations']!r} holds NaN."))
        mismatches = _find_discontinuities(observations, next_observations)
        discontinuities = mismatches if discontinuities is None else discontinuities | mismatches

    actions = read_floats(arrays, keys["actions"], allow_nan=True).reshape(count, -1)
    rewards = np.zeros(count, np.float32)
    if "rewards" in keys:
        rewards = read_floats(arrays, keys["rewards"], allow_nan=True).ravel()
    if keys.keys() <= {"observations", "actions", "rewards"}:
        error = (
            "no key marks the ends of episodes: expected 'terminals', 'timeouts', 'episode_starts', 'episode_ids', "
            f"'episode_lengths' or 'next_observations'; found {_list_keys(arrays)}"
        )
        repairs.append(Repair(error, f"The rows are read as one log, because {error}."))
    transitions = Transitions(
        observations, actions, rewards, terminals, timeouts, discontinuities,
        "rewards" in keys, has_terminals, goal_indices, observation_keys, tuple(repairs),
    )  # fmt: skip
    return _remove_nan_rows(transitions, keys)


def _group_observation_keys(arrays: Arrays) -> Arrays:
    """Add a dict for keys such as "observations/speed" or "observation.state", since npz has no groups."""
    groups = {}
    for alias in (*KEY_ALIASES["observations"], *KEY_ALIASES["next_observations"]):
        if alias not in arrays and (
            names := [key for key in arrays if str(key).startswith((f"{alias}/", f"{alias}."))]
        ):
            groups[alias] = {name[len(alias) + 1 :]: arrays[name] for name in names}
    has_array = any(alias in arrays for alias in KEY_ALIASES["observations"])
    return ChainMap(groups, arrays) if groups and not has_array else arrays  # type: ignore[arg-type]


def _remove_nan_rows(transitions: Transitions, keys: Mapping[str, str]) -> Transitions:
    """Remove the rows with a missing value, and end the episode before each gap."""
    columns = {keys[key]: getattr(transitions, key) for key in ("observations", "actions", "rewards") if key in keys}
    masks = {
        key: np.isnan(values).reshape(len(values), -1) for key, values in columns.items() if np.isnan(values.min())
    }
    if not masks:
        return transitions
    key, is_missing = max(masks, key=lambda key: masks[key].sum()), np.hstack(list(masks.values())).any(axis=1)
    error = _format_nan_error(key, masks[key])
    if is_missing.mean() > MAX_NAN_FRACTION:
        column = masks[key].sum(axis=0).argmax()
        raise DiffplanError(f"{error}. {is_missing.mean():.0%} of the rows have one, most often in column {column}")
    note = f"Removed {is_missing.sum():,} rows with NaN, mostly in {key!r}. No segment spans such a gap."
    discontinuities = np.zeros_like(is_missing) if transitions.discontinuities is None else transitions.discontinuities
    repairs = *transitions.repairs, Repair(error, note)
    return replace(transitions, discontinuities=discontinuities, repairs=repairs).remove_rows(is_missing, True)


def _format_nan_error(key: str, is_nan: Mask) -> str:
    return f"{key!r} holds NaN at row {is_nan.any(axis=1).argmax()}; values must be finite"


def _list_keys(arrays: Arrays) -> str:
    listing = ", ".join(map(str, islice(arrays, MAX_LISTED_KEYS))) or "no keys"
    return f"{listing}, ..." if len(arrays) > MAX_LISTED_KEYS else listing


def _check_scalar_shape(key: str, shape: tuple[int, ...], actions_key: str, count: int) -> None:
    if math.prod(shape[1:]) != 1:
        raise DiffplanError(
            f"{key!r} must have one value in each row, but its shape is {shape}; if episodes or parallel environments "
            "have an axis of their own, concatenate them, so that each episode's rows are consecutive"
        )
    if shape[0] != count:
        raise DiffplanError(f"{actions_key!r} has {count} rows, but {key!r} has {shape[0]}")


def _read_flags(arrays: Arrays, key: str | None, count: int) -> Mask:
    if key is None:
        return np.zeros(count, bool)
    values = read_floats(arrays, key).ravel()
    if len(invalid := np.flatnonzero((values != 0) & (values != 1))):
        raise DiffplanError(f"{key!r} holds {values[invalid[0]]:g} at row {invalid[0]}; flags must be 0 or 1")
    return values.astype(bool)


def _read_episode_ends(arrays: Arrays, keys: Mapping[str, str], count: int) -> Mask | None:
    """Return the last row of each episode according to whichever of `BOUNDARY_KEYS` is present."""
    kind = next((key for key in BOUNDARY_KEYS if key in keys), None)
    if kind is None:
        return None
    if kind == "episode_starts":
        return np.append(_read_flags(arrays, keys[kind], count)[1:], True)
    if kind == "episode_ids":
        ids = np.asarray(arrays[keys[kind]]).ravel()  # numbers or strings
        return np.append(ids[1:] != ids[:-1], True)
    values = read_floats(arrays, keys[kind], keep_precision=True).ravel().astype(np.int64)
    stops = values if kind == "episode_ends" else np.cumsum(values)
    if stops[-1] != count or (np.diff(stops, prepend=0) < 1).any():
        raise DiffplanError(f"{keys[kind]!r} must split {count} rows into nonempty episodes, but ends at {stops[-1]}")
    return np.isin(np.arange(count), stops - 1)


def _read_observations(arrays: Arrays, key: str) -> tuple[Floats, tuple[int, ...], ObservationKeys]:
    """Return flat observations, with the `Transitions.goal_indices` and `observation_keys` of a dict."""

    def read_matrix(container: Arrays, name: str) -> Floats:
        values = read_floats(container, name, keep_precision=True, allow_nan=True)
        return values.reshape(len(values), -1)

    if not isinstance(arrays[key], Mapping):
        return read_matrix(arrays, key), (), ()
    group = flatten_keys(arrays[key])
    if has_goal_keys := group.keys() <= GOAL_KEYS:
        if "observation" not in group:
            raise DiffplanError(f"{key!r} is a dict of {_list_keys(group)} and lacks the key 'observation'")
        group.pop("desired_goal", None)
    shapes = {name: get_declared_shape(group, name) for name in group}
    if len({shape[0] for shape in shapes.values()}) > 1 or any(math.prod(s[2:]) > 1 for s in shapes.values()):
        raise DiffplanError(f"each entry of {key!r} must have one number or vector in each row, got shapes {shapes}")
    parts = {name: read_matrix(group, name) for name in group}
    if not has_goal_keys:
        return np.hstack(list(parts.values())), (), tuple((name, part.shape[1]) for name, part in parts.items())
    if "achieved_goal" not in parts:
        return parts["observation"], (), ()
    goal_indices = find_goal_indices({name: part[:GOAL_SAMPLE_COUNT] for name, part in parts.items()})
    return flatten_observation(parts, goal_indices), goal_indices, ()


def _find_discontinuities(observations: Floats, next_observations: Floats) -> Mask:
    indices = np.flatnonzero((next_observations[:-1] != observations[1:]).any(axis=1))
    magnitudes = np.abs(observations[indices + 1])
    if observations.dtype == next_observations.dtype == np.float64:
        # Far from the origin, a tolerance relative to the value would exceed the distance of a reset.
        magnitudes = np.minimum(magnitudes, 10 * (np.fmax.reduce(observations) - np.fmin.reduce(observations)))
    differences = np.abs(next_observations[indices] - observations[indices + 1])
    discontinuities = np.zeros(len(observations), bool)
    discontinuities[indices] = ~(differences <= ROUNDING_ATOL + ROUNDING_RTOL * magnitudes).all(axis=1)  # or NaN
    return discontinuities
