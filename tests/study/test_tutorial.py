"""Follow the tutorial's own code and commands, with tiny planners, tiny datasets and few episodes."""

import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from conftest import TINY_CONFIG, make_columns

from diffplan.evaluate import Study
from diffplan.evaluate.report.figures import list_figure_factories
from diffplan.evaluate.resources import EvaluationResources
from diffplan.evaluate.results import compute_cost_means
from diffplan.study.loading import read_study
from diffplan.utils import pools

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(language, page="tutorial.md"):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def read_commands():
    return [shlex.split(line)[1:] for line in "".join(read_code_blocks("sh")).splitlines()]


@pytest.fixture(autouse=True)
def _write_user_files(_isolate_directories, monkeypatch, tiny_run):
    monkeypatch.setattr(pools.joblib, "cpu_count", lambda: 1)
    rule_source, _, baseline_source, _ = read_code_blocks("python")
    Path("rules.py").write_text(rule_source)
    Path("baselines.py").write_text(baseline_source.replace('"hopper-medium"', repr(str(tiny_run))))


def test_tutorial_commands_run_rule_and_baseline(cli, tiny_run, monkeypatch):
    monkeypatch.setattr(EvaluationResources, "write_report", lambda self, study: None)
    evaluate, compare = ([tiny_run if word == "hopper-medium" else word for word in c] for c in read_commands()[:2])
    assert cli.run_json(*evaluate)["backend"] == "onnxruntime"
    assert "evolve − mppi" in cli(*compare, "--episodes", 2, "--no-tune")


def test_tutorial_study_produces_table_at_equal_cost(cli, monkeypatch, capsys):
    np.savez("hopper.npz", **make_columns())
    values = tomllib.loads(*read_code_blocks("toml"))
    values |= {"seeds": [0], "episodes": 2, "tuning_episodes": 1, "data": {"Hopper medium": "hopper.npz"}}
    values |= {"guidance": [name for name in values["guidance"] if name != "smc"], "sweep": {"cull": [0.0]}}
    del values["labels"]["smc"]
    Path("study.toml").write_text(tomli_w.dumps(values | {"train": TINY_CONFIG | {"task": "hopper"}}))
    for command in read_commands()[2:]:
        output = cli(*command)
    assert "Evolve (ours) − DCG" in output

    directory = Path("results/paper")
    assert "| Hopper medium (external data) |" in (directory / "table.md").read_text(encoding="utf-8")
    table = (directory / "table.tex").read_text()
    assert all(text in table for text in ("MPPI", "58.5", r"\textbf", "Denoiser /step", "matched at up to 64"))
    for name in ("cost.pdf", "sweep-cull.pdf", "budget.pdf"):
        assert (directory / name).read_bytes().startswith(b"%PDF")
    result = Study.model_validate_json((directory / "results.json").read_bytes())
    costs = {entry.guidance: sum(compute_cost_means([entry]).values()) for entry in result.evaluations}
    assert costs == {"none": 3, "dcg": 6 * 10, "evolve": 4 * 13, "mppi": 16 * 4, "actor": 0}
    (point,) = result.sweeps[0].points
    assert point.select_evaluations(point.groups[0], "evolve")[0].method_settings["cull"] == 0

    monkeypatch.setattr(Study, "figures", lambda self: {"cost": list_figure_factories(self)["cost"].draw()})
    exec(read_code_blocks("python")[-1], {})
    assert "Hopper medium" in capsys.readouterr().out
    assert Path("cost.png").exists()


def test_cull_of_zero_gives_dcg_on_pretrained_planner():
    source = read_code_blocks("python")[1]
    exec(source, {})
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(source.replace('"cull": 0.0', '"cull": 0.9'), {})


@pytest.mark.parametrize("page", ["tutorial.md", "studies.md"])
def test_study_file_in_docs_is_valid(page):
    Path("study.toml").write_text(*read_code_blocks("toml", page))
    assert read_study("study.toml").select_pairs()[0][0] == "evolve"
