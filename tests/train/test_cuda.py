"""Training and planning on a CUDA device, against the CPU. Skipped without one."""

import numpy as np
import pytest
import torch
from train_helpers import interrupt_after_first_save, make_maze_columns, read_metrics, read_weights_hash, train_tiny

import diffplan
from diffplan.guidance.rules import RULES
from diffplan.planner.checkpoint import read_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("preset", ["default", "long", "goals"])
def test_cuda_plans_match_cpu_plans_for_every_rule(preset):
    if preset == "goals":
        run, arguments = train_tiny("run", make_maze_columns(), task="maze2d-umaze", device="cuda"), {"goal": (1, 3)}
    else:
        run, arguments = train_tiny("run", recipe=preset, device="cuda"), {}
    observations = np.random.default_rng(0).uniform(1, 1.2, (8, 3, read_checkpoint(run).model.spec.observation_dim))
    for rule in RULES:
        on_cpu, on_gpu = (diffplan.load(run, rule, seed=0, device=device, scale=0.3) for device in ("cpu", "cuda"))
        for batch in observations:  # enough calls to capture and replay a CUDA graph
            expected, actual = (planner.plan(batch, **arguments).actions for planner in (on_cpu, on_gpu))
            np.testing.assert_allclose(actual, expected, atol=2e-3, err_msg=rule)


def test_cuda_training_resumes_to_same_weights():
    with interrupt_after_first_save():
        train_tiny("resumed", device="cuda", save_every=10)
    assert {record["step"] for record in read_metrics("resumed")} == {10}
    resumed, uninterrupted = (train_tiny(name, device="cuda", save_every=10) for name in ("resumed", "uninterrupted"))
    assert read_weights_hash(resumed) == read_weights_hash(uninterrupted)


def test_cuda_seeds_match_single_runs():
    runs = train_tiny("runs", seeds=[0, 1], device="cuda")
    assert read_weights_hash(runs[0]) != read_weights_hash(runs[1])
    assert read_weights_hash(runs[1]) == read_weights_hash(train_tiny("single", seed=1, device="cuda"))
