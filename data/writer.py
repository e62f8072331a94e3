"""Write generated transitions to a file in D4RL's HDF5 layout, or to an npz file with the same keys."""

import io
import itertools
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from ..envs.registry import TASK_REGISTRY, TransitionChunk
from ..envs.rollout import DEFAULT_TIME_LIMIT, Episode, run_episodes
from ..envs.tasks import make_env_spec
from ..utils.errors import DiffplanError
from ..utils.files import PathLike, lock_new_file, replace_atomically
from ..utils.policy import Policy
from ..utils.pools import LocalPool
from ..utils.progress import show_progress
from ..utils.provenance import Task
from ..utils.validation import check_integer
from .array_io import MAX_ROWS
from .raw_dataset import make_attributes

MAX_BATCH_SIZE = 25  # episodes that a worker runs concurrently
# Keeps the start states of generated data disjoint from those of evaluation and tuning.
SEED_STRIDE = 2**48


def derive_first_seed(seed: int) -> int:
    """Return the first episode seed for the user's `seed`."""
    return SEED_STRIDE * (check_integer("seed", seed) + 1)


def write_rollouts(
    task: Task,
    policy: Policy,
    output_path: PathLike,
    provenance: str,
    transition_count: int,
    seed: int,
    workers: int | None,
) -> None:
    """Roll out a picklable `policy` in `task` on `workers` processes, and write `transition_count` transitions."""
    chunks = _generate_rollouts(task, policy, transition_count, derive_first_seed(seed), LocalPool(workers))
    write_chunks(chunks, task, output_path, provenance, transition_count)


def write_chunks(
    chunks: Iterator[TransitionChunk], task: Task, output_path: PathLike, provenance: str, transition_count: int
) -> None:
    """Write the first `transition_count` rows of `chunks`: as npz if `output_path` ends in .npz, otherwise as HDF5."""
    check_integer("steps", transition_count, 1, MAX_ROWS)
    # The matrix products of one step are too small to parallelize, and idle BLAS threads would spin.
    with lock_new_file(output_path) as target, threadpool_limits(1, "blas"):
        arrays: TransitionChunk = {}
        with show_progress(provenance, transition_count) as advance:
            row_count = 0
            while row_count < transition_count:
                chunk = next(chunks)
                arrays = arrays or _allocate_arrays(chunk, transition_count, target)
                count = min(len(chunk["actions"]), transition_count - row_count)
                for key, values in chunk.items():
                    arrays[key][row_count : row_count + count] = values[:count]
                row_count += count
                advance(count)
        attributes: dict[str, Any] = make_attributes(task, provenance)
        try:
            with replace_atomically(target) as temporary_path, temporary_path.open("wb") as file:
                if target.suffix.lower() == ".npz":
                    np.savez(file, allow_pickle=False, **arrays, **attributes)
                else:
                    file.write(_encode_hdf5(arrays, attributes))
        except OSError as error:
            raise DiffplanError(f"cannot write {output_path}: {error.strerror}") from None


def _allocate_arrays(chunk: TransitionChunk, transition_count: int, target: Path) -> TransitionChunk:
    size = transition_count * sum(values[0].nbytes for values in chunk.values())
    # Memory holds the arrays and their encoding.
    resources = [("its disk", size, shutil.disk_usage(target.parent).free)]
    resources.append(("memory", 2 * size, psutil.virtual_memory().available))
    for resource, required, free in resources:
        if required > free:
            raise DiffplanError(
                f"{target} needs {required / 1e6:,.1f} MB, but {resource} has {free / 1e6:,.1f} MB free"
            )
    return {key: np.empty((transition_count, *values.shape[1:]), values.dtype) for key, values in chunk.items()}


def _encode_hdf5(arrays: TransitionChunk, attributes: dict[str, Any]) -> memoryview:
    """Build the file in memory, because the HDF5 library cannot recover from a full disk."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs.update(attributes)
        file.update(arrays)
    return buffer.getbuffer()


def _generate_rollouts(
    task: Task, policy: Policy, transition_count: int, first_seed: int, pool: LocalPool
) -> Iterator[TransitionChunk]:
    """Yield episodes endlessly in the order of their seeds, so that the file does not depend on the worker count."""
    batch_size = min(MAX_BATCH_SIZE, -(-transition_count // (task.time_limit or DEFAULT_TIME_LIMIT)))
    seed_batches = (range(start, start + batch_size) for start in itertools.count(first_seed, batch_size))
    run_batch = partial(run_episodes, make_env_spec(task), policy)
    # The built-in tasks stay near the origin, and their official files are float32. Others keep their precision.
    dtype = np.float32 if task.name in TASK_REGISTRY else None
    while True:
        batches = pool.map(run_batch, itertools.islice(seed_batches, pool.workers))
        for batch in sorted(batches, key=lambda batch: batch[0].seed):
            yield from (_convert_episode(episode, dtype) for episode in batch)


def _convert_episode(episode: Episode, dtype: type | None) -> TransitionChunk:
    observations = np.asarray(episode.observations, dtype)
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": episode.actions.astype(np.float32),
        "rewards": episode.rewards.astype(np.float32),
        "terminals": is_last & episode.terminated,
        "timeouts": is_last & (not episode.terminated),
    }
