"""An estimate of a study's cost from short measurements, and the description that `--dry-run` prints."""

import heapq
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from timeit import repeat
from typing import Any, NamedTuple

import torch

from ..envs.rollout import DEFAULT_TIME_LIMIT
from ..envs.tasks import make_env
from ..evaluate.config import RolloutConfig, compute_tuning_budget
from ..evaluate.environment import apply_config
from ..evaluate.report.formats import format_value
from ..guidance.config import SamplerConfig
from ..guidance.rule import Rule
from ..guidance.rules import RULES
from ..planner.model import Model
from ..planner.model_config import ModelConfig
from ..train.cost import estimate_training_seconds
from ..train.threads import use_torch_threads
from ..utils.provenance import Task
from .config import StudyConfig
from .schedule import CheckpointReference, StudySchedule

TIMED_ENVIRONMENT_STEPS, TIMED_SEGMENT_STEPS, TIMED_CALL_COUNT = 100, 2048, 3
GRAPH_TIME_FRACTION = 0.7  # of the time of the same network in eager PyTorch
SECONDS_PER_POLICY_STEP, SECONDS_PER_TRACE, STARTUP_AND_REPORT_SECONDS = 15e-6, 0.4, 8.0


class UnitCosts(NamedTuple):
    """Seconds on one core, in a batch. The defaults stand in for a dataset that has not been downloaded."""

    environment_step: float = 100e-6
    denoiser: float = 2e-6  # one pass, for each time step of one plan
    value: float = 1e-6


class StudyCost(NamedTuple):
    """An upper bound: episodes may terminate early, and cached episodes are not run again."""

    test_episodes: int
    tuning_episodes: int
    episode_seconds: float
    training_seconds: float


def estimate_cost(schedule: StudySchedule, workers: int) -> StudyCost:
    """Estimate the episode counts and the wall-clock seconds of `schedule` on `workers` cores."""
    test_episodes, tuning_episodes, episode_seconds = 0, 0, STARTUP_AND_REPORT_SECONDS * workers
    unit_costs: dict[str, UnitCosts] = {}
    for point in schedule.points:
        config, rules = point.config, point.config.load_guided_rules()
        test_count = config.episodes * (2 if config.tune == "both" else 1)
        for dataset, planner in ((name, item) for name, planners in point.planners.items() for item in planners):
            tuning_count = compute_tuning_budget(config.tuning_episodes) if _needs_tuning(config, planner, rules) else 0
            if (key := repr((planner.task, planner.model_config))) not in unit_costs:
                unit_costs[key] = _measure_unit_costs(planner, config.build_comparison_config(dataset))
            estimate = partial(_estimate_episode_seconds, config, planner, unit_costs[key])
            baseline_count = len(config.list_methods()) - len(rules) - (not planner.has_actor)
            test_episodes += len(rules) * test_count + baseline_count * config.episodes
            tuning_episodes += len(rules) * tuning_count
            episode_seconds += (test_count + tuning_count) * sum(map(estimate, rules))
            baseline_candidates = [None, *([config.best_of] if config.best_of > 1 else [])]
            episode_seconds += config.episodes * sum(estimate(RULES["none"], count) for count in baseline_candidates)
            episode_seconds += config.episodes * (baseline_count - len(baseline_candidates)) * estimate(None)
            episode_seconds += SECONDS_PER_TRACE * (len(rules) + len(baseline_candidates))
    # A run occupies one core. The longest run goes to the core that becomes free first.
    finish_times = [0.0] * workers
    for seconds in sorted((estimate_training_seconds(run.config) for run in schedule.runs), reverse=True):
        heapq.heapreplace(finish_times, finish_times[0] + seconds)
    return StudyCost(test_episodes, tuning_episodes, episode_seconds / workers, max(finish_times))


def describe_schedule(schedule: StudySchedule, workers: int) -> list[str]:
    """Return lines that list the work in `schedule`, and its estimated time on `workers` cores."""
    config, cost = schedule.config, estimate_cost(schedule, workers)
    pending_directories = {run.directory for run in schedule.runs}
    lines = []
    for dataset, entry in config.data.items():
        sources = {planner.source for point in schedule.points for planner in point.planners[dataset]}
        counts = f"{len(pending_directories & sources)} of {_format_count(len(sources), 'planner')}"
        lines.append(f"{dataset}: {counts} to train ({', '.join(entry.sources)}).")
    for dataset, settings in schedule.inherited_settings.items():
        values = ", ".join(f"{key} = {format_value(value)}" for key, value in settings.items())
        lines.append(f"{dataset} keeps the settings of its stored runs: {values}. A new --out uses the defaults.")
    has_actor = any(planner.has_actor for planner in chain(*schedule.points[0].planners.values()))
    lines += [f"Methods: {', '.join(method for method in config.list_methods() if has_actor or method != 'actor')}."]
    lines += [f"Primary comparison: {first} against {second}." for first, second in config.select_pairs()[:1]]
    lines += [
        f"Sweep of {setting}: {', '.join(map(format_value, values))}." for setting, values in config.sweep.items()
    ]
    if megabytes := sum(schedule.downloads.values()) / 1e6:
        lines.append(f"To download: {_format_count(len(schedule.downloads), 'file')}, {megabytes:,.0f} MB.")
    return [
        *lines,
        f"To run: at most {cost.tuning_episodes:,} tuning and {cost.test_episodes:,} test episodes.",
        f"Estimated time on {_format_count(workers, 'core')}: {_format_duration(cost.training_seconds)} of training, "
        f"and up to {_format_duration(cost.episode_seconds)} of episodes.",
    ]


def _estimate_episode_seconds(
    config: StudyConfig,
    planner: CheckpointReference,
    costs: UnitCosts,
    rule: Rule | None,
    candidates: int | None = None,
) -> float:
    """Return the time of one episode under `rule`, or under a policy that does not plan."""
    step_count = (planner.task and planner.task.time_limit) or DEFAULT_TIME_LIMIT
    seconds = step_count * (costs.environment_step + SECONDS_PER_POLICY_STEP)
    if rule is None:
        return seconds
    stored = planner.metadata and planner.metadata.sampler_config
    sampler_config = rule.make_default_config(stored or SamplerConfig.parse(planner.train_config["planning"]))
    values: dict[str, Any] = dict(sampler_config) | sampler_config.parameters | config.sampling
    gradient_count = values["pushes"] if rule is RULES["diffuser"] else int(rule.follows_gradient)
    step_seconds = planner.train_config["horizon"] * (costs.denoiser + 2 * gradient_count * costs.value)
    if config.budget and (rule.setting_names or candidates):
        return float(seconds + step_count * config.budget * step_seconds / (1 + 2 * gradient_count))
    plan_count = 1 if config.replan_every == "never" else step_count / (config.replan_every or planner.replan_every)
    sampling_steps = config.warm_start_steps or values["steps"]
    return float(seconds + plan_count * sampling_steps * (candidates or values["candidates"]) * step_seconds)


def _needs_tuning(config: StudyConfig, planner: CheckpointReference, rules: list[Rule]) -> bool:
    """Return false only if tuning is off, or if `planner` stores a tuning of all `rules` that no option invalidates."""
    if config.should_tune is not None:
        return config.should_tune
    options = config.replan_every, config.physics, config.objective, config.constraint, config.budget, config.limit
    if planner.metadata is None or any(options) or config.any_goal or config.get_policy_arguments():
        return True
    presets = [planner.metadata.presets.get(rule.preset_key or "") for rule in rules]
    return not all(preset and preset.tuning for preset in presets)


def _measure_unit_costs(planner: CheckpointReference, config: RolloutConfig) -> UnitCosts:
    if planner.task is None or planner.model_config is None:
        return UnitCosts()
    environment_step = _measure_environment_step(apply_config(planner.task, config))
    return UnitCosts(environment_step, *_measure_networks(planner.model_config))


def _measure_environment_step(task: Task) -> float:
    with make_env(task) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        actions = [env.action_space.sample() for _ in range(TIMED_ENVIRONMENT_STEPS)]
        start_time = time.perf_counter()
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        seconds = time.perf_counter() - start_time
    return seconds / len(actions)


@torch.no_grad()
def _measure_networks(model_config: ModelConfig) -> list[float]:
    """Return `UnitCosts.denoiser` and `UnitCosts.value` of a model with random weights."""
    with torch.random.fork_rng(devices=[]):
        model, batch_size = Model(model_config).eval(), max(1, TIMED_SEGMENT_STEPS // model_config.horizon)
        x = torch.randn(batch_size, model.spec.horizon, model.spec.channel_count)
    problem = model.build_sampling_problem(model.condition_encoder.extract_condition(x), 0.0, 0.0)

    def measure_network(network: Callable[[Any, float], Any] | None) -> float:
        durations = repeat(partial(network, x, 1.0), repeat=TIMED_CALL_COUNT, number=1) if network else [0.0]
        return GRAPH_TIME_FRACTION * min(durations) / (batch_size * model.spec.horizon)

    with use_torch_threads(1):
        return [measure_network(problem.denoiser), measure_network(problem.objective)]


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _format_duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 2 * 60 else f"{seconds:.0f} seconds"
