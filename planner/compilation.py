"""Compile the planning functions of one model, for direct calls or for a policy."""

import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..guidance.config import SamplerConfig
from .backend.compiler import CPU, Compiler, Program
from .backend.eager import EagerFunction
from .backend.runtime import ArrayFunction, FloatArray, OnnxFunction
from .compiled import CompiledPlanner, EvaluationCount, ReturnPredictor, convert_runtime_parameters
from .model import Model
from .planning_function import PlanningFunction
from .programs import bind_model, make_example_condition, make_example_plans, make_program
from .trajectory_spec import Floats

# Candidates in one call: enough to amortize its overhead, and on a CPU few enough that activations stay in cache.
CPU_CHUNK_CANDIDATES, ACCELERATOR_CHUNK_CANDIDATES = 256, 16_384


class PlannerCompiler:
    """Builds and caches the graphs of one model and one rule."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model, self._device = model, device
        self._compiler, self._cpu_compiler = Compiler(device), Compiler()
        self._evaluation_counts: dict[Hashable, EvaluationCount] = {}

    def compile_frozen(self, function: PlanningFunction, config: SamplerConfig) -> CompiledPlanner:
        """Return picklable functions for any batch size, with the user's code as it is now."""
        function = replace(function, shares_batch=False)
        plan_function = self._compiler.compile(program := self._make_plan_program(function))
        constraint_function = None
        if function.objective_spec.constraint is not None:
            constraint_function = self._compiler.compile(self._make_constraint_program(function))
        chunk_size = self._get_chunk_size(function)
        is_eager_on_cpu = self._device.type == "cpu" and not isinstance(plan_function, OnnxFunction)
        if is_eager_on_cpu and (function.isolates_episodes or self._compiler.is_large(program)):
            chunk_size = 1  # eager rounding depends on the batch size, and a rollout amplifies the difference
        return CompiledPlanner(
            function.spec,
            function.noise_shape,
            convert_runtime_parameters([config.get_runtime_parameters()]),
            chunk_size,
            plan_function,
            self._compile_tracking_function() if function.spec.uses_inverse_dynamics else None,
            constraint_function,
        )

    def compile_live(self, function: PlanningFunction, config: SamplerConfig) -> CompiledPlanner:
        """Return functions that are traced on first use, and that follow changes in the user's code."""
        plan_functions: dict[tuple[bool, int | None], ArrayFunction] = {}

        def get_graph_batch_size(batch_size: int) -> int | None:
            # A graph for one batch size has fewer nodes, and admits user code with a target for each batch element.
            return batch_size if batch_size == 1 or function.needs_whole_batch else None

        def sample_plans(*inputs: Floats) -> FloatArray:
            has_fixed_values, batch_size = key = len(inputs) > 3, get_graph_batch_size(len(inputs[0]))
            if key not in plan_functions:
                program = self._make_plan_program(function, has_fixed_values)
                plan_functions[key] = (
                    partial(self._compiler.run, program, batch_size=batch_size)
                    if function.user_code
                    else self._compiler.compile(program, batch_size)
                )
            return plan_functions[key](*inputs)

        def constrain_actions(plans: Floats) -> FloatArray:
            program = self._make_constraint_program(function)
            return self._compiler.run(program, plans, batch_size=get_graph_batch_size(len(plans)))

        def track_waypoints(observations: Floats, waypoints: Floats) -> FloatArray:
            return self._compile_tracking_function()(observations, waypoints)

        return CompiledPlanner(
            function.spec,
            function.noise_shape,
            convert_runtime_parameters([config.get_runtime_parameters()]),
            self._get_chunk_size(function),
            sample_plans,
            track_waypoints if function.spec.uses_inverse_dynamics else None,
            None if function.objective_spec.constraint is None else constrain_actions,
        )

    def count_evaluations(self, function: PlanningFunction) -> EvaluationCount:
        """Return the cost of one plan, from an eager run of `function` on an example input."""
        program = self._make_plan_program(function)
        if program.user_code or program.key not in self._evaluation_counts:
            examples = program.make_examples(1, torch.Generator().manual_seed(0))
            device = self._device if program.user_code else CPU  # user code may close over tensors on the device
            counts = self._run_eagerly(function.count_evaluations, device, *map(Tensor.numpy, examples.values()))
            self._evaluation_counts[program.key] = EvaluationCount(*counts[0].tolist())
        return self._evaluation_counts[program.key]

    def compile_return_predictor(self, sigma: float) -> ReturnPredictor:
        """Return `Model.predict_return` at noise level `sigma`, on the CPU."""
        model = self._model
        if not model.has_value:
            return ReturnPredictor(model.spec, None)
        predict_return = partial(Model.predict_return, sigma=sigma)
        program = make_program(model, predict_return, partial(make_example_plans, model), ("predict_return", sigma))
        return ReturnPredictor(model.spec, self._cpu_compiler.compile(program))

    def explain_plans(self, function: PlanningFunction, *inputs: Floats) -> list[Floats]:
        """Run `PlanningFunction.explain_plans` eagerly."""
        return [tensor.cpu().numpy() for tensor in self._run_eagerly(function.explain_plans, self._device, *inputs)]

    def _run_eagerly(self, method: Callable[..., Any], device: torch.device, *inputs: Floats) -> Any:
        return EagerFunction(partial(bind_model, method, self._model), device).compute_tensors(*inputs)

    def _get_chunk_size(self, function: PlanningFunction) -> int:
        """Return the maximum number of episodes in one call of `function`."""
        if function.needs_whole_batch:
            return sys.maxsize
        candidate_count = CPU_CHUNK_CANDIDATES if self._device.type == "cpu" else ACCELERATOR_CHUNK_CANDIDATES
        return max(1, candidate_count // function.config.candidates)

    def _compile_tracking_function(self) -> ArrayFunction:
        model = self._model

        def make_examples(batch_size: int, generator: torch.Generator) -> dict[str, Tensor]:
            states = model.spec.get_observations(make_example_plans(model, batch_size, generator)["plans"])
            waypoints = states if model.spec.is_route else states[:, 1]
            return {"observations": states[:, 0].clone(), "waypoints": waypoints.contiguous().clone()}

        return self._cpu_compiler.compile(make_program(model, Model.track_waypoints, make_examples, "track_waypoints"))

    def _make_plan_program(self, function: PlanningFunction, has_fixed_values: bool = False) -> Program:
        flags = function.needs_whole_batch, has_fixed_values, function.is_warm_start
        # The key is hashed in every planning call, and a string caches its hash.
        key = repr((function.config.model_dump_json(), function.objective_spec.value_weight, flags))
        make_examples = partial(self._make_examples, function, has_fixed_values)
        return make_program(self._model, function.sample_plans, make_examples, key, function.user_code)

    def _make_constraint_program(self, function: PlanningFunction) -> Program:
        constraint = function.objective_spec.constraint
        make_examples, key = partial(make_example_plans, self._model), ("constraint", function.shares_batch)
        return make_program(self._model, function.constrain_first_actions, make_examples, key, (constraint,))

    def _make_examples(
        self, function: PlanningFunction, has_fixed_values: bool, batch_size: int, generator: torch.Generator
    ) -> dict[str, Tensor]:
        examples = make_example_condition(self._model, batch_size, generator)
        examples["noise"] = torch.randn(batch_size, *function.noise_shape, generator=generator)
        # Small guidance weights do not amplify the rounding errors by which the graph is checked.
        parameter_count = len(function.config.get_runtime_parameters())
        examples["runtime_parameters"] = torch.rand(batch_size, parameter_count, generator=generator) / 2
        if has_fixed_values:
            values = make_example_plans(self._model, batch_size, generator)["plans"][..., : function.spec.channel_count]
            examples["fixed_values"] = values.where(torch.rand(values.shape, generator=generator) < 1 / 4, torch.nan)
        if function.is_warm_start:
            examples |= make_example_plans(self._model, batch_size, generator)
            examples["elapsed_steps"] = torch.randint(function.spec.span, (batch_size, 1), generator=generator).float()
        return examples
