"""Run independent jobs in parallel on local CPU cores, local GPUs or a Ray cluster."""

import importlib
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from typing import Any, Protocol

import joblib
import psutil
from joblib.externals.loky import ProcessPoolExecutor

from .errors import DiffplanError, make_missing_extra_error
from .validation import check_integer

PARENT_POLL_INTERVAL_SECONDS = 0.2
RAY_CONNECT_TIMEOUT_SECONDS = 10
RAY_MAX_RETRIES = 10


class Pool(Protocol):
    """Runs a function on jobs in `workers` processes."""

    workers: int

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Yield results in completion order. `jobs` is consumed only slightly ahead of the workers."""


class LocalPool:
    """At most one worker process per CPU core. With one worker, jobs run in the calling process."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = min(_resolve_worker_count(workers, joblib.cpu_count()), joblib.cpu_count())

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        with _translate_worker_death():
            yield from self._submit_jobs(function, jobs)

    @contextmanager
    def preload_module(self, module_name: str) -> Iterator[None]:
        """Start the workers and import a module in them while the block runs. Later pools of this size reuse them."""
        with _translate_worker_death():
            results = self._submit_jobs(_import_module, [module_name] * self.workers)
            yield
            list(results)

    def _submit_jobs[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        # Loky's workers do not import the caller's script, so it needs no `__main__` guard.
        run_parallel = joblib.Parallel(
            self.workers, return_as="generator_unordered", batch_size=1, max_nbytes=None,
            initializer=_exit_with_parent, initargs=(os.getpid(),),
        )  # fmt: skip
        return run_parallel(joblib.delayed(function)(job) for job in jobs)  # type: ignore[no-any-return]


class GpuPool:
    """Each worker sees one GPU, as "cuda". Workers share GPUs only if `workers` exceeds `gpus`."""

    def __init__(self, gpus: int, workers: int | None = None) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._devices = visible.split(",")[:gpus] if visible else [str(index) for index in range(gpus)]
        self.workers = _resolve_worker_count(workers, gpus)

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        pending_jobs = iter(jobs)
        with _translate_worker_death(), ExitStack() as stack:
            executors = {}  # by running future
            for device, job in zip(islice(cycle(self._devices), self.workers), pending_jobs, strict=False):
                executor = ProcessPoolExecutor(
                    1, env={"CUDA_VISIBLE_DEVICES": device}, initializer=_exit_with_parent, initargs=(os.getpid(),)
                )
                stack.callback(executor.shutdown, kill_workers=True)
                executors[executor.submit(function, job)] = executor
            while executors:
                for future in wait(executors, return_when=FIRST_COMPLETED).done:
                    executor, result = executors.pop(future), future.result()
                    executors |= {executor.submit(function, job): executor for job in islice(pending_jobs, 1)}
                    yield result


class RayPool:
    """Jobs and results pass through Ray's object store, so the nodes need no shared file system."""

    def __init__(self, ray: Any, use_gpus: bool = False) -> None:
        self._ray, self._use_gpus = ray, use_gpus
        resources = ray.cluster_resources()
        if use_gpus and not resources.get("GPU"):
            raise DiffplanError("the Ray cluster has no GPU; use --device cpu")
        self.workers = max(1, int(resources.get("GPU" if use_gpus else "CPU", 1)))

    def map[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        # Ray retries a job whose node dies. Jobs are deterministic, so the result is the same.
        make_remote = self._ray.remote(num_cpus=1, num_gpus=int(self._use_gpus), max_retries=RAY_MAX_RETRIES)
        run_job = make_remote(lambda function, job: function(job))
        function_reference, pending_jobs = self._ray.put(function), iter(jobs)
        running: list[Any] = []
        while running := running + [
            run_job.remote(function_reference, job) for job in islice(pending_jobs, 2 * self.workers - len(running))
        ]:
            (finished,), running = self._ray.wait(running)
            try:
                yield self._ray.get(finished)
            except self._ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, ModuleNotFoundError):
                    raise DiffplanError(
                        f"{error.cause} on a Ray node; install the same packages on all nodes"
                    ) from None
                raise error.cause from None
            except self._ray.exceptions.RayError as error:
                raise DiffplanError(
                    f"the Ray cluster failed ({type(error).__name__}); repeat the command to resume"
                ) from None


@contextmanager
def open_pool(workers: int | None = None, ray_address: str | None = None, gpus: int = 0) -> Iterator[Pool]:
    """Yield a local pool, or one on a Ray cluster.

    Args:
        workers: The number of local processes. The default is one per CPU core, or one per GPU.
        ray_address: `HOST:PORT` of a running Ray cluster, or "auto".
        gpus: If positive, each job gets a GPU: one of this many local GPUs, or one of the cluster's.
    """
    if ray_address is None:
        yield GpuPool(gpus, workers) if gpus else LocalPool(workers)
        return
    # Ray treats "local" and an empty address as a request to start a cluster that listens on the network.
    if ray_address != "auto" and not re.fullmatch(r".+:\d+", ray_address):
        raise DiffplanError(f"ray_address must be the HOST:PORT of a running Ray cluster, or auto, got {ray_address!r}")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise make_missing_extra_error("--ray-address", "ray") from None
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                if ray_address != "auto":  # Ray would retry an unreachable address for many minutes
                    host, _, port = ray_address.removeprefix("ray://").rpartition(":")
                    socket.create_connection((host.strip("[]"), int(port)), RAY_CONNECT_TIMEOUT_SECONDS).close()
                stack.enter_context(ray.init(ray_address, log_to_driver=False, logging_level=logging.ERROR))
            except (OSError, OverflowError, RuntimeError) as error:
                raise DiffplanError(
                    f"cannot join a Ray cluster at {ray_address}: {' '.join(str(error).split())}"
                ) from None
        yield RayPool(ray, use_gpus=gpus > 0)


def _resolve_worker_count(requested: int | None, default: int) -> int:
    return default if requested is None else check_integer("workers", requested, minimum=1)


@contextmanager
def _translate_worker_death() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise DiffplanError("a worker process died, possibly out of memory; use fewer workers") from None


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this worker when its parent is killed, so that it releases its core and any run directory lock."""

    def wait_for_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(PARENT_POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _import_module(module_name: str) -> None:
    importlib.import_module(module_name)  # a module cannot be returned to the parent
