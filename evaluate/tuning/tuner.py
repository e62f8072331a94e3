"""Run the searches of several methods concurrently, on seeds that no test episode uses."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from ...guidance.config import SamplerConfig
from ...guidance.rules import RULES
from ...planner.metadata import Preset, TuningRecord, TuningTrial
from ...planner.presets import find_preset
from ...utils.errors import DiffplanError
from ...utils.progress import logger
from ..config import compute_tuning_budget
from ..method import Method, SamplingMethod
from ..rollout.runner import EpisodeRunner, EvaluationRequest
from ..statistics.estimates import compute_standard_error
from .search import ROUND_COUNT, ScaleSearch, compute_middle_weight

FIRST_TUNING_SEED = 2**40  # above every test seed
# Specifying one of these turns tuning off by default. Any other specified setting stays fixed during tuning.
MANUAL_GUIDANCE_FIELDS = frozenset({"scale", "shape", "target", "refine_sigma"})


def select_methods_to_tune(methods: Sequence[Method], tune: bool | None) -> list[SamplingMethod]:
    """Return all tunable methods of one planner or none of them, so that their budgets are equal.

    If `tune` is None, they are tuned unless all have stored tuning records with one budget.
    """
    tunable = [
        method
        for method in methods
        if isinstance(method, SamplingMethod)
        and ("scale" in method.planner.rule.config_fields or method.planner.rule.search_space)
    ]
    fixed_names = {name for method in tunable for name in method.fixed_names}
    if tune and "scale" in fixed_names:
        raise DiffplanError("tuning searches scale, so scale cannot be specified with tune or tuning_episodes")
    if tune is None:
        budgets = {method.preset.tuning and method.preset.tuning.episode_count for method in tunable}
        tune = not fixed_names & MANUAL_GUIDANCE_FIELDS and (None in budgets or len(budgets) > 1)
    return tunable if tune else []


def tune_methods(
    runner: EpisodeRunner, methods: Sequence[SamplingMethod], tuning_episodes: int | None
) -> dict[Method, Preset]:
    """Return the tuned preset of each of `methods`."""
    searches = {method: _create_search(method, tuning_episodes) for method in methods}
    for round_index in range(ROUND_COUNT):
        trials = [(method, trial) for method in methods for trial in searches[method].propose_trials(round_index)]
        requests = [
            EvaluationRequest(method, trial.sampler_config, _get_tuning_seeds(trial.episodes), is_tuning=True)
            for method, trial in trials
        ]
        outputs = runner.run_requests(f"tuning {round_index + 1}/{ROUND_COUNT}", requests)
        for (method, trial), results in zip(trials, outputs, strict=True):
            violations = None
            if limit := method.config.parse_limit():  # a diverged episode has no metrics, and loses by its score
                violations = [limit.compute_violation(r.metrics.get(limit.metric, limit.bound)) for r in results]
            scores = [method.task.normalize_returns(result.episode_return) for result in results]
            searches[method].record(trial, scores, violations)
    return {method: _build_preset(method, search, tuning_episodes) for method, search in searches.items()}


def _get_tuning_seeds(episodes: range) -> range:
    return range(FIRST_TUNING_SEED + episodes.start, FIRST_TUNING_SEED + episodes.stop)


def _create_search(method: SamplingMethod, tuning_episodes: int | None) -> ScaleSearch:
    rule = method.planner.rule
    options = {name: values for name, values in rule.search_space.items() if name not in method.fixed_names}
    initial_config = _get_untuned_config(method, list(options))
    return ScaleSearch(initial_config, options, tuning_episodes, has_scale="scale" in rule.config_fields)


def _get_untuned_config(method: SamplingMethod, option_names: Sequence[str]) -> SamplerConfig:
    """Return the method's config with the searched settings as they were before any tuning.

    Otherwise a rule with stored tuning would have an advantage over a new rule.
    """
    rule, checkpoint, config = method.planner.rule, method.checkpoint, method.planner.settings
    rule_preset = find_preset(checkpoint, rule)
    preset = rule_preset or (None if rule.is_builtin else find_preset(checkpoint, RULES["dcg"]))
    if preset is None or preset.tuning is None:
        return config
    untuned = preset.tuning.initial_config
    if untuned is None or rule_preset is None:
        untuned = rule.make_default_config(untuned or checkpoint.metadata.sampler_config)
    untuned = rule.apply_overrides(untuned, {})
    config = config.replace(**{name: untuned.get_value(name) for name in ("scale", *option_names)})
    if config.shape == untuned.shape or not config.scale:
        return config
    ratio = compute_middle_weight(config.replace(shape=untuned.shape)) / compute_middle_weight(config)
    return config.replace(scale=float(f"{config.scale * ratio:.3g}"))


def _build_preset(method: SamplingMethod, search: ScaleSearch, tuning_episodes: int | None) -> Preset:
    best, smoothed_scores = search.select_best(), search.compute_smoothed_scores()
    name = method.description
    if not search.satisfies_limit(best):
        logger.info(f"{name}: no setting satisfied {method.config.parse_limit()} in tuning, so the closest is used")
    if is_at_edge := search.is_best_at_edge():
        logger.info(f"{name}: the best scale, {best.scale:g}, is at the edge of the range even after extending it")
    trials = [
        TuningTrial(
            scale=config.scale,
            family=config.format_values(search.options),
            score=round(mean, 3),
            episode_count=len(scores),
            standard_error=compute_standard_error([np.array(scores)]),
            smoothed_score=round(smoothed_scores[config], 3),
        )
        for config, scores in search.scores.items()
        if math.isfinite(mean := fmean(scores))
    ]
    tuning = TuningRecord(
        episode_count=compute_tuning_budget(tuning_episodes),
        physics=method.task.physics,
        replan_every=method.replan_every,
        trials=trials,
        initial_config=search.initial_config,
        progress=[(count, round(score, 3)) for count, score in search.get_progress() if math.isfinite(score)],
        context_hash=method.tuning_hash,
        good_scale_range=search.find_good_scale_range(),
        is_at_edge=is_at_edge,
    )
    return Preset(sampler_config=best, tuning=tuning)
