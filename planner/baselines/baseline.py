"""The base class of a baseline: a deterministic function from the observation and the goal to an action."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NoReturn

from numpy.typing import ArrayLike
from torch import Tensor

from ...guidance.config import SamplerConfig
from ...guidance.rules import RULES
from ...utils.errors import DiffplanError
from ...utils.source_hash import compute_code_hash
from ...utils.validation import check_integer
from ..agent import Agent
from ..backend.compiler import Compiler
from ..backend.runtime import ArrayFunction
from ..checkpoint import Checkpoint
from ..compiled import EvaluationCount
from ..export import export_action_function
from ..inputs import Observation, Pins, parse_observations
from ..model import Model
from ..objectives import Constraint, Objective
from ..policy import ReactivePolicy
from ..programs import make_example_condition, make_program
from ..trajectory_spec import Floats

UNUSED_NOISE_SHAPE = (1, 1, 1, 1)  # an exported baseline has the inputs of an exported planner


class Baseline(Agent):
    """Takes the arguments of `Planner`, and rejects those that need a plan. Shared sampler settings have no effect."""

    name: ClassVar[str]
    requirement: ClassVar[str]
    """What a checkpoint lacks if `is_available` is false."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        seed: int | None = None,
        device: str = "cpu",
        *,
        objective: Objective | str | None = None,
        value_weight: float = 0.0,
        constraint: Constraint | str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(checkpoint, seed, device)
        if not self.is_available(checkpoint):
            raise DiffplanError(f"{checkpoint.name} has no {self.requirement}")
        self._reject_arguments(objective=objective, constraint=constraint)
        rule = RULES["none"]
        self._settings = rule.apply_overrides(rule.make_default_config(checkpoint.metadata.sampler_config), settings)

    @staticmethod
    @abstractmethod
    def is_available(checkpoint: Checkpoint) -> bool:
        """Return whether `checkpoint` has the networks that the baseline needs."""

    @staticmethod
    @abstractmethod
    def compute_actions(model: Model, condition: Tensor) -> Tensor:
        """Map centered conditions, (batch_size, condition_dim), to actions. Both are in the environment's units."""

    @property
    def label(self) -> str:
        return self.name

    @property
    def settings(self) -> SamplerConfig:
        return self._settings

    def act(
        self,
        observation: Observation,
        objective: Objective | str | None = None,
        value_weight: float | None = None,
        *,
        goal: ArrayLike | None = None,
        pins: Pins | None = None,
        constraint: Constraint | str | None = None,
    ) -> Floats:
        self._reject_arguments(objective=objective, pins=pins, constraint=constraint)
        _, condition, is_single = parse_observations(self.spec, observation, goal)
        actions = self._function(condition)
        return actions[0] if is_single else actions

    def plan(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise DiffplanError(f"{self.name} makes no plans; call act")

    def make_policy(self, replan_every: int | Literal["never"] | None = None) -> ReactivePolicy:
        """Return a picklable `Policy`. It reads the observation at every step, whatever `replan_every` is."""
        if replan_every not in (None, "never"):
            check_integer("replan_every", replan_every, minimum=1)
        return ReactivePolicy(self.spec, self._function)

    def count_evaluations(self, settings: SamplerConfig | None = None) -> EvaluationCount:
        return EvaluationCount()

    def to_onnx(self) -> bytes:
        model = self.checkpoint.model
        return export_action_function(
            model, lambda condition, _: self.compute_actions(model, condition), UNUSED_NOISE_SHAPE
        )

    def compute_code_hash(self) -> str | None:
        return compute_code_hash(self.name, with_versions=True)

    @cached_property
    def _function(self) -> ArrayFunction:
        model = self.checkpoint.model
        program = make_program(model, self.compute_actions, partial(make_example_condition, model), self.name)
        return Compiler(self.device).compile(program)

    def _reject_arguments(self, **arguments: Any) -> None:
        for name, value in arguments.items():
            if value is not None:
                raise DiffplanError(f"{self.name} makes no plans, so it cannot use the argument {name}")
