"""Run third-party environments: translate their exceptions, and seed the global generators that they may use."""

import inspect
import random
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box

from ..utils.errors import DiffplanError
from ..utils.user_code import format_exception
from .registry import Env

# Gymnasium's own environments and wrappers draw only from `np_random`, as ours do.
SEEDED_PACKAGES = {"gymnasium", "diffplan"}
# Separates the streams of the global generators from those that an environment or a policy derives from the same seed.
GLOBAL_STREAM = 2

_global_state_lock = threading.RLock()


class NoSimulatorError(DiffplanError):
    """A task has no environment, or one that does not implement `reset` or `step`."""


class GlobalGenerators:
    """One episode's streams of the global generators of `numpy.random` and `random`."""

    def __init__(self, seed: int) -> None:
        self._bit_generator = np.random.MT19937([seed, GLOBAL_STREAM])
        self._python_seed = (seed << 64) + GLOBAL_STREAM

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call `function` with these streams installed. The caller restores the state of `random`."""
        with _global_state_lock:
            # Reseeding `random` for each call takes 5 microseconds, and swapping its state would take 25.
            self._python_seed += 1 << 8
            random.seed(self._python_seed)
            previous = np.random.get_bit_generator()
            np.random.set_bit_generator(self._bit_generator)
            try:
                return function(*arguments, **keywords)
            finally:
                np.random.set_bit_generator(previous)


def make_guarded_env(spec: EnvSpec, **arguments: Any) -> GuardedEnv:
    """Make a third-party environment, with seeded global generators and without MuJoCo's compiler warnings."""
    import mujoco

    with _global_state_lock:
        python_state, warning_handler = random.getstate(), mujoco.get_mju_user_warning()
        # The default handler prints to the terminal and writes MUJOCO_LOG.TXT to the working directory.
        mujoco.set_mju_user_warning(lambda message: None)
        try:
            generators = GlobalGenerators(0)
            return GuardedEnv(generators.call(gymnasium.make, spec, **arguments), generators, python_state)
        except (Exception, SystemExit) as error:
            raise DiffplanError(f"cannot make the task {spec.id}: {format_exception(error)}") from None
        finally:
            mujoco.set_mju_user_warning(warning_handler)
            random.setstate(python_state)


def make_call_error(env: Env, method: str, error: BaseException) -> DiffplanError:
    """Return the error for an exception in `method` of `env`, naming the task, the class and its file."""
    env_class = type(env.unwrapped)
    location = env_class.__name__
    with suppress(TypeError, OSError):  # a class from an interactive session has no file
        location += f" in {Path(inspect.getfile(env_class)).name}"
    task = f"the task {env.unwrapped.spec.id if env.unwrapped.spec else ''} ({location})"
    if method in ("reset", "step") and (isinstance(error, NotImplementedError) or env_class.step is gymnasium.Env.step):
        return NoSimulatorError(f"{task} cannot step: {format_exception(error)}")
    if method in ("reset", "step") and _uses_legacy_api(env.unwrapped):
        return DiffplanError(
            f"{task} implements Gym's old API; Gymnasium requires reset(*, seed, options) to return "
            "(observation, info), and step(action) to return (observation, reward, terminated, truncated, info)"
        )
    return DiffplanError(f"{method}() of {task} failed: {format_exception(error)}")


def _uses_legacy_api(env: Any) -> bool:
    """Return whether an unwrapped environment, which has already failed, follows Gym before version 0.26."""
    try:
        inspect.signature(env.reset).bind(seed=0, options=None)
    except TypeError:
        return True
    with suppress(Exception, SystemExit):
        result = env.reset(seed=0)
        returns_observation_only = isinstance(result, np.ndarray | dict)
        return returns_observation_only or len(env.step(env.action_space.sample())) == 4
    return False


class GuardedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Raise `DiffplanError` for any failure of the wrapped environment, and make episodes depend on their seed alone.

    While `reset` or `step` runs, `numpy.random` and `random` produce streams derived from the episode's seed.
    """

    def __init__(self, env: Env, generators: GlobalGenerators, python_state: tuple[Any, ...]) -> None:
        super().__init__(env)
        self._python_state = python_state
        self._shape = env.observation_space.shape if isinstance(env.observation_space, Box) else None
        self._generators = None if _is_seeded(env) else generators

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        try:
            if self._generators is None:
                observation, info = self.env.reset(seed=seed, options=options)
            else:
                if seed is not None:
                    self._generators = GlobalGenerators(seed)
                    gymnasium.Env.reset(self.unwrapped, seed=seed)  # seeds `np_random` even if the subclass does not
                observation, info = self._generators.call(self.env.reset, seed=seed, options=options)
            self._check_shape(observation)
        except (Exception, SystemExit) as error:
            raise make_call_error(self, "reset", error) from None
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            result = self.env.step(action) if self._generators is None else self._generators.call(self.env.step, action)
            observation, reward, terminated, truncated, info = result
            if getattr(observation, "shape", None) != self._shape:
                self._check_shape(observation)
            if not isinstance(reward, float):
                reward = float(np.asarray(reward).item())
            return observation, reward, bool(terminated), bool(truncated), info if isinstance(info, dict) else {}
        except (Exception, SystemExit) as error:
            raise make_call_error(self, "step", error) from None

    def close(self) -> None:
        try:
            self.env.close()
        except Exception as error:
            raise make_call_error(self, "close", error) from None
        finally:
            if self._generators is not None:
                with _global_state_lock:
                    random.setstate(self._python_state)

    def _check_shape(self, observation: Any) -> None:
        if self._shape is not None and np.shape(observation) != self._shape:
            raise ValueError(f"observation_space has shape {self._shape}, got shape {np.shape(observation)}")


def _is_seeded(env: Env) -> bool:
    """Return whether no third-party code runs in `env`. A wrapper such as `TransformReward` calls its `func`."""
    is_layer_seeded = type(env).__module__.partition(".")[0] in SEEDED_PACKAGES and not hasattr(env, "func")
    return is_layer_seeded and (not isinstance(env, gymnasium.Wrapper) or _is_seeded(env.env))
