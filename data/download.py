"""Find a catalog dataset in the local caches, or download it with retries, resumption and mirrors."""

import os
import time
from pathlib import Path

import platformdirs
from filelock import FileLock

from ..utils.errors import DiffplanError
from ..utils.progress import logger
from .array_io import open_array_file
from .catalog import CATALOG, CatalogEntry, compute_file_checksum
from .http_transfer import PartialFile, TransferError
from .layouts import resolve_keys
from .source_names import make_unknown_dataset_error

# The pause before each round. A round tries every URL that has not failed permanently.
RETRY_DELAYS_SECONDS = (0.0, 1.0, 4.0)
MAX_SIZE_FACTOR = 10  # for a file without a checksum, relative to its estimated size


def fetch_dataset(name: str) -> Path:
    """Return the path of a verified copy of the catalog dataset `name`, downloading it if no cache has one."""
    if name not in CATALOG:
        raise make_unknown_dataset_error(name)
    entry = CATALOG[name]
    target, benchmark_copy = _get_cache_paths(entry)
    for path in (target, benchmark_copy):
        if _is_valid_copy(path, entry):
            return path

    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if _is_valid_copy(target, entry):  # the previous lock holder downloaded it
            return target
        if target.exists():
            logger.info(f"{target} is truncated or corrupt; downloading it again")
        _download_file(name, entry, target)
    return target


def get_download_size(source: str) -> int:
    """Return the number of bytes that loading `source` would download, judged by file sizes alone."""
    if (entry := CATALOG.get(source)) is None:
        return 0
    cached_sizes = [path.stat().st_size for path in _get_cache_paths(entry) if path.is_file()]
    is_cached = entry.size in cached_sizes if entry.sha256 else bool(cached_sizes)
    return 0 if is_cached else entry.size


def _get_cache_paths(entry: CatalogEntry) -> tuple[Path, Path]:
    """Return the file's path in our cache, and in the cache of the `d4rl` or `ogbench` package."""
    directory = os.environ.get("DIFFPLAN_DATA_DIR") or platformdirs.user_cache_dir("diffplan")
    d4rl_directory = os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets"
    benchmark_directory = d4rl_directory if entry.benchmark == "D4RL" else "~/.ogbench/data"
    return Path(directory, entry.filename).expanduser(), Path(benchmark_directory, entry.filename).expanduser()


def _is_valid_copy(path: Path, entry: CatalogEntry) -> bool:
    if not path.is_file():
        return False
    if entry.sha256:
        return path.stat().st_size == entry.size and compute_file_checksum(path) == entry.sha256
    try:  # both formats record their own length, so a truncated file does not open
        with open_array_file(path) as (arrays, _):
            resolve_keys(arrays)
    except DiffplanError:
        return False
    return True


def _download_file(name: str, entry: CatalogEntry, target: Path) -> None:
    partial_file = PartialFile(target, entry.sha256, entry.size * (1 if entry.sha256 else MAX_SIZE_FACTOR))
    base_urls = os.environ.get("DIFFPLAN_DATA_URL", "").split() or entry.base_urls
    failures: dict[str, TransferError] = {}
    for delay in RETRY_DELAYS_SECONDS:
        candidates = [url for url in base_urls if url not in failures or failures[url].is_transient]
        time.sleep(delay if candidates else 0)
        for base_url in candidates:
            try:
                is_resumed = partial_file.download_remainder(f"{base_url.rstrip('/')}/{entry.filename}", name)
                if _is_valid_copy(partial_file.path, entry):
                    partial_file.commit()
                    return
                partial_file.discard()
                cause = "does not match the SHA-256 checksum" if entry.sha256 else "is not a dataset"
                # After a resumption, the corrupt bytes may have come from another host.
                raise TransferError(f"the file that it sent {cause}", is_transient=is_resumed)
            except TransferError as error:
                failures[base_url] = error
    causes = "; ".join(f"{url.rpartition('@')[2]}: {error}" for url, error in failures.items())  # without passwords
    resumption = "Repeat the command to resume, put" if partial_file.size else "Put"
    raise DiffplanError(
        f"cannot download {name} ({causes}). {resumption} the file at {target} or set DIFFPLAN_DATA_URL"
    )
