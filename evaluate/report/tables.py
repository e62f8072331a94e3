"""The detailed tables of a study. Each carries the caveats of the evaluations that it shows."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..analysis import compute_data_score, get_score_units
from ..results import (
    Comparison,
    Evaluation,
    GroupSummary,
    MetricSummary,
    StudyResult,
    Sweep,
    compute_cost_means,
    compute_diagnostic_means,
)
from ..statistics.estimates import compute_units, estimate_mean
from . import text
from .formats import Table, format_value
from .text import LabelFunction, format_estimate

type MethodEvaluations = Mapping[str, Sequence[Evaluation]]  # by method, one evaluation for each training seed

COST_HEADER = ("denoiser /step", "value /step", "latency (ms)")
COMPARISON_HEADER = ("comparison", "difference", "confidence", "verdict")


def build_all_tables(study: StudyResult) -> list[Table]:
    """Return every table that has rows, apart from the main results table."""
    tables = [
        *build_group_tables(study),
        *(table for sweep in study.sweeps for table in build_sweep_tables(study, sweep)),
        *build_diagnostic_tables(study),
        *build_tuning_tables(study.evaluations, study.get_label),
    ]
    return [table for table in tables if table.rows]


def build_group_tables(study: StudyResult) -> Iterator[Table]:
    """Yield the scores, differences, metrics and bootstrap summaries of each group, and of all together."""
    for summary in study.summaries:
        if summary is not study.overall:
            yield build_score_table(*select_group(study, summary))
        if summary.comparisons:
            yield build_difference_table(study, summary)
        yield from build_metric_tables(study, summary)
        if summary is study.overall or len(summary.planners) > 1:
            yield _build_bootstrap_table(study, summary)


def select_group(study: StudyResult, summary: GroupSummary) -> tuple[str, MethodEvaluations, LabelFunction]:
    """Return the arguments of `build_score_table` and `build_diagnostic_table` for one group."""
    methods = {method: study.select_evaluations(summary, method) for method in summary.methods}
    return text.format_group_name(study, summary), methods, study.get_label


def build_score_table(name: str, methods: MethodEvaluations, get_label: LabelFunction = str) -> Table:
    evaluations = _flatten_methods(methods)
    first, (cost_header, format_costs) = evaluations[0], make_cost_columns(evaluations)
    is_normalized = first.task.reference_returns is not None
    rows = []
    for method, entries in methods.items():
        score = [format_estimate(estimate_mean(get_score_units([entries])))] if is_normalized else []
        mean_return = estimate_mean([compute_units(np.array([entry.returns for entry in entries]))])
        terminations = f"{sum(entry.termination_count for entry in entries)}/{len(entries) * len(first.returns)}"
        return_cell = format_estimate(mean_return, ".0f" if is_normalized else ".1f")
        rows.append([get_label(method), *score, return_cell, terminations, *format_costs(entries)])
    if (data_score := compute_data_score(first)) is not None:
        mean_returns = [f"{first.data.mean_return:.0f}"] * is_normalized
        rows.append(["dataset", f"{data_score:.1f}", *mean_returns, "", *[""] * len(cost_header)])
    terminations = "falls" if first.task.terminates_on_fall else "terminated"
    header = ["method", *["score"] * is_normalized, "return", terminations, *cost_header]
    return Table(f"{name}: means with 95% intervals", header, rows, notes=text.describe_caveats(evaluations, get_label))


def build_difference_table(study: StudyResult, summary: GroupSummary) -> Table:
    rows = [
        [*_format_comparison(study, comparison), f"{comparison.probability_of_improvement.value:.0%}"]
        for comparison in summary.comparisons
    ]
    title = f"{_name_differences(summary.comparisons)} in {text.get_quantity_name(summary)}"
    return _build_group_table(study, summary, title, [*COMPARISON_HEADER, f"{summary.unit} won"], rows)


def build_metric_tables(study: StudyResult, summary: GroupSummary) -> Iterator[Table]:
    for name, metric in summary.metrics.items():
        rows = [
            [study.get_label(method), format_estimate(mean, ".4g"), "95%", ""] for method, mean in metric.means.items()
        ]
        header = ["method or comparison", "mean", "confidence", "verdict"]
        yield _build_group_table(study, summary, name, header, rows + _format_metric_comparisons(study, metric))


def _build_bootstrap_table(study: StudyResult, summary: GroupSummary) -> Table:
    rows = [
        [study.get_label(method), format_estimate(entry.bootstrap_mean), format_estimate(entry.interquartile_mean)]
        for method, entry in summary.methods.items()
    ]
    if summary.data_score is not None:
        rows.append(["dataset", f"{summary.data_score:.1f}", ""])
    title = f"95% bootstrap intervals over {summary.unit}"
    return _build_group_table(study, summary, title, ["method", "mean", "interquartile mean"], rows)


def build_sweep_tables(study: StudyResult, sweep: Sweep) -> Iterator[Table]:
    """Yield the scores and the differences between methods at each value of `sweep`, for each summary."""
    for index, summary in enumerate(study.summaries):
        score_table = build_sweep_score_table(study, sweep, index)
        yield score_table
        comparisons = [(point, entry) for point in sweep.points for entry in point.summaries[index].comparisons]
        rows = [[format_value(point.value), *_format_comparison(study, entry)] for point, entry in comparisons]
        differences = _name_differences([entry for _, entry in comparisons])
        title = f"{text.format_group_name(study, summary)}: {differences} at each value of {sweep.setting}"
        yield Table(title, [sweep.setting, *COMPARISON_HEADER], rows, 2, notes=score_table.notes)


def build_sweep_score_table(study: StudyResult, sweep: Sweep, index: int) -> Table:
    """Return the score of each method at each value of `sweep`, for `study.summaries[index]`."""
    summary, first_point = study.summaries[index], sweep.points[0]
    cost_header, format_costs = make_cost_columns([entry for point in sweep.points for entry in point.evaluations])
    rows = [
        [
            study.get_label(method),
            format_value(point.value),
            format_estimate(point_summary.methods[method].mean),
            "" if point is first_point else format_estimate(point.changes[index][method], "+.1f"),
            *format_costs(point.select_evaluations(point_summary, method)),
        ]
        for method in first_point.summaries[index].methods
        for point in sweep.points
        if method in (point_summary := point.summaries[index]).methods
    ]
    quantity, name = text.get_quantity_name(summary), text.format_group_name(study, summary)
    title = f"{name}: {quantity} against {sweep.setting}, with uncorrected 95% intervals"
    header = ["method", sweep.setting, quantity, f"change from {format_value(first_point.value)}", *cost_header]
    return Table(title, header, rows, 2, notes=describe_sweep_caveats(study, sweep, index))


def describe_sweep_caveats(study: StudyResult, sweep: Sweep, index: int | None = None) -> list[str]:
    """Return the caveats of `study.summaries[index]`, or of all groups, with the sweep values at which they apply."""
    values_by_caveat: dict[str, list[str]] = {}
    for point in sweep.points:
        planners = None if index is None else set(point.summaries[index].planners)
        evaluations = [entry for entry in point.evaluations if planners is None or entry.planner in planners]
        if caveat := " ".join(text.describe_caveats(evaluations, study.get_label)):
            values_by_caveat.setdefault(caveat, []).append(format_value(point.value))
    return [
        caveat if len(values) == len(sweep.points) else f"At {sweep.setting} {', '.join(values)}: {caveat}"
        for caveat, values in values_by_caveat.items()
    ]


def build_diagnostic_tables(study: StudyResult) -> Iterator[Table]:
    for group in study.groups:
        yield build_diagnostic_table(*select_group(study, group))
        rows = [
            [text.DIAGNOSTIC_LABELS[name], *row]
            for name, diagnostic in group.diagnostics.items()
            for row in _format_metric_comparisons(study, diagnostic)
        ]
        title = f"{_name_differences(group.comparisons)} in plan diagnostics"
        yield _build_group_table(study, group, title, ["diagnostic", *COMPARISON_HEADER], rows, 2)


def build_diagnostic_table(name: str, methods: MethodEvaluations, get_label: LabelFunction = str) -> Table:
    rows = []
    for method, entries in methods.items():
        means = zip(compute_diagnostic_means(entries).values(), (".0f", ".0f", ".3f"), strict=True)
        rows.append([get_label(method), *("n/a" if mean is None else format(mean, spec) for mean, spec in means)])
    notes = text.describe_caveats(_flatten_methods(methods), get_label)
    return Table(f"{name}: plan diagnostics", ["method", *text.DIAGNOSTIC_LABELS.values()], rows, notes=notes)


def build_tuning_tables(evaluations: Sequence[Evaluation], get_label: LabelFunction = str) -> list[Table]:
    """Return the settings of each method, and the range of good scales of each tuned method."""
    setting_rows, range_rows = [], []
    for entry in evaluations:
        names = [entry.planner, get_label(entry.guidance)]
        if settings := ", ".join(f"{name} {format_value(value)}" for name, value in entry.method_settings.items()):
            setting_rows.append([*names, settings, text.describe_tuning(entry)])
        if entry.sampler_config and entry.tuning and entry.tuning.good_scale_range:
            low, high = entry.tuning.good_scale_range
            scales = [trial.scale for trial in entry.tuning.trials if trial.scale]
            is_closed = min(scales, default=low) < low and high < max(scales, default=high)
            width, edge = f"{'' if is_closed else '≥ '}{high / low:,.1f}×", "yes" if entry.tuning.is_at_edge else "no"
            range_rows.append([*names, f"{entry.sampler_config.scale:.3g}", f"{low:.3g} to {high:.3g}", width, edge])
    notes = text.describe_actor_mixing(evaluations, get_label)
    range_header = ["planner", "method", "chosen scale", "good range", "width", "best at edge"]
    return [
        Table("Settings of each method", ["planner", "method", "settings", "tuning"], setting_rows, 4, notes=notes),
        Table("Sensitivity to the guidance scale", range_header, range_rows, 2, notes=[text.GOOD_RANGE_NOTE, *notes]),
    ]


def make_cost_columns(
    evaluations: Sequence[Evaluation],
) -> tuple[Sequence[str], Callable[[Sequence[Evaluation]], list[str]]]:
    """Return the cost headings of a table of `evaluations`, and a function from a row's evaluations to its cells."""
    show_backend = len(text.list_backends(evaluations)) > 1
    start = 0 if any(entry.denoiser_evaluations for entry in evaluations) else -1  # old results have only a latency

    def format_costs(entries: Sequence[Evaluation]) -> list[str]:
        means = compute_cost_means(entries).values()
        counts = ["n/a" if mean is None else format(mean, ",.0f" if mean >= 100 else ".3g") for mean in means]
        backends = f" ({', '.join(text.list_backends(entries))})" if show_backend else ""
        return [*counts, f"{compute_mean_latency(entries):.3f}{backends}"][start:]

    return COST_HEADER[start:], format_costs


def compute_mean_latency(evaluations: Sequence[Evaluation]) -> float:
    return float(np.mean([evaluation.latency_ms for evaluation in evaluations]))


def _build_group_table(
    study: StudyResult,
    summary: GroupSummary,
    title: str,
    header: list[str],
    rows: list[list[str]],
    label_column_count: int = 1,
) -> Table:
    name, methods, get_label = select_group(study, summary)
    notes = text.describe_caveats(_flatten_methods(methods), get_label)
    return Table(f"{name}: {title}", header, rows, label_column_count, notes=notes)


def _flatten_methods(methods: MethodEvaluations) -> list[Evaluation]:
    return [evaluation for evaluations in methods.values() for evaluation in evaluations]


def _name_differences(comparisons: Sequence[Comparison]) -> str:
    return "paired differences" if all(comparison.is_paired for comparison in comparisons) else "unpaired differences"


def _format_comparison(study: StudyResult, comparison: Comparison, format_spec: str = "+.1f") -> list[str]:
    """Return the cells under `COMPARISON_HEADER`."""
    verdict = comparison.verdict
    return [
        f"{study.get_label(comparison.first)} − {study.get_label(comparison.second)}",
        format_estimate(verdict.corrected_difference, format_spec),
        text.format_confidence(verdict) if verdict.corrected_difference.bounds else "",
        verdict.outcome,
    ]


def _format_metric_comparisons(study: StudyResult, metric: MetricSummary) -> list[list[str]]:
    rows = (_format_comparison(study, comparison, "+.3g") for comparison in metric.comparisons)
    return [[*cells, text.METRIC_OUTCOMES.get(outcome, outcome)] for *cells, outcome in rows]
