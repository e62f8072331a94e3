"""Run independent training stages concurrently, one thread each.

The networks are too small to gain much from intra-op parallelism, but torch releases the GIL within operations, so
whole gradient steps run well concurrently.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

type MapFunction = Callable[..., Iterator[Any]]


@contextmanager
def use_torch_threads(thread_count: int) -> Iterator[None]:
    """Set the number of torch's intra-op threads within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def open_thread_pool(worker_count: int, device: torch.device) -> Iterator[tuple[MapFunction, threading.Event]]:
    """Divide torch's threads among `worker_count` threads, and yield an ordered `map` and a cancel event.

    The event is set when the block exits. On a GPU or a single thread, the `map` is sequential.
    """
    thread_count, cancel_event = torch.get_num_threads(), threading.Event()
    if device.type != "cpu" or min(worker_count, thread_count) == 1:
        yield map, cancel_event
        return
    threads_per_worker = max(1, thread_count // worker_count)
    with (
        use_torch_threads(threads_per_worker),
        ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(threads_per_worker,)) as pool,
    ):
        try:
            yield pool.map, cancel_event
        finally:
            cancel_event.set()
