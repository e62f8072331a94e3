"""Open HDF5 and npz files, and read numeric arrays from them or from dicts, within size limits."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ..utils.errors import DiffplanError

MAX_ROWS = 100_000_000
MAX_COLUMNS = 10_000
MAX_ARRAY_SIZE = 2**31
MAX_MAGNITUDE = 1e18  # the square of a larger value overflows float32
ATTRIBUTE_PREFIX = "diffplan_"  # npz has no attributes, so ours are scalar arrays with this prefix
MAX_ATTRIBUTE_BYTES = 2**20

_PICKLE = "a pickle, and loading one can run code; if you trust it, load it yourself and save its arrays"
_OTHER_FORMATS = {
    **dict.fromkeys((".pkl", ".pickle", ".p", ".pt", ".pth"), _PICKLE),
    ".npy": "a single array or a pickle; save one array for each key",
    **{
        suffix: f"a {suffix[1:]} file, which diffplan does not read; save its arrays"
        for suffix in (".csv", ".json", ".jsonl", ".parquet", ".arrow", ".tfrecord", ".mat", ".safetensors")
    },
}

type Arrays = Mapping[str, Any]


class _NpzArray:
    """An npz member whose shape is available before it is read, like that of an HDF5 dataset."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self._archive, self._member = archive, member

    @property
    def shape(self) -> tuple[int, ...]:
        with self._archive.open(self._member) as stream:
            major, _ = np.lib.format.read_magic(stream)
            read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            key = self._member.removesuffix(".npy")
            raise DiffplanError(
                f"{key!r} holds pickled objects, which are never loaded; save it as a numeric array, "
                f"or each entry of a dict as '{key}/NAME'"
            )
        return shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        with self._archive.open(self._member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)


@contextmanager
def open_array_file(path: Path) -> Iterator[tuple[Arrays, Mapping[str, Any]]]:
    """Yield the arrays and attributes of an HDF5 or npz file. Errors in the block are reported with `path`."""
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                yield file, file.attrs
        elif path.suffix.lower() in _OTHER_FORMATS:
            raise DiffplanError(f"it is {_OTHER_FORMATS[path.suffix.lower()]} with numpy.savez")
        else:
            with zipfile.ZipFile(path) as archive:
                yield _list_npz_members(archive)
    except DiffplanError as error:
        raise DiffplanError(f"{path}: {error}") from None
    except (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DiffplanError(f"{path} is truncated, corrupt, or not an HDF5 or npz file ({error})") from None


def _list_npz_members(archive: zipfile.ZipFile) -> tuple[Arrays, Mapping[str, Any]]:
    arrays, attributes = {}, {}
    for member in archive.infolist():
        key, array = member.filename.removesuffix(".npy"), _NpzArray(archive, member.filename)
        if key.startswith(ATTRIBUTE_PREFIX) and member.file_size <= MAX_ATTRIBUTE_BYTES and not array.shape:
            attributes[key] = np.asarray(array).item()
        else:
            arrays[key] = array
    return arrays, attributes


def get_declared_shape(arrays: Arrays, key: str) -> tuple[int, ...]:
    """Return the shape of `arrays[key]` without reading it, or raise `DiffplanError` if it is empty or too large."""
    array = arrays[key]
    try:
        shape = () if isinstance(array, Mapping) else tuple(np.shape(array) or ())
    except DiffplanError:
        raise
    except ValueError:
        raise DiffplanError(f"{key!r} is corrupt, or its rows differ in length") from None
    if not shape or 0 in shape:
        raise DiffplanError(f"{key!r} is empty or is not an array")
    if shape[0] > MAX_ROWS or math.prod(shape[1:]) > MAX_COLUMNS or math.prod(shape) > MAX_ARRAY_SIZE:
        limits = f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_ARRAY_SIZE:,} values"
        raise DiffplanError(f"{key!r} declares the shape {shape}; the limit is {limits}")
    return shape


def read_floats(arrays: Arrays, key: str, keep_precision: bool = False, allow_nan: bool = False) -> NDArray[Any]:
    """Return `arrays[key]` as finite float32 values, or as float64 if `keep_precision` and float32 would round."""
    get_declared_shape(arrays, key)
    try:
        stored = np.asarray(arrays[key])
        dtype = np.float64 if keep_precision and not np.can_cast(stored.dtype, np.float32) else np.float32
        with np.errstate(over="ignore"):
            values: NDArray[Any] = stored.astype(dtype, order="C", casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise DiffplanError(f"{key!r} is not a complete array of numbers ({error})") from None
    if -MAX_MAGNITUDE < values.min() <= values.max() < MAX_MAGNITUDE:
        return values
    if (is_invalid := (np.abs(values) >= MAX_MAGNITUDE) | (np.isnan(values) & (not allow_nan))).any():
        index = np.unravel_index(is_invalid.argmax(), values.shape)
        value = "NaN" if np.isnan(values[index]) else f"{values[index]:g}"
        raise DiffplanError(f"{key!r} holds {value} at row {index[0]}; values must be finite, below {MAX_MAGNITUDE:g}")
    return values
