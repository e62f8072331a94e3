"""A traced planner, from which the jobs of any seeds and runtime parameters are made. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...guidance.config import SamplerConfig
from ...planner.backend.runtime import OnnxFunction
from ...planner.compiled import ReturnPredictor
from ...planner.policy import DiffusionPolicy, PlanSource, Replanning
from .diagnostics import DiagnosticsSpec


@dataclass(frozen=True)
class PolicyTemplate:
    """The graphs for one structure of a sampler config, and what `DiagnosticsSpec` needs beside them."""

    source: PlanSource
    replanning: Replanning
    predict_return: ReturnPredictor
    discount: float
    has_custom_reward: bool

    @property
    def is_traced(self) -> bool:
        return isinstance(self.source.planner.plan_function, OnnxFunction)

    def make_policy(self, configs: Sequence[SamplerConfig]) -> DiffusionPolicy:
        """Return a fresh policy, with the runtime parameters of `configs[i]` in episode i."""
        policy = DiffusionPolicy(self.source, self.replanning, seed=None)
        return policy.with_runtime_parameters([config.get_runtime_parameters() for config in configs])

    def make_diagnostics(self, policy: DiffusionPolicy, goal_radius: float | None) -> DiagnosticsSpec:
        return DiagnosticsSpec(
            trajectory_spec=policy.spec,
            observation_std=self.replanning.observation_std,
            discount=self.discount,
            get_plans=policy.get_plans,
            get_plan_ages=policy.get_plan_ages,
            compute_actions=policy.planner.actions,
            predict_return=self.predict_return if self.predict_return.function else None,
            has_custom_reward=self.has_custom_reward,
            goal_radius=goal_radius,
        )
