"""The self-contained HTML report."""

import base64
from collections.abc import Iterable, Mapping
from html import escape

from ...guidance.config import RULE_FIELDS
from ..results import StudyResult
from . import tables, text
from .formats import Table, format_value
from .results_table import build_results_table

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: white; overflow-wrap: break-word }
body { max-width: 84rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5dae1 }
.verdict { background: #eef5fa; border-left: 4px solid #0072b2; padding: .6rem 1rem; margin: .5rem 0 }
.note { color: #556070; font-size: 14px; margin: .4rem 0 }
.tables { display: flex; flex-wrap: wrap; gap: 0 2.5rem }
.table { margin: 0 0 1.5rem; max-width: 100% }
.tables .note { width: 0; min-width: 100% }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
figcaption { font-weight: 600; padding-bottom: .3rem }
th, td { padding: .2rem .6rem; border-bottom: 1px solid #e3e7ec }
th { vertical-align: bottom } td.right { white-space: nowrap } td:first-child { min-width: 7rem }
.left { text-align: left } .right { text-align: right }
@media (min-width: 60rem) { td:first-child { white-space: nowrap } }
img { display: block; max-width: 100%; min-width: 36rem; margin: 1rem 0 }
summary { cursor: pointer; color: #0072b2; margin: .5rem 0 }
"""


def format_summary_html(study: StudyResult) -> str:
    """Return the results table and the verdicts, which is also what a notebook displays."""
    verdicts = text.describe_verdicts(study) or ["Only one method was evaluated, so there is no comparison."]
    return build_results_table(study).to_html() + _format_paragraphs(verdicts, "verdict")


def format_image_html(svg: bytes, caption: str) -> str:
    source, caption = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", escape(caption)
    return f'<p class="note">{caption}</p><div class="scroll"><img alt="{caption}" src="{source}"></div>'


def format_report_html(study: StudyResult, images: Mapping[str, str]) -> str:
    """Return the whole page. `images` holds the result of `format_image_html` for each figure, by name."""
    evaluations, get_label = study.evaluations, study.get_label
    body = [
        "<h1>Guidance comparison</h1>",
        format_summary_html(study),
        _format_paragraphs([*text.describe_methods(evaluations, get_label), text.describe_statistics(study)], "note"),
        "<h2>Scores and differences</h2>",
        images["scores"],
        _format_tables(tables.build_group_tables(study)),
        images.get("cost", ""),
        images["profiles"],
        *(
            f"<h2>Sweep of {escape(sweep.setting)}</h2>{images[text.format_sweep_name(sweep)]}"
            + _format_collapsed_tables(tables.build_sweep_tables(study, sweep))
            for sweep in study.sweeps
        ),
        "<h2>Tuning</h2>",
        images.get("tuning", '<p class="note">No method was tuned under these conditions.</p>'),
        _format_tables(tables.build_tuning_tables(evaluations, get_label)),
        images.get("budget", ""),
        "<h2>Plan diagnostics</h2>",
        images["execution"],
        _format_collapsed_tables(tables.build_diagnostic_tables(study)),
        "<h2>Conditions and sources</h2>",
        _format_paragraphs(text.describe_conditions(evaluations, get_label), "note"),
        _format_sources(study),
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>Guidance comparison</title><style>{STYLE}</style>"
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>\n'


def _format_sources(study: StudyResult) -> str:
    """Return the hashes of each planner and its data, the shared sampler settings, and the library versions."""
    first_evaluations = {entry.planner: entry for entry in reversed(study.evaluations)}
    planners = [first_evaluations[planner] for group in study.groups for planner in group.planners]
    rows = [
        [entry.planner, entry.weights_sha256[:12], entry.data.name, entry.data.provenance, entry.data.sha256[:12]]
        for entry in planners
    ]
    per_method = {name for entry in study.evaluations for name in entry.method_settings} | RULE_FIELDS
    samplers = dict.fromkeys(
        f"{entry.task.name} sampler: "
        + ", ".join(f"{name} {format_value(value)}" for name, value in entry.sampler_config if name not in per_method)
        for entry in study.evaluations
        if entry.sampler_config
    )
    versions = ", ".join(f"{name} {version}" for name, version in planners[0].versions.items())
    table = Table("Planners", ["planner", "weights hash", "dataset", "provenance", "dataset hash"], rows, 5)
    return table.to_html() + _format_paragraphs([*samplers, versions], "note")


def _format_paragraphs(lines: Iterable[str], css_class: str) -> str:
    return "".join(f'<p class="{css_class}">{escape(line)}</p>' for line in lines)


def _format_tables(table_list: Iterable[Table]) -> str:
    return f'<div class="tables">{"".join(table.to_html() for table in table_list if table.rows)}</div>'


def _format_collapsed_tables(table_list: Iterable[Table]) -> str:
    return f"<details><summary>Tables</summary>{_format_tables(table_list)}</details>"
