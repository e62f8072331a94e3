"""Atomic writes, and locks that allow one writer for each file or directory."""

import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import DiffplanError

PathLike = str | os.PathLike[str]
LOCK_FILENAME = ".lock"
PARTIAL_SUFFIX = ".partial"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write `content` so that `path` holds either its previous content or all of the new one."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def check_writable(path: PathLike) -> Path:
    """Return the expanded `path`, or raise `DiffplanError` if no file can be written there. Creates nothing."""
    target = Path(path).expanduser()
    try:
        if target.is_dir():
            raise DiffplanError(f"cannot write {path}: it is a directory")
        directory = next(parent for parent in target.absolute().parents if parent.exists())
        tempfile.NamedTemporaryFile(dir=directory, prefix=f".{target.name}.", suffix=PARTIAL_SUFFIX).close()
    except OSError as error:
        raise DiffplanError(f"cannot write {path}: {error.strerror}") from None
    return target


def check_new_file(path: PathLike) -> Path:
    """Like `check_writable`, but also reject an existing file, and create the parent directory."""
    target = check_writable(path)
    if target.exists():
        raise DiffplanError(f"{path} already exists; remove it or choose another name")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextmanager
def lock_new_file(path: PathLike) -> Iterator[Path]:
    """Reserve the name of a new file against other processes, and remove partial files of killed writers."""
    target = check_new_file(path)
    lock_path = target.with_name(f".{target.name}{LOCK_FILENAME}")
    with _acquire_lock(lock_path, target):
        try:
            remove_partial_files(target.parent, glob.escape(target.name))
            yield check_new_file(path)  # the previous lock holder may have just created the file
        finally:
            with suppress(OSError):  # Windows cannot remove an open file; filelock removes it there on release
                lock_path.unlink()


def remove_partial_files(directory: Path, pattern: str = "*") -> None:
    """Remove the temporary files of killed writers. The caller must hold the lock of every name in `pattern`."""
    for partial_path in directory.glob(f".{pattern}.[0-9]*{PARTIAL_SUFFIX}"):
        partial_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path, manifest_filename: str) -> Iterator[None]:
    """Lock `directory`, which must be empty or contain `manifest_filename` from an earlier diffplan command."""
    directory.mkdir(parents=True, exist_ok=True)
    has_manifest = (directory / manifest_filename).exists()
    if not has_manifest and any(not entry.name.startswith(".") for entry in directory.iterdir()):
        raise DiffplanError(f"{directory} contains other files; choose an empty or new directory")
    with _acquire_lock(directory / LOCK_FILENAME, directory):
        remove_partial_files(directory)
        yield


def _acquire_lock(lock_path: Path, target: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise DiffplanError(f"another process is writing to {target}") from None
