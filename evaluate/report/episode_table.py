"""One row for each test episode, as episodes.csv or a data frame."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

from ..results import COST_NAMES, DIAGNOSTIC_NAMES, Analysis, StudyResult
from .formats import format_csv

if TYPE_CHECKING:
    from pandas import DataFrame

EPISODE_FIELDS = ("steps", "fell", *DIAGNOSTIC_NAMES)
OPTIONAL_FIELDS = (*COST_NAMES, "plan_count", "failure_cause")  # empty in results of 0.3.0 and earlier
FIXED_COLUMNS = (
    *("planner", "guidance", "task", "data", "physics", "seed", "return", "score", *EPISODE_FIELDS),
    *("data_set", "training_seed", "label", "sweep", "proposal", *OPTIONAL_FIELDS, "latency_ms"),
)


def format_episode_csv(study: StudyResult) -> str:
    return format_csv(chain([_list_columns(study)], _iterate_rows(study)))


def build_episode_frame(study: StudyResult) -> DataFrame:
    from pandas import DataFrame  # slow to import, and the report files do not need it

    return DataFrame(_iterate_rows(study), columns=_list_columns(study))


def _list_columns(study: StudyResult) -> list[str]:
    """A swept setting or a metric gets a prefix if its name is already a column."""
    columns = list(FIXED_COLUMNS)
    for kind, names in (("sweep", [sweep.setting for sweep in study.sweeps]), ("metric", study.evaluations[0].metrics)):
        columns += [f"{kind}.{name}" if name in columns else name for name in names]
    return columns


def _iterate_rows(study: StudyResult) -> Iterator[list[Any]]:
    yield from _iterate_analysis_rows(study, study, {})
    for sweep in study.sweeps:
        for point in sweep.points:
            yield from _iterate_analysis_rows(study, point, {sweep.setting: point.value})


def _iterate_analysis_rows(study: StudyResult, analysis: Analysis, swept: dict[str, Any]) -> Iterator[list[Any]]:
    group_names = {planner: group.name for group in analysis.groups for planner in group.planners}
    for evaluation in analysis.evaluations:
        planner, method, task = evaluation.planner, evaluation.guidance, evaluation.task
        settings = dict(evaluation.sampler_config or {}) | evaluation.method_settings
        settings |= study.fixed_parameters.get(planner, {}) | swept
        leading_cells = [planner, method, task.name, evaluation.data.provenance, task.physics]
        method_cells = [
            *(group_names[planner], evaluation.training_seed, study.get_label(method), next(iter(swept), None)),
            evaluation.actor_mixing_weight,
        ]
        sweep_cells = [_format_sequence(settings.get(sweep.setting)) for sweep in study.sweeps]
        for index, (seed, episode_return) in enumerate(zip(evaluation.seeds, evaluation.returns, strict=True)):
            score = task.normalize_returns(episode_return) if task.reference_returns else None
            fields = [getattr(evaluation, name)[index] for name in EPISODE_FIELDS]
            metrics = [values[index] for values in evaluation.metrics.values()]
            optional = [values[index] if (values := getattr(evaluation, name)) else None for name in OPTIONAL_FIELDS]
            trailing_cells = [*method_cells, *optional, evaluation.latency_ms, *sweep_cells, *metrics]
            yield [*leading_cells, seed, episode_return, score, *fields, *trailing_cells]


def _format_sequence(value: Any) -> Any:
    return str(list(value)) if isinstance(value, list | tuple) else value
