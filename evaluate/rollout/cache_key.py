"""Hashes of the code and values that determine an episode. None means not hashable, which disables reuse."""

import dataclasses
import hashlib
import inspect
import json
import pickle
import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ...envs.tasks import Env, make_env
from ...utils.source_hash import compute_code_hash, compute_package_hash, is_library
from ...utils.user_code import PickleByValue

PROBE_STEPS = 20


@cache
def get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("diffplan", "torch", "onnxruntime", "numpy", "mujoco", "gymnasium")}


def compute_digest(*parts: Any) -> str | None:
    """Hash JSON values. Return None if any of `parts` is None."""
    return None if None in parts else hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def embed_user_code(spec: EnvSpec) -> EnvSpec:
    """Return a spec that pickles a user-defined environment by value. A worker may have an older version, or none."""
    creator = _load_creator(spec.entry_point)
    return spec if _is_library_code(creator) else dataclasses.replace(spec, entry_point=PickleByValue(creator))


def compute_environment_hash(spec: EnvSpec) -> str | None:
    """Hash the code and arguments of an environment and its wrappers, and its behavior over a few steps."""
    with make_env(spec) as env:
        classes = [cls for layer in _iterate_layers(env) for cls in type(layer).__mro__]
        behavior_hash = _compute_behavior_hash(env)
    code = [_load_creator(spec.entry_point), *classes]
    library_code = [item for item in code if _is_library_code(item)]
    monkeypatches = [
        member
        for item in library_code
        for member in vars(item).values()
        if inspect.isfunction(member) and not is_library(member.__globals__.get("__name__"))
    ]
    user_code = [item for item in code if item not in library_code]
    arguments = [spec.max_episode_steps, spec.kwargs, [wrapper.kwargs for wrapper in spec.additional_wrappers]]
    packages = sorted({item.__module__.partition(".")[0] for item in library_code})
    return compute_digest(
        compute_code_hash(user_code, monkeypatches, arguments, with_versions=True),
        [compute_package_hash(name) for name in packages],
        behavior_hash,
    )


def _load_creator(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _is_library_code(code: Any) -> bool:
    """Return whether `code` is a class or function that a library defines under its own name."""
    module = getattr(code, "__module__", None)
    return is_library(module) and getattr(sys.modules.get(module or ""), getattr(code, "__name__", ""), None) is code


def _iterate_layers(env: Any) -> Iterator[Env]:
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _iterate_layers(env.env)


def _compute_behavior_hash(env: Env) -> str:
    """Hash the MuJoCo model and `PROBE_STEPS` seeded steps, which reflect files that the environment reads."""
    hasher = hashlib.sha256(np.asarray(env.reset(seed=0)[0]).tobytes())
    if isinstance(model := getattr(env.unwrapped, "model", None), mujoco.MjModel):
        hasher.update(pickle.dumps(model))
    env.action_space.seed(0)
    for _ in range(PROBE_STEPS):
        observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        hasher.update(np.append(observation, [float(reward), terminated, truncated]).tobytes())
        if terminated or truncated:
            break
    return hasher.hexdigest()
