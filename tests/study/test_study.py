# ruff: noqa: F811 - test arguments shadow the imported fixtures
import contextlib
import heapq
import re
import shutil
import tomllib
import weakref
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from conftest import TINY_CONFIG, make_columns
from study_files import TRAIN_CONFIG, USER_CODE, trained_directories, write_pendulum_dataset, write_study  # noqa: F401

from diffplan import DiffplanError
from diffplan.data.regenerate import regenerate_dataset
from diffplan.evaluate import Study, compare, resources
from diffplan.evaluate.rollout.parallel_tracing import _run_compile_task
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.study import plan_study, runner, study
from diffplan.study.cost import estimate_cost
from diffplan.train import train
from diffplan.train.run import Run
from diffplan.train.run_directory import RunDirectory


def test_study_trains_only_new_runs_when_extended(write_study, trained_directories):
    first = study(write_study(), "out", workers=1)
    assert trained_directories == [Path("out/runs/row-a/seed-0")]
    comparison = compare("out/runs/row-a/seed-0", ["dcg"], episodes=2, tune=False, best_of=0, workers=1)
    assert [entry.returns for entry in first.evaluations] == [entry.returns for entry in comparison.evaluations]

    path = write_study(seeds=[0, 1], data={"Renamed": "a.npz"}, sweep={"train": {"horizon": [4, 2]}, "steps": [1]})
    result = study(path, "out", workers=1)
    expected_runs = ["renamed/horizon-2/seed-0", "renamed/horizon-2/seed-1", "renamed/seed-1"]
    assert sorted(trained_directories[1:]) == [Path("out/runs", name) for name in expected_runs]
    assert not plan_study(path, "out").runs
    assert result.evaluations[: len(first.evaluations)] == first.evaluations
    sweeps = {sweep.setting: sweep for sweep in result.sweeps}
    assert sweeps["train.horizon"].points[0].evaluations == result.evaluations

    frame = result.frame().fillna({"sweep": ""})
    guided = frame[frame.guidance == "dcg"]
    steps = first.evaluations[0].sampler_config.steps
    points = {("", 4, steps), ("train.horizon", 4, steps), ("train.horizon", 2, steps), ("steps", 4, 1)}
    assert set(zip(guided.sweep, guided["train.horizon"], guided["sweep.steps"], strict=True)) == points
    assert set(zip(frame.data_set, frame.training_seed, strict=True)) == {("Renamed", 0), ("Renamed", 1)}

    write_pendulum_dataset("paper/a.npz", seed=5)
    with pytest.raises(DiffplanError, match=r"seed-1 is taken by a run with other data"):
        study(path, "out", workers=1)
    assert len(trained_directories) == 4


def test_study_resumes_after_interrupt(write_study, trained_directories, monkeypatch):
    path, remove_state = write_study(seeds=[0, 1], guidance=["none"]), RunDirectory.remove_state

    def interrupt_run(directory):
        remove_state(directory)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "remove_state", interrupt_run)
        with pytest.raises(KeyboardInterrupt):
            study(path, "out", workers=1)
    assert study(path, "out", workers=1).groups[0].planners == ["runs/row-a/seed-0", "runs/row-a/seed-1"]
    assert [directory.name for directory in trained_directories] == ["seed-0", "seed-1"]


def test_study_resumes_runs_of_release_0_3_0(trained_directories, capsys):
    stored = Path(__file__).parents[1] / "stored/0.3.0/study_runs"
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    np.savez("hopper.npz", **make_columns())
    checkpoint = Path("out/runs/hopper/seed-0/planner.safetensors")
    content = checkpoint.read_bytes()
    with pytest.raises(DiffplanError, match="n_step"):
        study("study.toml", "out", workers=1)

    values = tomllib.loads(Path("study.toml").read_text().replace("lookahead", "n_step"))
    Path("study.toml").write_text(tomli_w.dumps(values | {"seeds": [0, 1, 2]}))
    result = study("study.toml", "out", workers=1)
    assert [directory.name for directory in trained_directories] == ["seed-1", "seed-2"]  # seed 1 was interrupted
    assert checkpoint.read_bytes() == content
    assert re.search("keeps the settings of its stored runs: .*planning.clip = false", capsys.readouterr().err)
    configs = [read_checkpoint(Path("out", name)).metadata.train_config for name in result.groups[0].planners]
    assert [config | {"seed": 0} for config in configs] == [configs[0]] * 3
    assert not plan_study("study.toml", "out").runs


def test_study_evaluates_trained_planners_tuned_and_untuned(write_study, trained_directories, tiny_runs):
    for seed, run in enumerate(tiny_runs):
        shutil.copytree(run, f"paper/runs/seed-{seed}")
    changes = {"guidance": ["actor", "rules.py:custom"], "focus": "custom", "labels": {"custom": "Ours"}, "seeds": [1]}
    changes |= {"tune": "both", "tuning_episodes": 1, "metrics": ["rules.py:effort"], "first_test_seed": 7}
    result = study(write_study(data={"Trained": "runs"}, train={}, **changes), "out", workers=1)
    (group,) = result.groups
    assert (trained_directories, group.planners) == ([], ["runs/seed-1"])
    assert [pair.second for pair in group.comparisons] == ["actor", "none", "Custom untuned"]
    (tuned,), (untuned,) = (result.select_evaluations(group, method) for method in ("Custom", "Custom untuned"))
    assert (tuned.tuning is not None, untuned.tuning, untuned.seeds) == (True, None, [7, 8])
    assert "| Dataset | none | actor | Ours | Ours untuned |" in result.markdown()
    assert 0 < group.metrics["effort"].means["Custom"].value <= 1


def test_study_refits_each_seed_from_its_own_planner(write_study, trained_directories):
    base_runs = train("paper/a.npz", "paper/base", seeds=[0, 1], workers=1, **TRAIN_CONFIG)
    Path("paper/study_rewards.py").write_text(USER_CODE)
    overrides = TRAIN_CONFIG | {"reward": "study_rewards:compute_height", "from_planner": "base"}
    path = write_study(seeds=[0, 1], guidance=["none"], train=overrides)
    result = study(path, "out", workers=1)
    for base_run, name in zip(base_runs, result.groups[0].planners, strict=True):
        base, refitted = (read_checkpoint(run).model.components for run in (base_run, Path("out", name)))
        assert all(map(torch.equal, base["denoiser"].parameters(), refitted["denoiser"].parameters(), strict=True))
        assert not all(map(torch.equal, base["value"].parameters(), refitted["value"].parameters(), strict=True))
    assert not plan_study(path, "out").runs


def test_study_applies_objective_constraint_and_limit_in_maze(write_study, cli):
    regenerate_dataset("maze2d-umaze", "paper/maze.hdf5", transition_count=1000, workers=1)
    overrides = TINY_CONFIG | {"horizon": 4, "stride": 5, "time_limit": 20}
    changes = {"any_goal": True, "replan_every": "never", "constraint": "rules.py:clip_actions", "limit": "effort<=1"}
    changes |= {"tune": True, "tuning_episodes": 1, "sampling": {"steps": 1}, "sweep": {"replan_every": ["never", 10]}}
    path = write_study(data={"Maze": "maze.hdf5"}, train=overrides, **changes)
    flags = ["--objective", "paper/rules.py:compute_height", "--metric", "paper/rules.py:effort", "--workers", 1]
    output = cli("study", path, "--out", "out", *flags)
    for text in (
        "any_goal true",
        "replanning never",
        "objective compute_height; constraint clip_actions; limit effort <= 1",
    ):
        assert text in output
    result = Study.model_validate_json(Path("out/results.json").read_text())
    assert list(result.groups[0].metrics["effort"].means) == ["none", "dcg"]
    assert all(entry.promised[0] is not None and entry.realised[0] <= 0 for entry in result.evaluations)
    assert Path("out/sweep-replan_every.pdf").exists()


def test_study_deletes_only_figures_that_it_wrote(write_study):
    study(write_study(sweep={"steps": [1]}), "out", workers=1)
    assert Path("out/sweep-steps.pdf").exists()
    user_files = [Path("out", name) for name in ("sweep-notes.txt", "sweep-final.pdf", "sweep-steps.png")]
    for path in user_files:
        path.write_text("the user's")
    study(write_study(), "out", workers=1)
    assert sorted(Path("out").glob("sweep-*")) == sorted(user_files)
    assert all(path.read_text() == "the user's" for path in user_files)


class SimulatedPool:
    """Runs jobs in this process, and records the makespan on `workers` cores. An episode or a run takes one unit."""

    workers = 8

    def __init__(self):
        self.total_work = self.makespan = self.max_live_datasets = 0

    def map(self, function, jobs):
        if function is _run_compile_task:
            yield from map(function, jobs)
            return
        finish_times, datasets = [0] * self.workers, []
        for job in jobs:
            if isinstance(job, Run):
                datasets.append(weakref.ref(job.dataset))
                live_count = len({id(reference()) for reference in datasets if reference()})
                self.max_live_datasets = max(self.max_live_datasets, live_count)
            work = 1 if isinstance(job, Run) else len(job[1].seeds)
            heapq.heapreplace(finish_times, finish_times[0] + work)
            self.total_work += work
            yield function(job)
        self.makespan += max(finish_times)


def test_study_utilizes_all_cores_and_releases_datasets(write_study, trained_directories, monkeypatch):
    training_pool, rollout_pool = SimulatedPool(), SimulatedPool()
    monkeypatch.setattr(runner, "open_training_pool", lambda *arguments: contextlib.nullcontext(training_pool))
    monkeypatch.setattr(resources, "open_pool", lambda *arguments: contextlib.nullcontext(rollout_pool))
    data = {"A": "a.npz", "B": "b.npz"}
    path = write_study(data=data, seeds=[0, 1], guidance=["none"], episodes=3, sweep={"train.horizon": [2]})
    cost = estimate_cost(plan_study(path, "out"), 8)
    study(path, "out")
    assert (training_pool.total_work, training_pool.makespan) == (8, 1)
    assert training_pool.max_live_datasets <= 2
    assert rollout_pool.total_work == cost.test_episodes == 8 * 2 * 3
    assert rollout_pool.total_work / (rollout_pool.workers * rollout_pool.makespan) > 0.8
