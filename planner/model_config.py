"""The description of a model, from which its networks are built. Does not import torch."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from ..utils.parts import PartName
from ..utils.validation import FrozenModel
from .trajectory_spec import Size, TrajectorySpec


class ComponentConfig(FrozenModel):
    """The architecture of one named network."""

    network: PartName = "mlp"
    """A key of `BACKBONES` or a label for a denoiser, or a key of `VALUE_NETWORKS`. Other components are MLPs."""
    hidden_dims: Annotated[tuple[Size, ...], Field(min_length=1, max_length=9)]


class ModelConfig(TrajectorySpec):
    """A `TrajectorySpec`, the components that model it, and the inputs that they read."""

    components: dict[str, ComponentConfig]
    """Keyed by the names in `COMPONENT_BUILDERS`."""
    embedding_dim: Size
    """The size of the denoiser's embedding of the condition and the noise level."""
    discount: float
    """The discount of a plan's predicted return."""
    value_heads: Annotated[tuple[str, ...], Field(max_length=16)] = ()
    """The critic that labels each head of the value network. The first head gives the predicted return."""
    has_advantage_condition: bool = True
    """Whether the denoiser was conditioned on the advantage that the value heads predict, as cfg requires."""
    parameterization: str = "edm"
    """The denoiser's key in `PARAMETERIZATIONS`."""
    padded_horizon: Size | None = None
    """The length to which the denoiser pads the time axis for its backbone."""
    position_indices: tuple[NonNegativeInt, ...] = ()
    """The observation dimensions that are positions."""
    fourier_frequency_count: Annotated[int, Field(ge=0, le=16)] = 0
    """The number of octaves in the Fourier features of the positions and the goal."""
    condition_on_positions_only: bool = False
    """Hide all of the observation but its positions from the networks' condition.

    A route depends only on positions. A network that also reads the velocity extrapolates it, wherever the goal is.
    """
    translation_invariant_inverse_dynamics: bool = False
    """Give the inverse dynamics only the state without its positions, and the change of the positions.

    Given planned velocities too, the network copies them, and stalls where they are wrong.
    """

    route_lookahead: PositiveFloat | None = Field(default=None, exclude_if=lambda distance: distance is None)
    """The distance along a route from its nearest point to the controller's target."""

    @model_validator(mode="after")
    def _check_components(self) -> Self:
        is_required = {
            "denoiser": True,
            "value": bool(self.value_heads),
            "inverse_dynamics": self.uses_inverse_dynamics,
        }
        for name, expected in is_required.items():
            if (name in self.components) != expected:
                raise ValueError(f"components must {'' if expected else 'not '}contain {name!r}")
        if self.is_route != (self.route_lookahead is not None):
            raise ValueError("route_speed and route_lookahead must be set together")
        if any(index >= self.observation_dim for index in self.position_indices):
            raise ValueError(f"position_indices must be below {self.observation_dim}, got {self.position_indices}")
        for name in ("condition_on_positions_only", "translation_invariant_inverse_dynamics"):
            if getattr(self, name) and not self.position_indices:
                raise ValueError(f"{name} needs observation dimensions that are positions, such as those of a goal")
        if self.padded_horizon is not None and self.padded_horizon < self.horizon:
            raise ValueError(f"padded_horizon ({self.padded_horizon}) must be at least horizon ({self.horizon})")
        return self

    def to_spec(self) -> TrajectorySpec:
        """Return only the fields of `TrajectorySpec`."""
        return TrajectorySpec.parse(self.model_dump(include=set(TrajectorySpec.model_fields)))
