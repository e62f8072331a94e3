"""The configuration of the sampler. Imports no torch."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ..utils.errors import make_unknown_name_error
from ..utils.parts import LABEL_PATTERN, PartName
from ..utils.validation import FrozenModel
from .schedules import GUIDANCE_SCHEDULES, GuidanceSchedule, NoiseSchedule, get_sigmas
from .solvers import SOLVERS, find_solver, load_solver

ParameterValue = bool | int | float | str

# The fields that each rule sets for itself. The others are shared by the methods of a comparison.
RULE_FIELDS = frozenset({"scale", "shape", "target", "refinements", "refine_sigma", "parameters"})


class SamplerConfig(FrozenModel):
    """The settings that determine how a plan is sampled. Exported as `diffplan.Settings`."""

    scale: Annotated[float, Field(ge=0)] = 0.0
    """The guidance scale; w for cfg."""
    shape: GuidanceSchedule = "constant"
    """The guidance schedule: how the guidance weight depends on the noise level."""
    target: float = 0.0
    """For cfg: the advantage to condition on, in standard deviations."""
    refinements: Annotated[int, Field(ge=0, le=1000)] = 0
    """For drgd: the number of refinement iterations after the denoising steps."""
    refine_sigma: Annotated[float, Field(ge=1e-6, le=1000)] = 0.3
    """For drgd: the noise level of the refinement iterations."""
    steps: Annotated[int, Field(ge=1, le=1000)] = 3
    """The number of denoising steps."""
    sigma_max: Annotated[float, Field(gt=0, le=1000)] = 3.0
    """The first noise level."""
    sigma_min: Annotated[float, Field(ge=1e-6)] = 0.08
    """The last noise level."""
    schedule: NoiseSchedule = "exponential"
    """The noise schedule: variance-exploding exponential, or variance-preserving cosine."""
    solver: PartName = "ddim"
    """ddim (deterministic), ddpm (stochastic), dpmpp2m (second order), or a custom solver as FILE.py:NAME."""
    temperature: Annotated[float, Field(ge=0)] = 0.5
    """The factor on the initial noise and on the solver's noise."""
    candidates: Annotated[int, Field(ge=1, le=4096)] = 1
    """The number of plans sampled for each observation; the one with the highest objective is kept."""
    clip: bool = False
    """Clip each denoised sample to the range of the dataset."""
    blend: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the auxiliary value heads, relative to the first head."""
    proposal: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The actor mixing weight: before each step, move the first action this fraction of the way to the actor's."""
    parameters: dict[str, ParameterValue] = Field(exclude_if=lambda values: not values, default_factory=dict)
    """The values of the rule's own parameters."""

    @field_validator("*", mode="before")
    @classmethod
    def _check_type(cls, value: Any, info: ValidationInfo) -> Any:
        """Reject what pydantic would coerce, such as steps=True. Its strict mode would also reject numpy scalars."""
        if info.field_name == "solver" and callable(value):  # never a name: checkpoints are validated too
            return load_solver(value)
        expected_type = cls.model_fields[str(info.field_name)].annotation
        if expected_type is bool and not isinstance(value, bool):
            raise ValueError("must be true or false")
        if expected_type in (int, float) and (isinstance(value, bool) or not isinstance(value, Real)):
            raise ValueError("must be an integer" if expected_type is int else "must be a number")
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.solver not in SOLVERS and not LABEL_PATTERN.fullmatch(self.solver):
            raise make_unknown_name_error("solver", self.solver, SOLVERS)
        if self.sigma_min >= self.sigma_max:
            raise ValueError(f"sigma_min ({self.sigma_min}) must be below sigma_max ({self.sigma_max})")
        return self

    def __hash__(self) -> int:
        return hash(tuple((vars(self) | {"parameters": frozenset(self.parameters.items())}).values()))

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`, which may name fields and rule parameters alike."""
        if "solver" in changes:
            changes["solver"] = load_solver(changes["solver"])
        changed_parameters = {name: changes.pop(name) for name in self.parameters if name in changes}
        parameters = changes.pop("parameters", self.parameters)
        return super().replace(
            **changes, parameters=parameters | changed_parameters if changed_parameters else parameters
        )

    def get_value(self, name: str) -> Any:
        """Return the value of the field or rule parameter `name`."""
        return self.parameters[name] if name in self.parameters else getattr(self, name)

    def format_values(self, names: Iterable[str]) -> str:
        """Format the fields and rule parameters in `names`, as in "scale 2.0, shape constant"."""
        return ", ".join(f"{name} {self.get_value(name)}" for name in names)

    @property
    def solver_noise_draws(self) -> int:
        """The number of noise tensors for the initial sample and the solver. A rule may declare more."""
        return self.steps if find_solver(self.solver).is_stochastic else 1

    def get_sigma_pairs(self) -> list[tuple[float, float]]:
        """Return `(sigma, next_sigma)` for each denoising step, then for each refinement iteration."""
        sigmas = get_sigmas(self.schedule, self.steps, self.sigma_max, self.sigma_min)
        refinement_count = self.refinements if self.scale else 0
        return [*zip(sigmas, [*sigmas[1:], 0.0], strict=True), *[(self.refine_sigma, 0.0)] * refinement_count]

    def keep_last_steps(self, step_count: int) -> Self:
        """Return the config whose steps are the last `step_count` denoising steps of this one, and its refinements."""
        sigma = self.get_sigma_pairs()[self.steps - step_count][0]
        return self.replace(steps=step_count, sigma_max=max(sigma, math.nextafter(self.sigma_min, math.inf)))

    def get_guidance_weights(self) -> list[float]:
        """Return the guidance weight η of each step."""
        return [self.scale * GUIDANCE_SCHEDULES[self.shape](*pair) for pair in self.get_sigma_pairs()]

    def get_runtime_parameters(self) -> list[float]:
        """Return the inputs of a traced graph: each step's guidance weight, then `target`, `blend` and `proposal`."""
        return [*self.get_guidance_weights(), self.target, self.blend, self.proposal]

    def get_structure(self) -> Self:
        """Return a canonical config that is equal for all configs that can share one traced graph."""
        has_refinements = bool(self.refinements and self.scale)
        return self.replace(
            scale=float(has_refinements), shape="constant", target=0, blend=0, proposal=float(self.proposal > 0)
        )
