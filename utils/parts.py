"""Name a user-defined backbone, critic or solver in a config, so that no stored file says what to import.

A config holds a `Part`, and a file only its label, `NAME@HASH`. Only `load_part` imports code, and it is never called
on a stored value. A label resolves to a part that this process has already loaded, or else the user must pass it.
"""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from .errors import DiffplanError, make_unknown_name_error
from .source_hash import compute_code_hash
from .user_code import PickleByValue, format_exception, load_function

type PartSource = str | Callable[..., Any]  # a built-in name, a label, file.py:name, module:name, or the object

HASH_LENGTH = 16
LABEL_PATTERN = re.compile(rf"\w+@[0-9a-f]{{{HASH_LENGTH}}}")


class Part(str):
    """The label `NAME@HASH` of a class or function, which it carries along, also to worker processes.

    Whatever compares or hashes a config therefore covers the part's source.
    """

    value: Callable[..., Any]
    source: str
    """The name in error messages."""

    def get_hash_inputs(self) -> Any:
        """Return what `compute_code_hash` hashes in place of this object."""
        return self.value

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_part, (str(self), PickleByValue(self.value), self.source)


_loaded_parts: dict[str, Part] = {}


def load_part(source: Any, kind: str, directory: Path | None = None) -> Any:
    """Return the `Part` for a user's class, function, `file.py:name` or `module:name`, and any other value as it is.

    Args:
        source: A value that the user specified. Never pass one that was read from a checkpoint or a run.
        kind: The part's role, for error messages.
        directory: The base of a relative file path. By default, the working directory.
    """
    if isinstance(source, str) and (":" in source or source.endswith(".py")):
        value, name = load_function(source, kind, directory), source.rpartition(":")[2]
    elif callable(source):
        function = getattr(source, "func", getattr(source, "function", source))  # of a partial or a `Solver`
        value, name = source, re.sub(r"\W", "", getattr(function, "__name__", "")) or type(function).__name__
        source = name
    else:
        return source
    # Code without a readable source equals only itself, in this process.
    code_hash = compute_code_hash(value, allow_impure=True) or next(
        (part[-HASH_LENGTH:] for part in _loaded_parts.values() if part.value is value), uuid.uuid4().hex
    )
    return _register_part(f"{name}@{code_hash[:HASH_LENGTH]}", value, source)


def find_part(name: str, kind: str, builtins: Mapping[str, Any], keyword: str | None = None) -> Any:
    """Return the object of a built-in name or a `Part`. Otherwise raise an error that names the `keyword` to pass."""
    if isinstance(name, Part):
        return name.value
    if name in builtins:
        return builtins[name]
    if not LABEL_PATTERN.fullmatch(name):
        raise make_unknown_name_error(kind, name, builtins)
    keyword, source = keyword or kind, f"FILE.py:{get_part_name(name)}"
    raise DiffplanError(
        f"the {kind} {get_part_name(name)} is user-defined, and stored files do not say what to import; "
        f'pass --{keyword} {source}, or {keyword}="{source}" in Python'
    )


def get_part_name(label: str) -> str:
    """Return `label` without its hash."""
    return label.partition("@")[0]


@contextmanager
def translate_part_errors(kind: str, part: Part, operation: str) -> Iterator[None]:
    """Convert any exception to a `DiffplanError` that names the part, the `operation` and the user's line."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, DiffplanError) else format_exception(error)
        raise DiffplanError(f"the {kind} {part.source} failed in {operation}: {cause}") from error


def check_shape(value: Any, shape: tuple[int, ...], description: str) -> None:
    """Raise `DiffplanError` unless `value` is a floating-point tensor of `shape`, which `description` explains."""
    from torch import Tensor

    if not (isinstance(value, Tensor) and value.is_floating_point() and value.shape == shape):
        actual = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise DiffplanError(f"expected a float tensor of shape {description} = {tuple(shape)}, got {actual}")


def _register_part(label: str, value: Callable[..., Any], source: str) -> Part:
    part = _loaded_parts[label] = Part(label)
    part.value, part.source = value, source
    return part


def _unpickle_part(label: str, pickled: PickleByValue, source: str) -> Part:
    return _register_part(label, pickled.function, source)


def _resolve_label(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, Part) else _loaded_parts.get(text := handler(value), text)


PartName = Annotated[str, WrapValidator(_resolve_label)]
"""The type of a config field that holds a built-in name or a label. Validation imports nothing."""
