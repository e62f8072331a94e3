"""The manifest of a report directory. Only the files that it lists are ever overwritten or deleted."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from ...utils.errors import DiffplanError
from ...utils.files import write_atomically
from ...utils.migrations.report import list_legacy_report_files
from ...utils.validation import FrozenModel

MANIFEST_FILENAME = "report-manifest.json"
TEXT_FILENAMES = ("results.json", "episodes.csv", "table.md", "table.tex", "tables.md", "tables.tex", "report.html")


class Manifest(FrozenModel):
    format: Literal[1] = 1
    files: list[Annotated[str, Field(pattern=r"^[\w-]+\.(json|csv|md|tex|html|svg|pdf)$")]]
    """Names without a directory, so that a manifest cannot refer to a file elsewhere."""


def check_report_directory(directory: Path, filenames: Iterable[str] = TEXT_FILENAMES) -> set[str]:
    """Return the listed files, or raise `DiffplanError` if writing `filenames` would overwrite another file."""
    listed = _read_manifest(directory)
    for filename in filenames:
        if filename not in listed and os.path.lexists(directory / filename):
            raise DiffplanError(
                f"the report would overwrite {directory / filename}, which diffplan did not write; "
                "move or rename that file, and repeat the command"
            )
    return listed


def replace_report_files(directory: Path, contents: Mapping[str, bytes | str]) -> None:
    """Write `contents`, keyed by filename, and delete the files of the previous report that are not among them."""
    previous = check_report_directory(directory, contents)
    _write_manifest(directory, previous | contents.keys())  # first, so that an interrupted write can be repeated
    for filename, content in contents.items():
        write_atomically(directory / filename, content)
    for filename in previous - contents.keys():
        (directory / filename).unlink(missing_ok=True)
    _write_manifest(directory, contents)


def _read_manifest(directory: Path) -> set[str]:
    path = directory / MANIFEST_FILENAME
    try:
        return set(Manifest.model_validate_json(path.read_bytes()).files)
    except FileNotFoundError:
        return list_legacy_report_files(directory)
    except ValidationError:
        raise DiffplanError(
            f"{path} is corrupt or from a newer diffplan; upgrade, or remove it together with the report's files"
        ) from None


def _write_manifest(directory: Path, filenames: Iterable[str]) -> None:
    write_atomically(directory / MANIFEST_FILENAME, Manifest(files=sorted(filenames)).model_dump_json(indent=1) + "\n")
