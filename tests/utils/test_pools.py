import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from diffplan import DiffplanError
from diffplan.utils.pools import LocalPool, open_pool

requires_two_cores = pytest.mark.skipif(LocalPool().workers < 2, reason="with one core, jobs run in this process")

LONG_JOBS_SCRIPT = """
import os, pathlib, time
from diffplan.utils.pools import LocalPool

def run_job(_):
    pathlib.Path(f"{os.getpid()}.started").touch()
    time.sleep(60)

list(LocalPool(2).map(run_job, "ab"))
"""


@pytest.mark.parametrize("workers", [0, -1, 1.5, "2"])
def test_invalid_worker_count_is_rejected(workers):
    with pytest.raises(DiffplanError, match="workers must be an integer of at least 1"):
        LocalPool(workers)


@requires_two_cores
def test_dead_worker_raises_clear_error():
    with pytest.raises(DiffplanError, match="worker process died"):
        list(LocalPool(2).map(os._exit, [1]))


@requires_two_cores
def test_workers_exit_when_parent_is_killed():
    parent = subprocess.Popen([sys.executable, "-c", LONG_JOBS_SCRIPT], stderr=subprocess.DEVNULL)
    while len(marker_paths := list(Path().glob("*.started"))) < 2:
        assert parent.poll() is None
        time.sleep(0.05)
    workers = [psutil.Process(int(path.stem)) for path in marker_paths]
    parent.kill()
    parent.wait()

    def is_running(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_each_worker_sees_one_visible_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    with open_pool(gpus=2) as pool:
        results = list(pool.map(lambda job: (job, os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]), range(5)))
    assert sorted(job for job, _, _ in results) == [0, 1, 2, 3, 4]
    assert sorted(device for _, device in {(pid, device) for _, pid, device in results}) == ["4", "6"]
