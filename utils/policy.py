"""The interface between a rollout and whatever chooses its actions."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import ArrayLike, NDArray


class Policy(Protocol):
    """Maps observations to actions, and may keep state for each of several concurrent episodes."""

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Discard the state of all episodes.

        Args:
            seeds: One seed for each of the next episodes. It determines all random numbers of that episode.
        """

    def act(
        self, observation: ArrayLike, goal: ArrayLike | None = None, *, episodes: Sequence[int] | None = None
    ) -> NDArray[Any]:
        """Return the actions for one environment step.

        Args:
            observation: Shape (observation_dim,) or (batch_size, observation_dim), in the environment's units.
            goal: Shape (goal_dim,) or (batch_size, goal_dim), for a goal-conditioned task.
            episodes: The episode index of each batch element, once some episodes have ended.
                By default, batch element i belongs to episode i.

        Returns:
            Shape (action_dim,) or (batch_size, action_dim), in the environment's units.
        """
