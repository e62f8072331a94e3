"""Read TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from .errors import DiffplanError
from .files import PathLike

MAX_NESTING_DEPTH = 32


def read_toml(path: PathLike) -> dict[str, Any]:
    """Parse the UTF-8 file at `path`, raising `DiffplanError` if it is unreadable, invalid or nested too deeply."""
    try:
        document = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
        _check_depth(document, MAX_NESTING_DEPTH)
    except UnicodeDecodeError:
        raise DiffplanError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise DiffplanError(f"{path} nests tables or arrays more than {MAX_NESTING_DEPTH} levels deep") from None
    except ValueError as error:
        raise DiffplanError(f"{path} is not valid TOML: {error}") from None
    except OSError as error:
        raise DiffplanError(f"cannot read {path}: {error.strerror}") from None
    return document


def _check_depth(value: Any, remaining_depth: int) -> None:
    if isinstance(value, dict | list):
        if remaining_depth == 0:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, remaining_depth - 1)
