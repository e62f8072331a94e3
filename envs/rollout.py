"""Batched rollouts: one policy call per step serves all running episodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from ..utils.errors import DiffplanError
from ..utils.policy import Policy
from .goals import find_goal_owner, get_goal
from .tasks import Env, is_built_in, make_env

Floats = NDArray[np.floating[Any]]

DEFAULT_TIME_LIMIT = 1000  # for an environment that has none
INITIAL_CAPACITY = 1000  # steps; the buffers grow if episodes are longer
REPRODUCIBILITY_SEEDS = (0, 1, 2)
REPRODUCIBILITY_STEPS = 100


@dataclass(frozen=True)
class Episode:
    """An executed episode, in the environment's units. A user-defined metric is a function of this.

    Attributes:
        seed: The seed of the environment and of the policy.
        observations: Shape (step_count + 1, observation_dim). float64 if the environment's observations are.
        actions: Shape (step_count, action_dim).
        rewards: Shape (step_count,).
        terminated: Whether the environment ended the episode before its time limit.
        goal: The goal at the start, shape (goal_dim,), or None if the task has no goals.
        success: Whether any step's `info` reported `success` or `is_success`. None if none had either key.
    """

    seed: int
    observations: Floats
    actions: Floats
    rewards: NDArray[np.float64]
    terminated: bool
    goal: NDArray[np.float64] | None = None
    success: bool | None = None

    @property
    def fell(self) -> bool:
        """The public name of `terminated`."""
        return self.terminated


class RolloutStep(NamedTuple):
    """A step that is about to be executed. Each array has one row for each index in `episodes`."""

    step: int
    episodes: Sequence[int]  # the indices of the running episodes
    envs: Sequence[Env]  # all environments, by episode index
    observations: Floats
    goals: NDArray[np.float64] | None
    actions: Floats


def run_episodes(
    env_spec: EnvSpec,
    policy: Policy,
    seeds: Sequence[int],
    *,
    reset_options: Mapping[str, Any] | None = None,
    callback: Callable[[RolloutStep], None] | None = None,
) -> list[Episode]:
    """Run one episode for each seed, concurrently.

    Args:
        env_spec: The environment, from `make_env_spec`.
        policy: Is reset with `seeds`, and then called once per step with the observations of the running episodes.
        seeds: The seed of each episode.
        reset_options: Passed to each environment's `reset` as `options`.
        callback: Called at each step, after the policy and before the environments.

    Raises:
        DiffplanError: The environment failed, or an action or a reward is invalid.
    """
    with ExitStack() as stack:
        envs = [stack.enter_context(make_env(env_spec)) for _ in seeds]
        start_observations = [
            np.array(env.reset(seed=seed, options=dict(reset_options) if reset_options else None)[0])
            for env, seed in zip(envs, seeds, strict=True)
        ]
        policy.reset(seeds)
        time_limit = env_spec.max_episode_steps or DEFAULT_TIME_LIMIT
        episodes = _step_until_done(envs, policy, seeds, np.array(start_observations), time_limit, callback)
    for episode in episodes:
        if not np.isfinite(episode.rewards).all():
            raise DiffplanError(f"{env_spec.id} returned a reward that is not finite, with seed={episode.seed}")
    return episodes


def _step_until_done(
    envs: Sequence[Env],
    policy: Policy,
    seeds: Sequence[int],
    start_observations: NDArray[Any],
    time_limit: int,
    callback: Callable[[RolloutStep], None] | None,
) -> list[Episode]:
    count, action_space = len(envs), envs[0].action_space
    action_shape = action_space.shape or ()
    action_dim, capacity = math.prod(action_shape), min(time_limit, INITIAL_CAPACITY)
    observations = np.empty((capacity + 1, *start_observations.shape), _promote_to_float(start_observations.dtype))
    actions = np.empty((capacity, count, action_dim), _promote_to_float(action_space.dtype))
    rewards = np.empty((capacity, count))
    observations[0] = start_observations
    start_goals, goal_owners = [get_goal(env) for env in envs], [find_goal_owner(env) for env in envs]
    lengths, terminations = [time_limit] * count, [False] * count
    successes: list[bool | None] = [None] * count
    running = list(range(count))
    selection: slice | NDArray[np.intp] = slice(None)  # indexes the running episodes faster than a list does

    for step in range(time_limit):
        if step == len(rewards):
            observations, actions, rewards = (np.concatenate([x, x]) for x in (observations, actions, rewards))
        inputs = observations[step, selection].reshape(len(running), -1).copy()
        goals = None if goal_owners[0] is None else np.array([goal_owners[i].desired_goal for i in running], float)
        outputs = np.asarray(policy.act(inputs, goals, episodes=running))
        if outputs.shape != (len(running), action_dim):
            raise DiffplanError(f"the policy must return shape {(len(running), action_dim)}, got {outputs.shape}")
        if not np.isfinite(outputs).all():
            raise DiffplanError(f"the policy returned an action that is not finite at step {step}")
        actions[step, selection] = outputs
        if callback is not None:
            callback(RolloutStep(step, running, envs, inputs, goals, outputs))

        env_actions = actions[step].reshape(count, *action_shape).copy()  # an environment may modify its action
        next_observations, step_rewards, has_ended = observations[step + 1], rewards[step], False
        for index in running:
            next_observations[index], step_rewards[index], terminated, truncated, info = envs[index].step(
                env_actions[index]
            )
            if "success" in info or "is_success" in info:
                successes[index] = successes[index] or bool(info.get("success") or info.get("is_success"))
            if terminated or truncated:
                lengths[index], terminations[index], has_ended = step + 1, terminated, True
        if has_ended:
            running = [index for index in running if lengths[index] > step + 1]
            selection = np.array(running, np.intp)
            if not running:
                break

    return [
        Episode(
            seed,
            observations[: length + 1, index].reshape(length + 1, -1),
            actions[:length, index],
            rewards[:length, index],
            bool(terminations[index]),
            start_goals[index],
            successes[index],
        )
        for index, (seed, length) in enumerate(zip(seeds, lengths, strict=True))
    ]


def _promote_to_float(dtype: Any) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float32)


def is_reproducible(env_spec: EnvSpec) -> bool:
    """Return whether equal seeds and actions give equal episodes, in a few short trials.

    This is false for an environment that uses the clock, an unseeded generator of its own, or state that its instances
    share. Episodes of such an environment are not paired by their seeds.
    """
    if is_built_in(env_spec):
        return True
    first = [_record_trial(env_spec, seed) for seed in REPRODUCIBILITY_SEEDS]
    return first[::-1] == [_record_trial(env_spec, seed) for seed in reversed(REPRODUCIBILITY_SEEDS)]


def _record_trial(env_spec: EnvSpec, seed: int) -> bytes:
    with make_env(env_spec) as env:
        values = [np.array(env.reset(seed=seed)[0], float), get_goal(env)]
        env.action_space.seed(seed)
        for _ in range(REPRODUCIBILITY_STEPS):
            observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            values += [np.array(observation, float), np.array(reward, float), get_goal(env)]
            if terminated or truncated:
                break
    return b"".join(value.tobytes() for value in values if value is not None)
