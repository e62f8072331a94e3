"""The figures of the tuner's search: score against guidance scale, and against the episodes spent."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator
from scipy.special import stdtrit

from ...planner.metadata import TuningTrial
from ..results import Evaluation, GroupSummary, StudyResult
from ..statistics.estimates import ALPHA, Array
from . import text
from .plotting import add_legend, create_panels, label_axes, use_log_x_axis

MAX_COLUMN_COUNT = 4
DENSE_TICK_RATIO = 300  # a scale axis that spans a smaller ratio has two ticks in each decade
MIN_INTERVAL_EPISODES = 3  # a t interval over two episodes is 25 standard errors wide, and would flatten the curve


def has_scale_curve(evaluation: Evaluation) -> bool:
    return evaluation.tuning is not None and any(trial.scale for trial in evaluation.tuning.trials)


def draw_scale_curves(study: StudyResult, colors: Mapping[str, str]) -> Figure:
    """Draw one panel for each group and tuned method. The panels of a group share their score axis."""
    cells = [
        (group, method, tuned)
        for group in study.groups
        for method in group.methods
        if (tuned := list(filter(has_scale_curve, study.select_evaluations(group, method))))
    ]
    columns = min(max(2, len({method for _, method, _ in cells})), MAX_COLUMN_COUNT)
    figure, panels = create_panels(len(cells), columns, width=3.4, height=2.8)
    first_panels: dict[str, Axes] = {}
    for axes, (group, method, tuned) in zip(panels, cells, strict=True):
        if first_panels.setdefault(group.name, axes) is not axes:
            axes.sharey(first_panels[group.name])
        use_log_x_axis(axes)
        for evaluation in tuned:
            _plot_scale_curve(axes, evaluation, colors[method], band_alpha=0.2 / len(tuned))
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < DENSE_TICK_RATIO * low else (1,), numticks=6))
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        records = [evaluation.tuning for evaluation in tuned if evaluation.tuning]
        if unguided_scores := [trial.score for record in records for trial in record.trials if not trial.scale]:
            axes.axhline(float(np.mean(unguided_scores)), color="black", linestyle=":", linewidth=1)
        edge = " (best at the edge of the range)" if any(record.is_at_edge for record in records) else ""
        title = f"{text.format_group_name(study, group)}: {study.get_label(method)}"
        label_axes(axes, title, f"guidance scale{edge}", f"{text.get_quantity_name(group)} on tuning seeds")
    return figure


def _plot_scale_curve(axes: Axes, evaluation: Evaluation, color: str, band_alpha: float) -> None:
    assert evaluation.tuning is not None
    chosen_scale = evaluation.sampler_config.scale if evaluation.sampler_config else 0
    trials = sorted((trial for trial in evaluation.tuning.trials if trial.scale), key=lambda trial: trial.scale)
    best = max(trials, key=lambda trial: (trial.scale == chosen_scale, _get_smoothed_score(trial)))
    curve = [trial for trial in trials if trial.family == best.family]
    others = [trial for trial in trials if trial.family != best.family]
    axes.plot([trial.scale for trial in others], [trial.score for trial in others], ".", color="silver", markersize=4)
    scales, errors = [trial.scale for trial in curve], [_compute_half_width(trial) for trial in curve]
    axes.errorbar(scales, [trial.score for trial in curve], errors, fmt="o", color=color, ms=3.5, lw=0.8, alpha=0.7)
    axes.plot(scales, [_get_smoothed_score(trial) for trial in curve], color=color, linewidth=1.5)
    if best.scale == chosen_scale:
        axes.plot(best.scale, best.score, "o", color="black", fillstyle="none", markersize=10)
    if evaluation.tuning.good_scale_range:
        axes.axvspan(*evaluation.tuning.good_scale_range, color=color, alpha=band_alpha, linewidth=1)


def _get_smoothed_score(trial: TuningTrial) -> float:
    return trial.score if trial.smoothed_score is None else trial.smoothed_score


def _compute_half_width(trial: TuningTrial) -> float:
    """Return half the width of the 95% t interval of `trial.score`, or NaN to draw none."""
    if trial.standard_error is None or trial.episode_count < MIN_INTERVAL_EPISODES:
        return np.nan
    return float(stdtrit(trial.episode_count - 1, 1 - ALPHA / 2) * trial.standard_error)


def draw_budget_curves(study: StudyResult, colors: Mapping[str, str]) -> Figure:
    """Draw one panel for each summary that has tuned methods."""
    cells = [(summary, curves) for summary in study.summaries if (curves := list_progress_curves(study, summary))]
    figure, panels = create_panels(len(cells), 3)
    for axes, (summary, curves) in zip(panels, cells, strict=True):
        for method, (episode_counts, scores) in curves.items():
            axes.step(episode_counts, scores, ".-", where="post", color=colors[method])
        axes.set_xlim(left=0)
        y_label = f"{text.get_quantity_name(summary)} on tuning seeds"
        label_axes(axes, text.format_group_name(study, summary), "tuning episodes spent", y_label)
    add_legend(figure, {study.get_label(method): colors[method] for _, curves in cells for method in curves})
    return figure


def list_progress_curves(study: StudyResult, summary: GroupSummary) -> dict[str, tuple[Array, Array]]:
    """Return each tuned method's episode counts and best scores so far, averaged over the planners of `summary`.

    A curve starts at the first episode count at which every planner has a score.
    """
    mean_curves = {}
    for method in summary.methods:
        strata = [
            [np.array(evaluation.tuning.progress if evaluation.tuning else []) for evaluation in stratum]
            for stratum in study.get_strata(summary, method)
        ]
        curves = [curve for stratum in strata for curve in stratum]
        if all(len(curve) for curve in curves):
            counts = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
            counts = counts[counts >= max(curve[0, 0] for curve in curves)]
            means = [
                np.mean([curve[np.searchsorted(curve[:, 0], counts, side="right") - 1, 1] for curve in stratum], axis=0)
                for stratum in strata
            ]
            mean_curves[method] = counts, np.mean(means, axis=0)
    return mean_curves
