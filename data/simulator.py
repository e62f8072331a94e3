"""One-step replay: restore a stored observation in the simulator, and apply the stored action."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..envs.goals import get_goal
from ..envs.registry import Env
from ..envs.state_restoration import VELOCITY_CLIP, RestoreFunction, make_restore_function
from ..envs.tasks import get_family, make_env
from ..utils.provenance import Task
from .statistics import UPPER_QUARTILE
from .transitions import Floats, Indices, Mask, Transitions

# The correct simulator has a median error near 1e-6, and the closest incorrect one 1e-2.
MATCH_TOLERANCE = 1e-3
# Two different simulators can agree in free flight, so this fraction of the steps must match.
MIN_MATCH_FRACTION = UPPER_QUARTILE
# No MuJoCo state or action is this large, and MuJoCo would print warnings and write a log file.
MAX_SIMULATED_MAGNITUDE = 1e3
PERTURBED_STEP_COUNT = 100
FLOAT16_ROUNDING = float(np.finfo(np.float16).eps) / 2  # the largest relative rounding error


@dataclass(frozen=True)
class ReplayedSteps:
    """The result of one simulator step from each of `indices`.

    Attributes:
        next_observations: Infinite where the stored observation is too large to simulate.
        is_clipped: Whether the stored observation has a clipped velocity, which makes the step approximate.
    """

    indices: Indices
    next_observations: Floats
    rewards: Floats
    terminated: Mask
    is_clipped: Mask


class Simulator:
    """A task's environment, set up to replay `transitions`.

    Attributes:
        has_known_outcomes: Whether an observation and an action determine the stored reward and termination.
            They do not if each episode has its own goal, or if the data continues past the goal.
        rounding: The relative rounding error of the stored values if they were once float16, otherwise 0.
    """

    def __init__(self, task: Task, env: Env, restore: RestoreFunction, transitions: Transitions) -> None:
        self._env, self._restore, self.transitions = env, restore, transitions
        self._is_mujoco = hasattr(env.unwrapped, "model")
        self.action_space: Any = env.action_space
        goals: list[Any] = [(env.reset(seed=seed), get_goal(env))[1] for seed in range(2)]
        self.has_known_outcomes = np.array_equal(*goals) and get_family(task).data_layout != "truncated"
        was_float16 = _was_float16(transitions.observations) or _was_float16(transitions.actions)
        self.rounding = FLOAT16_ROUNDING if was_float16 else 0.0

    def replay_steps(
        self, indices: Indices, actions: Floats | None = None, perturbation: Floats | float = 1.0
    ) -> ReplayedSteps:
        """Step from the observations at `indices`, times `perturbation`, with the stored actions or `actions`."""
        observations = self.transitions.observations[indices].astype(float)
        is_clipped = (np.abs(observations) == VELOCITY_CLIP).any(axis=1)
        observations *= perturbation
        actions = self.transitions.actions[indices] if actions is None else actions
        actions = actions.astype(float).clip(-MAX_SIMULATED_MAGNITUDE, MAX_SIMULATED_MAGNITUDE)
        is_too_large = (np.abs(observations) > MAX_SIMULATED_MAGNITUDE).any(axis=1) & self._is_mujoco
        next_observations = np.full_like(observations, np.inf)
        rewards, terminated = np.zeros(len(indices)), np.zeros(len(indices), bool)
        for index in np.flatnonzero(~is_too_large):
            self._restore(observations[index])
            next_observations[index], rewards[index], terminated[index], *_ = self._env.step(actions[index])
        return ReplayedSteps(indices, next_observations, rewards, terminated, is_clipped)

    def compute_errors(self, steps: ReplayedSteps) -> Floats:
        """Return the absolute error of each step against the next stored observation, by dimension."""
        return np.abs(steps.next_observations - self.transitions.observations[steps.indices + 1])

    def estimate_tolerance(self, steps: ReplayedSteps) -> float:
        """Return the largest error that is a match. For float16 data, it includes the effect of rounding on a step."""
        selected = np.flatnonzero(~steps.is_clipped)[:PERTURBED_STEP_COUNT]
        indices, expected = steps.indices[selected], steps.next_observations[selected]
        if not self.rounding or not len(indices) or not np.isfinite(expected).all():
            return MATCH_TOLERANCE
        perturbation = 1 + self.rounding * np.random.default_rng(0).uniform(-1, 1, expected.shape)
        perturbed = self.replay_steps(indices, perturbation=perturbation).next_observations
        effects = np.abs(perturbed - expected) + self.rounding * np.abs(expected)
        return MATCH_TOLERANCE + 2 * float(np.quantile(effects.max(axis=1), MIN_MATCH_FRACTION))

    def compute_match_fraction(self, steps: ReplayedSteps) -> float:
        """Return the fraction of the unclipped `steps` that are within the tolerance, or 0 if there are none."""
        errors = self.compute_errors(steps)[~steps.is_clipped].max(axis=1)
        return float((errors < self.estimate_tolerance(steps)).mean()) if len(errors) else 0.0

    def find_wrong_rewards(self, steps: ReplayedSteps, state_error: Floats | float) -> Mask:
        """Return which stored rewards differ from the simulator's by more than `state_error` explains."""
        stored = self.transitions.rewards[steps.indices]
        tolerance = MATCH_TOLERANCE + state_error + (1e-6 + 4 * self.rounding) * np.abs(stored)
        is_checkable = self.has_known_outcomes and self.transitions.has_rewards
        return (np.abs(steps.rewards - stored) > tolerance) & ~steps.is_clipped & is_checkable


@contextmanager
def open_simulator(task: Task, transitions: Transitions) -> Iterator[Simulator | None]:
    """Yield a simulator for `transitions`, or None if the task's state cannot be restored from an observation."""
    with make_env(task) as env:
        restore = make_restore_function(env)
        yield None if restore is None else Simulator(task, env, restore, transitions)


def _was_float16(values: Floats) -> bool:
    """Detect values that were once rounded to float16. Multiples of 1/16 are exact in any dtype, and do not count."""
    sample = values[:1000].clip(-1e4, 1e4)
    return bool((sample.astype(np.float16) == sample).all() and (sample * 16 % 1).any())
