"""The figures of a study."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ..results import Analysis, Evaluation, StudyResult, Sweep, compute_cost_means, compute_diagnostic_means
from ..statistics.estimates import IntervalEstimate
from . import plotting, tables, text
from .formats import format_value
from .plotting import TICK_SIZE, add_legend, create_panels, label_axes
from .tuning_figures import draw_budget_curves, draw_scale_curves, has_scale_curve, list_progress_curves

COLUMN_COUNT = 3
METHOD_LABEL_WIDTH = 1.3  # inches; longer labels are wrapped
LOG_AXIS_RATIO = 8  # a sweep whose values span this ratio gets a logarithmic axis

SCORES_CAPTION = "Means with 95% t intervals. A dotted line is the mean of the dataset."
COST_CAPTION = (
    "Score against the cost of one environment step, with 95% t intervals. Hollow markers are the values of a sweep "
    "that changed the evaluation count. A policy that reports no count appears only on the right."
)
PROFILES_CAPTION = "Performance profiles: the fraction of results above each score."
SWEEP_CAPTION = (
    "Score and latency against {}, and the paired differences between methods. Scores have 95% t intervals, and "
    "differences have the intervals that determine their verdicts."
)
TUNING_CAPTION = (
    "Score against guidance scale on the tuning seeds, with 95% t intervals and one smoothed curve for each planner. "
    "The ring is the chosen scale, the shaded band is the good range, and the dotted line is scale 0. "
    "Gray dots are trials with other values of the rule's remaining settings."
)
BUDGET_CAPTION = (
    "The score of the settings that led after each round, against the tuning episodes spent. It is measured on the "
    "seeds that selected those settings, so it is biased upward."
)
EXECUTION_CAPTION = (
    "The return that the value model predicted for the plans, the return that followed, and the distance of the plans "
    "from the simulator's trajectory."
)


class FigureFactory(NamedTuple):
    caption: str
    draw: Callable[[], Figure]


def draw_figures(study: StudyResult) -> dict[str, Figure]:
    """Draw every figure of `study`, keyed by the stem of its files."""
    return {name: factory.draw() for name, factory in list_figure_factories(study).items()}


def list_figure_factories(study: StudyResult) -> dict[str, FigureFactory]:
    """Return the figures that `study` has without drawing them, keyed by the stem of their files."""
    methods = (method for analysis in study.analyses for group in analysis.groups for method in group.methods)
    colors = plotting.assign_colors(dict.fromkeys(methods))
    caveats = text.describe_caveats(study.evaluations, study.get_label)

    def make_factory(caption: str, draw: Callable[..., Figure], notes: Sequence[str] = caveats) -> FigureFactory:
        def draw_with_notes() -> Figure:
            figure = draw(study, colors)
            plotting.add_note(figure, notes)
            return figure

        return FigureFactory(caption, draw_with_notes)

    factories = {
        "scores": make_factory(SCORES_CAPTION, _draw_scores),
        "profiles": make_factory(PROFILES_CAPTION, _draw_profiles),
        "execution": make_factory(EXECUTION_CAPTION, _draw_diagnostics),
    }
    if any(evaluation.denoiser_evaluations for evaluation in study.evaluations):
        factories["cost"] = make_factory(COST_CAPTION, _draw_costs)
    for sweep in study.sweeps:
        factories[text.format_sweep_name(sweep)] = make_factory(
            SWEEP_CAPTION.format(sweep.setting),
            partial(_draw_sweep, sweep=sweep),
            tables.describe_sweep_caveats(study, sweep),
        )
    if any(map(has_scale_curve, study.evaluations)):
        factories["tuning"] = make_factory(TUNING_CAPTION, draw_scale_curves)
    if any(list_progress_curves(study, summary) for summary in study.summaries):
        factories["budget"] = make_factory(BUDGET_CAPTION, draw_budget_curves)
    return factories


def _draw_scores(study: StudyResult, colors: Mapping[str, str]) -> Figure:
    figure, panels = _create_method_panels(study, colors, len(study.summaries), COLUMN_COUNT)
    for axes, summary in zip(panels, study.summaries, strict=True):
        for row, (method, color) in enumerate(colors.items()):
            if method in summary.methods:
                mean = summary.methods[method].mean
                bounds = mean.bounds or (mean.value, mean.value)
                axes.plot(bounds, [row, row], color=color, linewidth=5, alpha=0.4, solid_capstyle="butt")
                axes.plot(mean.value, row, "o", color=color, markersize=5)
                label = f"{mean.value:.1f}"
                axes.annotate(label, (mean.value, row), (0, 5), textcoords="offset points", ha="center", fontsize=7)
        if summary.data_score is not None:
            axes.axvline(summary.data_score, color="black", linestyle=":", linewidth=1)
        axes.margins(x=0.1)
        title = text.format_group_name(study, summary)
        label_axes(axes, title, text.get_quantity_name(summary), margin=METHOD_LABEL_WIDTH)
    return figure


def _draw_costs(study: StudyResult, colors: Mapping[str, str]) -> Figure:
    """Draw one row for each summary: score against evaluations, and against time."""
    figure, panels = create_panels(2 * len(study.summaries), 2)
    curves: list[Sequence[Analysis]] = [[study], *(sweep.points for sweep in study.sweeps)]
    for index, summary in enumerate(study.summaries):
        row = panels[2 * index : 2 * index + 2]
        for method, color in colors.items():
            for analyses in curves:
                points = [
                    (_compute_step_costs(analysis.select_evaluations(group, method)), group.methods[method].mean)
                    for analysis in analyses
                    if method in (group := analysis.summaries[index]).methods
                ]
                is_main = analyses[0] is study
                if is_main or len({costs[0] for costs, _ in points}) > 1:
                    for column, axes in enumerate(row):
                        known = [(cost, mean) for costs, mean in points if (cost := costs[column]) is not None]
                        _plot_costs(axes, sorted(known, key=itemgetter(0)), color, is_main)
        for axes, name in zip(row, ("network evaluations per step", "ms per step"), strict=True):
            costs = [cost for line in axes.lines for cost in np.ravel(line.get_xdata())]
            if costs and 0 < LOG_AXIS_RATIO * min(costs) <= max(costs):
                plotting.use_log_x_axis(axes)
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
                axes.xaxis.set_major_formatter("{x:g}")
            label_axes(axes, text.format_group_name(study, summary), name, text.get_quantity_name(summary))
    add_legend(figure, {study.get_label(method): color for method, color in colors.items()})
    return figure


def _compute_step_costs(evaluations: Sequence[Evaluation]) -> tuple[float | None, float]:
    """Return the evaluations, if they are known, and the milliseconds for each environment step."""
    counts = [count for count in compute_cost_means(evaluations).values() if count is not None]
    milliseconds = sum(entry.latency_ms * (count or 0) for entry in evaluations for count in entry.plan_count)
    return round(sum(counts), 6) if counts else None, milliseconds / sum(sum(entry.steps) for entry in evaluations)


def _plot_costs(axes: Axes, points: Sequence[tuple[float, IntervalEstimate]], color: str, is_filled: bool) -> None:
    costs, means = [cost for cost, _ in points], [mean.value for _, mean in points]
    axes.plot(costs, means, "o-", color=color, markerfacecolor=color if is_filled else "none", linewidth=1)
    for cost, mean in points:
        axes.plot([cost, cost], mean.bounds or (mean.value, mean.value), color=color, alpha=0.4, linewidth=1)


def _draw_profiles(study: StudyResult, colors: Mapping[str, str]) -> Figure:
    figure, panels = create_panels(len(study.summaries), COLUMN_COUNT)
    for axes, summary in zip(panels, study.summaries, strict=True):
        for method, entry in summary.methods.items():
            axes.step(summary.thresholds, entry.profile, where="post", color=colors[method])
        label_axes(axes, text.format_group_name(study, summary), text.get_quantity_name(summary), "fraction above")
    add_legend(figure, {study.get_label(method): color for method, color in colors.items()})
    return figure


def _draw_sweep(study: StudyResult, colors: Mapping[str, str], sweep: Sweep) -> Figure:
    """Draw one row for each summary: score, latency, and the focus method's differences from the others."""
    figure, panels = create_panels(3 * len(study.summaries), 3)
    for index, summary in enumerate(study.summaries):
        score_axes, latency_axes, difference_axes = row = panels[3 * index : 3 * index + 3]
        positions = _set_sweep_ticks(row, [point.value for point in sweep.points])
        summaries = [point.summaries[index] for point in sweep.points]
        focus = summaries[0].comparisons[0].first if summaries[0].comparisons else None
        differences = [
            {entry.second: entry.verdict.corrected_difference for entry in point.comparisons if entry.first == focus}
            for point in summaries
        ]
        for method, color in colors.items():
            if all(method in point.methods for point in summaries):
                _plot_estimates(score_axes, positions, [point.methods[method].mean for point in summaries], color)
                evaluations = (point.select_evaluations(point.summaries[index], method) for point in sweep.points)
                latencies = [IntervalEstimate(tables.compute_mean_latency(entries)) for entries in evaluations]
                _plot_estimates(latency_axes, positions, latencies, color)
            if all(method in point for point in differences):
                _plot_estimates(difference_axes, positions, [point[method] for point in differences], color)
        difference_axes.axhline(0, color="black", linestyle=":", linewidth=1)
        difference_axes.set_visible(focus is not None)
        latency_axes.set_ylim(bottom=0)
        quantity, difference_title = text.get_quantity_name(summary), f"{study.get_label(focus or '')} − other methods"
        label_axes(score_axes, text.format_group_name(study, summary), sweep.setting, quantity)
        label_axes(latency_axes, "latency of a planning call", sweep.setting, "ms")
        label_axes(difference_axes, difference_title, sweep.setting, f"difference in {quantity}")

    all_evaluations = [evaluation for point in sweep.points for evaluation in point.evaluations]
    show_backend, legend = len(text.list_backends(all_evaluations)) > 1, {}
    for method, color in colors.items():
        if entries := [evaluation for evaluation in all_evaluations if evaluation.guidance == method]:
            backends = f" (timed on {', '.join(text.list_backends(entries))})" if show_backend else ""
            legend[study.get_label(method) + backends] = color
    add_legend(figure, legend)
    return figure


def _draw_diagnostics(study: StudyResult, colors: Mapping[str, str]) -> Figure:
    figure, panels = _create_method_panels(study, colors, 2 * len(study.groups), 2)
    for return_axes, error_axes, group in zip(panels[::2], panels[1::2], study.groups, strict=True):
        for row, (method, color) in enumerate(colors.items()):
            predicted, actual, error = compute_diagnostic_means(study.select_evaluations(group, method)).values()
            if predicted is not None and actual is not None:
                return_axes.plot([predicted, actual], [row, row], color=color, linewidth=1)
                return_axes.plot(predicted, row, "o", color=color, markerfacecolor="white")
                return_axes.plot(actual, row, "o", color=color)
            error_axes.barh(row, error or 0, color=color, height=0.6)
        error_axes.set_xlim(left=0)
        title = text.format_group_name(study, group)
        label_axes(return_axes, title, "discounted return: ○ predicted, ● actual", margin=METHOD_LABEL_WIDTH)
        label_axes(error_axes, title, "feasibility error (standard deviations)", margin=METHOD_LABEL_WIDTH)
    return figure


def _create_method_panels(
    study: StudyResult, colors: Mapping[str, str], count: int, columns: int
) -> tuple[Figure, list[Axes]]:
    """Create panels whose y axis has one row for each method."""
    labels = [plotting.wrap_text(study.get_label(method), METHOD_LABEL_WIDTH, TICK_SIZE) for method in colors]
    row_height = plotting.LINE_HEIGHT * (1 + max(len(label.splitlines()) for label in labels))
    figure, panels = create_panels(count, columns, width=10.2 / columns, height=1.2 + row_height * len(labels))
    for index, axes in enumerate(panels):
        axes.set_yticks(range(len(labels)), labels if index % columns == 0 else [""] * len(labels))
        axes.set_ylim(len(labels) - 0.5, -0.8)
    return figure, panels


def _set_sweep_ticks(panels: Sequence[Axes], values: Sequence[Any]) -> list[float]:
    """Put one x tick at each value and return the positions. Values that are not numbers are evenly spaced."""
    is_numeric = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
    positions = [float(value) for value in (values if is_numeric else range(len(values)))]
    labels = [plotting.escape_text(format_value(value)) for value in values]
    labels_width = len(labels) * (1 + max(map(len, labels))) * TICK_SIZE * plotting.CHARACTER_WIDTH
    for axes in panels:
        if is_numeric and 0 < LOG_AXIS_RATIO * min(positions) <= max(positions):
            plotting.use_log_x_axis(axes)
        axes_width = axes.figure.bbox.width / axes.figure.dpi / len(panels) - plotting.AXIS_MARGIN
        rotation: dict[str, Any] = {"rotation": 40, "ha": "right"} if labels_width > axes_width else {}
        axes.set_xticks(positions, labels, **rotation)
    return positions


def _plot_estimates(axes: Axes, positions: Sequence[float], estimates: Sequence[IntervalEstimate], color: str) -> None:
    points = [(x, y.value, *(y.bounds or (y.value, y.value))) for x, y in zip(positions, estimates, strict=True)]
    x, mean, low, high = np.array(sorted(points)).T
    axes.plot(x, mean, "o-", color=color, markersize=4, linewidth=1.3)
    axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
