"""A run directory: its manifest, its config, its metrics, and the state from which training resumes."""

import json
import uuid
from pathlib import Path
from typing import Any

import safetensors
import tomli_w
from torch import nn

from ..planner.checkpoint import CHECKPOINT_FILENAME
from ..planner.tensor_files import read_tensors, write_tensors
from ..utils.errors import DiffplanError
from ..utils.files import write_atomically
from ..utils.migrations.run import RUN_FORMAT_VERSION, migrate_manifest, migrate_resume_state
from ..utils.provenance import DataSummary
from ..utils.validation import find_first_difference
from .config import TrainConfig

MANIFEST_FILENAME, CONFIG_FILENAME, METRICS_FILENAME = "run.json", "config.toml", "metrics.jsonl"
STATE_FILENAME, STATE_HEADER_KEY = "resume.safetensors", "position"

type Metrics = list[dict[str, Any]]


def read_run_signature(path: Path) -> dict[str, Any]:
    """Return the stored result of `Run.compute_signature` for the run directory `path`."""
    signature: dict[str, Any] = _read_manifest(path)["signature"]
    return signature


def read_run_format(path: Path) -> int | None:
    """Return the format version of the run directory `path`, or None if it is not one."""
    return _read_manifest(path)["format"] if (path / MANIFEST_FILENAME).exists() else None


def is_from_earlier_release(path: Path) -> bool:
    """Return whether the run in `path` was started in an earlier format, even if it has been resumed since."""
    return bool(_read_manifest(path)["initial_format"] < RUN_FORMAT_VERSION)


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads((path / MANIFEST_FILENAME).read_bytes())
        if stored["format"] <= RUN_FORMAT_VERSION:
            manifest = migrate_manifest(stored)
            config = TrainConfig.parse(manifest["signature"]["config"])
            signature = manifest["signature"] | {"config": config.model_dump(mode="json")}
            formats = {
                "format": stored["format"],
                "initial_format": int(stored.get("initial_format", stored["format"])),
            }
            return formats | {"id": manifest["id"], "signature": signature}
    except ValueError, KeyError, TypeError, AttributeError, RecursionError:
        raise DiffplanError(
            f"{path / MANIFEST_FILENAME} is corrupt or was not written by diffplan; choose another --out"
        ) from None
    raise DiffplanError(f"a newer diffplan wrote {path}; upgrade to continue it")


class RunDirectory:
    """The files of one run. The caller holds the directory's lock."""

    def __init__(self, path: Path, config: TrainConfig, data_summary: DataSummary, signature: dict[str, Any]) -> None:
        """Start a run in `path`, or check that the run stored there has `signature`."""
        self.path, self.checkpoint_path, self._state_path = path, path / CHECKPOINT_FILENAME, path / STATE_FILENAME
        self.run_id, initial_format = uuid.uuid4().hex[:16], RUN_FORMAT_VERSION
        if has_manifest := (path / MANIFEST_FILENAME).exists():
            stored = _read_manifest(path)
            self.run_id, initial_format = stored["id"], stored["initial_format"]
            if difference := find_first_difference(stored["signature"], signature):
                raise DiffplanError(
                    f"{path} holds a run with other settings ({difference}); choose another --out, or continue it "
                    f"on the same data with --config {path / CONFIG_FILENAME}"
                )
        if not self.checkpoint_path.exists():
            version = {"format": RUN_FORMAT_VERSION}
            manifest = version | {
                "initial_format": initial_format,
                "id": self.run_id,
                "signature": signature,
                "data": data_summary.model_dump(),
            }
            files = [
                (MANIFEST_FILENAME, json.dumps(manifest, indent=2)),
                (CONFIG_FILENAME, tomli_w.dumps(version | config.model_dump(exclude_none=True))),
            ]
            # A new manifest comes first, because it marks the directory as a run's. An existing one is replaced last,
            # because a config without a `format` is read in the manifest's.
            for filename, content in reversed(files) if has_manifest else files:
                write_atomically(path / filename, content)

    def save_state(self, module: nn.Module, metrics: Metrics) -> None:
        """Save the state dict of `module`, and the metrics so far."""
        # The state file holds the metrics too, so that a crash between the two writes drops or repeats no record.
        header = {"format": RUN_FORMAT_VERSION, "metrics": metrics}
        write_tensors(self._state_path, module.state_dict(), header, STATE_HEADER_KEY)
        self._write_metrics(metrics)

    def load_state(self, module: nn.Module) -> Metrics:
        """Load the last saved state into `module` and return its metrics, which are empty if nothing was saved."""
        if not self._state_path.exists():
            return []
        try:
            stored_tensors, header = read_tensors(self._state_path, STATE_HEADER_KEY)
            tensors, metrics = migrate_resume_state(stored_tensors, header, module.state_dict())
            module.load_state_dict(tensors)
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise DiffplanError(f"cannot read {self._state_path} ({cause}); remove it to restart training") from None
        self._write_metrics(metrics)
        return metrics

    def remove_state(self) -> None:
        """Remove the resume file of a finished run."""
        self._state_path.unlink(missing_ok=True)

    def _write_metrics(self, metrics: Metrics) -> None:
        write_atomically(self.path / METRICS_FILENAME, "".join(json.dumps(record) + "\n" for record in metrics))
