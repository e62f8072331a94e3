import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from recording import CART
from scipy import stats

from diffplan import DiffplanError
from diffplan.data.behavior_policies import StochasticPolicy, UniformActor
from diffplan.data.loading import load_dataset
from diffplan.data.regenerate import regenerate_dataset
from diffplan.data.writer import write_rollouts
from diffplan.envs.tasks import find_task
from diffplan.utils.files import check_writable

REGENERATE_MAZE = ("data", "regenerate", "maze2d-umaze", "--out", "maze.h5", "--steps")


@pytest.mark.parametrize(
    ("source", "provenance"),
    [("samples/walker2d_medium-v2.hdf5", "regenerated"), ("policies/walker2d-expert-clone.hdf5", "stand-in")],
)
def test_regenerate_labels_only_official_policy_regenerated(cli, d4rl, source, provenance):
    assert cli.run_json("data", "regenerate", d4rl / source, "--steps", 30, "--workers", 1)["origin"] == provenance


def test_random_dataset_has_uniform_actions(cli):
    info = cli.run_json("data", "regenerate", "Pendulum-v1", "--random", "--steps", 2000, "--workers", 1)
    assert (info["origin"], info["episodes"], info["replay_error"]["matches"]) == ("stand-in", 10, True)
    actions = load_dataset("Pendulum-v1-random.hdf5").actions[:, 0]
    assert stats.kstest(actions, stats.uniform(-2, 4).cdf).pvalue > 0.01
    assert "--random" in cli.expect_error("data", "regenerate", "hopper")


def test_write_rollouts_keeps_float64_for_third_party_task():
    task = find_task(CART).replace(arguments={"offset": 4.3e6})
    write_rollouts(task, StochasticPolicy(UniformActor(-np.ones(2), np.ones(2)), 2), "far.h5", "stand-in", 400, 0, 1)
    assert len(np.unique(load_dataset("far.h5").observations[:, 0])) == 400


def test_npz_and_hdf5_outputs_are_equivalent():
    for path in ("maze.npz", "maze.hdf5"):
        regenerate_dataset("maze2d-umaze", path, transition_count=500)
    npz, hdf5 = (load_dataset(path).summarize().replace(name="") for path in ("maze.npz", "maze.hdf5"))
    assert (npz, npz.provenance) == (hdf5, "regenerated")
    assert np.load("maze.npz")["observations"].shape == (500, 4)


@pytest.mark.parametrize("arguments", [{"seed": 1.5}, {"seed": -1}, {"transition_count": 0}, {"transition_count": "9"}])
def test_regenerate_rejects_invalid_integers(arguments):
    with pytest.raises(DiffplanError, match="must be an integer"):
        regenerate_dataset("maze2d-umaze", "maze.h5", **arguments)
    assert not list(Path().iterdir())


def test_writer_rejects_insufficient_disk_space_at_once(cli, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "needs 30.0 MB, but its disk has 1.0 MB free" in cli.expect_error(*REGENERATE_MAZE, 10**6)
    assert not list(Path().iterdir())


def test_writer_reports_full_disk_in_one_line():
    pytest.importorskip("resource")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    code = f"{limit}; from diffplan.cli.main import run; raise SystemExit(run())"
    result = subprocess.run(
        [sys.executable, "-B", "-c", code, *REGENERATE_MAZE, "5000"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (1, "error: cannot write maze.h5: File too large\n")
    assert not list(Path().iterdir())


def test_writer_rejects_second_process_and_cleans_up_after_killed_one(cli):
    command = [sys.executable, "-m", "diffplan", *REGENERATE_MAZE, "5000000"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first_writer:
        try:
            while not Path(".maze.h5.lock").exists():
                assert first_writer.poll() is None
                time.sleep(0.02)
            time.sleep(0.2)  # the lock is acquired just after its file is created
            assert "another process is writing" in cli.expect_error(*REGENERATE_MAZE, 100)
        finally:
            first_writer.kill()
    Path(f".maze.h5.{first_writer.pid}.partial").write_text("left by a process that was killed while writing")
    regenerate_dataset("maze2d-umaze", "maze.h5", transition_count=100)
    assert [path.name for path in Path().iterdir()] == ["maze.h5"]
    assert load_dataset("maze.h5").episode_lengths.tolist() == [100]


def test_check_writable_rejects_invalid_paths_and_creates_nothing():
    Path("file").touch()
    for path in (".", "file/inside", "x" * 300):
        with pytest.raises(DiffplanError, match="cannot write"):
            check_writable(path)
    assert check_writable("new/directory/tuned.safetensors") == Path("new/directory/tuned.safetensors")
    assert check_writable("file") == Path("file")
    assert [path.name for path in Path().iterdir()] == ["file"]
