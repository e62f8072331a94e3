"""The files that `write_report` writes, and those that it must not touch."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from synthetic_study import SPECIAL_CHARACTERS, make_study, make_sweep_study

from diffplan import DiffplanError
from diffplan.evaluate import Study
from diffplan.evaluate.report import manifest
from diffplan.evaluate.report.formats import Table
from diffplan.evaluate.report.manifest import MANIFEST_FILENAME, check_report_directory, replace_report_files
from diffplan.evaluate.report.writer import write_report
from diffplan.utils.migrations.report import list_legacy_report_files

STORED = Path(__file__).parents[1] / "stored"
USER_FILES = ("sweep-notes.pdf", "sweep-steps.svg.bak", "sweep-lr.svg", "notes.md")


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_report_escapes_special_characters_in_every_file():
    study = make_study(datasets=[SPECIAL_CHARACTERS], seed_count=1).replace(labels={"custom": "[x](y) $x^$"})
    write_report(study, Path())
    assert Study.model_validate_json(Path("results.json").read_bytes()) == study
    assert {path.stem for path in Path().glob("*.pdf")} == {"scores", "profiles", "budget", "tuning", "execution"}
    with Path("episodes.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[0]["data_set"]) == (25, f"'{SPECIAL_CHARACTERS}")
    assert float(rows[0]["return"]) == study.evaluations[0].returns[0]
    page = Path("report.html").read_text(encoding="utf-8")
    assert "=a_&lt;b&gt;&amp;" in page
    assert not any(fragment in page for fragment in ("<b>", "http://", "https://", "<script"))
    assert "$x^$" in Path("scores.svg").read_text(encoding="utf-8")
    for stem in ("table", "tables"):
        assert r"=a\_&lt;b&gt;&amp;\$x^\$\|%" in Path(f"{stem}.md").read_text(encoding="utf-8")
        latex = r"=a\_\textless{}b\textgreater{}\&\$x\textasciicircum{}\$\textbar{}\% $\sigma$"
        assert latex in Path(f"{stem}.tex").read_text(encoding="utf-8")
    assert "[x\\](y)" in Table("", ["[x](y)"], []).to_markdown()


def test_report_deletes_its_stale_figures_and_keeps_user_files():
    options = {"datasets": ["A"], "seed_count": 1, "transform": lambda evaluation: evaluation.replace(tuning=None)}
    write_report(make_sweep_study(values=(2, 4), **options), Path())
    user_files = {*USER_FILES, "tuning.pdf", "budget.svg"}
    for name in user_files:
        Path(name).write_text("user data")
    before = read_directory()
    write_report(make_study(**options), Path())
    after = read_directory()
    assert before.keys() - after.keys() == {"sweep-steps.pdf", "sweep-steps.svg"}
    assert {after[name] for name in user_files} == {b"user data"}
    assert set(json.loads(after[MANIFEST_FILENAME])["files"]) == after.keys() - user_files - {MANIFEST_FILENAME}


def test_report_changes_nothing_when_a_user_file_has_the_name_of_a_new_figure():
    replace_report_files(Path(), {"table.md": "old"})
    Path("sweep-steps.pdf").write_text("user data")
    before = read_directory()
    with pytest.raises(DiffplanError, match=r"would overwrite sweep-steps\.pdf"):
        replace_report_files(Path(), {"table.md": "new", "sweep-steps.pdf": "new"})
    assert read_directory() == before


@pytest.mark.parametrize("content", ["user data", "[]", '{"format": 2}', '{"format": 2, "evaluations": 1}'])
def test_directory_check_rejects_a_results_file_of_the_user(content):
    Path("results.json").write_text(content)
    with pytest.raises(DiffplanError, match=r"would overwrite results\.json"):
        check_report_directory(Path())


@pytest.mark.parametrize("content", ["{", '{"files": ["../notes.md"]}', '{"format": 2, "files": []}'])
def test_invalid_manifest_is_an_error_and_deletes_nothing(content):
    Path("out").mkdir()
    Path("notes.md").touch()
    Path("out", MANIFEST_FILENAME).write_text(content)
    with pytest.raises(DiffplanError, match="corrupt or from a newer"):
        replace_report_files(Path("out"), {"table.md": ""})
    assert Path("notes.md").exists()


def test_interrupted_report_can_be_repeated(monkeypatch):
    write_file = manifest.write_atomically

    def interrupt_at_html(path, content):
        if path.suffix == ".html":
            raise KeyboardInterrupt
        write_file(path, content)

    replace_report_files(Path(), {"tuning.pdf": "old"})
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "write_atomically", interrupt_at_html)
        with pytest.raises(KeyboardInterrupt):
            replace_report_files(Path(), {"table.md": "new", "report.html": "new"})
    replace_report_files(Path(), {"table.md": "new", "report.html": "new"})
    assert read_directory().keys() == {"table.md", "report.html", MANIFEST_FILENAME}


@pytest.mark.parametrize("path", sorted(STORED.glob("*/study/results.json")), ids=lambda path: path.parts[-3])
def test_report_replaces_that_of_an_earlier_release(path):
    shutil.copy(path, "results.json")
    for name in (*USER_FILES, "report.html", "scores.svg", "tables.md"):
        Path(name).write_text("old")
    write_report(Study.model_validate_json(path.read_bytes()), Path())
    assert {name for name, content in read_directory().items() if content == b"old"} == set(USER_FILES)


def test_legacy_file_list_depends_on_the_format_and_the_results():
    figures = {"scores", "profiles", "execution", "tuning"}
    common = {"results.json", "episodes.csv", "tables.md", "tables.tex", "report.html"}
    Path("results.json").write_text(json.dumps({"format": 1, "evaluations": [{"tuning": {"episodes": 9}}]}))
    assert list_legacy_report_files(Path()) == common | {f"{name}.svg" for name in figures}
    results = {"format": 2, "evaluations": [{"tuning": None}], "sweeps": [{"setting": "train.horizon"}]}
    Path("results.json").write_text(json.dumps(results))
    figures ^= {"tuning", "sweep-train-horizon"}
    expected = common | {"table.md", "table.tex"} | {f"{name}.{kind}" for name in figures for kind in ("svg", "pdf")}
    assert list_legacy_report_files(Path()) == expected
