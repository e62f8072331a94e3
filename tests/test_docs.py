import re
import runpy
import shlex
import tomllib
from functools import partial
from pathlib import Path

import pytest
from conftest import TINY_CONFIG

import diffplan.train
from diffplan.cli.main import app
from diffplan.train.overrides import validate_overrides
from diffplan.utils.validation import merge_dicts

ROOT = Path(__file__).parents[1]
API_REFERENCE = ROOT / "docs" / "api.md"  # generated; its code blocks are signatures
PAGES = sorted({*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")} - {API_REFERENCE})
STUDY_PAGES = ("studies.md", "tutorial.md")  # their TOML blocks are study files, which tests/study checks
parametrize_pages = partial(pytest.mark.parametrize, "page", ids=lambda page: page.name)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


# tests/study/test_tutorial.py runs the tutorial.
@parametrize_pages([page for page in PAGES if find_code_blocks(page, "python") and page.name != "tutorial.md"])
def test_python_examples_print_finite_results(page, monkeypatch, capsys):
    train = diffplan.train.train
    monkeypatch.setattr(
        diffplan.train, "train", lambda *arguments, **keywords: train(*arguments, **merge_dicts(keywords, TINY_CONFIG))
    )
    Path("example.py").write_text("\n".join(find_code_blocks(page, "python")), encoding="utf-8")
    runpy.run_path("example.py", run_name="example")
    output = capsys.readouterr().out
    assert output
    assert "nan" not in output.split()


@parametrize_pages(PAGES)
def test_commands_and_configs_parse(page):
    for line in "".join(find_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.strip().startswith("diffplan "):
            app.parse_args(shlex.split(line, comments=True)[1:], exit_on_error=False)
    for config in find_code_blocks(page, "toml") if page.name not in STUDY_PAGES else ():
        validate_overrides(tomllib.loads(config))


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages(PAGES)
def test_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
