"""The training config. Its defaults suit a million transitions; `defaults` adapts them to a dataset.

A field with an alias is read and written by that alias, which is its key in config.toml.
"""

from typing import Annotated, Any, Self

import tomli_w
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..guidance.config import SamplerConfig
from ..utils.errors import DiffplanError
from ..utils.migrations.run import RENAMED_CONFIG_KEYS
from ..utils.parts import PartName
from ..utils.provenance import Physics
from ..utils.validation import FrozenModel, flatten_dict

MAX_HORIZON = 512
DEFAULT_LOOKAHEAD_STEPS = 16.0
MAX_SEED = 2**63 - 1
# The keys that have only one valid value under `goals.stitch`.
ROUTE_SETTINGS: dict[str, Any] = {
    "inverse_dynamics": True,
    "critics": ["route"],
    "octaves": 0,
    "goals.condition_on_positions_only": True,
    "goals.translation_invariant_inverse_dynamics": True,
    "value.network": "route",
    "denoiser.backbone": "route",
    "denoiser.parameterization": "edm",
    "denoiser.conditional_moments": False,
    "denoiser.pad_horizon": False,
}

LayerDim = Annotated[int, Field(ge=1, le=4096)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]


class _ConfigTable(FrozenModel):
    @field_validator("*", mode="before")
    @classmethod
    def _check_boolean_type(cls, value: Any, info: ValidationInfo) -> Any:
        """Disable pydantic's conversions of `seed=True` to 1, and of `prior_only="no"` to False."""
        expects_boolean = cls.model_fields[str(info.field_name)].annotation is bool
        if isinstance(value, bool) != expects_boolean:
            raise ValueError("must be true or false" if expects_boolean else "must not be true or false")
        return value


class StageConfig(_ConfigTable):
    """The optimization settings and the size of one network."""

    gradient_steps: PositiveInt = Field(alias="steps")
    """The number of gradient steps."""
    batch_size: int = Field(alias="batch", ge=1, le=65_536)
    """The number of transitions or segments in each gradient step."""
    learning_rate: PositiveFloat
    """The peak of a schedule that warms up, stays constant, and then decays linearly to 0."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay, as in AdamW."""
    hidden_dims: tuple[LayerDim, ...] = Field(alias="widths", min_length=2, max_length=9)
    """The sizes of the hidden layers, or of the backbone's levels."""


class TemporalDifferenceConfig(StageConfig):
    """A stage that regresses on n-step targets."""

    discount: OpenFraction
    """The discount factor γ."""
    n_step: int = Field(ge=1, le=1000)
    """The number of rewards in each target before it bootstraps."""


class StateValueConfig(TemporalDifferenceConfig):
    """The `[critic]` table."""

    expectile: OpenFraction
    """IQL's expectile. At 0.5, V is the dataset's mean return from a state; toward 1, its maximum."""


class ActorCriticConfig(TemporalDifferenceConfig):
    """The `[actor_critic]` table."""

    bc_weight: NonNegativeFloat
    """The behavior-cloning weight β. With a trust region, its lower bound."""
    trust_region: NonNegativeFloat = 1.0
    """κ: β rises until the actor is within κ times the dataset's action noise of its mean action. 0 keeps β fixed."""
    normalize_advantage: bool = Field(default=True, alias="relative")
    """Divide each advantage by Q's sensitivity to the action in that state, so that one scale suits all states."""
    use_double_q: bool = True
    """Train two Q networks, on disjoint halves of the dataset. The second one validates the actor's gain."""
    pessimism: float = Field(default=1.0, ge=0, le=1)
    """The target moves this fraction of the way from their mean to their minimum. 1 is clipped double Q-learning."""
    ensemble_size: int = Field(default=1, ge=1, le=64)
    """The number of independent actor-critics, whose advantages are averaged."""
    tau: OpenFraction = 0.03
    """The Polyak averaging coefficient of the target networks."""


class SegmentStageConfig(StageConfig):
    """A stage that trains on noisy trajectory segments."""

    return_weighting_beta: NonNegativeFloat = Field(default=0.0, alias="selectivity")
    """β: an episode whose return is a fraction g below the 90th percentile has the sampling weight exp(−β g)."""
    state_noise: NonNegativeFloat = 0.0
    """Noise on each segment's first state, as a fraction of the change over one stride. Plans learn to recover."""


class ValueConfig(SegmentStageConfig):
    """The `[value]` table."""

    network: str = "mlp"
    """A name in `planner.value_networks.VALUE_NETWORKS`."""
    normalize_gradient: bool = True
    """Divide each head's gradient by its median norm. Otherwise, a scale multiplies the gradient of its label."""


class DenoiserConfig(SegmentStageConfig):
    """The `[denoiser]` table."""

    backbone: PartName = "unet"
    """A name in `planner.backbones.BACKBONES`, or a user-defined backbone."""
    parameterization: str = "edm"
    """What the backbone predicts, and its loss: `edm` or `flow-matching`."""
    noise_augmentation_fraction: float = Field(default=0.0, alias="stray_share", ge=0, le=1)
    """The fraction of segments whose noise is up to 4 times the σ passed to the denoiser, as in guided sampling."""
    pad_horizon: bool = False
    """Pad the time axis to a power of two inside the denoiser."""
    conditional_moments: bool = False
    """Precondition the denoiser by each element's mean and std given the state, which the `moments` stage learns."""
    action_response: bool = False
    """Learn the first action's effect on later states, in the `response` stage. It needs `conditional_moments`."""


class GoalConfig(_ConfigTable):
    """The `[goals]` table, which only goal-conditioned tasks read. A position is the dimensions that a goal sets."""

    stitch: bool = Field(default=False, exclude_if=lambda stitch: not stitch)
    """Plan routes, learned from paths that are stitched across episodes. Otherwise, relabel goals in hindsight."""
    lookahead_steps: PositiveFloat = Field(
        default=DEFAULT_LOOKAHEAD_STEPS, exclude_if=lambda steps: steps == DEFAULT_LOOKAHEAD_STEPS
    )
    """The controller heads for the point of a route that a fast agent would reach in this many steps."""
    condition_on_positions_only: bool = True
    """Hide the rest of the current state from the networks, which would otherwise extrapolate the velocity."""
    translation_invariant_inverse_dynamics: bool = True
    """Give the inverse dynamics the change of position, and neither the position nor planned velocities."""
    arrival_fraction: float = Field(default=0.3, gt=0, le=1)
    """The fraction of the task's goal radius within which a trajectory counts as having reached a hindsight goal."""


class TrainConfig(_ConfigTable):
    """Everything that determines a training run, apart from its dataset."""

    task: str | None = None
    """The name of the task, if the dataset does not specify it, or "none" for data with no simulator."""
    physics: Physics | None = None
    """The MuJoCo model. By default, the one that generated the dataset."""
    time_limit: PositiveInt | None = None
    """The maximum number of steps in an episode. By default, the task's."""
    env_arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`."""
    action_low: float | tuple[float, ...] | None = None
    """Without a simulator, the lower bound of all action dimensions or of each. By default, the dataset's minimum."""
    action_high: float | tuple[float, ...] | None = None
    """Like `action_low`, the upper bound."""
    seed: int = Field(default=0, ge=0, le=MAX_SEED)
    """Determines the initial weights, the batches and the noise."""
    max_gradient_steps: PositiveInt | None = Field(default=None, alias="steps")
    """Caps the gradient steps of every stage whose `steps` the user did not set."""
    horizon: int = Field(default=4, ge=1, le=MAX_HORIZON)
    """The number of steps in a plan."""
    stride: int = Field(default=1, ge=1, le=1000)
    """The number of environment steps between consecutive steps of a plan."""
    inverse_dynamics: bool = False
    """Plan states only, and predict each action from two consecutive states."""
    prior_only: bool = False
    """Train no critics and no value model, to plan with a user-defined objective."""
    critics: tuple[PartName, ...] = Field(default=("critic", "actor_critic"), min_length=1, max_length=16)
    """Names in `train.critics.CRITICS`, or user-defined critics. The value model has one head for each."""
    noise_range: tuple[PositiveFloat, PositiveFloat] = (0.08, 4.0)
    """The minimum and maximum σ in training. log σ is uniform between them."""
    first_action_weight: PositiveFloat = 10.0
    """The weight of the executed step in the denoising loss, relative to the other steps."""
    first_action_weight_decay: float = Field(default=0.0, ge=0, le=1)
    """The fraction of that extra weight which each later step keeps."""
    embedding_dim: LayerDim = Field(default=64, alias="context")
    """The size of the embedding of the state, σ and the advantage, which every backbone block receives."""
    fourier_frequency_count: int = Field(default=0, alias="octaves", ge=0, le=16)
    """The number of Fourier features of each position dimension, at 1, 2, 4, ... radians per standard deviation."""
    target_action_deviation: NonNegativeFloat = Field(default=0.8, alias="guidance_shift")
    """A default scale moves actions by up to this multiple of the dataset's action noise. 0 uses planning.scale."""
    improvement_scale: NonNegativeFloat = 0.2
    """The estimated relative policy improvement at which half of `guidance_shift` applies. With 0, all of it does."""
    min_estimated_improvement: NonNegativeFloat = Field(default=0.0, alias="least_headroom")
    """The default scale is 0 unless the critics estimate this relative policy improvement."""
    goals: GoalConfig = GoalConfig()
    """Conditioning and control in a goal-conditioned task."""
    critic: StateValueConfig = StateValueConfig(
        steps=5000, batch=512, learning_rate=2e-3, widths=(128, 128, 128), discount=0.997, n_step=20, expectile=0.6
    )
    """V(s) of the behavior policy."""
    actor_critic: ActorCriticConfig = ActorCriticConfig(
        steps=8000, batch=512, learning_rate=2e-3, widths=(192, 192, 192), discount=0.99, n_step=3, bc_weight=0.01
    )
    """An improved policy near the data, and its Q(s, a)."""
    value: ValueConfig = ValueConfig(
        steps=4000, batch=1024, learning_rate=6e-3, weight_decay=0.1, widths=(128, 128, 128)
    )
    """J(x, σ), whose gradient guides the planner."""
    denoiser: DenoiserConfig = DenoiserConfig(
        steps=4000, batch=512, learning_rate=8e-3, weight_decay=0.1, widths=(32, 64, 64), selectivity=10
    )
    """D(x, σ)."""
    inverse: StageConfig = StageConfig(steps=3000, batch=512, learning_rate=3e-3, widths=(128, 128))
    """The inverse dynamics of state-only or strided plans."""
    moments: StageConfig = StageConfig(steps=4000, batch=512, learning_rate=5e-3, weight_decay=0.05, widths=(256, 256))
    """The conditional mean and std of segments, for `denoiser.conditional_moments`."""
    response: StageConfig = StageConfig(
        steps=3000, batch=512, learning_rate=8e-3, weight_decay=0.05, widths=(128, 128, 128)
    )
    """The effect of the first action on later states, for `denoiser.action_response`."""
    sampler_config: SamplerConfig = Field(
        default=SamplerConfig(scale=0.4, steps=3, sigma_min=0.15, temperature=0.2, blend=1.0, clip=True),
        alias="planning",
    )
    """The default sampler settings of the checkpoint."""

    @property
    def critic_names(self) -> tuple[str, ...]:
        """The critics of `critics` that label segments. The value of a route needs none."""
        return () if self.goals.stitch else self.critics

    @property
    def has_action_response(self) -> bool:
        """Whether `denoiser.action_response` applies: plans have moments, and an action before a later state."""
        has_later_states = self.horizon > 1 and self.stride == 1 and not self.inverse_dynamics
        return self.denoiser.action_response and self.denoiser.conditional_moments and has_later_states

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.noise_range[0] >= self.noise_range[1]:
            raise ValueError(f"noise_range must be [minimum, maximum], got {list(self.noise_range)}")
        try:
            tomli_w.dumps(self.env_arguments)
        except TypeError:
            raise ValueError(
                f"env_arguments must hold only TOML values, which exclude null, got {self.env_arguments!r:.60}"
            ) from None
        if len(set(self.critics)) < len(self.critics):
            raise ValueError(f"critics must be unique, got {list(self.critics)}")
        if self.goals.stitch:
            self._check_stitching()
        return self

    def _check_stitching(self) -> None:
        values = dict(flatten_dict(self.model_dump(mode="json")))
        for key, expected in ROUTE_SETTINGS.items():
            if (actual := values[key]) != expected:
                raise ValueError(f"goals.stitch = true needs {key} = {expected!r}, got {actual!r}")

    @classmethod
    def format_validation_error(cls, error: ValidationError) -> DiffplanError:
        """Name the replacement of every renamed key in `error`, or else describe its first failure."""
        renames = [
            f"{'.'.join(map(str, details['loc']))} is now {RENAMED_CONFIG_KEYS[str(details['loc'][-1])]}"
            for details in error.errors()
            if details["type"] == "extra_forbidden" and details["loc"][-1] in RENAMED_CONFIG_KEYS
        ]
        if renames:
            return DiffplanError(f"renamed settings: {', '.join(renames)}")
        return super().format_validation_error(error)


STAGE_NAMES = tuple(name for name, field in TrainConfig.model_fields.items() if isinstance(field.default, StageConfig))
