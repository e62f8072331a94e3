"""The tables and sentences that the commands print, in order."""

import numpy as np

from ..results import Evaluation, StudyResult
from ..statistics.estimates import estimate_mean
from . import tables, text
from .formats import Table
from .results_table import build_results_table

type Blocks = list[Table | str]


def build_study_summary(study: StudyResult, details: bool = False) -> Blocks:
    """Return the scores and verdicts, then the definitions and conditions, and with `details` all other tables."""
    if len(study.groups) > 1:
        scores = build_results_table(study.model_copy(update={"published": {}}))  # too wide for a terminal
    else:
        scores = tables.build_score_table(*tables.select_group(study, study.groups[0]))
    summaries = [study.overall] if study.overall else study.groups
    verdicts = text.describe_verdicts(study)
    blocks: Blocks = [
        scores,
        *([*verdicts, ""] if verdicts else []),
        *(tables.build_difference_table(study, summary) for summary in summaries if len(summary.comparisons) > 1),
        *(table for summary in summaries for table in tables.build_metric_tables(study, summary)),
        *(tables.build_sweep_score_table(study, sweep, i) for sweep in study.sweeps for i in range(len(summaries))),
        *text.describe_methods(study.evaluations, study.get_label),
        "",
        *text.describe_conditions(study.evaluations, study.get_label),
    ]
    if details:
        other_tables = [table for table in tables.build_all_tables(study) if table not in blocks]
        blocks += ["", *other_tables, text.describe_statistics(study)]
    return blocks


def build_evaluation_summary(evaluation: Evaluation, details: bool = False) -> Blocks:
    """Return the score and metrics of one evaluation, and with `details` its diagnostics and settings."""
    name, methods = text.append_provenance(evaluation.planner, [evaluation]), {evaluation.guidance: [evaluation]}
    scores = tables.build_score_table(name, methods)
    metric_rows = [
        [metric, text.format_estimate(estimate_mean([np.array(values)]), ".4g")]
        for metric, values in evaluation.metrics.items()
    ]
    return [
        scores,
        Table(f"{name}: metrics with 95% intervals", ["metric", "mean"], metric_rows, notes=scores.notes),
        *([tables.build_diagnostic_table(name, methods), *tables.build_tuning_tables([evaluation])] if details else []),
        *text.describe_methods([evaluation]),
        *text.describe_conditions([evaluation]),
    ]
