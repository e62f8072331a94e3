"""The schedule of a study: which runs to train and where, and which planners to evaluate at each sweep point."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..data.download import get_download_size
from ..evaluate.analysis import check_group_tasks
from ..evaluate.methods import apply_config
from ..evaluate.report.formats import format_value
from ..planner.checkpoint import CHECKPOINT_FILENAME, read_checkpoint
from ..planner.metadata import Metadata
from ..planner.model_config import ModelConfig
from ..train.builder import build_model_config, trains_actor
from ..train.config import TrainConfig
from ..train.goal_defaults import ROUTE_REPLAN_INTERVAL
from ..train.run_directory import MANIFEST_FILENAME, is_from_earlier_release, read_run_signature
from ..train.training import create_run
from ..utils.errors import DiffplanError
from ..utils.files import PathLike
from ..utils.provenance import Task
from ..utils.validation import find_first_difference, flatten_dict, merge_dicts, unflatten_dict
from .config import TRAIN_PREFIX, StudyConfig
from .loading import parse_train_config, read_study

RUNS_DIRECTORY = "runs"
MAX_DIRECTORY_NAME_LENGTH = 60
# Defaults change between releases. A dataset with runs of an earlier release keeps their settings, so that they still
# resume, and so that added seeds and sweep points stay comparable. The exceptions are the keys that the study file
# sets, and these, by which a changed study file is recognized.
UNINHERITED_TRAIN_KEYS = frozenset({"seed", "task", "physics", "steps", "time_limit"})
PRESET_KEYS = frozenset({"horizon", "denoiser.backbone"})

type Signature = dict[str, Any]


@dataclass(frozen=True)
class PendingRun:
    """A training run that has not finished."""

    sources: list[str | Path]
    directory: Path
    overrides: dict[str, Any]
    """The keywords of `train`, except for the seed."""
    config: TrainConfig


class CheckpointReference(NamedTuple):
    """A planner that a study evaluates, whether or not its training has finished."""

    name: str
    source: str | Path
    train_config: Mapping[str, Any]
    task: Task | None
    """None until the dataset has been downloaded."""
    has_actor: bool
    replan_every: int = 1
    signature: Signature | None = None
    """None for a planner that was trained elsewhere, and until the dataset has been downloaded."""
    model_config: ModelConfig | None = None
    """None until the dataset has been downloaded."""
    metadata: Metadata | None = None
    """Only for a planner that was trained elsewhere."""


class _ResolvedRun(NamedTuple):
    config: TrainConfig
    task: Task
    signature: Signature
    model_config: ModelConfig


@dataclass(frozen=True)
class SweepPointSpec:
    """The main comparison, for which `setting` is None, or one value of one sweep."""

    setting: str | None
    value: Any
    config: StudyConfig
    """The study with `setting` at `value`."""
    planners: dict[str, list[CheckpointReference]]
    """By dataset label, one planner for each training seed."""


@dataclass(frozen=True)
class StudySchedule:
    """The work that a study file requests."""

    config: StudyConfig
    points: list[SweepPointSpec]
    """The main comparison, then the points of each sweep."""
    runs: list[PendingRun]
    downloads: dict[str, int]
    """The size in bytes of each dataset to download."""
    inherited_settings: dict[str, dict[str, Any]]
    """By dataset label, the training keys that keep the value of stored runs in place of the current default."""


def plan_study(
    path: PathLike, out: PathLike, *, objective: str | None = None, metric: str | Sequence[str] = ()
) -> StudySchedule:
    """Validate a study and return its schedule. Read local datasets one at a time; write and download nothing.

    Args:
        path: The study file.
        out: The output directory, whose finished runs are not scheduled again.
        objective: Replaces the file's `objective`.
        metric: Replaces the file's `metrics`.
    """
    return _Scheduler(read_study(path, objective, metric), Path(out).expanduser()).build_schedule()


class _Scheduler:
    """Assigns each run a directory. Runs with the same signature are one run, wherever it was first trained."""

    def __init__(self, config: StudyConfig, output_directory: Path) -> None:
        self._config, self._output_directory = config, output_directory
        manifests = sorted((output_directory / RUNS_DIRECTORY).rglob(MANIFEST_FILENAME))
        self._stored_signatures = {manifest.parent: read_run_signature(manifest.parent) for manifest in manifests}
        self._signatures = dict(self._stored_signatures)
        self._directories = {_to_key(signature): directory for directory, signature in self._signatures.items()}
        self._pending_runs: dict[Path, PendingRun] = {}
        self._resolved_runs: dict[str, _ResolvedRun] = {}
        self._downloads = {
            source: size
            for dataset in config.data
            for source in config.resolve_sources(dataset)
            if isinstance(source, str) and (size := get_download_size(source))
        }
        self._trained_planners = {dataset: _read_trained_planners(config, dataset) for dataset in config.data}
        self._inherited_settings = {dataset: self._find_inherited_settings(dataset) for dataset in config.data}

    def build_schedule(self) -> StudySchedule:
        config = self._config
        points = [self._build_point(None, None, config)]
        for setting, values in config.sweep.items():
            sweep = [self._build_point(setting, value, config.apply_sweep_value(setting, value)) for value in values]
            if setting.startswith(TRAIN_PREFIX) and not self._downloads:
                _check_sweep_changes_training(sweep)
            points += sweep
        inherited = {dataset: settings for dataset, settings in self._inherited_settings.items() if settings}
        return StudySchedule(config, points, list(self._pending_runs.values()), self._downloads, inherited)

    def _build_point(self, setting: str | None, value: Any, config: StudyConfig) -> SweepPointSpec:
        planners: dict[str, list[CheckpointReference]] = {}
        datasets_by_planner: dict[str, str] = {}
        for dataset in config.data:
            parent = self._get_dataset_directory(dataset)
            if setting is not None and setting.startswith(TRAIN_PREFIX):
                parent /= _to_directory_name(f"{setting.removeprefix(TRAIN_PREFIX)}-{format_value(value)}")
            planners[dataset] = self._trained_planners[dataset] or [
                self._schedule_run(config, dataset, parent / f"seed-{seed}", seed) for seed in config.seeds or [0]
            ]
            _check_planners(config, dataset, planners[dataset])
            for planner in planners[dataset]:
                if (other := datasets_by_planner.setdefault(planner.name, dataset)) != dataset:
                    raise DiffplanError(f"data.{other!r} and data.{dataset!r} have the same planners")
        return SweepPointSpec(setting, value, config, planners)

    def _get_dataset_directory(self, dataset: str) -> Path:
        return self._output_directory / RUNS_DIRECTORY / _to_directory_name(dataset)

    def _find_inherited_settings(self, dataset: str) -> dict[str, Any]:
        parent = self._get_dataset_directory(dataset)
        paths = [path for path in self._stored_signatures if path.parent == parent and is_from_earlier_release(path)]
        if not paths or self._trained_planners[dataset] or self._needs_download(dataset):
            return {}
        stored = self._stored_signatures[paths[0]]
        overrides = self._config.get_train_overrides(dataset, (self._config.seeds or [0])[0])
        requested = self._resolve_run(self._config.resolve_sources(dataset), overrides).signature
        stored_values, requested_values = (dict(flatten_dict(signature["config"])) for signature in (stored, requested))
        fixed_keys = {
            *dict(flatten_dict(overrides)),
            *UNINHERITED_TRAIN_KEYS,
            *(PRESET_KEYS if "recipe" in overrides else ()),
        }
        return {
            key: value
            for key, value in stored_values.items()
            if key not in fixed_keys and value != requested_values.get(key)
        }

    def _needs_download(self, dataset: str) -> bool:
        return any(source in self._downloads for source in self._config.resolve_sources(dataset))

    def _schedule_run(
        self, config: StudyConfig, dataset: str, default_directory: Path, seed: int
    ) -> CheckpointReference:
        sources, inherited = config.resolve_sources(dataset), unflatten_dict(self._inherited_settings[dataset])
        overrides = merge_dicts(inherited, config.get_train_overrides(dataset, seed))
        if self._needs_download(dataset):  # the schedule is built again after the download
            train_config = parse_train_config(overrides).replace(seed=seed)
            task, signature, model_config = None, None, None
            directory = self._directories.setdefault(_to_key([sources, overrides, seed]), default_directory)
        else:
            train_config, task, signature, model_config = self._resolve_run(sources, overrides)
            train_config = train_config.replace(seed=seed)
            signature = signature | {"config": train_config.model_dump(mode="json")}
            directory = self._assign_directory(signature, default_directory)
        if not (directory / CHECKPOINT_FILENAME).exists():
            self._pending_runs.setdefault(directory, PendingRun(sources, directory, overrides, train_config))
        name = directory.relative_to(self._output_directory).as_posix()
        values = train_config.model_dump(mode="json")
        replan_every = ROUTE_REPLAN_INTERVAL if train_config.goals.stitch else 1
        return CheckpointReference(
            name, directory, values, task, trains_actor(train_config), replan_every, signature, model_config
        )

    def _resolve_run(self, sources: list[str | Path], overrides: dict[str, Any]) -> _ResolvedRun:
        """Describe a run, without keeping its dataset in memory."""
        key = _to_key([sources, overrides])
        if key not in self._resolved_runs:
            run = create_run(sources, self._output_directory, **overrides)
            model_config = build_model_config(run.dataset, run.config)
            self._resolved_runs[key] = _ResolvedRun(run.config, run.dataset.task, run.compute_signature(), model_config)
        return self._resolved_runs[key]

    def _assign_directory(self, signature: Signature, default_directory: Path) -> Path:
        directory = self._directories.setdefault(_to_key(signature), default_directory)
        if difference := find_first_difference(self._signatures.setdefault(directory, signature), signature):
            raise DiffplanError(
                f"{directory} is taken by a run with other data or settings ({difference}); "
                "change the dataset's label, or choose another --out"
            )
        return directory


def _read_trained_planners(config: StudyConfig, dataset: str) -> list[CheckpointReference]:
    planners: dict[str, CheckpointReference] = {}
    for name, source in config.find_trained_planners(dataset).items():
        checkpoint = read_checkpoint(source, config.build_comparison_config(dataset).backbone)
        metadata = checkpoint.metadata
        if checkpoint.weights_hash in planners:
            raise DiffplanError(f"{name} has the same weights as another planner in data.{dataset!r}")
        if config.tune == "both" and any(preset.tuning for preset in metadata.presets.values()):
            raise DiffplanError(f'{name} is stored with tuned settings, so tune = "both" cannot evaluate it untuned')
        planners[checkpoint.weights_hash] = CheckpointReference(
            name,
            source,
            metadata.train_config,
            metadata.task,
            checkpoint.model.has_actor,
            metadata.replan_every,
            model_config=checkpoint.model.config,
            metadata=metadata,
        )
    return list(planners.values())


def _check_sweep_changes_training(points: Sequence[SweepPointSpec]) -> None:
    """Reject two values that train the same planners, because another setting overrides them or a cap is too high."""
    points_by_key: dict[str, SweepPointSpec] = {}
    for point in points:
        signatures = [planner.signature or {} for planners in point.planners.values() for planner in planners]
        key = _to_key([merge_dicts(signature, {"config": {"steps": None}}) for signature in signatures])
        if (other := points_by_key.setdefault(key, point)) is not point:
            raise DiffplanError(
                f"the sweep of {point.setting} has no effect between {other.value!r} and {point.value!r}: "
                "both give the same training runs"
            )


def _check_planners(config: StudyConfig, dataset: str, planners: Sequence[CheckpointReference]) -> None:
    """Reject options that the task or the training config rules out, before any training."""
    comparison_config, interval = config.build_comparison_config(dataset), config.replan_every
    if tasks := [apply_config(planner.task, comparison_config) for planner in planners if planner.task]:
        check_group_tasks(dataset, tasks)
    builtin_rules = [rule for rule in config.load_guided_rules() if rule.is_builtin]
    needs_actor = "actor" in (*config.guidance, config.focus) or config.sampling.get("proposal")
    for planner in planners:
        train_config = planner.train_config
        horizon, has_waypoints = train_config["horizon"], train_config["stride"] > 1 or train_config["inverse_dynamics"]
        if interval is not None and not has_waypoints and (interval == "never" or interval > horizon):
            raise DiffplanError(
                f"replan_every is {interval}, but the plans of data.{dataset!r} have only {horizon} steps"
            )
        step_count = config.sampling.get("steps")
        if step_count is None and planner.signature:  # the presets of a planner from elsewhere may have other steps
            step_count = train_config["planning"]["steps"]
        if step_count and (config.warm_start_steps or 0) > step_count:
            raise DiffplanError(
                f"warm_start_steps is {config.warm_start_steps}, but the sampler has {step_count} steps"
            )
        if needs_actor and not planner.has_actor:
            raise DiffplanError(f"the planners of data.{dataset!r} have no actor; remove the method actor and proposal")
        candidate_count = config.sampling.get("candidates", train_config["planning"]["candidates"])
        for rule in builtin_rules:
            if train_config["prior_only"] and not (config.objective and rule.follows_gradient):
                raise DiffplanError(f"data.{dataset!r} is prior_only, so {rule.label} has no value to guide it")
            if config.objective and not rule.follows_gradient and candidate_count == 1:
                raise DiffplanError(f"guidance {rule.label} ignores an objective; remove it, or use several candidates")


def _to_key(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _to_directory_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text.lower())[:MAX_DIRECTORY_NAME_LENGTH].strip("-.") or "row"
