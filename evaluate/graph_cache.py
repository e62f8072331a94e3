"""Store the graphs of a built-in rule, so that a later `evaluate` of the same planner does not import torch.

An entry is a zip file of JSON and ONNX graphs. Its name is a hash of all that determines it, so it is never stale.
"""

import dataclasses
import hashlib
import io
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import platformdirs

from .. import checkpoints
from ..envs.tasks import make_env_spec
from ..planner.backend.runtime import OnnxFunction
from ..planner.compiled import CompiledPlanner, EvaluationCount, ReturnPredictor
from ..planner.policy import PlanSource, Replanning
from ..planner.trajectory_spec import TrajectorySpec
from ..utils.files import write_atomically
from ..utils.pools import Pool
from ..utils.source_hash import compute_package_hash
from ..utils.validation import FrozenModel
from .episode_summary import summarize_episodes
from .results import Evaluation
from .rollout.cache import open_episode_cache
from .rollout.cache_key import compute_digest, get_library_versions
from .rollout.runner import EpisodeRunner, EvaluationRequest
from .rollout.template import PolicyTemplate
from .rollout.worker import RolloutJob

MAX_CACHE_BYTES = 200_000_000
RECORD_FILENAME = "record.json"


@dataclass(frozen=True, eq=False)
class CachedMethod:
    """A `JobFactory` with the graphs and the result of an earlier evaluation."""

    template: PolicyTemplate
    previous: Evaluation

    @property
    def description(self) -> str:
        return f"{self.previous.guidance} on {self.previous.planner}"

    def get_hash(self, is_tuning: bool) -> None:
        return None

    def make_job(self, seeds: Sequence[int], configs: Sequence[Any], is_tuning: bool) -> RolloutJob:
        policy, task = self.template.make_policy(configs), self.previous.task
        diagnostics = self.template.make_diagnostics(policy, task.goal_radius)
        return RolloutJob(make_env_spec(task), policy, seeds, self.previous.replan_every, diagnostics=diagnostics)

    def evaluate_seeds(self, pool: Pool, seeds: range) -> Evaluation:
        """Run new episodes. No episode of `previous` is reused."""
        request = EvaluationRequest(self, self.previous.sampler_config, seeds)
        with open_episode_cache(None) as cache:
            (results,) = EpisodeRunner(pool, cache).run_requests("test episodes", [request])
        return self.previous.replace(**summarize_episodes(self.previous.task, results))


# The only classes that an entry can instantiate.
STORED_CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        CachedMethod, CompiledPlanner, Evaluation, EvaluationCount, PlanSource, PolicyTemplate, Replanning,
        ReturnPredictor, TrajectorySpec,
    )
}  # fmt: skip


def find_cache_entry(planner: Any, guidance: Any, options: Mapping[str, Any]) -> Path | None:
    """Return the path of the entry for these arguments of `evaluate`, or None if they are not plain values."""
    try:
        path = Path(planner).expanduser()
        candidates = [path, *sorted(path.glob("*.safetensors")), Path(*checkpoints.__path__, f"{planner}.safetensors")]
        file_hashes = {str(file): _hash_file(file) for file in candidates if file.is_file()}
        settings = {name: value for name, value in options.items() if name not in ("episodes", "seed")}
        code = sys.version, get_library_versions(), compute_package_hash("diffplan")
        key = compute_digest([str(planner), isinstance(planner, str), file_hashes, guidance, settings], code)
    except TypeError, ValueError, OSError:
        return None
    directory = os.environ.get("DIFFPLAN_CACHE_DIR") or platformdirs.user_cache_dir("diffplan")
    return Path(directory, "graphs", f"{key}.zip").expanduser()


def read_cache_entry(path: Path) -> CachedMethod | None:
    """Return the entry at `path`, or None if it is missing or corrupt. Zip files have checksums."""
    with suppress(Exception), ZipFile(path) as archive:
        if isinstance(method := _decode_value(json.loads(archive.read(RECORD_FILENAME)), archive), CachedMethod):
            return method
    return None


def write_cache_entry(path: Path, method: CachedMethod) -> None:
    """Store `method` if the cache is writable, and remove the oldest entries beyond `MAX_CACHE_BYTES`."""
    with ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(RECORD_FILENAME, json.dumps(_encode_value(method, archive)))
    with suppress(OSError):
        write_atomically(path, content.getvalue())
        total_bytes = 0
        for entry in sorted(path.parent.glob(f"{'[0-9a-f]' * len(path.stem)}.zip"), key=os.path.getmtime, reverse=True):
            if (total_bytes := total_bytes + entry.stat().st_size) > MAX_CACHE_BYTES:
                entry.unlink()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _encode_value(value: Any, archive: ZipFile) -> Any:
    """Return a JSON scalar, or a pair of a type name and its content. Graphs are added to `archive`."""
    if isinstance(value, OnnxFunction):
        archive.writestr(filename := f"{len(archive.namelist())}.onnx", value.model_bytes)
        return "graph", filename
    if isinstance(value, np.ndarray):
        return "array", (value.tolist(), value.dtype.name)
    if isinstance(value, FrozenModel):
        return type(value).__name__, value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) or isinstance(value, tuple):
        items = value if isinstance(value, tuple) else [getattr(value, item.name) for item in dataclasses.fields(value)]
        return type(value).__name__, [_encode_value(item, archive) for item in items]
    return value


def _decode_value(encoded: Any, archive: ZipFile) -> Any:
    match encoded:
        case ["graph", filename]:
            return OnnxFunction(archive.read(filename))
        case ["array", [values, dtype]]:
            return np.array(values, dtype)
        case [name, dict(fields)]:
            return STORED_CLASSES[name].parse(fields)
        case [name, items]:
            values = [_decode_value(item, archive) for item in items]
            return tuple(values) if name == "tuple" else STORED_CLASSES[name](*values)
    return encoded
