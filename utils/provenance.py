"""The task, physics and dataset that a planner belongs to. Every score is reported with them."""

import re
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from .dict_observations import ObservationKeys
from .validation import FrozenModel

Physics = Literal["d4rl", "gymnasium"]

# Environments that terminate when the body falls. In other environments, a termination may be a success.
TERMINATES_ON_FALL = re.compile(r"(hopper|walker2d|ant|humanoid|inverted(double)?pendulum)(-v\d+)?", re.IGNORECASE)


class Task(FrozenModel):
    """A serializable description of an environment."""

    name: str
    """A built-in task or a Gymnasium id, optionally prefixed with the `module:` that registers it."""
    physics: Physics = "gymnasium"
    time_limit: PositiveInt | None = None
    reference_returns: tuple[float, float] | None = None
    """The returns that map to normalized scores of 0 and 100."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`."""
    wrappers: tuple[tuple[str, dict[str, Any]], ...] = ()
    """Class names in `gymnasium.wrappers`, with their keyword arguments."""
    goal_indices: tuple[NonNegativeInt, ...] = Field(default=(), exclude_if=lambda indices: not indices)
    """The observation dimensions that a goal specifies."""
    goal_radius: float | None = Field(default=None, exclude_if=lambda radius: radius is None)
    """The distance within which a goal is reached, or None if the task does not define one."""
    observation_keys: ObservationKeys = Field(default=(), exclude_if=lambda keys: not keys)
    """The name and size of each vector in a dict observation, in the order in which they are concatenated."""
    has_simulator: bool = Field(default=True, exclude_if=lambda has_simulator: has_simulator)
    """False for `NO_TASK`, and for an environment that has spaces but cannot step."""

    @property
    def has_goal(self) -> bool:
        return bool(self.goal_indices)

    @property
    def terminates_on_fall(self) -> bool:
        return TERMINATES_ON_FALL.fullmatch(self.name) is not None

    def normalize_returns(self, returns: Any) -> Any:
        """Return normalized scores, or `returns` unchanged if the task has no reference returns."""
        if self.reference_returns is None:
            return returns
        low, high = self.reference_returns
        return 100 * (returns - low) / (high - low)


NO_TASK = Task.model_construct(name="none", has_simulator=False)  # validating it would slow down every import
NO_SIMULATOR_NOTE = "There is no simulator: the data was not validated against one, and the planner has no score."


class DataSummary(FrozenModel):
    """The identity and statistics of a training dataset."""

    name: str
    provenance: str
    """One of original, regenerated, stand-in, collected, minari and external, joined by "+" for a mixture."""
    sha256: str
    transition_count: int
    episode_count: int
    mean_return: float
    comparable: bool = True
    """Whether `mean_return` is comparable with returns in the task. If not, `notes` gives the reason."""
    notes: tuple[str, ...] = ()
    """Results of data validation, as sentences to print beside a score."""
