"""A user's policy as a baseline method. Imports no torch."""

import inspect
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..envs.guard import GlobalGenerators
from ..planner.inputs import convert_to_array
from ..utils.errors import DiffplanError
from ..utils.source_hash import compute_code_hash
from ..utils.user_code import PickleByValue, format_exception
from ..utils.validation import check_boolean

# Added to an episode's seed, so that the policy's global generators differ from the environment's.
SEED_OFFSET = 2**48
COUNTER_NAMES = ("denoiser_evaluations", "value_evaluations")


@dataclass(frozen=True, eq=False)
class UserPolicy:
    """A policy, as created by `policy`. Calling it calls its function or class."""

    source: Any
    label: str
    is_elementwise: bool

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.source(*arguments, **keywords)

    def get_hash_inputs(self) -> Any:
        """Return what `compute_code_hash` hashes in place of this object."""
        return self.source, self.is_elementwise


@overload
def policy(source: Any, /, *, label: str | None = None, elementwise: bool = False) -> UserPolicy: ...
@overload
def policy(*, label: str | None = None, elementwise: bool = False) -> Callable[[Any], UserPolicy]: ...
def policy(source: Any = None, /, *, label: str | None = None, elementwise: bool = False) -> Any:
    """Declare a policy that `evaluate`, `compare` and `study` accept in place of a rule, as a decorator or a call.

    Episodes run one at a time. The global generators of `random`, numpy and torch follow the episode's seed.

    Args:
        source: A function from observations, (batch_size, observation_dim), to actions, (batch_size, action_dim), as
            numpy arrays in the environment's units. Or a class or an object with such a method `act`, and optionally
            a method `reset` that is called before each episode. By declaring a parameter, `act` receives `goals`,
            `reset` receives `seeds`, and the function or the constructor receives `device` and `budget`.
        label: The name in tables. By default, the name of the function or class.
        elementwise: Asserts that the policy has no state and no randomness, so that episodes can share one batch.

    Raises:
        DiffplanError: If `source` is neither callable nor has a method `act`.
    """
    if source is None:
        return partial(policy, label=label, elementwise=elementwise)
    if isinstance(source, UserPolicy):
        source, label, elementwise = source.source, label or source.label, elementwise or source.is_elementwise
    if not callable(getattr(source, "act", None if isinstance(source, type) else source)):
        raise DiffplanError(f"a policy must be a function or have a method act(observations), got {source!r:.60}")
    name = getattr(getattr(source, "func", source), "__name__", type(source).__name__)
    label = name if label is None else check_label(label)
    return UserPolicy(source, label, check_boolean("elementwise", elementwise))


def check_label(label: Any) -> str:
    """Return `label`, or raise `DiffplanError` unless it is one line of text."""
    if not (isinstance(label, str) and label.strip() and label.isprintable()):
        raise DiffplanError(f"a method's label must be one line of text, got {label!r:.40}")
    return label


@dataclass(frozen=True)
class UserPolicyFactory:
    """A `PolicyFactory` for a user's policy in one environment."""

    policy: UserPolicy
    action_dim: int
    options: Mapping[str, Any]  # offered to the function or the constructor

    def make_policy(self, replan_every: Any = None) -> UserPolicyAdapter:
        return UserPolicyAdapter(self)

    def compute_code_hash(self) -> str | None:
        return compute_code_hash(self.policy, _select_arguments(self.policy.source, self.options), with_versions=True)


class UserPolicyAdapter:
    """Implements `Policy` with the user's code, which it seeds, times and checks."""

    backend = "python"

    def __init__(self, factory: UserPolicyFactory) -> None:
        self._source, self._action_dim = PickleByValue(factory.policy.source), factory.action_dim
        self._options = _select_arguments(factory.policy.source, factory.options)
        self._name, self.is_sequential = _describe_source(factory.policy), not factory.policy.is_elementwise
        self._instance: Any = None
        self._seeds: Sequence[int] = [0]
        self._is_started, self.planning_seconds, self.planning_count = False, 0.0, 0

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        self._seeds = seeds or [0]
        self._is_started, self.planning_seconds, self.planning_count = False, 0.0, 0

    def act(
        self, observation: ArrayLike, goal: ArrayLike | None = None, *, episodes: Sequence[int] | None = None
    ) -> NDArray[Any]:
        observations = np.array(observation)
        try:
            if self._instance is None:
                self._initialize(observations.copy(), goal)
            if not self._is_started:
                self._start_episode(self._seeds)
            start_time = time.perf_counter()
            output = self._call_act(observations, goal)
        except (Exception, SystemExit) as error:
            raise DiffplanError(f"{self._name} failed: {format_exception(error)}") from None
        self.planning_seconds += time.perf_counter() - start_time
        self.planning_count += len(observations)
        actions = convert_to_array(f"the result of {self._name}", output, np.float64)
        if actions.shape != (shape := (len(observations), self._action_dim)):
            actual = "None" if output is None else actions.shape
            raise DiffplanError(f"{self._name} must return shape (batch_size, action_dim) = {shape}, got {actual}")
        if not np.isfinite(actions).all():
            raise DiffplanError(f"{self._name} returned an action that is not finite")
        return actions

    def get_evaluation_count(self, episode: int) -> list[float | None]:
        """Return each episode's increase of the user's counters, or None for a counter that the policy lacks."""
        if not self.is_sequential:
            return [None, None]
        counts = zip(self._read_counters(), self._initial_counts, strict=True)
        return [None if count is None else float(count - (initial or 0)) for count, initial in counts]

    def _initialize(self, observations: NDArray[Any], goals: ArrayLike | None) -> None:
        """Create the instance and call it once, so that lazy loading affects neither an episode nor the latency."""
        source: Any = self._source.function
        self._seed_generators(0)
        self._instance = self._generators.call(source, **self._options) if isinstance(source, type) else source
        self._act = self._instance.act if hasattr(self._instance, "act") else partial(source, **self._options)
        self._goal_names = list(_select_arguments(self._act, dict.fromkeys(["goals", "goal"])))
        self._start_episode([0] * len(observations))
        self._call_act(observations, goals)
        self._is_started = False

    def _start_episode(self, seeds: Sequence[int]) -> None:
        self._seed_generators(seeds[0])
        if reset := getattr(self._instance, "reset", None):
            self._generators.call(reset, **_select_arguments(reset, {"seeds": list(seeds)}))
        self._initial_counts, self._is_started = self._read_counters(), True

    def _call_act(self, observations: NDArray[Any], goals: ArrayLike | None) -> Any:
        return self._generators.call(self._act, observations, **dict.fromkeys(self._goal_names, goals))

    def _seed_generators(self, seed: int) -> None:
        self._generators = GlobalGenerators(seed + SEED_OFFSET)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed + SEED_OFFSET)

    def _read_counters(self) -> list[Any]:
        return [getattr(self._instance, name, None) for name in COUNTER_NAMES]


@contextmanager
def restore_global_generators() -> Iterator[None]:
    """Restore the generators that `UserPolicyAdapter` reseeds, since a job may run in the caller's process."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def _select_arguments(function: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `values` that `function` declares as parameters."""
    try:
        parameters = inspect.signature(function).parameters
    except TypeError, ValueError:  # not callable, or a builtin with no signature
        return {}
    return {name: value for name, value in values.items() if name in parameters}


def _describe_source(declared: UserPolicy) -> str:
    function = getattr(declared.source, "act", declared.source)
    code = getattr(getattr(function, "func", function), "__code__", None)
    return f"policy {declared.label}" + (f" in {Path(code.co_filename).name}" if code else "")
