"""Execute several runs concurrently, each on one core or one GPU."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..planner.backend.devices import select_device
from ..planner.checkpoint import CHECKPOINT_FILENAME
from ..utils.files import lock_directory, write_atomically
from ..utils.pools import Pool, RayPool, open_pool
from .offline import REPORT_FILENAME
from .run import Run, RunOptions
from .run_directory import MANIFEST_FILENAME, METRICS_FILENAME
from .threads import use_torch_threads


def open_training_pool(device: str, workers: int | None, ray_address: str | None) -> AbstractContextManager[Pool]:
    """Open a pool for `execute_runs`. With the `device` "cuda", runs are distributed over all GPUs."""
    if ray_address is not None:  # the GPUs of a cluster are not visible to this process
        return open_pool(workers, ray_address, gpus=int(device.startswith("cuda")))
    return open_pool(workers, gpus=torch.cuda.device_count() if select_device(device) == torch.device("cuda") else 0)


def execute_runs(runs: Iterable[Run], pool: Pool, options: RunOptions) -> Iterator[Path]:
    """Execute the unfinished `runs`, and yield the path of each as it finishes.

    `runs` is consumed lazily, so that only the datasets in use are in memory.
    """
    original_paths: dict[Path, Path] = {}

    def iterate_unfinished_runs() -> Iterator[Run]:
        for run in runs:
            with run.open_directory() as directory:
                is_finished = directory.checkpoint_path.exists()
            if not is_finished:
                original_paths[run.path.absolute()] = run.path
                yield replace(run, path=run.path.absolute())  # a worker may have another working directory

    execute_run = partial(_execute_in_worker, options, not isinstance(pool, RayPool))
    for path, files in pool.map(execute_run, iterate_unfinished_runs()):
        with lock_directory(path, MANIFEST_FILENAME):
            for filename, content in files.items():
                write_atomically(path / filename, content)
        yield original_paths[path]


def _execute_in_worker(options: RunOptions, shares_filesystem: bool, run: Run) -> tuple[Path, dict[str, bytes]]:
    """Return the run's path, and the files that the caller must still write there, with the checkpoint last."""
    # One thread makes the result independent of the machine's core count, since sums round differently on more.
    with use_torch_threads(1), tempfile.TemporaryDirectory() as temporary_directory:
        path = run.path if shares_filesystem else Path(temporary_directory, run.path.name)
        replace(run, path=path).execute(options)
        report_filenames = (REPORT_FILENAME,) if run.held_out else ()
        filenames = () if shares_filesystem else (METRICS_FILENAME, *report_filenames, CHECKPOINT_FILENAME)
        return run.path, {filename: (path / filename).read_bytes() for filename in filenames}
