"""Run directories that earlier releases wrote from `make_columns()`. The stored files are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import make_columns
from train_helpers import read_metrics

from diffplan import DiffplanError
from diffplan.evaluate import compare
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.train import train
from diffplan.train.overrides import read_config_file, validate_overrides

each_release = pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])


@pytest.fixture(autouse=True)
def _copy_release(_isolate_directories, release):
    for name in ("finished", "unfinished"):
        shutil.copytree(Path(__file__).parents[1] / "stored" / release / name, name)


def train_with_config_of(run, out, **keywords):
    return train(make_columns(), out, config=f"{run}/config.toml", trust_rows=True, **keywords)


@pytest.mark.parametrize(
    ("release", "remaining_records"),
    [
        ("0.1.0", [("actor-critic", 20, 40), ("value", 20, 60), ("denoiser", 20, 80)]),
        ("0.2.0", [("value", 20, 90), ("denoiser", 20, 100)]),
        ("0.3.0", [("value", 20, 90), ("denoiser", 20, 100)]),
    ],
)
def test_unfinished_run_resumes_with_its_own_config(remaining_records):
    stored_lines = Path("unfinished/metrics.jsonl").read_text().replace("held_out_loss", "validation_loss").splitlines()
    with pytest.raises(DiffplanError, match=r"continue it .* --config unfinished.config\.toml"):
        train(make_columns(), "unfinished", task="hopper", trust_rows=True)
    train_with_config_of("unfinished", "unfinished")

    metrics = read_metrics("unfinished")
    assert metrics[: len(stored_lines)] == [json.loads(line) for line in stored_lines]
    new_records = [(record["stage"], record["step"], record["update"]) for record in metrics[len(stored_lines) :]]
    assert new_records == remaining_records
    resumed, uninterrupted = (read_checkpoint(run) for run in ("unfinished", "finished"))
    state_values = (checkpoint.model.components["state_value"].state_dict() for checkpoint in (resumed, uninterrupted))
    torch.testing.assert_close(*state_values, atol=0, rtol=0)
    assert resumed.metadata.validation_losses == pytest.approx(uninterrupted.metadata.validation_losses, rel=0.05)


@each_release
def test_finished_run_is_left_unchanged():
    contents = {path: path.read_bytes() for path in Path("finished").iterdir()}
    train_with_config_of("finished", "finished")
    assert contents == {path: path.read_bytes() for path in contents}


@each_release
def test_new_seed_joins_the_group_of_stored_run():
    train_with_config_of("finished", "another", seed=1)
    study = compare(["finished", "another"], ["none"], episodes=2, best_of=0, workers=1)
    assert [group.planners for group in study.groups] == [["finished", "another"]]


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ("0.1.0", (20, 3, 0.16, 1, True, 0.03, 0.0, True)),
        ("0.2.0", (20, 3, 0.16, 2, False, 0.03, 0.0, True)),
        ("0.3.0", (7, 2, 0.05, 2, True, 0.02, 0.5, False)),
    ],
)
def test_stored_config_keeps_its_values_under_current_keys(expected):
    config = validate_overrides(read_config_file("finished/config.toml"))
    table = config.actor_critic
    renamed_values = (
        config.critic.n_step,
        table.n_step,
        table.bc_weight,
        table.ensemble_size,
        table.use_double_q,
        table.tau,
    )
    assert (*renamed_values, config.sampler_config.proposal, config.denoiser.pad_horizon) == expected
    assert not config.sampler_config.clip


@pytest.mark.parametrize("release", ["0.3.0"])
def test_resumed_run_repeats_the_losses_of_its_release():
    """The tolerance allows for hardware that trains in bfloat16."""
    run = train_with_config_of("finished", "unfinished", save_every=10)
    actual, expected = ([record["loss"] for record in read_metrics(path)] for path in (run, "finished"))
    assert actual == pytest.approx(expected, rel=0.02)
