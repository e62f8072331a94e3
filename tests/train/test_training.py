"""Whole runs: resuming, concurrency, devices, and what a run directory protects."""

import contextlib
import errno
import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import TINY_CONFIG, make_columns
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from train_helpers import (
    OPTIONAL_FEATURES,
    BanditEnv,
    build_tiny,
    make_bandit_columns,
    make_maze_columns,
    read_metrics,
    read_weights_hash,
    train_tiny,
    write_command_inputs,
)

import diffplan
from diffplan import DiffplanError
from diffplan.evaluate import evaluate
from diffplan.guidance.rules import RULES
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.planner.networks import build_mlp
from diffplan.planner.objectives import ObjectiveSpec
from diffplan.planner.planning_function import PlanningFunction
from diffplan.train import train
from diffplan.train.optimizer import MuonAdamW
from diffplan.train.threads import use_torch_threads
from diffplan.utils.files import lock_directory


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_train_gives_same_weights_when_every_save_fails_once(tiny_run, monkeypatch, error):
    """Each attempt completes one more save, so every stage is trained as 10 + 10 steps."""
    write_bytes, attempt_count = Path.write_bytes, 0

    def fail_second_save(path, content):
        nonlocal save_count
        save_count += ".safetensors" in path.name
        if save_count == 2:
            write_bytes(path, content[: len(content) // 2])
            raise error
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_second_save)
    while not Path("run/planner.safetensors").exists():
        save_count, attempt_count = 0, attempt_count + 1
        with contextlib.suppress(type(error)):
            train_tiny("run", save_every=10)
    assert attempt_count == 5
    assert read_weights_hash("run") == read_weights_hash(tiny_run)
    assert [record["update"] for record in read_metrics("run")] == list(range(10, 90, 10))
    expected_files = {"config.toml", "metrics.jsonl", "planner.safetensors", "run.json"}
    assert {path.name for path in Path("run").glob("[!.]*")} == expected_files


def test_train_resumes_after_sigkill(cli):
    command = write_command_inputs(steps=60)
    process = subprocess.Popen([sys.executable, "-m", "diffplan", *command, "--out", "run", "--save-every", "1"])
    while not (Path("run/metrics.jsonl").exists() and len(read_metrics("run")) > 65):
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    cli(*command, "--out", "run")
    cli(*command, "--out", "uninterrupted")
    assert read_weights_hash("run") == read_weights_hash("uninterrupted")


def test_concurrent_stages_match_sequential_stages():
    for thread_count in (1, 2):
        with use_torch_threads(thread_count):
            train_tiny(f"threads-{thread_count}", steps=30, critic={"steps": 7}, save_every=12, **OPTIONAL_FEATURES)
            assert torch.get_num_threads() == thread_count
    assert read_weights_hash("threads-1") == read_weights_hash("threads-2")
    metrics = read_metrics("threads-2")

    def get_column(stage_name, key):
        return [record[key] for record in metrics if record["stage"] == stage_name]

    assert (get_column("critic", "step"), get_column("value", "step")) == ([3, 6, 7], [12, 24, 30])
    assert metrics[-1]["update"] == 7 + 4 * 30
    assert get_column("actor-critic", "loss") != get_column("actor-critic 2", "loss")


def test_interrupt_stops_every_thread_within_the_round(monkeypatch, request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    step, calls = MuonAdamW.step, []

    def interrupt_at_step_20(*arguments):
        calls.append(None)
        if len(calls) == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        step(*arguments)

    monkeypatch.setattr(MuonAdamW, "step", interrupt_at_step_20)
    with use_torch_threads(2):
        with pytest.raises(KeyboardInterrupt):
            train_tiny("run", steps=500)
        assert torch.get_num_threads() == 2
    assert 20 <= len(calls) < 500


def test_train_never_overwrites_another_run_or_other_files():
    checkpoint_path = train_tiny("run") / "planner.safetensors"
    modification_time = checkpoint_path.stat().st_mtime_ns
    train_tiny("run")
    with pytest.raises(DiffplanError, match=r"other settings \(config.seed was 0, now 1\)"):
        train_tiny("run", seed=1)
    with pytest.raises(DiffplanError, match=r"other settings \(data"):
        train_tiny("run", make_columns(seed=1))
    assert checkpoint_path.stat().st_mtime_ns == modification_time
    with pytest.raises(DiffplanError, match="contains other files"):
        train_tiny(".")
    with lock_directory(Path("locked"), "run.json"), pytest.raises(DiffplanError, match="another process"):
        train_tiny("locked")


@pytest.mark.parametrize(
    ("manifest", "message"),
    [("{", "corrupt"), ("[]", "corrupt"), ('{"format": 4}', "corrupt"), ('{"format": 5}', "a newer diffplan")],
)
def test_train_rejects_unreadable_manifest(manifest, message):
    Path("run").mkdir()
    Path("run/run.json").write_text(manifest)
    with pytest.raises(DiffplanError, match=message):
        train_tiny("run")
    assert Path("run/run.json").read_text() == manifest


@pytest.mark.parametrize("filename", ["planner.safetensors", "resume.safetensors"])
def test_checksum_detects_zeroed_bytes(monkeypatch, filename):
    monkeypatch.setattr("diffplan.train.run_directory.RunDirectory.remove_state", lambda directory: None)
    path = train_tiny("run", steps=3) / filename
    content = path.read_bytes()
    path.write_bytes(content[:-2000] + bytes(1000) + content[-1000:])
    if filename.startswith("resume"):
        Path("run/planner.safetensors").unlink()
    with pytest.raises(DiffplanError, match="checksum"):
        diffplan.load(train_tiny("run", steps=3))


def test_stored_config_repeats_the_run(tiny_run):
    repeated_run = train(make_columns(), "repeated", config=tiny_run / "config.toml", trust_rows=True)
    assert read_weights_hash(repeated_run) == read_weights_hash(tiny_run)


@pytest.mark.parametrize(
    "columns",
    [
        {key: 0 * value for key, value in make_columns().items()},
        make_columns() | {"actions": np.ones((150, 3))},
        make_columns() | {"rewards": np.full(150, -1e12)},
        make_columns((4,), (True,)),
        make_columns((1, 1, 4, 1), (True, False, False, True)),
    ],
    ids=["all zero", "constant actions", "huge rewards", "one segment", "one-step episodes"],
)
def test_train_gives_finite_actions_for_degenerate_data(columns):
    run = train_tiny("run", columns)
    assert np.isfinite([record["loss"] for record in read_metrics(run)]).all()
    assert np.isfinite(diffplan.load(run).act(columns["observations"][0])).all()


def test_train_names_learning_rate_when_loss_diverges():
    with pytest.raises(
        DiffplanError, match=r"critic loss is not finite at step 20; lower its learning_rate from 1e\+30"
    ):
        train_tiny("run", critic={"learning_rate": 1e30})


def test_train_reports_failed_allocation_as_one_error(monkeypatch):
    monkeypatch.setattr(MuonAdamW, "step", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(DiffplanError, match="out of memory") as error:
        train_tiny("run")
    assert "\n" not in str(error.value)


def test_optimizer_matches_torch_muon_and_adamw():
    generator = torch.Generator().manual_seed(0)
    actual = [torch.randn(shape, generator=generator).requires_grad_() for shape in ((64, 40), (64, 40), (40,))]
    expected = [parameter.detach().clone().requires_grad_() for parameter in actual]
    initial_matrix = actual[0].detach().clone()
    optimizer = MuonAdamW(actual, 0.1, torch.float32)
    reference_optimizers = [
        torch.optim.Muon(expected[:2], 0.01, 0.1, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(expected[2:], 0.01, (0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(5):
        optimizer.step(sum(parameter.sin().sum() for parameter in actual), torch.tensor(0.01))
        sum(parameter.sin().sum() for parameter in expected).backward()
        for reference in reference_optimizers:
            reference.step()
            reference.zero_grad()
    assert (actual[0] - initial_matrix).abs().max() > 0.02
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)  # torch's Muon rounds to bfloat16


class ForbidHostTransfers(TorchDispatchMode):
    """Fails on what a CUDA graph cannot capture: reading a value on the host, or uploading one."""

    call_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not any(name in str(function) for name in ("_local_scalar_dense", "lift_fresh", "nonzero")), function
        self.call_count += 1
        return function(*args, **kwargs or {})


def test_gradient_steps_and_planning_can_be_captured_in_cuda_graphs():
    setup = build_tiny(stride=2, **OPTIONAL_FEATURES)
    for stage in setup.trainer.stages:
        stage.prepare()
    update_functions = [setup.trainer.make_update_function(stage) for stage in setup.trainer.stages]
    base_config, calls = diffplan.Settings(scale=1, candidates=2, clip=True, refinements=1, proposal=0.5), []
    for rule in RULES.values():
        config = rule.make_default_config(base_config)
        function = PlanningFunction(setup.model.spec, rule, config, ObjectiveSpec())
        runtime_parameters = torch.tensor([config.get_runtime_parameters()] * 2)
        calls.append((function, (torch.zeros(2, 11), torch.zeros(2, *function.noise_shape), runtime_parameters)))
    with ForbidHostTransfers() as mode:
        for take_step in update_functions:
            take_step(0)
        for function, inputs in calls:
            function.sample_plans(setup.model, *inputs)
    assert mode.call_count > 1000


@pytest.mark.parametrize(
    ("columns", "overrides"),
    [
        (make_columns(), OPTIONAL_FEATURES | {"critics": ["return", "critic", "actor_critic"]}),
        (make_maze_columns(), {"task": "maze2d-umaze", "horizon": 2}),
    ],
    ids=["rewards", "goals"],
)
def test_train_moves_no_float64_tensor_to_the_device(monkeypatch, columns, overrides):
    """MPS has no float64."""
    move_tensor, moved_dtypes = torch.Tensor.to, set()

    def record_dtype(tensor, *arguments, **keywords):
        result = move_tensor(tensor, *arguments, **keywords)
        moved_dtypes.add(result.dtype)
        return result

    monkeypatch.setattr(torch.Tensor, "to", record_dtype)
    train_tiny("run", columns | {"observations": columns["observations"].astype(np.float64)}, steps=2, **overrides)
    assert torch.float32 in moved_dtypes
    assert torch.float64 not in moved_dtypes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_planner_matches_cpu_planner():
    run = train_tiny("run", device="cuda")
    on_cpu, on_gpu = (diffplan.load(run, seed=0, device=device) for device in ("cpu", "cuda"))
    for observation in make_columns()["observations"][:8]:
        np.testing.assert_allclose(on_gpu.act(observation), on_cpu.act(observation), atol=1e-3)


def test_critic_output_stays_float32_under_cuda_autocast():
    critic = build_mlp(3, (8, 8), 1, layer_norm=True)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        weights = {name: torch.empty(weight.shape, device="cuda") for name, weight in critic.named_parameters()}
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would find no GPU, and disable itself
        try:
            values = torch.func.functional_call(critic, weights, torch.empty(2, 3, device="cuda"))
            linear_output = torch.nn.functional.linear(torch.empty(2, 8, device="cuda"), weights["6.weight"])
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert (values.dtype, values.device.type) == (torch.float32, "cuda")
    assert linear_output.dtype != torch.float32


def test_workers_train_for_environment_registered_only_in_the_parent():
    gymnasium.register("Unimportable-v0", BanditEnv, max_episode_steps=20)
    columns = make_bandit_columns(100)
    runs = train(columns, "runs", seeds=[0, 1], workers=2, task="Unimportable-v0", time_limit=10, **TINY_CONFIG)
    assert [read_checkpoint(run).metadata.task.time_limit for run in runs] == [10, 10]


def test_losses_are_logged_between_saves():
    metrics = read_metrics(train_tiny("run", prior_only=True, steps=250, save_every=1000))
    assert [(record["step"], record["update"]) for record in metrics] == [(100, 100), (200, 200), (250, 250)]


def test_seeds_match_single_runs(tiny_runs):
    runs = train_tiny("runs", seeds=np.arange(2), workers=1)
    assert [run.name for run in runs] == ["seed-0", "seed-1"]
    assert [read_weights_hash(run) for run in runs] == [read_weights_hash(run) for run in tiny_runs]


def test_wandb_logs_resumed_run_and_its_evaluation(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_SILENT", "true")
    log = wandb.Run.log

    def log_and_interrupt(run, values):
        log(run, values)
        raise KeyboardInterrupt

    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(wandb.Run, "log", log_and_interrupt)
            train_tiny("run", wandb=True)
        time.sleep(1)  # wandb names its directories by the second
        evaluate(train_tiny("run", wandb=True), episodes=2, workers=1, wandb=True)
    finally:
        wandb.teardown()
    first, second = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{json.loads(Path('run/run.json').read_text())['id']}.wandb"
    assert b"critic/loss" in first.read_bytes()
    assert b"denoiser/loss" not in first.read_bytes()
    assert b"denoiser/loss" in second.read_bytes()
    assert b"mean_return" in next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert len(read_metrics("run")) == 4
