"""The protocol of `evaluate`, `compare` and `study`: tune the guided methods, then test all on the same seeds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, repeat

from ..planner.metadata import Preset
from ..utils.pools import Pool
from ..utils.progress import logger
from .config import compute_tuning_budget
from .episode_summary import summarize_episodes
from .method import Method
from .results import Evaluation
from .rollout.cache import EpisodeCache, EpisodeResult, open_episode_cache
from .rollout.cache_key import get_library_versions
from .rollout.runner import EpisodeRunner, EvaluationRequest
from .tuning.tuner import select_methods_to_tune, tune_methods
from .user_policy import UserPolicyFactory

# A round of tuning has 32 episodes for each rule by default, so this many planners keep a worker busy.
PLANNERS_PER_WORKER = 2


def evaluate_methods(
    pool: Pool,
    cache: EpisodeCache,
    method_groups: Iterable[Sequence[Method]],
    seeds: range,
    tune: bool | Iterable[bool | None] | None = None,
    tuning_episodes: int | None = None,
    on_tuned: Callable[[Sequence[Method], Mapping[Method, Preset]], None] | None = None,
) -> list[list[Evaluation]]:
    """Return the evaluations of each group of methods.

    Args:
        pool: Runs the episodes.
        cache: Stores finished episodes, and supplies those that are reused.
        method_groups: The methods of each planner. They are consumed a few at a time, so a generator bounds memory.
        seeds: The test seeds.
        tune: As in `ComparisonConfig`, for all groups or for each group.
        tuning_episodes: As in `ComparisonConfig`.
        on_tuned: Called with each group and the tuned presets, before the test episodes.
    """
    runner = EpisodeRunner(pool, cache)
    pending = zip(method_groups, tune if isinstance(tune, Iterable) else repeat(tune), strict=False)
    evaluations, uncached_labels = [], set()
    while batch := list(islice(pending, PLANNERS_PER_WORKER * pool.workers)):
        groups, tuned = [methods for methods, _ in batch], {}
        if to_tune := [method for methods, flag in batch for method in select_methods_to_tune(methods, flag)]:
            _check_user_code(pool, groups[0], seeds)
            labels = ", ".join(dict.fromkeys(method.label for method in to_tune))
            logger.info(f"tuning {labels} on {compute_tuning_budget(tuning_episodes)} episodes each")
            tuned = tune_methods(runner, to_tune, tuning_episodes)
        if on_tuned:
            for methods in groups:
                on_tuned(methods, tuned)
        presets = {method: tuned.get(method, method.preset) for methods in groups for method in methods}
        requests = [_make_request(method, preset, seeds) for method, preset in presets.items()]
        results = dict(zip(presets, runner.run_requests("test episodes", requests), strict=True))
        evaluations += [
            [_build_evaluation(method, presets[method], results[method], method in tuned) for method in methods]
            for methods in groups
        ]
        uncached_labels |= {m.label for m in presets if cache.is_persistent and m.get_hash(is_tuning=False) is None}
    if cache.is_persistent:
        logger.info(f"reused {runner.reused_count:,} cached episodes, and ran {runner.executed_count:,}")
    if uncached_labels:
        logger.info(
            f"episodes of {', '.join(sorted(uncached_labels))} are never reused: the environment is not reproducible, "
            "or some code is not hashable because it reads a file or the clock, or its source is unavailable"
        )
    return evaluations


def _make_request(method: Method, preset: Preset | None, seeds: range) -> EvaluationRequest:
    return EvaluationRequest(method, preset.sampler_config if preset else None, seeds)


def _check_user_code(pool: Pool, methods: Sequence[Method], seeds: range) -> None:
    """Run one episode, so that an error in a metric or a user's policy is raised before tuning and not after it."""
    policies = [method for method in methods if isinstance(method.factory, UserPolicyFactory)]
    if selected := policies or (methods[:1] if methods[0].config.get_metrics() else []):
        requests = [_make_request(method, method.preset, seeds[:1]) for method in selected]
        with open_episode_cache(None) as cache:
            EpisodeRunner(pool, cache).run_requests("checking user code", requests)


def _build_evaluation(
    method: Method, preset: Preset | None, results: Sequence[EpisodeResult], is_tuned_now: bool
) -> Evaluation:
    checkpoint, task = method.checkpoint, method.task
    sampler_config, tuning = (preset.sampler_config, preset.tuning) if preset else (None, None)
    return Evaluation(
        planner=checkpoint.name,
        guidance=method.label,
        **summarize_episodes(task, results),
        metrics={name: [result.metrics[name] for result in results] for name in method.config.get_metrics()},
        sampler_config=sampler_config,
        method_settings=method.describe_settings(sampler_config),
        is_baseline=method.is_baseline,
        is_guidance_off=method.is_guidance_off(sampler_config),
        tuning=tuning,
        is_tuning_stored=tuning is not None and not is_tuned_now,
        replan_every=method.replan_every,
        policy_options=method.policy_arguments,
        budget=getattr(method.config, "budget", None),
        objective_spec=method.config.describe_objective(),
        task=task,
        is_reproducible=method.environment.is_reproducible,
        data=checkpoint.metadata.data,
        training_seed=checkpoint.metadata.train_config.get("seed"),
        weights_sha256=checkpoint.weights_hash,
        versions=get_library_versions(),
    )
