"""The discounted return-to-go, which Diffuser's value model learns (Janner et al. 2022)."""

import numpy as np
import torch
from torch import Tensor

from .critic import Critic

TERMINATION_PENALTY = -100.0  # as in Diffuser's released settings


class ReturnToGoCritic(Critic):
    """Labels a segment with Σ γᵗ rₜ to the end of its episode, where γ is `critic.discount`. Trains nothing."""

    def compute_labels(self) -> Tensor:
        from scipy.signal import lfilter  # slow to import

        segments, discount = self.segments, self.config.critic.discount
        is_terminal = (segments.remaining_steps == 1) & (segments.remaining_rewards == 1)
        rewards = (segments.rewards + TERMINATION_PENALTY * is_terminal).cpu().numpy()
        remaining_steps = segments.remaining_steps.cpu().numpy()
        # The return to the end of the dataset, minus the part that follows the episode.
        totals = np.append(lfilter([1.0], [1.0, -discount], rewards[::-1])[::-1], 0)
        returns = totals[:-1] - discount**remaining_steps * totals[np.arange(len(rewards)) + remaining_steps]
        return torch.from_numpy(returns).float().to(segments.device)
