"""Compute the summaries and verdicts of a study from its evaluations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.provenance import Task
from .config import BASELINE_POLICY_NAMES, DEFAULT_MARGIN
from .results import (
    DIAGNOSTIC_NAMES,
    Analysis,
    Comparison,
    Evaluation,
    GroupSummary,
    MethodSummary,
    MetricSummary,
    Sweep,
    SweepPoint,
)
from .statistics import estimates
from .statistics.estimates import Array, IntervalEstimate
from .statistics.hypothesis_tests import GUIDANCE_OFF, run_paired_tests

PROFILE_POINTS = 60
PROFILE_PADDING_FRACTION = 0.02  # of the range of scores, so that every profile runs from 1 down to 0
BASELINE_LABELS = ("none", *BASELINE_POLICY_NAMES)

type Pair = tuple[str, str]
type Strata = Sequence[Sequence[Evaluation]]  # indexed by dataset, then by training seed
type EpisodeValues = Callable[[Evaluation], Any]


def find_method(name: str, labels: Sequence[str], labels_by_source: Mapping[str, str], kind: str) -> str:
    """Return the label of the method that `name` identifies: by label, by file.py:function, or by function name."""
    names = {alias: label for source, label in labels_by_source.items() for alias in (source.split(":")[-1], source)}
    names = {label: label for label in labels} | {alias: names[alias] for alias in names if alias not in labels}
    if name not in names:
        raise make_unknown_name_error(kind, name, (alias for alias in names if ":" not in alias or alias in labels))
    return names[name]


def select_pairs(labels: Sequence[str], focus: str | None = None) -> list[Pair]:
    """Return the pairs of methods to test, with the primary comparison first.

    `focus` is paired with every other method, in the order of `labels`. Without one, dcg (or else the last guided
    rule) is paired with pdg, the other rules and the baseline policies, and each guided rule with none.
    """
    labels = list(dict.fromkeys(labels))
    if focus is not None:
        return [(focus, other) for other in labels if other != focus]
    guided = [label for label in labels if label not in BASELINE_LABELS]
    policies = [label for label in labels if label in BASELINE_POLICY_NAMES]
    against_unguided = [(label, "none") for label in guided or policies if "none" in labels]
    if not guided:
        return against_unguided
    focus = "dcg" if "dcg" in guided else guided[-1]
    others = sorted((label for label in guided if label != focus), key=lambda label: label != "pdg")
    return [*((focus, other) for other in others), *against_unguided, *((focus, policy) for policy in policies)]


def check_group_tasks(name: str, tasks: Iterable[Task]) -> None:
    """Raise `DiffplanError` unless the planners of group `name` have one task and one scale of scores."""
    if len({(task.name, task.time_limit, task.reference_returns) for task in tasks}) > 1:
        raise DiffplanError(f"the planners of {name!r} have different tasks or time limits; put each in its own row")


def analyze_pairs(
    evaluations: Sequence[Evaluation], groups: Mapping[str, list[str]], pairs: Sequence[Pair], margin: float | None
) -> Analysis:
    """Summarize each group, and all groups together if their scores have a common scale.

    Args:
        evaluations: One for each planner and method.
        groups: For each group name, the planners that differ only in their training seed.
        pairs: The pairs of methods to test, with the primary comparison first.
        margin: The equivalence margin. None means `DEFAULT_MARGIN` for normalized scores, and 0 for raw returns.
    """
    table = {(evaluation.planner, evaluation.guidance): evaluation for evaluation in evaluations}
    labels = list(dict.fromkeys(evaluation.guidance for evaluation in evaluations))

    def summarize_groups(name: str, members: Sequence[list[str]]) -> GroupSummary:
        planners = [planner for group in members for planner in group]
        methods = {
            label: [[table[planner, label] for planner in group] for group in members]
            for label in labels
            if all((planner, label) in table for planner in planners)  # not every checkpoint has an actor
        }
        return _summarize_group(name, planners, methods, pairs, margin)

    summaries = [summarize_groups(name, [group]) for name, group in groups.items()]
    has_common_scale = len({_get_score_scale(evaluation.task) for evaluation in evaluations}) == 1
    overall = summarize_groups("overall", list(groups.values())) if len(groups) > 1 and has_common_scale else None
    return Analysis(groups=summaries, overall=overall, evaluations=list(evaluations))


def analyze_sweep(setting: str, points: Sequence[tuple[Any, Analysis]]) -> Sweep:
    """Return the sweep over `points`, which are pairs of a value and its analysis, with changes from the first."""
    reference = points[0][1]

    def estimate_changes(analysis: Analysis, summary: GroupSummary) -> dict[str, IntervalEstimate]:
        start = reference.overall if summary is analysis.overall else reference.groups[analysis.groups.index(summary)]
        changes = {}
        for method in summary.methods:
            if start is not None and method in start.methods and start.is_normalized == summary.is_normalized:
                scores = get_score_units(analysis.get_strata(summary, method))
                start_scores = get_score_units(reference.get_strata(start, method))
                changes[method] = estimates.estimate_mean(_subtract_strata(scores, start_scores))
        return changes

    return Sweep(
        setting=setting,
        points=[
            SweepPoint(
                **dict(analysis),
                value=value,
                changes=[estimate_changes(analysis, summary) for summary in analysis.summaries],
            )
            for value, analysis in points
        ],
    )


def get_units(strata: Strata, get_values: EpisodeValues) -> list[Array]:
    """Return, for each dataset, one value of a per-episode quantity for each statistical unit."""
    return [estimates.compute_units(np.array([*map(get_values, group)], float)) for group in strata]


def get_score_units(strata: Strata) -> list[Array]:
    return get_units(strata, attrgetter("scores"))


def compute_data_score(evaluation: Evaluation) -> float | None:
    """Return the mean score of the dataset's episodes, or None if it is not comparable with scores in the task."""
    data = evaluation.data
    return float(evaluation.task.normalize_returns(data.mean_return)) if data.comparable else None


def _get_score_scale(task: Task) -> str | None:
    """Return a key that is equal for tasks whose scores may be averaged. It is None for all normalized scores."""
    return None if task.reference_returns else task.model_dump_json(exclude={"physics"})


def _summarize_group(
    name: str, planners: list[str], methods: Mapping[str, Strata], pairs: Sequence[Pair], margin: float | None
) -> GroupSummary:
    scores = {label: get_score_units(strata) for label, strata in methods.items()}
    groups = next(iter(methods.values()))
    for group in groups:
        check_group_tasks(name, (evaluation.task for evaluation in group))
    is_normalized = groups[0][0].task.reference_returns is not None
    margin = margin or (DEFAULT_MARGIN if is_normalized else 0.0)
    all_scores = np.concatenate([stratum for strata in scores.values() for stratum in strata])
    padding = PROFILE_PADDING_FRACTION * np.ptp(all_scores) or 1.0
    thresholds = np.linspace(all_scores.min() - padding, all_scores.max() + padding, PROFILE_POINTS)
    data_scores = [compute_data_score(group[0]) for group in groups]
    summarize_metric = partial(_summarize_metric, methods, pairs)
    return GroupSummary(
        name=name,
        planners=planners,
        is_normalized=is_normalized,
        margin=margin,
        unit=" or ".join(sorted({"training seeds" if len(group) > 1 else "episodes" for group in groups})),
        data_score=None if None in data_scores else float(np.mean(np.array(data_scores))),
        thresholds=thresholds.tolist(),
        methods={
            label: MethodSummary(
                mean=estimates.estimate_mean(strata),
                bootstrap_mean=estimates.estimate_by_bootstrap(strata, estimates.compute_stratified_mean),
                interquartile_mean=estimates.estimate_by_bootstrap(strata, estimates.compute_interquartile_mean),
                profile=estimates.compute_performance_profile(strata, thresholds).tolist(),
            )
            for label, strata in scores.items()
        },
        comparisons=_compare_pairs(methods, scores, pairs, margin),
        metrics={metric: summarize_metric(partial(_get_metric_values, metric)) for metric in groups[0][0].metrics},
        diagnostics={
            diagnostic: summary
            for diagnostic in DIAGNOSTIC_NAMES
            if (summary := summarize_metric(attrgetter(diagnostic))).means
        },
    )


def _get_metric_values(name: str, evaluation: Evaluation) -> list[float]:
    return evaluation.metrics[name]


def _summarize_metric(methods: Mapping[str, Strata], pairs: Sequence[Pair], get_values: EpisodeValues) -> MetricSummary:
    """Summarize the methods that have a value for every episode. There is no margin in a metric's units."""
    units = {label: get_units(strata, get_values) for label, strata in methods.items()}
    units = {label: strata for label, strata in units.items() if np.isfinite(np.concatenate(strata)).all()}
    means = {label: estimates.estimate_mean(strata) for label, strata in units.items()}
    return MetricSummary(means=means, comparisons=_compare_pairs(methods, units, pairs, margin=0))


def _compare_pairs(
    methods: Mapping[str, Strata], units: Mapping[str, list[Array]], pairs: Sequence[Pair], margin: float
) -> list[Comparison]:
    """Test the primary comparison alone, and the other pairs as one family."""
    available = [pair for pair in pairs if set(pair) <= units.keys()]
    differences = [_subtract_strata(units[first], units[second]) for first, second in available]
    primary_count = 1 if available and available[0] == pairs[0] else 0
    families = differences[:primary_count], differences[primary_count:]
    verdicts = [verdict for family in families for verdict in run_paired_tests(family, margin)]
    comparisons = []
    for (first, second), difference, verdict in zip(available, differences, verdicts, strict=True):
        evaluations = [evaluation for label in (first, second) for group in methods[label] for evaluation in group]
        # A significant difference is kept: it means that a user-defined rule does something even at scale 0.
        is_off = verdict.outcome not in ("better", "worse") and all(entry.is_guidance_off for entry in evaluations)
        comparisons.append(
            Comparison(
                first=first,
                second=second,
                verdict=replace(verdict, outcome=GUIDANCE_OFF, required_unit_count=None) if is_off else verdict,
                probability_of_improvement=estimates.estimate_probability_of_improvement(difference),
                is_paired=all(entry.is_reproducible for entry in evaluations),
            )
        )
    return comparisons


def _subtract_strata(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [minuend - subtrahend for minuend, subtrahend in zip(first, second, strict=True)]
