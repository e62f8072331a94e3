import json
import os
import pickle
import re
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import pytest
import tomli_w
import torch
from conftest import TINY_CONFIG, make_columns
from train_helpers import build_tiny, read_weights_hash, train_tiny, write_command_inputs

import diffplan
from diffplan import DiffplanError
from diffplan.evaluate import evaluate
from diffplan.guidance.solvers import load_solver
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.planner.tensor_files import HEADER_KEY, read_tensors, write_tensors
from diffplan.study import study
from diffplan.train.run_directory import RunDirectory
from diffplan.utils import parts

SOURCE = """
import torch
from torch import nn

import diffplan
from diffplan.train import Critic, Stage

GAIN = 1.0


class Net(nn.Module):
    def __init__(self, channel_count, horizon, hidden_dims, embedding_dim):
        super().__init__()
        self.layer, self.context = nn.Linear(channel_count, channel_count), nn.Linear(embedding_dim, channel_count)
        self.positions = torch.linspace(0, 1, horizon).unsqueeze(1)

    def forward(self, x, embedding):
        return GAIN * self.layer(x + self.positions).tanh() + self.context(embedding).unsqueeze(1)


class RewardStage(Stage):
    name = "reward"

    def compute_losses(self, indices, generator):
        errors = self.network(self.segments.get_conditions(indices))[:, 0] - self.segments.rewards[indices]
        return errors.square().mean().reshape(1)


class RewardCritic(Critic):
    def __init__(self, model, segments, config):
        super().__init__(model, segments, config)
        self.stages = [RewardStage(nn.Linear(11, 1), segments.transition_indices, config.critic)]
        self.stages[0].segments = segments

    def compute_labels(self):
        return self.segments.rewards.clone()

    def compute_step_labels(self):
        return self.segments.spec.get_actions(self.segments.transitions), self.segments.rewards.clone()


def euler(x, denoised, step):
    return x + GAIN * (step.next_sigma - step.sigma) * (x - denoised) / step.sigma


@diffplan.solver(stochastic=True)
def renoise(x, denoised, step):
    return denoised + step.next_sigma * step.noise
"""
PARTS = {"backbone": "nets.py:Net", "critics": ["nets.py:RewardCritic"], "steps": 3, "guidance_shift": 0}
OBSERVATIONS = np.random.default_rng(0).normal(size=(2, 11)).astype(np.float32)


@pytest.fixture(autouse=True)
def _write_source():
    write_source()
    unload_parts()


def write_source(old="", new="", path="nets.py"):
    assert old in SOURCE
    Path(path).write_text(SOURCE.replace(old, new))


def unload_parts():
    """Simulate a new process."""
    parts._loaded_parts.clear()


def test_load_requires_backbone_by_name_and_no_critic():
    run = train_tiny("run", **PARTS)
    expected = diffplan.load(run, seed=0).act(OBSERVATIONS)
    assert not any(b"nets" in path.read_bytes() for path in run.iterdir())
    unload_parts()
    with pytest.raises(DiffplanError, match=r'--backbone FILE.py:Net, or backbone="FILE.py:Net"'):
        diffplan.load(run)
    with pytest.raises(DiffplanError, match=r"one class named Net, got nets.py:euler"):
        diffplan.load(run, backbone="nets.py:euler")
    write_source("RewardCritic", "Unused", "other.py")
    for source in ("other.py:Net", "other:Net"):
        np.testing.assert_array_equal(diffplan.load(run, seed=0, backbone=source).act(OBSERVATIONS), expected)
    write_source("horizon).unsqueeze(1)", "horizon).unsqueeze(1)\n        self.extra = nn.Linear(1, 1)")
    with pytest.raises(DiffplanError, match=r"nets.py:Net failed in loading the stored weights.*extra.weight"):
        diffplan.load(run, backbone="nets.py:Net")


def test_stored_files_do_not_import_named_code():
    Path("marker.py").write_text("open('imported', 'w').close()\ndef part(): ...")
    run = train_tiny("run", steps=1, guidance_shift=0)
    for keys in (("model", "components", "denoiser", "network"), ("sampler_config", "solver")):
        tensors, header = read_tensors(run / "planner.safetensors", HEADER_KEY)
        table = header
        for key in keys[:-1]:
            table = table[key]
        table[keys[-1]] = "marker.py:part"
        write_tensors(Path("edited.safetensors"), tensors, header)
        with pytest.raises(DiffplanError, match=r"unknown (backbone|solver)"):
            diffplan.load("edited.safetensors")
    config = run / "config.toml"
    config.write_text(config.read_text().replace('"unet"', json.dumps(f"{Path('marker.py').resolve()}:part")))
    with pytest.raises(DiffplanError, match="unknown backbone"):
        train_tiny(run, config=config)
    assert not Path("imported").exists()


def test_train_resumes_with_same_source_and_rejects_edited_source(monkeypatch):
    expected = read_weights_hash(train_tiny("uninterrupted", **PARTS))
    save_state = RunDirectory.save_state

    def save_and_interrupt(*arguments):
        save_state(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "save_state", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_tiny("run", save_every=1, **PARTS)
    for edit, key in [(("GAIN = 1.0", "GAIN = 2.0"), "backbone"), (("errors.square()", "errors.abs()"), "critics")]:
        write_source(*edit)
        with pytest.raises(DiffplanError, match=f"other settings.*{key} was"):
            train_tiny("run", **PARTS)
    unload_parts()
    with pytest.raises(DiffplanError, match=r"--backbone FILE.py:Net"):
        train_tiny("run", config="run/config.toml")
    write_source("GAIN = 1.0", "GAIN = 1.0  # a comment")
    assert read_weights_hash(train_tiny("run", config="run/config.toml", **PARTS)) == expected


def test_part_label_covers_helper_module_of_code_that_uses_other_libraries():
    write_source("GAIN = 1.0", "import json\nfrom helpers import GAIN as BASE\nGAIN = 0")
    Path("nets.py").write_text(Path("nets.py").read_text().replace("GAIN * self", "json.loads(BASE) * self"))
    labels = []
    for gain in ("1", "2", "1"):
        Path("helpers.py").write_text(f"GAIN = {gain!r}")
        labels.append(parts.load_part("nets.py:Net", "backbone"))
    assert labels[0] == labels[2] != labels[1]


def test_train_command_sends_parts_of_config_file_to_workers(cli):
    arguments = write_command_inputs(steps=2, guidance_shift=0, denoiser={"backbone": "nets.py:Net"})
    Path("configs").mkdir()
    for name in ("nets.py", "tiny.toml"):
        Path(name).rename(f"configs/{name}")
    arguments[arguments.index("tiny.toml")] = "configs/tiny.toml"
    critics = "--critics", "configs/nets.py:RewardCritic"
    cli(*arguments, *critics, "--task", "hopper", "--seeds", 0, 1, "--workers", 2, "--out", "runs")
    unload_parts()
    assert "--backbone FILE.py:Net" in cli.expect_error("export", "runs/seed-1")
    cli("export", "runs/seed-1", "--backbone", "configs/nets.py:Net", "--out", "planner.onnx")
    assert '"stage": "reward"' in Path("runs/seed-1/metrics.jsonl").read_text()


def test_parts_are_traced_and_exported_with_long_preset():
    overrides = {"recipe": "long", "horizon": 6, "moments": {"batch": 8, "widths": (8, 8)}}
    run = train_tiny("run", **PARTS, **overrides, solver="nets.py:renoise")
    planner = diffplan.load(run, steps=3, candidates=1)
    noise = np.random.default_rng(0).normal(size=(2, *planner.policy.noise_shape)).astype(np.float32)
    assert noise.shape[1] == 3
    assert planner.make_policy().backend == "onnxruntime"
    session = onnxruntime.InferenceSession(planner.to_onnx())
    (actions,) = session.run(None, {"observation": OBSERVATIONS, "noise": noise})
    np.testing.assert_allclose(actions, planner.plan(OBSERVATIONS, noise=noise, explain=True).actions[:, 0], atol=1e-4)
    unload_parts()
    with pytest.raises(DiffplanError, match=r"--solver FILE.py:renoise"):
        diffplan.load(run, backbone="nets.py:Net")
    assert diffplan.load(run, backbone="nets.py:Net", solver="ddim").settings.solver == "ddim"


def test_backbone_with_dropout_batch_norm_and_frozen_layer_plans_deterministically():
    layers = "nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(horizon), nn.Linear(channel_count, channel_count))"
    write_source("nn.Linear(channel_count, channel_count)", f"{layers}.requires_grad_(False)")
    run = train_tiny("run", **PARTS)
    first, second = (diffplan.load(run, seed=0).act(OBSERVATIONS) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_train_from_planner_reuses_user_backbone():
    base = train_tiny("base", **PARTS)
    unload_parts()
    run = train_tiny("run", from_planner=base, **PARTS)
    states = [read_checkpoint(path).model.components["denoiser"].state_dict() for path in (base, run)]
    torch.testing.assert_close(*states)


def test_euler_solver_equals_ddim_and_pickles_without_its_file(tiny_run):
    expected = diffplan.load(tiny_run, seed=0, solver="ddim").act(OBSERVATIONS)
    planner = diffplan.load(tiny_run, seed=0, solver="nets.py:euler")
    np.testing.assert_allclose(planner.act(OBSERVATIONS), expected, atol=1e-4)
    pickled = pickle.dumps(planner.settings)
    Path("nets.py").unlink()
    unload_parts()
    assert pickle.loads(pickled).solver.value(4.0, 0.0, diffplan.SolverStep(2.0, 1.0, 1.0, None, {})) == 2.0


@pytest.mark.parametrize("keyword", ["backbone", "solver"])
def test_episode_cache_is_not_reused_after_edit(keyword):
    options = {"backbone": "nets.py:Net"} if keyword == "backbone" else {"solver": "nets.py:euler"}
    run = train_tiny("run", steps=2, guidance_shift=0, backbone=options.get("backbone"))
    first = evaluate(run, episodes=1, workers=1, out="out", **options)
    write_source("GAIN = 1.0", "GAIN = 0.1")
    assert evaluate(run, episodes=1, workers=1, out="out", **options).score != first.score


def test_study_sweeps_parts_relative_to_its_file():
    directory = Path("paper")
    directory.mkdir()
    Path("nets.py").rename(directory / "nets.py")
    np.savez(directory / "hopper.npz", **make_columns())
    values = {
        "guidance": ["dcg"],
        "episodes": 1,
        "tune": False,
        "data": {"Hopper": {"sources": "hopper.npz", "task": "hopper"}},
        "train": TINY_CONFIG | {"steps": 2, "guidance_shift": 0, "critics": PARTS["critics"]},
        "sweep": {"train.denoiser.backbone": ["unet", "nets.py:Net"], "solver": ["ddim", "nets.py:renoise"]},
    }
    (directory / "study.toml").write_text(tomli_w.dumps(values))
    result = study(directory / "study.toml", "out", workers=1)
    assert [sweep.setting for sweep in result.sweeps] == list(values["sweep"])
    assert len(list(Path("out/runs").rglob("planner.safetensors"))) == 2
    assert "renoise@" in Path("out/results.json").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("horizon, hidden_dims, embedding_dim)", "horizon)", "Net failed in __init__(channel_count, horizon, hidden"),
        ("class Net(nn.Module)", "class Net", "expected a torch.nn.Module, got Net"),
        (
            "return GAIN * self.layer",
            "return x[0]  # ",
            "channel_count) = (3, 4, 14), got torch.float32 of shape (4, 14)",
        ),
        ("GAIN * self", "missing * self", "NameError: name 'missing' is not defined (nets.py, line 18)"),
        ("return GAIN * self.layer", "return x  # ", "must depend on a trainable parameter"),
        ("torch.linspace(0, 1, horizon)", "torch.randn(horizon)", "store random tensors as parameters or buffers"),
        ("x + self.positions", "x - x.mean(0)", "must not depend on the others"),
        ("RewardCritic(Critic)", "RewardCritic", "nets.py:RewardCritic must be a subclass of diffplan.train.Critic"),
        ("def compute_labels", "def labels", "RewardCritic failed in __init__(model, segments, config): TypeError"),
        ("return self.segments.rewards.clone()", "return self.segments.rewards[1:]", "(transition_count,) = (150,)"),
        (".mean().reshape(1)", ".mean()", "RewardStage.compute_losses(indices, generator): expected a float tensor"),
        ('name = "reward"', "", "a diffplan.train.Stage with a name"),
        ('name = "reward"', 'name = "value"', "each stage needs its own name"),
    ],
)
def test_invalid_backbone_or_critic_is_rejected_before_training(old, new, message):
    write_source(old, new)
    with pytest.raises(DiffplanError, match=re.escape(message)):
        build_tiny(**PARTS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("renoise(x, denoised, step)", "renoise(x, step)", "nets.py:renoise failed in a call with (x, denoised, step)"),
        ("@diffplan.solver(stochastic=True)", "", "step.noise is None without @diffplan.solver(stochastic=True)"),
        ("return denoised + step", "return x, step", "x.shape = (2, 3, 5), got tuple"),
    ],
)
def test_load_solver_rejects_invalid_solver(old, new, message):
    write_source(old, new)
    with pytest.raises(DiffplanError, match=re.escape(message)):
        load_solver("nets.py:renoise")
