"""A paired comparison of guidance rules, on one planner or many."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..guidance.config import SamplerConfig
from ..guidance.rule import Rule
from ..planner.agent import Agent
from ..planner.checkpoint import Checkpoint, read_checkpoint
from ..planner.objectives import ObjectiveSpec
from ..planner.planner import Planner
from ..planner.presets import resolve_sampler_config
from ..utils.errors import DiffplanError
from ..utils.files import PathLike
from .analysis import BASELINE_LABELS, Pair, analyze_pairs, find_method, select_pairs
from .config import ComparisonConfig
from .method import Method
from .methods import ResolvedRule, Rules, build_methods, merge_planner_objective, resolve_rules
from .protocol import evaluate_methods
from .resources import open_resources
from .study import Study
from .tuning.tuned_checkpoints import TunedCheckpointWriter
from .tuning.tuner import select_methods_to_tune

DEFAULT_RULES = ("pdg", "dcg")


def compare(
    planners: PathLike | Agent | Sequence[PathLike | Agent],
    guidance: Rules | None = None,
    *,
    out: PathLike | None = None,
    save_tuned: PathLike | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    wandb: bool = False,
    **options: Any,
) -> Study:
    """Tune each rule on an equal budget, run all methods on the same seeds, and test the differences.

    Args:
        planners: Names of pretrained planners, run directories, checkpoints, or loaded planners.
        guidance: Rules and policies, as a sequence or as a dict from labels. By default pdg and dcg.
        out: A directory for the report and the episode cache. Repeating the call resumes from it.
        save_tuned: A directory for copies of the planners with the tuned settings.
        workers: The number of local processes. By default, one for each core.
        ray_address: HOST:PORT of a running Ray cluster to use in place of local processes.
        wandb: Also log to Weights & Biases.
        **options: Fields of `ComparisonConfig`, such as `episodes` and `tune`; sampler settings; and rule parameters.

    Raises:
        DiffplanError: If an argument is invalid. All arguments are checked before the first episode.
    """
    config, overrides = ComparisonConfig.split_keywords(options)
    config = config.load_functions()
    sources = [planners] if isinstance(planners, str | os.PathLike | Agent) else list(planners)
    agents = [source for source in sources if isinstance(source, Agent)]
    for agent in agents:
        config = merge_planner_objective(config, agent)
    rules = resolve_rules(_select_default_rules(agents) if guidance is None else guidance)
    checkpoints = _read_checkpoints(sources, config)
    method_groups = [_build_method_group(checkpoint, agents, rules, overrides, config) for checkpoint in checkpoints]
    labels = list(dict.fromkeys([*rules, *(method.label for methods in method_groups for method in methods)]))
    pairs = _select_labeled_pairs(labels, rules, guidance, config.focus)
    tune = True if config.tune is None and config.tuning_episodes else config.tune
    tune_flags = [bool(select_methods_to_tune(methods, tune)) for methods in method_groups]
    on_tuned = None if save_tuned is None else TunedCheckpointWriter(Path(save_tuned), method_groups).write_presets

    description = {"planners": [checkpoint.name for checkpoint in checkpoints], "guidance": labels}
    description |= json.loads(json.dumps(options, default=str))  # options may be functions
    with open_resources("compare", description, out, workers, ray_address, wandb, config.device) as resources:
        pending = (method_groups.pop(0) for _ in checkpoints)  # releases the graphs of finished planners
        results = evaluate_methods(
            resources.pool, resources.cache, pending, config.test_seeds, tune_flags, config.tuning_episodes, on_tuned
        )
        evaluations = [evaluation for group in results for evaluation in group]
        analysis = analyze_pairs(evaluations, _group_training_seeds(checkpoints), pairs, config.margin)
        study = Study(**dict(analysis), margin=config.margin)
        resources.log_study(study)
        resources.write_report(study)
    return study


def _select_default_rules(agents: Sequence[Agent]) -> Sequence[ResolvedRule]:
    """Return the rules of the loaded planners if they have several, and otherwise also the default rules."""
    loaded_rules = [agent.rule if isinstance(agent, Planner) else agent.label for agent in agents]
    return loaded_rules if len(resolve_rules(loaded_rules)) > 1 else [*DEFAULT_RULES, *loaded_rules]


def _select_labeled_pairs(
    labels: Sequence[str], rules: Mapping[str, ResolvedRule], guidance: Rules | None, focus: str | None
) -> list[Pair]:
    """Return the pairs to test. Relabeling a built-in rule changes neither the pairs nor the names for `focus`."""
    labels_by_name = {_get_builtin_name(rule) or label: label for label, rule in rules.items()}
    if focus is not None:
        sources = [guidance] if isinstance(guidance, str) else guidance if isinstance(guidance, Sequence) else []
        aliases = {source: next(iter(resolve_rules(source))) for source in sources if isinstance(source, str)}
        return select_pairs(labels, find_method(focus, labels, labels_by_name | aliases, "focus"))
    if len(labels_by_name) < len(rules):
        labels_by_name = {label: label for label in rules}
    labels_by_name |= {label: label for label in labels if label in BASELINE_LABELS}
    return [(labels_by_name[first], labels_by_name[second]) for first, second in select_pairs([*labels_by_name])]


def _get_builtin_name(rule: ResolvedRule) -> str | None:
    if isinstance(rule, Rule):
        return rule.original_label if rule.is_builtin else None
    return rule if isinstance(rule, str) else None


def _build_method_group(
    checkpoint: Checkpoint,
    agents: Sequence[Agent],
    rules: Mapping[str, ResolvedRule],
    overrides: Mapping[str, Any],
    config: ComparisonConfig,
) -> list[Method]:
    """Build the methods of `checkpoint`. The settings that a planner was loaded with count as overrides."""
    rule_overrides: dict[str, dict[str, Any]] = {}
    shared_overrides = []
    for planner in agents:
        if isinstance(planner, Planner) and planner.checkpoint.weights_hash == checkpoint.weights_hash:
            changed = _find_changed_settings(planner)
            rule_changes = {name: changed.pop(name) for name in planner.rule.setting_names if name in changed}
            for label, rule in rules.items():
                is_same_rule = isinstance(rule, Rule) and rule.function is planner.rule.function
                if is_same_rule and rule_overrides.setdefault(label, rule_changes) != rule_changes:
                    raise DiffplanError(f"{label} was loaded twice, with different settings")
            shared_overrides.append(changed)
    if any(changed != shared_overrides[0] for changed in shared_overrides):
        raise DiffplanError("the methods of a comparison share one sampler, so load them with the same shared settings")
    overrides = {**(shared_overrides[0] if shared_overrides else {}), **overrides}
    return build_methods(checkpoint, rules, overrides, config, rule_overrides=rule_overrides)


def _find_changed_settings(planner: Planner) -> dict[str, Any]:
    """Return the settings in which a loaded planner differs from its checkpoint."""
    objective_spec = ObjectiveSpec(planner.objective, planner.value_weight, planner.constraint)
    stored = resolve_sampler_config(planner.checkpoint, planner.rule, {}, objective_spec)
    names = [*(name for name in SamplerConfig.model_fields if name != "parameters"), *planner.rule.parameters]
    return {name: value for name in names if (value := planner.settings.get_value(name)) != stored.get_value(name)}


def _read_checkpoints(sources: Sequence[PathLike | Agent], config: ComparisonConfig) -> list[Checkpoint]:
    if not sources:
        raise DiffplanError("planners must not be empty")
    by_weights: dict[str, Checkpoint] = {}
    for source in sources:
        checkpoint = source.checkpoint if isinstance(source, Agent) else read_checkpoint(source, config.backbone)
        first = by_weights.setdefault(checkpoint.weights_hash, checkpoint)
        if first is not checkpoint and not (isinstance(source, Agent) and first.name == checkpoint.name):
            raise DiffplanError(
                f"{first.name} and {checkpoint.name} have the same weights, and would count as two training seeds"
            )
    if len({checkpoint.name for checkpoint in by_weights.values()}) < len(by_weights):
        raise DiffplanError("two different planners were loaded from the same path; keep each in its own file")
    return list(by_weights.values())


def _group_training_seeds(checkpoints: Sequence[Checkpoint]) -> dict[str, list[str]]:
    """Group the planners whose task, dataset and training config are equal apart from the seed."""
    groups: dict[str, list[Checkpoint]] = {}
    for checkpoint in checkpoints:
        metadata = checkpoint.metadata
        signature = [metadata.task.model_dump(), metadata.data.sha256, metadata.train_config | {"seed": 0}]
        groups.setdefault(json.dumps(signature, sort_keys=True), []).append(checkpoint)
    group_counts = Counter(group[0].metadata.task.name for group in groups.values())

    def choose_name(group: list[Checkpoint]) -> str:
        first_name, task_name = group[0].name, group[0].metadata.task.name
        if len(group) == 1:
            return first_name
        return task_name if group_counts[task_name] == 1 else f"{first_name} and its seeds"

    return {choose_name(group): [checkpoint.name for checkpoint in group] for group in groups.values()}
