"""Build the methods of a comparison, so that they differ only in the settings that tables name."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..guidance.config import RULE_FIELDS, SamplerConfig
from ..guidance.rule import Rule
from ..guidance.rules import RULES, Guidance, find_rule
from ..planner.agent import Agent
from ..planner.backend.devices import select_device
from ..planner.baselines import BASELINES
from ..planner.checkpoint import Checkpoint
from ..planner.objectives import ObjectiveSpec
from ..planner.planner import Planner, create_agent
from ..planner.presets import find_preset, resolve_sampler_config
from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.source_hash import compute_code_hash
from ..utils.user_code import load_function
from ..utils.validation import drop_none_values
from .budget import fit_budget
from .config import ComparisonConfig, RolloutConfig
from .environment import Environment, apply_config
from .method import Method, SamplingMethod
from .user_policy import UserPolicy, UserPolicyFactory, check_label

__all__ = ["Method", "SamplingMethod", "apply_config", "build_methods", "resolve_rules", "validate_overrides"]

type Rules = Guidance | Sequence[Guidance] | Mapping[str, Guidance]  # a mapping assigns labels
type ResolvedRule = Rule | UserPolicy | str  # a str is the name of a built-in baseline policy

SHARED_FIELDS = tuple(name for name in SamplerConfig.model_fields if name not in RULE_FIELDS)
# Shared fields that checkpoints may store with a different value for each built-in rule.
PER_PRESET_FIELDS = ("blend", "proposal")


def resolve_rules(rules: Rules, directory: Path | None = None) -> dict[str, ResolvedRule]:
    """Return each rule, user's policy, or name of a baseline by its label. Files are relative to `directory`."""
    if isinstance(rules, Mapping):
        return {check_label(label): resolve_rule(guidance, directory) for label, guidance in rules.items()}
    resolved: dict[str, ResolvedRule] = {}
    for guidance in rules if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]:
        rule = resolve_rule(guidance, directory)
        label = rule if isinstance(rule, str) else rule.label
        other = resolved.setdefault(label, rule)
        if getattr(other, "function", other) != getattr(rule, "function", rule):
            raise DiffplanError(f"two guidance rules have the same name, {label!r}; set another label for one")
    return resolved


def resolve_rule(guidance: Guidance, directory: Path | None = None) -> ResolvedRule:
    """Resolve one entry of `--guidance`."""
    if isinstance(guidance, str):
        if ":" in guidance or guidance.endswith(".py"):
            guidance = load_function(guidance, "guidance rule", directory)
        elif guidance in BASELINES:
            return guidance
        elif guidance not in RULES:
            raise make_unknown_name_error("guidance rule", guidance, [*RULES, *BASELINES])
    if hasattr(guidance, "act"):
        raise DiffplanError(f"{guidance!r:.60} has a method act; to evaluate it, declare it with diffplan.policy")
    return guidance if isinstance(guidance, UserPolicy) else find_rule(guidance)


def validate_overrides(overrides: Mapping[str, Any], rules: Iterable[ResolvedRule]) -> None:
    """Raise `DiffplanError` if a name in `overrides` is neither a shared setting nor a setting of one of `rules`."""
    rule_names = [name for rule in rules if isinstance(rule, Rule) for name in rule.setting_names]
    for name in overrides:
        if name not in rule_names and name not in SHARED_FIELDS:
            if name in RULE_FIELDS:
                raise DiffplanError(f"{name} has no effect with any of these rules")
            known_names = [*SamplerConfig.model_fields, *rule_names, *ComparisonConfig.model_fields]
            raise make_unknown_name_error("setting", name, (known for known in known_names if known != "parameters"))


def build_methods(
    checkpoint: Checkpoint,
    rules: Rules,
    overrides: Mapping[str, Any],
    config: RolloutConfig,
    *,
    baselines: bool = True,
    rule_overrides: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Method]:
    """Return the methods of one planner. No method depends on the order of `rules`.

    Args:
        checkpoint: The planner.
        rules: The guidance rules, users' policies, and any baseline policies by name.
        overrides: Sampler settings and rule parameters. Each goes to every method that has it.
        config: The evaluation options. A `ComparisonConfig` also specifies best-of-N and the budget.
        baselines: Add the unguided planner, best-of-N, and each baseline policy that the checkpoint supports.
        rule_overrides: Further overrides for single rules, by label.
    """
    resolved = resolve_rules(rules)
    if not resolved and not baselines:
        raise DiffplanError("guidance must name at least one rule")
    overrides = {name: overrides[name] for name in overrides if name != "parameters"} | overrides.get("parameters", {})
    validate_overrides(overrides, resolved.values())
    environment, unguided = Environment(checkpoint, config), RULES["none"]
    config, budget = environment.config, getattr(config, "budget", None)
    shared = _resolve_shared_settings(checkpoint, resolved.values(), config)
    shared |= {name: overrides[name] for name in SHARED_FIELDS if name in overrides}

    def build_method(label: str, rule: ResolvedRule, **extra: Any) -> Method:
        if isinstance(rule, str):
            return Method(label, create_agent(checkpoint, rule, device=environment.device), environment)
        if isinstance(rule, UserPolicy):
            options = drop_none_values(device=environment.device, budget=budget)
            return Method(label, UserPolicyFactory(rule, checkpoint.model.spec.action_dim, options), environment)
        fixed = {name: value for name, value in overrides.items() if name in (*rule.setting_names, *SHARED_FIELDS)}
        fixed |= (rule_overrides or {}).get(label, {})
        kept_names = _get_rule_specific_fields(checkpoint, rule)
        if rule.is_builtin and rule.setting_names and find_preset(checkpoint, rule):
            kept_names |= set(PER_PRESET_FIELDS)
        settings = {name: value for name, value in shared.items() if name not in kept_names} | fixed | extra
        planner = _create_planner(environment, rule, settings)
        if budget and (extra or rule is not unguided):  # with more candidates, the unguided planner is best-of-N
            replan_every = SamplingMethod(label, planner, environment).replan_every
            matched = fit_budget(planner, budget, replan_every, () if extra else fixed)
            planner = _create_planner(environment, rule, settings | matched)
        distinct_names = tuple(name for name in SHARED_FIELDS if planner.settings.get_value(name) != shared[name])
        return SamplingMethod(label, planner, environment, frozenset(fixed), distinct_names)

    def build_baseline(label: str, rule: ResolvedRule, is_available: bool, **extra: Any) -> list[Method]:
        if resolved.get(label, rule) != rule:
            raise DiffplanError(f"{label!r} is the name of a baseline; set another label for your rule")
        is_missing = extra or rule not in resolved.values()
        return [build_method(label, rule, **extra)] if baselines and is_available and is_missing else []

    methods = build_baseline("none", unguided, is_available=True)
    methods += [build_method(label, rule) for label, rule in resolved.items()]
    if isinstance(config, ComparisonConfig) and config.best_of > (1 if budget else shared["candidates"]):
        can_rank = checkpoint.model.has_value or config.objective is not None
        methods += build_baseline(config.best_of_label, unguided, can_rank, candidates=config.best_of)
    for name, baseline in BASELINES.items():
        methods += build_baseline(name, name, baseline.is_available(checkpoint))
    return sorted(methods, key=lambda method: method.label != "none")


def wrap_agent(agent: Agent, config: RolloutConfig) -> Method:
    """Return the method of a loaded planner or baseline, with the settings that it was loaded with."""
    if config.device is not None and select_device(config.device) != agent.device:
        raise DiffplanError(f"the planner was loaded on {agent.device}; pass device={config.device!r} to load")
    environment = Environment(agent.checkpoint, merge_planner_objective(config, agent))
    if isinstance(agent, Planner):
        return SamplingMethod(agent.label, agent, environment)
    return Method(agent.label, agent, environment)


def merge_planner_objective[Config: RolloutConfig](config: Config, agent: Agent) -> Config:
    """Return `config` with the device and any objective, value weight and constraint of the loaded `agent`."""
    config = config.load_functions().model_copy(update={"device": config.device or str(agent.device)})
    loaded = {name: value for name in config.get_planner_arguments() if (value := getattr(agent, name, None))}
    for name, value in loaded.items():
        requested = getattr(config, name)
        if requested and requested is not value and compute_code_hash(requested) != (compute_code_hash(value) or ""):
            raise DiffplanError(f"all methods of a comparison must have the same {name}")
    return config.model_copy(update=loaded)


def _resolve_shared_settings(
    checkpoint: Checkpoint, rules: Iterable[ResolvedRule], config: RolloutConfig
) -> dict[str, Any]:
    """Return each shared setting: the value that the rules' presets agree on, or else that of the unguided planner."""
    objective_spec = ObjectiveSpec(**config.get_planner_arguments())
    stored = [
        (resolve_sampler_config(checkpoint, rule, {}, objective_spec), _get_rule_specific_fields(checkpoint, rule))
        for rule in rules
        if isinstance(rule, Rule) and rule.setting_names and find_preset(checkpoint, rule)
    ]
    unguided_config, shared = resolve_sampler_config(checkpoint, RULES["none"], {}, objective_spec), {}
    for name in SHARED_FIELDS:
        values = {preset.get_value(name) for preset, specific_names in stored if name not in specific_names}
        shared[name] = values.pop() if len(values) == 1 else unguided_config.get_value(name)
    return shared


def _get_rule_specific_fields(checkpoint: Checkpoint, rule: Rule) -> set[str]:
    """Return the settings that `rule` chooses for itself, through its `defaults` or its `search`."""
    return {*(rule.defaults(checkpoint.metadata.sampler_config) if rule.defaults else ()), *rule.search_space}


def _create_planner(environment: Environment, rule: Rule, settings: Mapping[str, Any]) -> Planner:
    config = environment.config
    arguments = config.get_planner_arguments()
    if rule.is_builtin and not rule.setting_names and settings["candidates"] == 1:
        arguments = {"constraint": config.constraint}  # a single unguided plan cannot follow an objective
    parameters = {name: settings[name] for name in rule.parameters if name in settings}
    fields = {name: value for name, value in settings.items() if name not in parameters}
    return Planner(environment.checkpoint, rule, None, environment.device, **arguments, **fields, parameters=parameters)
