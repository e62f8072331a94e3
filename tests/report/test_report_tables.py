"""The tables and sentences of a report, from synthetic evaluations."""

import csv
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from synthetic_study import (
    SPECIAL_CHARACTERS,
    get_seed_means,
    join_blocks,
    make_analysis,
    make_study,
    make_sweep_study,
    set_sampler,
)

from diffplan.cli.output import print_blocks
from diffplan.evaluate import Study
from diffplan.evaluate.analysis import analyze_sweep
from diffplan.evaluate.report import tables, text
from diffplan.evaluate.report.formats import Table, format_csv
from diffplan.evaluate.report.results_table import build_results_table
from diffplan.evaluate.report.terminal import build_evaluation_summary, build_study_summary
from diffplan.evaluate.results import PublishedScores

STORED = Path(__file__).parents[1] / "stored"


def format_summary(study, details=False):
    return join_blocks(build_study_summary(study, details))


def test_difference_table_shows_one_interval_and_does_not_correct_the_primary_comparison():
    study = make_study()
    primary, *others = study.groups[0].comparisons
    assert [comparison.second for comparison in (primary, *others)] == ["dcg", "pdg", "none", "actor"]
    low, high = stats.ttest_rel(*(get_seed_means(study, 0, name) for name in ("custom", "dcg"))).confidence_interval()
    assert primary.verdict.corrected_difference.bounds == pytest.approx((low, high))
    assert max(comparison.verdict.confidence for comparison in others) == pytest.approx(1 - 0.05 / 3)
    table = tables.build_difference_table(study, study.groups[0])
    assert table.rows[0][1].endswith(f"[{low:+.1f}, {high:+.1f}]")
    assert f"95% interval {low:+.1f} to {high:+.1f}" in format_summary(study)
    assert table.to_markdown().count("[") == len(table.rows)


def test_results_table_has_means_standard_errors_and_published_scores():
    published = {
        "Complete": PublishedScores(source="A paper", scores={"A": 99, "B": 100}),
        "Partial": PublishedScores(source="A paper", scores={"B": 1}),
    }
    study = make_study().replace(labels={"custom": "Ours"}, published=published)
    table, means = build_results_table(study), [get_seed_means(study, index, "custom") for index in (0, 1)]
    assert table.header == ["Dataset", "none", "actor", "pdg", "dcg", "Ours", "Complete [1]", "Partial [1]"]
    assert table.rows[0][5:] == [f"{means[0].mean():.1f} ± {stats.sem(means[0]):.1f}", "99.0", "n/a"]
    error = np.hypot(*map(stats.sem, means)) / 2
    assert [table.rows[2][0], *table.rows[2][5:]] == ["Average", f"{np.mean(means):.1f} ± {error:.1f}", "99.5", "n/a"]
    assert table.bold_cells == {(0, 5), (1, 5), (2, 5)}
    assert "[1] A paper." in study.markdown()


def test_results_table_has_no_average_when_a_dataset_has_its_own_time_limit():
    def set_time_limit(evaluation):
        task = evaluation.task.replace(time_limit=200, reference_returns=None)
        return evaluation.replace(task=task, score=None) if evaluation.planner.startswith("B") else evaluation

    study = make_study(transform=set_time_limit)
    table = build_results_table(study)
    assert [row[0] for row in table.rows] == ["A", "B, raw return"]
    assert "no common scale" in table.to_latex()
    summary = format_summary(study, details=True)
    assert "overall:" not in summary
    assert "no equivalence margin" in summary
    assert re.search(r"^B: .* in return; ", summary, re.MULTILINE)


def test_every_table_names_the_methods_that_used_the_proposal(capsys):
    def transform(evaluation):
        return set_sampler({"pdg", "dcg"}, proposal=0.5)(evaluation).replace(metrics={"height": evaluation.returns})

    study = make_sweep_study(transform=transform).replace(labels={"dcg": "Before"})
    expected = "proposal 0.5 for pdg, Before; proposal 0 for none, custom."
    for table in (build_results_table(study), *tables.build_all_tables(study)):
        print_blocks([table])
        for output in (table.to_markdown(), table.to_latex(), table.to_html(), capsys.readouterr().out):
            assert expected in output, table.title
            assert "Differences between methods therefore include the actor" in output
    assert [cell.endswith("†") for cell in build_results_table(study).rows[0][1:]] == [False, False, True, True, False]
    assert r"$\dagger$" in study.latex()
    proposals = study.frame().groupby("guidance").proposal.unique().map(list).to_dict()
    assert proposals == {"none": [0], "actor": [0], "pdg": [0.5], "dcg": [0.5], "custom": [0]}
    (dcg,) = study.select_evaluations(study.groups[0], "dcg")[:1]
    for table in (block for block in build_evaluation_summary(dcg, details=True) if isinstance(block, Table)):
        assert "proposal 0.5 for dcg." in table.to_markdown()


def test_proposal_note_is_absent_by_default_and_does_not_warn_when_all_methods_share_it():
    assert "proposal" not in format_summary(make_sweep_study(), details=True)
    study = make_study(transform=set_sampler({"none", "pdg", "dcg", "custom"}, proposal=1))
    assert text.describe_caveats(study.evaluations) == [
        "The actor's action was mixed into the plans: proposal 1 for none, pdg, dcg, custom."
    ]


def test_proposal_note_names_the_planners_when_only_some_used_it():
    mix = set_sampler({"dcg"}, proposal=1)
    study = make_study(seed_count=1, transform=lambda entry: mix(entry) if entry.planner == "B/0" else entry)
    assert "proposal 1 for dcg (on B/0); proposal 0 for none, pdg, dcg (on A/0), custom." in study.markdown()
    assert [row[4].endswith("†") for row in build_results_table(study).rows] == [False, True, True]
    assert not tables.build_difference_table(study, study.groups[0]).notes


def test_sweep_table_names_the_values_at_which_the_proposal_was_used():
    points = [(value, make_analysis(transform=set_sampler({"dcg"}, proposal=value))) for value in (0, 1)]
    study = Study(**dict(points[0][1]), sweeps=[analyze_sweep("proposal", points)])
    (note,) = tables.build_sweep_score_table(study, study.sweeps[0], 0).notes
    assert note.startswith("At proposal 1: The actor's action was mixed into the plans: proposal 1 for dcg;")


def test_tables_name_shared_settings_that_one_rule_changed():
    study = make_study(transform=set_sampler({"custom"}, solver="ddpm", blend=1, scale=3))
    assert text.describe_caveats(study.evaluations) == [
        "The methods differ in solver: ddim for none, pdg, dcg; ddpm for custom."
    ]


def test_verdict_is_guidance_off_when_both_methods_ran_at_scale_zero():
    def disable_guidance(evaluation):
        if evaluation.guidance not in ("none", "dcg", "custom"):
            return evaluation
        return set_sampler({"dcg", "custom"}, scale=0)(evaluation).replace(is_guidance_off=True, returns=[50.0] * 5)

    study = make_study(datasets=["A"], transform=disable_guidance)
    (verdict,) = text.describe_verdicts(study)
    assert verdict.startswith("A: guidance off. Both custom and dcg ran at scale 0")
    outcomes = {row[0]: row[3] for row in tables.build_difference_table(study, study.groups[0]).rows}
    assert outcomes["custom − dcg"] == outcomes["custom − none"] == "guidance off" != outcomes["custom − pdg"]
    assert "equivalent" not in format_summary(study)
    assert "Guidance was off (scale 0) for dcg, custom." in study.markdown()


def test_tables_say_unpaired_when_the_environment_is_not_reproducible():
    study = make_study(transform=lambda evaluation: evaluation.replace(is_reproducible=False))
    assert "unpaired differences" in tables.build_difference_table(study, study.groups[0]).title
    assert "Episodes are unpaired" in study.markdown()


def test_tuning_table_has_the_width_of_the_good_range_and_flags_the_edge():
    def move_to_edge(evaluation):
        if evaluation.guidance != "pdg":
            return evaluation
        return evaluation.replace(tuning=evaluation.tuning.replace(is_at_edge=True, good_scale_range=(0.5, 4)))

    study = make_study(datasets=["A"], seed_count=1, transform=move_to_edge)
    _, table = tables.build_tuning_tables(study.evaluations)
    assert table.rows[:2] == [
        ["A/0", "pdg", "1", "0.5 to 4", "≥ 8.0×", "yes"],
        ["A/0", "dcg", "1", "0.5 to 2", "4.0×", "no"],
    ]
    assert "edge of the searched range for pdg," in format_summary(study)
    assert "edge" not in format_summary(make_study())


def test_tables_name_stand_in_data_and_omit_an_incomparable_dataset_score():
    def use_stand_in(evaluation):
        data = evaluation.data.replace(provenance="stand-in", comparable=False)
        return evaluation.replace(data=data, task=evaluation.task.replace(name="Lander-v0"))

    study = make_study(transform=use_stand_in)
    for table in (build_results_table(study), *tables.build_all_tables(study)[:-2]):
        assert "stand-in" in table.to_markdown()
        assert "45.0" not in [row[1] for row in table.rows]
        assert "falls" not in table.header
    assert study.overall.data_score is None


def test_score_table_names_backends_only_when_they_differ():
    def use_torch(evaluation):
        return evaluation.replace(backend="torch") if evaluation.guidance == "custom" else evaluation

    assert "onnx" not in format_summary(make_study(datasets=["A"]))
    summary = format_summary(make_study(datasets=["A"], transform=use_torch))
    assert all(expected in summary for expected in ("0.060 (torch)", "0.030 (onnx)", "different backends"))


def test_summary_starts_with_scores_and_shows_diagnostics_only_with_details():
    study = make_study(datasets=["A"], seed_count=1, transform=lambda entry: entry.replace(is_tuning_stored=True))
    scores, verdict, *_ = build_study_summary(study)
    assert scores.header[:2] == ["method", "score"]
    assert verdict.startswith("A: custom ")
    assert all(expected in format_summary(study) for expected in ("dcg: guidance before the denoiser", "not run now"))
    assert not re.search(r"\barm\b|feasibility|scale \d", format_summary(study))
    details = format_summary(study, details=True)
    assert "feasibility error" in details
    assert details.count("means with 95% intervals") == 1


def test_metric_table_has_intervals_and_directions():
    study = make_study(transform=lambda entry: entry.replace(metrics={"high": [-x / 100 for x in entry.returns]}))
    group = study.groups[0]
    for metric, score in zip(group.metrics["high"].comparisons, group.comparisons, strict=True):
        assert metric.verdict.corrected_difference.high == pytest.approx(-score.verdict.corrected_difference.low / 100)
    (table,) = tables.build_metric_tables(study, group)
    assert {row[0]: row[-1] for row in table.rows}["custom − none"] == "lower"
    assert study.frame().high.tolist() == pytest.approx(-study.frame()["return"] / 100)


def test_sweep_table_has_paired_changes():
    study = make_sweep_study()
    (sweep,) = study.sweeps
    first, last = (get_seed_means(point, 1, "dcg") for point in (sweep.points[0], sweep.points[-1]))
    low, high = stats.ttest_rel(last, first).confidence_interval()
    assert sweep.points[-1].changes[2]["dcg"].bounds == pytest.approx((low, high))
    (row,) = (row for row in tables.build_sweep_score_table(study, sweep, 2).rows if row[:2] == ["dcg", "16"])
    assert row[3].endswith(f"[{low:+.1f}, {high:+.1f}]")


def test_study_displays_in_a_notebook():
    study = make_sweep_study(datasets=["A"])
    assert repr(study) == "<Study of none, actor, pdg, dcg, custom on A; 5 episodes each; sweep of steps>"
    assert study._repr_html_().count("<table>") == 1
    frame = study.frame()
    selected = frame[(frame.sweep == "steps") & (frame["sweep.steps"] == 16) & (frame.guidance == "dcg")]
    expected = get_seed_means(study.sweeps[0].points[2], 0, "dcg")
    assert selected.groupby("training_seed").score.mean().tolist() == pytest.approx(expected)


def test_tables_have_no_interval_for_one_episode():
    study = make_study(datasets=["A"], seed_count=1, episode_count=1)
    assert "too few episodes" in format_summary(study)
    assert build_results_table(study).rows == [["A", *(f"{entry.returns[0]:.1f}" for entry in study.evaluations)]]


@pytest.mark.parametrize("path", sorted(STORED.glob("*/study/results.json")), ids=lambda path: path.parts[-3])
def test_results_of_earlier_releases_are_reported(path):
    study = Study.model_validate_json(path.read_bytes())
    is_format_1 = path.parts[-3] in ("0.1.0", "0.2.0")
    assert study.correction == ("bonferroni" if is_format_1 else "holm")
    assert ("corrected" in join_blocks([tables.build_difference_table(study, study.groups[0])])) == is_format_1
    assert study.groups[0].name in format_summary(study, details=True)
    returns = [value for analysis in study.analyses for entry in analysis.evaluations for value in entry.returns]
    assert study.frame()["return"].tolist() == returns


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("preamble", ["", r"\usepackage{graphicx}"])
def test_latex_table_compiles(preamble):
    published = {f"Another method {index}": PublishedScores(source="[1] A & B", scores={"B": 1}) for index in range(7)}
    study = make_study(datasets=[SPECIAL_CHARACTERS, "B"], transform=set_sampler({"dcg"}, proposal=1))
    table = study.replace(published=published).latex()
    document = rf"\documentclass{{article}}{preamble}\begin{{document}}{table}\end{{document}}"
    Path("paper.tex").write_text(document, "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], check=True, capture_output=True)
    assert Path("paper.pdf").stat().st_size


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text("<>&\"'=+-@|,\\[]()a中 ", min_size=1))
def test_cell_stays_text_in_html_markdown_and_csv(cell):
    table, tags, texts = Table("title", ["heading"], [[cell]]), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(table.to_html())
    assert (tags, texts[-1]) == (["figure", "figcaption", "div", "table", "tr", "th", "tr", "td"], cell)
    unescaped = re.sub(r"\\.", "", table.to_markdown().splitlines()[-1])
    assert (unescaped.count("|"), "](" in unescaped, "<" in unescaped) == (2, False, False)
    ((parsed,),) = csv.reader(io.StringIO(format_csv([[cell]])))
    assert parsed == (f"'{cell}" if cell[0] in "=+-@" else cell)
