"""The main results table, as a paper prints it: datasets by methods."""

import numpy as np

from ..analysis import BASELINE_LABELS, get_score_units
from ..results import GroupSummary, PublishedScores, StudyResult
from ..statistics.estimates import compute_standard_error
from . import text
from .formats import Table
from .tables import make_cost_columns

ACTOR_MIXING_MARK = "†"


def build_results_table(study: StudyResult) -> Table:
    """Return the mean and standard error of each method on each dataset, beside any published scores."""
    methods = list(dict.fromkeys(method for group in study.groups for method in group.methods))
    methods.sort(key=lambda method: method not in BASELINE_LABELS)
    quantities = {text.get_quantity_name(group) for group in study.groups}
    rows, bold_cells = [], set()
    for row, summary in enumerate([*study.groups, study.overall] if study.overall else study.groups):
        name = "Average" if summary is study.overall else text.format_group_name(study, summary)
        if len(quantities) > 1 and not summary.is_normalized:
            name += ", raw return"
        groups = study.groups if summary is study.overall else [summary]
        published = [_format_published(column, groups) for column in study.published.values()]
        rows.append([name, *(_format_measured(study, summary, method) for method in methods), *published])
        # Means that are equal after rounding are all bold.
        means = {methods.index(method): round(entry.mean.value, 1) for method, entry in summary.methods.items()}
        bold_cells |= {(row, 1 + column) for column, mean in means.items() if mean == max(means.values())}

    notes = [_describe_sample(study), "Bold marks the highest measured mean, whether or not its lead is significant."]
    if len(study.groups) > 1 and study.overall is None:
        notes.append("There is no average, because the rows have no common scale.")
    caveats = text.describe_caveats(study.evaluations, study.get_label)
    if any(evaluation.actor_mixing_weight for evaluation in study.evaluations):
        caveats[0] = f"{ACTOR_MIXING_MARK} {caveats[0]}"
    notes += caveats
    if sources := list(dict.fromkeys(column.source for column in study.published.values())):
        notes.append("Numbered columns are published scores, from their authors' own data, simulators and tuning.")
        notes += [f"[{number}] {source.removesuffix('.')}." for number, source in enumerate(sources, 1)]
    published_header = [f"{name} [{sources.index(column.source) + 1}]" for name, column in study.published.items()]
    title = "Return" if quantities == {"return"} else "Normalized score"
    return Table(
        title if len(quantities) == 1 else f"{title}, or raw return where a task has no reference returns",
        ["Dataset", *map(study.get_label, methods), *published_header],
        rows,
        bold_cells=frozenset(bold_cells),
        has_total_row=study.overall is not None,
        footer_rows=_build_cost_rows(study, methods),
        notes=notes,
    )


def _build_cost_rows(study: StudyResult, methods: list[str]) -> list[list[str]]:
    """Return a row for each measure of cost, with each method's mean over all datasets."""
    header, format_costs = make_cost_columns(study.evaluations)
    columns = [format_costs([entry for entry in study.evaluations if entry.guidance == method]) for method in methods]
    rows = [[*row, *[""] * len(study.published)] for row in zip(map(str.capitalize, header), *columns, strict=True)]
    return rows if len(rows) > 1 else []  # the table of an earlier release stays as it was


def _format_measured(study: StudyResult, summary: GroupSummary, method: str) -> str:
    if method not in summary.methods:
        return "n/a"
    mean = summary.methods[method].mean.value
    standard_error = compute_standard_error(get_score_units(study.get_strata(summary, method)))
    uses_actor = any(evaluation.actor_mixing_weight for evaluation in study.select_evaluations(summary, method))
    cell = f"{mean:.1f}" if standard_error is None else f"{mean:.1f} ± {standard_error:.1f}"
    return cell + ACTOR_MIXING_MARK if uses_actor else cell


def _format_published(column: PublishedScores, groups: list[GroupSummary]) -> str:
    """Format the mean of `column` over `groups`, if it has a score for each of them."""
    if any(group.name not in column.scores for group in groups):
        return "n/a"
    return f"{np.mean([column.scores[group.name] for group in groups]):.1f}"


def _describe_sample(study: StudyResult) -> str:
    episodes = f"{len(study.evaluations[0].seeds)} episodes"
    samples = [
        f"{seed_count} training seeds of {episodes} each" if seed_count > 1 else f"{episodes} of one planner"
        for seed_count in sorted({len(group.planners) for group in study.groups})
    ]
    physics = sorted({text.PHYSICS_NAMES[evaluation.task.physics] for evaluation in study.evaluations})
    return f"Mean ± standard error over {' or '.join(samples)}, in {' or '.join(physics)} physics."
