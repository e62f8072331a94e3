import json
import os
from pathlib import Path

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", RAY_USAGE_STATS_ENABLED="0", HF_HUB_OFFLINE="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves run in parallel

import numpy as np
import pytest

TINY_CONFIG = {
    "steps": 20,
    "context": 8,
    "improvement_scale": 0,  # otherwise, critics this far from convergence would hardly guide
    "trust_rows": True,  # `make_columns` returns noise, which fails data validation
    "critic": {"batch": 32, "widths": (32, 32)},
    "actor_critic": {"batch": 32, "widths": (32, 32)},
    "value": {"batch": 32, "widths": (32, 32)},
    "denoiser": {"batch": 32, "widths": (8, 32)},
}


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    """Keep every test away from the user's caches and the real download hosts."""
    monkeypatch.chdir(tmp_path)
    for name in (
        "DIFFPLAN_CACHE_DIR",
        "DIFFPLAN_DATA_DIR",
        "D4RL_DATASET_DIR",
        "MINARI_DATASETS_PATH",
        "WANDB_CACHE_DIR",
        "WANDB_CONFIG_DIR",
    ):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("DIFFPLAN_DATA_URL", "no-downloads-in-tests")


@pytest.fixture(scope="session")
def d4rl():
    if not os.environ.get("DIFFPLAN_TEST_DATA"):
        pytest.skip("set DIFFPLAN_TEST_DATA to the directory of real D4RL samples")
    return Path(os.environ["DIFFPLAN_TEST_DATA"])


def make_columns(lengths=(60, 40, 50), terminated=(True, False, True), dims=(11, 3), seed=0):
    """Return random but well-formed episodes, by default with Hopper's observation and action dimensions."""
    generator, ends = np.random.default_rng(seed), np.cumsum(lengths) - 1
    paths = [generator.normal(size=(length + 1, dims[0])).astype(np.float32) for length in lengths]
    terminals, timeouts = np.zeros((2, sum(lengths)), bool)
    terminals[ends], timeouts[ends] = terminated, np.logical_not(terminated)
    return {
        "observations": np.concatenate([path[:-1] for path in paths]),
        "next_observations": np.concatenate([path[1:] for path in paths]),
        "actions": generator.uniform(-1, 1, (sum(lengths), dims[1])).astype(np.float32),
        "rewards": generator.normal(size=sum(lengths)).astype(np.float32),
        "terminals": terminals,
        "timeouts": timeouts,
    }


@pytest.fixture(scope="session")
def tiny_runs(tmp_path_factory):
    """Two training seeds of a Hopper planner whose episodes terminate within a few dozen steps."""
    from diffplan.train import train

    directory = tmp_path_factory.mktemp("runs")
    return [
        train(make_columns(), directory / f"tiny-{seed}", task="hopper", seed=seed, **TINY_CONFIG) for seed in (0, 1)
    ]


@pytest.fixture
def tiny_run(tiny_runs):
    return tiny_runs[0]


class Cli:
    def __init__(self, capsys):
        self._capsys = capsys

    def _run_main(self, arguments):
        from diffplan.cli.main import main

        self._capsys.readouterr()
        return main([str(argument) for argument in arguments]), self._capsys.readouterr()

    def __call__(self, *arguments):
        status, output = self._run_main(arguments)
        assert status == 0, output.err
        return output.out

    def run_json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def expect_error(self, *arguments):
        status, output = self._run_main(arguments)
        assert status != 0
        assert output.out == ""
        (line,) = output.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(capsys):
    return Cli(capsys)
