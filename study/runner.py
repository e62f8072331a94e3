"""Execute a study's schedule: download, train, tune, test and report."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..data.loading import resolve_source_path
from ..evaluate.analysis import analyze_pairs, analyze_sweep
from ..evaluate.config import DEFAULT_TUNING_EPISODES
from ..evaluate.methods import Method, build_methods
from ..evaluate.protocol import evaluate_methods
from ..evaluate.report.writer import write_report
from ..evaluate.resources import open_resources
from ..evaluate.results import Evaluation
from ..evaluate.rollout.cache import EpisodeCache
from ..evaluate.study import Study
from ..planner.checkpoint import read_checkpoint
from ..train.cost import estimate_training_seconds
from ..train.parallel import execute_runs, open_training_pool
from ..train.run import Run, RunOptions
from ..train.training import create_run
from ..utils.files import PathLike
from ..utils.pools import Pool
from ..utils.progress import logger
from ..utils.validation import drop_none_values, flatten_dict, merge_dicts
from .config import SWEEPABLE_OPTIONS, TRAIN_PREFIX, UNTUNED_SUFFIX, StudyConfig
from .cost import describe_schedule
from .schedule import CheckpointReference, PendingRun, StudySchedule, plan_study


class EvaluationUnit(NamedTuple):
    """The methods of one planner at one sweep point."""

    point_index: int
    config: StudyConfig
    dataset: str
    planner: CheckpointReference
    is_untuned: bool


def run_study(
    path: PathLike,
    out: PathLike,
    *,
    objective: str | None = None,
    metric: str | Sequence[str] = (),
    workers: int | None = None,
    ray_address: str | None = None,
    device: str | None = None,
    wandb: bool = False,
) -> Study:
    """Run a study file, or resume it. Exported as `diffplan.study.study`.

    Args:
        path: The study file.
        out: The directory for the runs, the episode cache and the report.
        objective: Replaces the file's `objective`; file.py:function, relative to the working directory.
        metric: Replaces the file's `metrics`, likewise.
        workers: The number of worker processes. By default, one per core.
        ray_address: HOST:PORT of a Ray cluster to use in place of the local cores.
        device: Replaces the file's `device`, for training and planning. With `ray_address`, for training only.
        wandb: Also log the results to Weights & Biases.

    Returns:
        The results, which are also written to `out`.
    """
    directory = Path(out).expanduser()
    build_schedule = partial(plan_study, path, directory, objective=objective, metric=metric)
    schedule = build_schedule()
    device = device or schedule.config.device or "cpu"
    planning_device = device if ray_address is None else "cpu"
    description = schedule.config.model_dump(mode="json")
    with open_resources("study", description, directory, workers, ray_address, wandb, planning_device) as resources:
        logger.info("\n".join(describe_schedule(schedule, resources.pool.workers)))
        if schedule.downloads:
            for name in schedule.downloads:
                resolve_source_path(name)
            schedule = build_schedule()
        with open_training_pool(device, workers, ray_address) as training_pool:
            finished_runs = execute_runs(_load_runs(schedule.runs), training_pool, RunOptions(device))
            for count, run_directory in enumerate(finished_runs, 1):
                logger.info(f"trained {run_directory} ({count} of {len(schedule.runs)})")
        study = _analyze_study(schedule, _evaluate_points(schedule, resources.pool, resources.cache, planning_device))
        write_report(study, directory)
        resources.log_study(study)
    return study


def _load_runs(pending_runs: Sequence[PendingRun]) -> Iterator[Run]:
    """Load each run's dataset on demand.

    Runs are ordered by seed, so that an interrupted study covers every dataset, and then longest first, so that the
    workers finish together.
    """
    for run in sorted(pending_runs, key=lambda run: (run.config.seed, -estimate_training_seconds(run.config))):
        yield create_run(run.sources, run.directory, seed=run.config.seed, **run.overrides)


def _evaluate_points(schedule: StudySchedule, pool: Pool, cache: EpisodeCache, device: str) -> list[list[Evaluation]]:
    """Return the evaluations of each point. Units with the same tuning budget run concurrently."""
    units_by_budget: dict[int, list[EvaluationUnit]] = defaultdict(list)
    for index, point in enumerate(schedule.points):
        units_by_budget[point.config.tuning_episodes or DEFAULT_TUNING_EPISODES] += [
            EvaluationUnit(index, point.config, dataset, planner, is_untuned)
            for is_untuned in ([False, True] if point.config.tune == "both" else [False])
            for dataset, planners in point.planners.items()
            for planner in planners
        ]

    evaluations: list[list[Evaluation]] = [[] for _ in schedule.points]
    for tuning_episodes, units in units_by_budget.items():
        method_groups = (_build_unit_methods(unit, device) for unit in units)  # lazily, to bound memory
        tune = [False if unit.is_untuned else unit.config.should_tune for unit in units]
        results = evaluate_methods(pool, cache, method_groups, schedule.config.test_seeds, tune, tuning_episodes)
        for unit, group in zip(units, results, strict=True):
            suffix = UNTUNED_SUFFIX if unit.is_untuned else ""
            evaluations[unit.point_index] += [result.replace(guidance=result.guidance + suffix) for result in group]
    return evaluations


def _build_unit_methods(unit: EvaluationUnit, device: str) -> list[Method]:
    config = unit.config
    comparison_config = config.build_comparison_config(unit.dataset).model_copy(update={"device": device})
    checkpoint = read_checkpoint(unit.planner.source, comparison_config.backbone)
    checkpoint = dataclasses.replace(checkpoint, name=unit.planner.name)
    methods = build_methods(checkpoint, config.load_rules(), config.sampling, comparison_config)
    return [method for method in methods if not (unit.is_untuned and method.is_baseline)]


def _analyze_study(schedule: StudySchedule, evaluations: Sequence[list[Evaluation]]) -> Study:
    config = schedule.config
    main_analysis, *sweep_analyses = (
        analyze_pairs(
            point_evaluations,
            {dataset: [planner.name for planner in planners] for dataset, planners in point.planners.items()},
            point.config.select_pairs(),
            config.margin,
        )
        for point, point_evaluations in zip(schedule.points, evaluations, strict=True)
    )
    analyses_by_setting = defaultdict(list)
    for point, analysis in zip(schedule.points[1:], sweep_analyses, strict=True):
        analyses_by_setting[point.setting].append((point.value, analysis))
    return Study(
        **dict(main_analysis),
        margin=config.margin,
        labels=config.get_display_labels(),
        published=config.published,
        sweeps=[analyze_sweep(setting, analyses_by_setting[setting]) for setting in config.sweep],
        fixed_parameters={  # where a sweep shares a planner with the main comparison, the latter's values apply
            planner.name: _get_fixed_parameters(config, point.config.get_train_overrides(dataset), planner)
            for point in reversed(schedule.points)
            for dataset, planners in point.planners.items()
            for planner in planners
        },
    )


def _get_fixed_parameters(
    config: StudyConfig, train_overrides: dict[str, Any], planner: CheckpointReference
) -> dict[str, Any]:
    """Return the value that each swept setting, other than the sampler's, has outside its own sweep."""
    values = {
        "physics": planner.task and planner.task.physics,
        "replan_every": planner.replan_every,
        "tuning_episodes": DEFAULT_TUNING_EPISODES,
        **drop_none_values(**{name: getattr(config, name) for name in SWEEPABLE_OPTIONS}),
        **dict(flatten_dict(merge_dicts(train_overrides, planner.train_config), TRAIN_PREFIX)),
    }
    return {setting: value for setting, value in values.items() if setting in config.sweep}
