"""Replace a dataset's rewards with a user-defined function, and detect rewards that cannot guide."""

from dataclasses import replace

import numpy as np
import torch

from ..data.dataset import Dataset
from ..planner.objectives import Objective, Trajectories
from ..utils.errors import DiffplanError
from ..utils.user_code import format_exception, load_function
from .segment_dataset import CHUNK_SIZE


@torch.no_grad()
def relabel_rewards(dataset: Dataset, reward: str | Objective) -> Dataset:
    """Return `dataset` with the rewards that `reward` computes.

    Args:
        dataset: The transitions to relabel.
        reward: An objective, or its "FILE.py:NAME". It receives each transition and the next as a float32 plan of two
            steps. The last transition of an episode is repeated.
    """
    function = load_function(reward, "reward") if isinstance(reward, str) else reward
    indices = np.arange(len(dataset.rewards))
    next_indices = indices + 1
    next_indices[dataset.episode_starts + dataset.episode_lengths - 1] -= 1
    rewards = np.empty_like(dataset.rewards)
    for start in range(0, len(indices), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        pairs = np.column_stack([indices[chunk], next_indices[chunk]])
        plans = Trajectories(
            *(torch.from_numpy(part[pairs]).float() for part in (dataset.observations, dataset.actions))
        )
        try:
            output = function(plans)
        except Exception as error:
            raise DiffplanError(f"the reward failed: {format_exception(error)}") from error
        if not isinstance(output, torch.Tensor) or output.shape != (len(pairs),) or not output.float().isfinite().all():
            raise DiffplanError(
                f"a reward must return a finite tensor of shape ({len(pairs)},), one value for each plan"
            )
        rewards[chunk] = output.float().numpy()
    return replace(dataset, rewards=rewards)


def has_reward_signal(dataset: Dataset) -> bool:
    """Return whether the critics' returns can depend on the actions.

    A constant reward does only if it is nonzero and episodes terminate, as in a balancing task. Goal-conditioned
    training ignores the dataset's rewards.
    """
    rewards = dataset.rewards
    is_survival_reward = rewards[0] != 0 and dataset.terminated.any()
    return bool(dataset.task.has_goal or rewards.min() < rewards.max() or is_survival_reward)
