"""Select the sampler config with which a rule starts on a checkpoint."""

import weakref
from collections.abc import Mapping
from typing import Any

from ..guidance.config import SamplerConfig
from ..guidance.rule import Rule
from ..utils.migrations.checkpoint import UNVERIFIED_CODE_HASH
from ..utils.progress import logger
from .checkpoint import Checkpoint
from .metadata import Preset
from .model import Model
from .objectives import ObjectiveSpec

NO_OBJECTIVE = ObjectiveSpec()

_logged_messages: weakref.WeakKeyDictionary[Model, set[str]] = weakref.WeakKeyDictionary()


def find_preset(checkpoint: Checkpoint, rule: Rule) -> Preset | None:
    """Return the stored preset of `rule`, in which a parameter that the rule has gained since has its default.

    Log a message if the presets under the label of a user-defined rule cannot be matched to its current code.
    """
    presets = checkpoint.metadata.presets
    if not rule.is_builtin and not any(key.rpartition("@")[0] == rule.label for key in presets):
        return None
    preset = presets.get(rule.preset_key or "")
    if preset is None and not rule.is_builtin:
        preset = presets.get(f"{rule.label}@{UNVERIFIED_CODE_HASH}")
        if preset is None:
            outcome = "not using them, because the rule's code has changed or cannot be hashed; tune it again"
        else:
            outcome = "using them, although an earlier release tuned them and the rule's code cannot be compared"
        _log_once(checkpoint, f"{checkpoint.name} stores settings for {rule.label}: {outcome}")
    if preset is None:
        return None
    stored = preset.sampler_config
    parameters = {name: value for name, value in stored.parameters.items() if name in rule.parameters}
    return preset.replace(sampler_config=rule.apply_overrides(stored.replace(parameters=parameters), {}))


def get_initial_preset(checkpoint: Checkpoint, rule: Rule) -> Preset:
    """Return the stored preset of `rule`, or else its defaults. For a user's rule, these derive from DCG's preset."""
    if preset := find_preset(checkpoint, rule):
        return preset
    metadata = checkpoint.metadata
    dcg_preset = None if rule.is_builtin else metadata.presets.get("dcg")
    return Preset(sampler_config=rule.make_default_config((dcg_preset or metadata).sampler_config))


def adapt_preset(checkpoint: Checkpoint, rule: Rule, preset: Preset, objective_spec: ObjectiveSpec) -> SamplerConfig:
    """Return the config of `preset`, without the settings that only make sense for the checkpoint's own value."""
    config = preset.sampler_config
    # The actor maximizes the reward that it was trained on, so it would work against another objective.
    if config.proposal and (objective_spec.replaces_value or not checkpoint.model.can_mix_actor):
        config = config.replace(proposal=0)
    # A stored scale of 0 means that the value is not worth following, which says nothing about an objective.
    was_tuned_for_objective = preset.tuning is not None and preset.tuning.context_hash != ""
    if (
        objective_spec.objective is not None
        and rule.follows_gradient
        and not config.scale
        and not was_tuned_for_objective
    ):
        default_config = rule.make_default_config(checkpoint.metadata.sampler_config)
        config = config.replace(scale=default_config.scale, shape=default_config.shape)
    return config


def resolve_sampler_config(
    checkpoint: Checkpoint, rule: Rule, overrides: Mapping[str, Any], objective_spec: ObjectiveSpec = NO_OBJECTIVE
) -> SamplerConfig:
    """Return the config that a `Planner` with these arguments uses."""
    config = adapt_preset(checkpoint, rule, get_initial_preset(checkpoint, rule), objective_spec)
    return rule.apply_overrides(config, overrides)


def _log_once(checkpoint: Checkpoint, message: str) -> None:
    messages = _logged_messages.setdefault(checkpoint.model, set())
    if message not in messages:
        messages.add(message)
        logger.info(message)
