"""The records that a checkpoint stores beside its model."""

from typing import Any

from pydantic import PositiveInt

from ..guidance.config import SamplerConfig
from ..utils.provenance import DataSummary, Physics, Task
from ..utils.validation import FrozenModel


class TuningTrial(FrozenModel):
    """The score of one sampler config during tuning."""

    scale: float
    family: str
    """The values of the other searched settings, such as "shape sigma"."""
    score: float
    episode_count: int
    standard_error: float | None = None
    smoothed_score: float | None = None
    """The score that the search estimates from this trial and those at neighboring scales."""


class TuningRecord(FrozenModel):
    """How a rule's sampler config was found in the simulator."""

    episode_count: int
    physics: Physics
    replan_every: int
    trials: list[TuningTrial]
    initial_config: SamplerConfig | None = None
    """The untuned config, from which a later search also starts."""
    progress: list[tuple[int, float]] = []  # noqa: RUF012 - pydantic copies defaults
    """Pairs of the number of episodes spent and the tuning score of the best trial at that point."""
    context_hash: str | None = ""
    """A hash of the task overrides and user code used in tuning: empty if there were none, None if unknown."""
    good_scale_range: tuple[float, float] | None = None
    """The lowest and highest scale whose score is close to the best."""
    is_at_edge: bool = False
    """Whether the best scale lies at an edge of the searched range."""


class Preset(FrozenModel):
    """The stored sampler config of one guidance rule."""

    sampler_config: SamplerConfig
    tuning: TuningRecord | None = None


class Metadata(FrozenModel):
    """The provenance of a model, and its default settings for planning."""

    task: Task
    data: DataSummary
    train_config: dict[str, Any]
    """A record of how the model was trained. Planning does not read it."""
    validation_losses: dict[str, float]
    sampler_config: SamplerConfig
    """The config from which a rule without a preset starts."""
    replan_every: PositiveInt = 1
    """The number of environment steps that a policy executes from each plan, by default."""
    presets: dict[str, Preset]
    """Keyed by `Rule.preset_key`."""
    has_custom_reward: bool = False
    """Whether the critics learned a user-defined reward instead of the task's."""
