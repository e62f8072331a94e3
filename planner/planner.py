"""The planner that users call: numpy arrays in and out, in the environment's units."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..guidance.config import SamplerConfig
from ..guidance.rule import Rule
from ..guidance.rules import RULES, Guidance, find_rule
from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.files import PathLike
from ..utils.source_hash import compute_code_hash
from ..utils.validation import check_boolean, check_integer
from .agent import Agent
from .baselines import BASELINES, Baseline
from .checkpoint import Backbones, Checkpoint, read_checkpoint
from .compilation import PlannerCompiler
from .compiled import CompiledPlanner, EvaluationCount, ReturnPredictor, check_finite
from .export import export_action_function
from .inputs import Observation, ObservationBatch, Pins, parse_noise, parse_observations, parse_pins
from .metadata import Preset
from .objectives import Constraint, Objective, ObjectiveSpec
from .planning_function import PlanningFunction
from .policy import DiffusionPolicy, PlanSource, Replanning
from .presets import adapt_preset, get_initial_preset
from .trajectory_spec import Floats
from .validation import check_memory, check_planning_function, check_replan_threshold, resolve_replan_interval


@dataclass(frozen=True)
class Plan:
    """A plan in the environment's units. For a batch of observations, each array has a leading batch axis.

    With `explain=True`, the last three fields are set. Their arrays have one more axis, before the horizon's.
    """

    observations: Floats
    """Shape (horizon, observation_dim). The first is the observation that was passed."""
    actions: Floats
    """Shape (horizon, action_dim)."""
    value: Floats
    """The discounted return that the first critic predicts for the plan."""
    path: Plan | None = None
    """The noisy samples: the initial one, then one after each step. Their values are NaN."""
    estimates: Plan | None = None
    """The denoised sample of each step."""
    rejected: Plan | None = None
    """The other candidates, best first."""


class _PlanningSetup(NamedTuple):
    """Everything that depends on the settings and the objective spec."""

    config: SamplerConfig
    function: PlanningFunction
    compiled: CompiledPlanner


class Planner(Agent):
    """A checkpoint, a guidance rule and its settings. `load` describes the arguments."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        guidance: Guidance = "dcg",
        seed: int | None = None,
        device: str = "cpu",
        *,
        objective: Objective | str | None = None,
        value_weight: float = 0.0,
        constraint: Constraint | str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(checkpoint, seed, device)
        self._rule = find_rule(guidance)
        self._objective_spec = ObjectiveSpec().override(objective, value_weight, constraint)
        self._generator = np.random.default_rng(self._seed)
        self._compiler = PlannerCompiler(checkpoint.model, self.device)
        self._configure(get_initial_preset(checkpoint, self._rule), settings)

    @property
    def rule(self) -> Rule:
        return self._rule

    @property
    def label(self) -> str:
        return self._rule.label

    @property
    def objective(self) -> Objective | None:
        return self._objective_spec.objective

    @property
    def value_weight(self) -> float:
        return self._objective_spec.value_weight

    @property
    def constraint(self) -> Constraint | None:
        return self._objective_spec.constraint

    @property
    def settings(self) -> SamplerConfig:
        """The sampler config. Assigning another takes effect at once, except in policies that were already made."""
        return self._setup.config

    @settings.setter
    def settings(self, settings: SamplerConfig) -> None:
        config = self._check_settings(settings)
        overrides: dict[str, Any] = {"scale": config.scale, "shape": config.shape}
        if "proposal" in self._overrides or config.proposal != self.settings.proposal:
            overrides["proposal"] = config.proposal
        self._configure(Preset(sampler_config=config), overrides)

    @property
    def policy(self) -> CompiledPlanner:
        """The planner's stateless functions, with `noise_shape` and `actions`. For rollouts, use `make_policy`."""
        return self._setup.compiled

    @cached_property
    def predict_return(self) -> ReturnPredictor:
        """A picklable function from plans, (batch_size, horizon, transition_dim), to their predicted returns."""
        return self._compiler.compile_return_predictor(self.settings.sigma_min)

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
        """Return the first action of a new plan. The arguments are those of `plan`.

        Returns:
            Shape (action_dim,) or (batch_size, action_dim), within the action space.
        """
        batch = parse_observations(self.spec, observation, goal)
        setup = self._get_setup(objective, value_weight, constraint)
        plans = setup.compiled.sample(*self._make_inputs(setup, batch, pins, None, setup.compiled.chunk_size))
        return self.spec.get_actions(plans[0, 0] if batch.is_single else plans[:, 0]).copy()

    def plan(
        self,
        observation: Observation,
        objective: Objective | str | None = None,
        value_weight: float | None = None,
        *,
        goal: ArrayLike | None = None,
        pins: Pins | None = None,
        constraint: Constraint | str | None = None,
        explain: bool = False,
        noise: ArrayLike | None = None,
    ) -> Plan:
        """Sample a new plan. All arrays are in the environment's units.

        Args:
            observation: Shape (observation_dim,) or (batch_size, observation_dim), or a dict observation.
            objective: Maps `Trajectories`, and optionally `sigma`, to one number to maximize for each plan.
            value_weight: The weight of the value beside `objective`. At 0, the objective replaces the value.
            goal: Shape (goal_dim,) or (batch_size, goal_dim). Required if the planner was trained with goals.
            pins: Maps a step, or a pair (step, dimension), to the value that the plan must have there.
            constraint: Projects `Trajectories` onto the allowed plans.
            explain: Whether to add the denoising path and the rejected candidates.
            noise: Standard normal noise of `policy.noise_shape` for each observation, instead of the planner's own.

        Raises:
            DiffplanError: If an argument is invalid, or the plan is not finite.
        """
        batch = parse_observations(self.spec, observation, goal)
        setup = self._get_setup(objective, value_weight, constraint)
        if not check_boolean("explain", explain):
            inputs = self._make_inputs(setup, batch, pins, noise, setup.compiled.chunk_size)
            return self._make_plan(batch, setup.compiled.sample(*inputs))
        condition, draws, *fixed_values = self._make_inputs(setup, batch, pins, noise, sys.maxsize)
        parameters = setup.compiled.runtime_parameters.repeat(len(condition), axis=0)
        ranked, path, estimates = self._compiler.explain_plans(
            setup.function, condition, draws, parameters, *fixed_values
        )
        return replace(
            self._make_plan(batch, check_finite(ranked[:, 0])),
            path=self._make_plan(batch, path, is_denoised=False),
            estimates=self._make_plan(batch, estimates),
            rejected=self._make_plan(batch, ranked[:, 1:]),
        )

    def make_policy(
        self,
        replan_every: int | Literal["never"] | None = None,
        *,
        warm_start_steps: int | None = None,
        replan_threshold: float | None = None,
        settings: SamplerConfig | Sequence[SamplerConfig] | None = None,
    ) -> DiffusionPolicy:
        """Return a picklable `Policy` that keeps a plan and a noise stream for each episode.

        It captures the rule, objective and constraint as they are now, and each of them sees one episode at a time.

        Args:
            replan_every: The number of environment steps to execute from each plan. By default, the checkpoint's.
            warm_start_steps: Replan from the previous plan, shifted by the executed steps and partly noised, with only
                this many of the last sampling steps. By default, every plan starts from noise.
            replan_threshold: Replan at once, from noise, if the observation is further than this from the plan: the
                root mean square over its dimensions, in standard deviations of the dataset.
            settings: A config instead of the planner's, or one for each episode. These may differ only in `scale`,
                `shape`, `target`, `blend` and a positive `proposal`, so that they share one graph.
        """
        requested = settings if isinstance(settings, Sequence) else [settings or self.settings]
        configs = [self._check_settings(config) for config in requested]
        if len({config.get_structure() for config in configs}) != 1:
            raise DiffplanError("settings must be one or more configs that differ only in their runtime parameters")
        policy = DiffusionPolicy(
            *self.compile_policy(configs[0], replan_every, warm_start_steps, replan_threshold), self._seed
        )
        if isinstance(settings, Sequence):
            return policy.with_runtime_parameters([config.get_runtime_parameters() for config in configs])
        return policy

    def compile_policy(
        self,
        settings: SamplerConfig,
        replan_every: int | Literal["never"] | None = None,
        warm_start_steps: int | None = None,
        replan_threshold: float | None = None,
    ) -> tuple[PlanSource, Replanning]:
        """Return the stateless parts of `make_policy`, which describes the arguments."""
        interval = resolve_replan_interval(self.checkpoint, replan_every)
        threshold = check_replan_threshold(replan_threshold)
        config, warm_source = self._check_settings(settings), None
        if warm_start_steps is not None:
            step_count = check_integer("warm_start_steps", warm_start_steps, minimum=1, maximum=config.steps)
            warm_source = self._compile_plan_source(config.keep_last_steps(step_count), is_warm_start=True)
        elif self.spec.is_route and config.candidates > 1:  # the previous route is a candidate
            warm_source = self._compile_plan_source(config, is_warm_start=True)
        observation_std = self.spec.get_observations(self.checkpoint.model.normalizer.std).numpy()
        return self._compile_plan_source(config), Replanning(interval, threshold, observation_std, warm_source)

    def count_evaluations(self, settings: SamplerConfig | None = None) -> EvaluationCount:
        """Return the denoiser and value evaluations of one plan, counted in one run of the rule on an example input.

        Args:
            settings: A config instead of the planner's.
        """
        config = self._check_settings(settings or self.settings)
        return self._compiler.count_evaluations(self._make_function(config, self._objective_spec))

    def to_onnx(self) -> bytes:
        """Return the whole guided planner as one ONNX graph: `observation`, `noise` and any `goal` in, `action` out.

        Raises:
            DiffplanError: If the rule, objective or constraint cannot be traced for every batch size.
        """
        model, function = self.checkpoint.model, replace(self._setup.function, shares_batch=False)

        def compute_actions(condition: Tensor, noise: Tensor) -> Tensor:
            parameters = torch.from_numpy(self.policy.runtime_parameters).expand(len(noise), -1)
            return self.spec.get_actions(function.sample_plans(model, condition, noise, parameters)[:, 0])

        return export_action_function(model, compute_actions, function.noise_shape)

    def compute_code_hash(self) -> str | None:
        parts = self.rule, self.settings.solver, self.architecture.components["denoiser"].network
        return compute_code_hash(*parts, self.objective, self.value_weight, self.constraint, with_versions=True)

    def _compile_plan_source(self, config: SamplerConfig, is_warm_start: bool = False) -> PlanSource:
        function = replace(self._make_function(config, self._objective_spec), is_warm_start=is_warm_start)
        return PlanSource(self._compiler.compile_frozen(function, config), self._compiler.count_evaluations(function))

    def _check_settings(self, settings: Any) -> SamplerConfig:
        if not isinstance(settings, SamplerConfig):
            raise DiffplanError(f"settings must be like planner.settings.replace(scale=1), got {settings!r:.40}")
        return self.rule.apply_overrides(settings, {})

    def _configure(self, preset: Preset, overrides: dict[str, Any]) -> None:
        self._setup = self._last_setup = self._make_setup(preset, overrides, self._objective_spec)
        self._preset, self._overrides = preset, overrides
        vars(self).pop("predict_return", None)

    def _get_setup(self, objective: Any, value_weight: float | None, constraint: Any) -> _PlanningSetup:
        if objective is None and value_weight is None and constraint is None:
            return self._setup
        # A loop usually repeats its arguments, or passes a new lambda each time.
        config, function, _ = self._last_setup
        previous = function.objective_spec
        requested = self._objective_spec.override(objective, value_weight, constraint)
        if (requested.objective is None, requested.value_weight) != (previous.objective is None, previous.value_weight):
            self._last_setup = self._make_setup(self._preset, self._overrides, requested)
        elif requested.objective is not previous.objective or requested.constraint is not previous.constraint:
            function = PlanningFunction(self.spec, self.rule, function.config, requested, shares_batch=True)
            self._last_setup = _PlanningSetup(config, function, self._compiler.compile_live(function, config))
        return self._last_setup

    def _make_setup(self, preset: Preset, overrides: dict[str, Any], objective_spec: ObjectiveSpec) -> _PlanningSetup:
        config = self.rule.apply_overrides(adapt_preset(self.checkpoint, self.rule, preset, objective_spec), overrides)
        function = self._make_function(config, objective_spec)
        return _PlanningSetup(config, function, self._compiler.compile_live(function, config))

    def _make_function(self, config: SamplerConfig, objective_spec: ObjectiveSpec) -> PlanningFunction:
        function = PlanningFunction(self.spec, self.rule, config.get_structure(), objective_spec, shares_batch=True)
        check_planning_function(self.checkpoint, function)
        return function

    def _make_inputs(
        self, setup: _PlanningSetup, batch: ObservationBatch, pins: Pins | None, noise: Any, chunk_size: int
    ) -> tuple[Floats, ...]:
        """Return the condition, the noise, and the fixed values if there are pins."""
        if (batch_size := len(batch.condition)) > 1:
            check_memory(self.checkpoint.model, setup.function, batch_size, chunk_size)
        fixed_values = () if pins is None else (parse_pins(self.spec, pins, batch_size),)
        shape = batch_size, *setup.function.noise_shape
        draws = self._generator.standard_normal(shape, np.float32) if noise is None else parse_noise(noise, shape)
        return batch.condition, draws, *fixed_values

    def _make_plan(self, batch: ObservationBatch, centered_plans: Floats, is_denoised: bool = True) -> Plan:
        """Convert an array of shape (batch_size, ..., horizon, transition_dim)."""
        spec, plans = self.spec, self.spec.uncenter(centered_plans)
        predict_return = self.predict_return if is_denoised else ReturnPredictor(spec, None)
        values = predict_return(plans.reshape(-1, *plans.shape[-2:])).reshape(plans.shape[:-2])
        observations = spec.get_observations(plans)
        np.moveaxis(observations[..., 0, :], 0, -2)[:] = batch.observations  # without the normalizer's rounding
        index = 0 if batch.is_single else slice(None)
        return Plan(observations[index], spec.get_actions(centered_plans)[index], values[index])


def create_agent(
    checkpoint: Checkpoint, guidance: Guidance = "dcg", seed: int | None = None, device: str = "cpu", **settings: Any
) -> Planner | Baseline:
    """Like `load`, for a checkpoint that has been read."""
    if isinstance(guidance, str) and guidance in BASELINES:
        return BASELINES[guidance](checkpoint, seed, device, **settings)
    if isinstance(guidance, str) and guidance.isidentifier() and guidance not in RULES:
        raise make_unknown_name_error("guidance rule", guidance, [*RULES, *BASELINES])
    return Planner(checkpoint, guidance, seed, device, **settings)


@overload
def load(
    planner: PathLike, guidance: Literal["actor"], seed: int | None = None, device: str = "cpu", **settings: Any
) -> Baseline: ...
@overload
def load(
    planner: PathLike, guidance: Guidance = "dcg", seed: int | None = None, device: str = "cpu", **settings: Any
) -> Planner: ...
def load(
    planner: PathLike,
    guidance: Guidance = "dcg",
    seed: int | None = None,
    device: str = "cpu",
    *,
    backbone: Backbones = (),
    **settings: Any,
) -> Planner | Baseline:
    """Load a planner.

    Args:
        planner: The name of a pretrained planner, a run directory, or a checkpoint file.
        guidance: A rule's name, `"file.py:function"`, a function, or `"actor"` for the baseline that does not plan.
        seed: Seeds the sampling noise. By default, it differs in each run.
        device: "cpu", "cuda", "cuda:N", "mps" or "auto".
        backbone: The class, or `"file.py:Class"`, of the user-defined backbone that the planner was trained with.
        **settings: Overrides of the rule's stored `Settings` and parameters, and an `objective`, `value_weight` or
            `constraint` that applies to every call.

    Raises:
        DiffplanError: If the checkpoint cannot be read, or an argument is invalid.
    """
    return create_agent(read_checkpoint(planner, backbone), guidance, seed, device, **settings)
