"""Read data that is one continuous trajectory, as in D4RL's Maze2D, where a flag marks only a change of goal."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..envs.tasks import make_env
from ..utils.provenance import Task
from .transitions import Transitions

# A step is a reset if it is this many times as long as the 99th percentile.
RESET_DISTANCE_FACTOR = 3
MEASURED_STEP_COUNT = 20_000
PROBED_REWARD_COUNT = 20


def join_trajectory(transitions: Transitions, task: Task) -> Transitions:
    """Keep flags only at real discontinuities, and correct the two off-by-one errors of D4RL's generator."""
    if len(transitions) < 2:
        return transitions
    is_flagged = transitions.is_flagged
    observations, rewards = transitions.observations.copy(), transitions.rewards.copy()
    with make_env(task.replace(arguments={})) as env:  # the stored rewards are for the fixed goal
        env.reset(seed=0)
        simulator: Any = env.unwrapped

        def replay_step(index: int | np.integer[Any]) -> tuple[NDArray[np.float64], float]:
            # float32, so that the dataset's hash does not depend on the source's dtype.
            simulator.restore(observations[index].astype(np.float32))
            return simulator.step(transitions.actions[index])[:2]  # type: ignore[no-any-return]

        # The generator stores the reward of a row's own observation, which the preceding step earned.
        changes = np.flatnonzero((rewards[:-1] != rewards[1:]) & ~is_flagged[:-1] & ~np.roll(is_flagged, 1)[:-1])
        are_rewards_late = len(changes) > 0 and all(
            replay_step(index)[1] == rewards[index + 1] for index in changes[:PROBED_REWARD_COUNT]
        )
        # After a change of goal, it repeats the previous observation, although the simulator has stepped.
        repeats = np.flatnonzero(is_flagged[:-1] & (observations[:-1] == observations[1:]).all(axis=1))
        for index in repeats:
            observations[index + 1], reward = replay_step(index)
            if are_rewards_late:
                rewards[index + 1] = reward

    distances = np.abs(np.diff(observations, axis=0))
    is_jump = distances > RESET_DISTANCE_FACTOR * np.quantile(distances[:MEASURED_STEP_COUNT], 0.99, axis=0)
    # A wall changes the velocity at once, so in an unflagged row only the position can indicate a reset.
    is_reset = np.where(is_flagged[:-1], is_jump.any(axis=1), is_jump[:, task.goal_indices].any(axis=1))
    discontinuities = np.append(is_reset, is_flagged[-1])
    if transitions.discontinuities is not None:
        discontinuities[:-1] = transitions.discontinuities[:-1]
        discontinuities[repeats] = False
    if are_rewards_late:
        rewards = np.where(np.append(discontinuities[:-1], True), rewards, np.roll(rewards, -1))
    return replace(
        transitions,
        observations=observations,
        rewards=rewards,
        terminals=np.zeros_like(is_flagged),
        timeouts=is_flagged & discontinuities,
        discontinuities=discontinuities,
    )
