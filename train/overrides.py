"""Resolve a `TrainConfig` from its sources: keywords override a config file, a preset, and then the defaults."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..guidance.parameterization import find_parameterization
from ..guidance.solvers import find_solver, load_solver
from ..planner.backbones import find_backbone
from ..planner.checkpoint import Checkpoint
from ..planner.value_networks import find_value_network
from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.files import PathLike
from ..utils.migrations.run import RUN_FORMAT_VERSION, migrate_train_config
from ..utils.parts import load_part
from ..utils.progress import logger
from ..utils.toml_files import read_toml
from ..utils.validation import drop_none_values, merge_dicts
from .config import STAGE_NAMES, TrainConfig
from .critics import find_critic
from .defaults import TRAIN_PRESETS, compute_defaults
from .goal_defaults import build_route_defaults, should_stitch
from .run_directory import CONFIG_FILENAME, MANIFEST_FILENAME, read_run_format

# The keys that determine the networks which `--from` freezes.
FROZEN_KEYS = (
    "horizon",
    "stride",
    "inverse_dynamics",
    "context",
    "octaves",
    "noise_range",
    "goals",
    "denoiser",
    "inverse",
    "moments",
    "response",
)
REFIT_STEP_FRACTION = 0.5  # of the default gradient steps of the stages that `--from` trains


def load_overrides(
    config_path: PathLike | None, keywords: Mapping[str, Any], frozen_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Merge `keywords` into the config file at `config_path`, and validate the result without reading a dataset.

    A `steps` keyword also caps the stages' `steps` in the file, except under `frozen_keys`, and logs each change.
    """
    file_values = read_config_file(config_path) if config_path else {}
    keywords = load_parts(keywords)
    overrides = merge_dicts(file_values, keywords)
    config = validate_overrides(overrides)
    if overrides.get("steps") != file_values.get("steps"):
        for name in _find_stages_above_cap(config, keywords, frozen_keys):
            cap, stage_steps = config.max_gradient_steps, getattr(config, name).gradient_steps
            logger.info(f"steps={cap} overrides {name}.steps = {stage_steps} in {config_path}")
            overrides = merge_dicts(overrides, {name: {"steps": cap}})
    return overrides


def load_parts(overrides: Mapping[str, Any], directory: Path | None = None) -> dict[str, Any]:
    """Load the user-defined backbone, critics and solver of `overrides`, with file paths relative to `directory`.

    The keys `backbone` and `solver` are short for `denoiser.backbone` and `planning.solver`.
    """
    values = dict(overrides)
    for table, key in (("denoiser", "backbone"), ("planning", "solver")):
        if isinstance(values.get(table, {}), Mapping) and (key in values or key in values.get(table, {})):
            source = values.pop(key) if key in values else values[table][key]
            part = load_solver(source, directory) if key == "solver" else load_part(source, key, directory)
            values = merge_dicts(values, {table: {key: part}})
    if isinstance(critics := values.get("critics"), str) or callable(critics):
        values["critics"] = [critics]
    if isinstance(values.get("critics"), list | tuple):
        values["critics"] = [load_part(source, "critic", directory) for source in values["critics"]]
    return values


def read_config_file(path: PathLike) -> dict[str, Any]:
    """Read a TOML config, and load the parts that it names unless it is a run directory's own config.

    One that a run wrote is migrated from its `format`, or else that of its run directory.
    """
    values, file = read_toml(path), Path(path).expanduser()
    is_in_run = file.name == CONFIG_FILENAME and (file.parent / MANIFEST_FILENAME).exists()
    version = values.pop("format", None)
    if version is None and is_in_run:
        version = read_run_format(file.parent)
    if version is not None:
        if type(version) is not int or not 1 <= version <= RUN_FORMAT_VERSION:
            raise DiffplanError(
                f"{path} has format = {version!r:.40}, but this diffplan reads 1 to {RUN_FORMAT_VERSION}"
            )
        values = drop_none_values(**migrate_train_config(values, version))  # None marks a key that is not set
    return values if is_in_run else load_parts(values, file.parent)


def validate_overrides(overrides: Mapping[str, Any]) -> TrainConfig:
    """Return the config that `overrides` give without data-dependent defaults, or raise `DiffplanError`."""
    defaults = build_route_defaults() if should_stitch(0, overrides) else TrainConfig().model_dump()
    return _apply_overrides(defaults, overrides)


def resolve_config(dataset: Dataset, overrides: Mapping[str, Any], base: Checkpoint | None = None) -> TrainConfig:
    """Apply `overrides` to the defaults for `dataset`. `base` is a planner whose denoiser is frozen."""
    task = dataset.task
    is_stitched = base.model.spec.is_route if base else should_stitch(len(task.goal_indices), overrides)
    defaults = build_route_defaults(dataset.observations.shape[1]) if is_stitched else compute_defaults(dataset)
    overrides = {**overrides, "task": task.name, "physics": task.physics}
    if base is None:
        return _apply_overrides(defaults, overrides)
    for name in STAGE_NAMES:
        defaults[name]["steps"] = round(REFIT_STEP_FRACTION * defaults[name]["steps"])
    stored_values = TrainConfig.parse(base.metadata.train_config).model_dump(mode="json")
    frozen_values = {key: stored_values[key] for key in FROZEN_KEYS}
    config = _apply_overrides(merge_dicts(defaults, frozen_values), overrides, FROZEN_KEYS)
    for key, frozen_value in frozen_values.items():
        if config.model_dump(mode="json")[key] != frozen_value:
            raise DiffplanError(f"{key} cannot be changed, because --from freezes the denoiser of {base.name}")
    return config


def _apply_overrides(
    defaults: Mapping[str, Any], overrides: Mapping[str, Any], frozen_keys: Collection[str] = ()
) -> TrainConfig:
    overrides = dict(overrides)
    preset_name = overrides.pop("recipe", "default")
    if not isinstance(preset_name, str) or preset_name not in TRAIN_PRESETS:
        raise make_unknown_name_error("recipe", str(preset_name), TRAIN_PRESETS)
    if _has_nested_key(overrides, "planning", "scale"):
        overrides.setdefault("guidance_shift", 0.0)  # calibration must not replace an explicit scale
    config = TrainConfig.parse(merge_dicts(merge_dicts(defaults, TRAIN_PRESETS[preset_name]), overrides))
    find_parameterization(config.denoiser.parameterization)
    find_solver(config.sampler_config.solver)
    if not config.goals.stitch:
        find_backbone(config.denoiser.backbone)
        find_value_network(config.value.network)
    for name in config.critic_names:
        for required_name in set(find_critic(name).required_critics).difference(config.critics):
            raise DiffplanError(f"the critic {name!r} requires {required_name!r}, got critics = {list(config.critics)}")
    capped_stages = {
        name: getattr(config, name).replace(gradient_steps=config.max_gradient_steps)
        for name in _find_stages_above_cap(config, overrides, frozen_keys)
    }
    return config.replace(**capped_stages)


def _find_stages_above_cap(
    config: TrainConfig, overrides: Mapping[str, Any], frozen_keys: Collection[str]
) -> list[str]:
    """Return the stages that exceed `max_gradient_steps`, unless they are frozen or `overrides` set their steps."""
    return [
        name
        for name in STAGE_NAMES
        if config.max_gradient_steps is not None
        and getattr(config, name).gradient_steps > config.max_gradient_steps
        and name not in frozen_keys
        and not _has_nested_key(overrides, name, "steps")
    ]


def _has_nested_key(values: Mapping[str, Any], table: str, key: str) -> bool:
    return isinstance(values.get(table), Mapping) and key in values[table]
