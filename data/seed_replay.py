"""Replay episodes from their stored reset seeds, which works in any deterministic environment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..envs.registry import Env
from ..envs.tasks import make_env
from ..utils.provenance import NO_TASK, Task
from .diagnosis import MAX_DYNAMICS_ERROR
from .episodes import find_boundaries
from .simulator import MATCH_TOLERANCE
from .statistics import compute_rms
from .step_index import StepIndex
from .transitions import Floats, Transitions

MAX_EPISODE_COUNT = 20
MAX_STEP_COUNT = 50


@dataclass
class SeedReplay:
    """The outcome for the episodes whose seed reproduces their first observation.

    Attributes:
        matched_count: The episodes whose replayed observations all match.
        drifted_count: The episodes whose first mismatch is small, as after a change of numerics.
        contradicted_count: The episodes whose first mismatch is comparable to a whole step.
        wrong_reward_count: The matched episodes with a reward that does not match.
    """

    matched_count: int = 0
    drifted_count: int = 0
    contradicted_count: int = 0
    wrong_reward_count: int = 0

    @property
    def episode_count(self) -> int:
        return self.matched_count + self.drifted_count + self.contradicted_count


def replay_from_seeds(transitions: Transitions, seeds: Sequence[int | None], task: Task) -> SeedReplay:
    """Replay the start of each of the first episodes in `task`. `seeds` has the reset seed of each, or None."""
    boundaries, result = find_boundaries(transitions, NO_TASK), SeedReplay()
    if len(boundaries.lengths) == len(transitions):
        return result
    scale = StepIndex(transitions, boundaries, task).scale
    with make_env(task) as env:
        for seed, start, length in zip(seeds, boundaries.first_indices, boundaries.lengths, strict=False):
            if seed is None:
                continue
            rows = slice(start, start + min(length, MAX_STEP_COUNT))
            observations, rewards = _replay_actions(env, seed, transitions.actions[rows])
            stored = transitions.observations[rows][: len(observations)]
            is_close = np.isclose(observations, stored, rtol=1e-7, atol=MATCH_TOLERANCE).all(axis=1)
            if is_close.all():
                result.matched_count += 1
                stored_rewards = transitions.rewards[rows][: len(rewards)]
                result.wrong_reward_count += not np.allclose(rewards, stored_rewards, atol=MATCH_TOLERANCE)
            elif is_close[0] and np.array_equal(observations, _replay_actions(env, seed, transitions.actions[rows])[0]):
                # The states agree up to the first mismatch, so that is the error of a single step.
                error = compute_rms((observations - stored) / scale)[is_close.argmin()]
                result.contradicted_count += bool(error > MAX_DYNAMICS_ERROR)
                result.drifted_count += bool(error <= MAX_DYNAMICS_ERROR)
    return result


def _replay_actions(env: Env, seed: int, actions: Floats) -> tuple[Floats, Floats]:
    """Return the observation before each action and the reward after it, until the episode ends."""
    observation, observations, rewards = env.reset(seed=seed)[0], [], []
    for action in actions:
        observations.append(np.array(observation, float).ravel())
        observation, reward, terminated, truncated, _ = env.step(action.reshape(env.action_space.shape or ()).copy())
        rewards.append(float(reward))
        if terminated or truncated:
            break
    return np.array(observations), np.array(rewards)
