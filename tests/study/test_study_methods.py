"""Users' policies and parts, replanning options, the device and Weights & Biases in a study."""
# ruff: noqa: F811 - test arguments shadow the imported fixtures

from pathlib import Path

import pytest
from study_files import TRAIN_CONFIG, trained_directories, write_study  # noqa: F401

from diffplan import DiffplanError
from diffplan.evaluate.report.tables import build_sweep_score_table
from diffplan.study import study

PARTS_SOURCE = """
import diffplan
import numpy as np

@diffplan.rule
def split(x, step, share=0.5):
    guidance = step.push(x)
    return x, step.denoise(x + share * guidance) + (1 - share) * guidance

@diffplan.policy
def idle(observations):
    return np.zeros((len(observations), 1))
"""

pytestmark = pytest.mark.usefixtures("trained_directories")


@pytest.fixture(autouse=True)
def _write_parts(write_study):
    Path("paper/parts.py").write_text(PARTS_SOURCE)


def index_values(point, name):
    return {evaluation.guidance: getattr(evaluation, name) for evaluation in point.evaluations}


def test_ablation_ends_equal_pdg_and_dcg_at_fixed_scale(write_study):
    path = write_study(guidance=["dcg", "pdg", "parts.py:split"], sampling={"scale": 2.0}, sweep={"share": [0.0, 1.0]})
    first, last = (index_values(point, "returns") for point in study(path, "out", workers=1).sweeps[0].points)
    assert first["split"] == pytest.approx(first["pdg"], rel=1e-4)
    assert last["split"] == pytest.approx(last["dcg"], rel=1e-4)
    assert first["split"] != pytest.approx(last["split"], rel=1e-4)


def test_study_sweeps_warm_start_and_budget_on_long_preset_and_logs_to_wandb(write_study, cli, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_SILENT", "true")
    train = TRAIN_CONFIG | {"recipe": "long", "horizon": 8}
    sweep = {"warm_start_steps": [1], "budget": [20]}
    path = write_study(
        guidance=["dcg", "parts.py:idle"], train=train, sampling={"steps": 2}, replan_every=2, sweep=sweep
    )
    try:
        result = study(path, "out", workers=1, device="auto", wandb=True)
    finally:
        wandb.teardown()
    warm, matched = (index_values(entry.points[0], "denoiser_evaluations") for entry in result.sweeps)
    assert warm["dcg"] == [(2 + 4 * 1) / 10] * 2  # one plan from noise and four warm starts in ten steps
    assert (matched["dcg"], matched["none"], matched["idle"]) == ([5, 5], [1, 1], [None, None])
    assert "warm_start_steps 1" in " ".join(build_sweep_score_table(result, result.sweeps[0], 0).notes)
    assert ("dcg", "idle") in [(pair.first, pair.second) for pair in result.groups[0].comparisons]
    log = next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert b"budget=20/runs/row-a/seed-0/dcg/denoiser_evaluations" in log


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"device": "cuda:99"}, "device 'cuda:99' is not available"),
        ({"sweep": {"warm_start_steps": [1, 99]}}, "warm_start_steps is 99"),
        ({"budget": 9, "sampling": {"steps": 2, "candidates": 2}}, "at most one of them"),
        ({"train": {"task": "none", "steps": 20}}, "a score needs a simulator"),
    ],
)
def test_study_rejects_option_before_training(write_study, trained_directories, changes, message):
    with pytest.raises(DiffplanError, match=message):
        study(write_study(**changes), "out", workers=1)
    assert not trained_directories
