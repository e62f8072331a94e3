"""A method: a policy factory under a label, with the environment that it is evaluated in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Protocol

from ..envs.rollout import DEFAULT_TIME_LIMIT
from ..guidance.config import SamplerConfig
from ..planner.checkpoint import Checkpoint, Preset
from ..planner.planner import Planner
from ..planner.policy import DiffusionPolicy
from ..planner.presets import find_preset
from ..planner.validation import resolve_replan_interval
from ..utils.provenance import Task
from ..utils.source_hash import compute_code_hash
from ..utils.user_code import PickleByValue
from ..utils.validation import check_integer
from .config import RolloutConfig
from .environment import Environment
from .rollout.cache_key import compute_digest, get_library_versions
from .rollout.template import PolicyTemplate
from .rollout.worker import MeteredPolicy, RolloutJob


class PolicyFactory(Protocol):
    """A source of picklable policies, such as a `Planner` or a baseline."""

    def make_policy(self, replan_every: int | Literal["never"] | None = None) -> MeteredPolicy:
        """Return a policy with fresh state."""

    def compute_code_hash(self) -> str | None:
        """Return a hash of the code that the policy runs, or None if it is not hashable."""


@dataclass(frozen=True, eq=False)
class Method:
    """A policy that has no sampler config, and is therefore not tuned."""

    label: str
    factory: PolicyFactory
    environment: Environment

    @property
    def checkpoint(self) -> Checkpoint:
        return self.environment.checkpoint

    @property
    def description(self) -> str:
        return f"{self.label} on {self.checkpoint.name}"

    @property
    def task(self) -> Task:
        return self.environment.task

    @property
    def config(self) -> RolloutConfig:
        return self.environment.config

    @property
    def planner(self) -> Planner | None:
        """The diffusion planner behind the policy, if there is one."""
        return None

    @property
    def is_baseline(self) -> bool:
        return True

    @property
    def replan_every(self) -> int:
        return 1

    @property
    def policy_arguments(self) -> dict[str, Any]:
        """The options of replanning that apply to this method, other than `replan_every`."""
        return {}

    @cached_property
    def preset(self) -> Preset | None:
        """The sampler config that the method uses unless it is tuned."""
        return None

    def make_policy(self, configs: Sequence[SamplerConfig | None] = ()) -> MeteredPolicy:
        """Return a fresh policy. `configs` holds the sampler config of each episode, for a method that samples."""
        return self.factory.make_policy()

    def make_job(self, seeds: Sequence[int], configs: Sequence[SamplerConfig | None], is_tuning: bool) -> RolloutJob:
        metrics = {name: PickleByValue(metric) for name, metric in self._select_metrics(is_tuning).items()}
        return RolloutJob(self.environment.spec, self.make_policy(configs), seeds, self.replan_every, metrics)

    def get_hash(self, is_tuning: bool) -> str | None:
        return self._hashes[is_tuning]

    def describe_settings(self, config: SamplerConfig | None) -> dict[str, Any]:
        """Return the values in `config` that tables name for this method."""
        return {}

    def is_guidance_off(self, config: SamplerConfig | None) -> bool:
        return False

    def _select_metrics(self, is_tuning: bool) -> Mapping[str, Any]:
        """Tuning measures only the metric of its limit, so that adding another metric does not invalidate it."""
        limit, metrics = self.config.parse_limit(), self.config.get_metrics()
        return {name: metrics[name] for name in metrics if not is_tuning or (limit and limit.metric == name)}

    @cached_property
    def _hashes(self) -> dict[bool, str | None]:
        policy_parts = self.factory.compute_code_hash(), str(getattr(self.factory, "device", "")), self.replan_every
        parts = *policy_parts, self.policy_arguments, self.environment.content_hash, get_library_versions()
        return {
            is_tuning: compute_digest(*parts, compute_code_hash(self._select_metrics(is_tuning), with_versions=True))
            for is_tuning in (False, True)
        }


@dataclass(frozen=True, eq=False)
class SamplingMethod(Method):
    """A diffusion planner with one guidance rule."""

    factory: Planner
    fixed_names: frozenset[str] = frozenset()  # the settings that the user specified, which tuning does not change
    distinct_names: tuple[str, ...] = ()  # the shared settings in which it differs from the unguided baseline
    templates: dict[SamplerConfig, PolicyTemplate] = field(default_factory=dict, init=False)  # by structure

    def __post_init__(self) -> None:
        resolve_replan_interval(self.checkpoint, self.config.replan_every)  # rejects an interval beyond the horizon
        if (step_count := self.config.warm_start_steps) is not None:
            check_integer("warm_start_steps", step_count, minimum=1, maximum=self.planner.settings.steps)

    @property
    def planner(self) -> Planner:
        return self.factory

    @property
    def is_baseline(self) -> bool:
        return self.planner.rule.is_builtin and not self.planner.rule.setting_names

    @property
    def replan_every(self) -> int:
        interval = self.config.replan_every or self.checkpoint.metadata.replan_every
        return self.task.time_limit or DEFAULT_TIME_LIMIT if interval == "never" else interval

    @property
    def policy_arguments(self) -> dict[str, Any]:
        return self.config.get_policy_arguments()

    @cached_property
    def preset(self) -> Preset:
        """The planner's sampler config, with the stored tuning record if that was made under the same config."""
        stored = find_preset(self.checkpoint, self.planner.rule)
        if stored and (tuning := stored.tuning) and tuning.context_hash is not None:
            stored_context = stored.sampler_config, tuning.physics, tuning.replan_every, tuning.context_hash
            if stored_context == (self.planner.settings, self.task.physics, self.replan_every, self.tuning_hash):
                return stored
        return Preset(sampler_config=self.planner.settings)

    @cached_property
    def tuning_hash(self) -> str | None:
        """A hash of the options that change what tuning optimizes. Empty if there are none."""
        config = self.config
        options = config.describe_objective() | self.policy_arguments
        if not options and not config.any_goal:
            return ""
        code_hash = compute_code_hash(config.objective, config.constraint, self._select_metrics(is_tuning=True))
        return compute_digest(code_hash, options, config.any_goal)

    def get_template(self, config: SamplerConfig) -> PolicyTemplate:
        """Return the graphs for the structure of `config`, and trace them on first use."""
        if (structure := config.get_structure()) not in self.templates:
            self.templates[structure] = self.make_compile_task(config)()
        return self.templates[structure]

    def make_compile_task(self, config: SamplerConfig) -> Callable[[], PolicyTemplate]:
        return partial(_compile_template, self.planner, config, self.config.replan_every, **self.policy_arguments)

    def make_policy(self, configs: Sequence[SamplerConfig | None] = ()) -> DiffusionPolicy:
        episode_configs = [config or self.planner.settings for config in configs or [None]]
        return self.get_template(episode_configs[0]).make_policy(episode_configs)

    def make_job(self, seeds: Sequence[int], configs: Sequence[SamplerConfig | None], is_tuning: bool) -> RolloutJob:
        job = super().make_job(seeds, configs, is_tuning)
        if is_tuning:
            return job
        assert isinstance(job.policy, DiffusionPolicy)
        template = self.get_template(configs[0] or self.planner.settings)
        return replace(job, diagnostics=template.make_diagnostics(job.policy, self.task.goal_radius))

    def describe_settings(self, config: SamplerConfig | None) -> dict[str, Any]:
        assert config is not None
        planner, rule = self.planner, self.planner.rule
        follows_value = rule.follows_gradient and (planner.objective is None or planner.value_weight)
        is_in_effect = {
            "blend": follows_value and len(self.checkpoint.model.config.value_heads) > 1,
            "proposal": config.proposal > 0,
        }
        names = *rule.setting_names, *rule.search_space, *filter(is_in_effect.get, is_in_effect), *self.distinct_names
        return {name: config.get_value(name) for name in names}

    def is_guidance_off(self, config: SamplerConfig | None) -> bool:
        assert config is not None
        is_unguided = self.is_baseline or (self.planner.rule.follows_gradient and not config.scale)
        return is_unguided and "candidates" not in self.distinct_names


def _compile_template(planner: Planner, config: SamplerConfig, replan_every: Any, **options: Any) -> PolicyTemplate:
    return PolicyTemplate(
        *planner.compile_policy(config, replan_every, **options),
        planner.predict_return,
        planner.architecture.discount,
        planner.checkpoint.metadata.has_custom_reward,
    )
