"""Read a study file, and detect the errors that would otherwise appear only after training."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..evaluate.methods import validate_overrides
from ..guidance.config import SamplerConfig
from ..train.config import TrainConfig
from ..train.overrides import validate_overrides as validate_train_overrides
from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.files import PathLike
from ..utils.toml_files import MAX_NESTING_DEPTH, read_toml
from ..utils.validation import check_boolean
from .config import SWEEPABLE_OPTIONS, TRAIN_PREFIX, StudyConfig, resolve_function_path

MAX_EVALUATION_UNITS = 100_000  # datasets × training seeds × sweep points
NON_CONFIG_TRAIN_KEYS = ("reward", "from_planner", "trust_rows")
# A planner's noise range is not known yet, so neither bound may be rejected because of the other's default.
WIDEST_NOISE_RANGE = {"sigma_min": 1e-6, "sigma_max": 1000}


def read_study(path: PathLike, objective: str | None = None, metric: str | Sequence[str] = ()) -> StudyConfig:
    """Read and validate a study file, without reading its datasets. This executes the Python files that it names.

    Args:
        path: The TOML file.
        objective: Replaces the file's `objective`. A file path in it is relative to the working directory.
        metric: Replaces the file's `metrics`, likewise.

    Raises:
        DiffplanError: If the file is invalid. The message starts with `path`.
    """
    path = Path(path).expanduser()
    values = read_toml(path)
    if objective is not None:
        values["objective"] = _resolve_argument(objective, "objective")
    if metrics := [metric] if isinstance(metric, str) else metric:
        values["metrics"] = [_resolve_argument(source, "metric") for source in metrics]
    try:
        config = StudyConfig.parse_file_values(values, path.parent)
        _validate_study(config)
    except DiffplanError as error:
        raise DiffplanError(f"{path}: {error}") from None
    return config


def parse_train_config(overrides: Mapping[str, Any]) -> TrainConfig:
    """Validate keywords of `train` without reading data, and return their config before it is fitted to any."""
    check_boolean("trust_rows", overrides.get("trust_rows", False))
    return validate_train_overrides({key: overrides[key] for key in overrides if key not in NON_CONFIG_TRAIN_KEYS})


def _resolve_argument(source: str, kind: str) -> str:
    if not isinstance(source, str):
        raise DiffplanError(f"a study takes its {kind} by name, as file.py:function or module:function")
    return resolve_function_path(source, kind, Path())


def _validate_study(config: StudyConfig) -> None:
    unit_count = len(config.data) * len(config.seeds or [0]) * (1 + sum(map(len, config.sweep.values())))
    if unit_count > MAX_EVALUATION_UNITS:
        raise DiffplanError(
            f"datasets × seeds × sweep points must be at most {MAX_EVALUATION_UNITS:,}, got {unit_count:,}"
        )
    if any(setting.count(".") >= MAX_NESTING_DEPTH for setting in config.sweep):
        raise DiffplanError(f"a key of [sweep] nests tables more than {MAX_NESTING_DEPTH} levels deep")
    display_labels = config.get_display_labels()
    _check_unique("seeds", config.seeds or [])
    _check_unique("guidance", [config.find_method(source) for source in config.guidance])
    _check_unique("labels", [display_labels.get(method, method) for method in config.list_methods()])
    for dataset in (dataset for column in config.published.values() for dataset in column.scores):
        if dataset not in config.data:
            raise make_unknown_name_error("dataset in [published]", dataset, config.data)
    if config.should_tune is False and "tuning_episodes" in config.sweep:
        raise DiffplanError("a sweep of tuning_episodes has no effect with tune = false or a fixed scale")
    if config.tune and "scale" in config.sampling:
        raise DiffplanError("tuning searches scale, so tune and sampling.scale are mutually exclusive")
    if config.train and all(config.find_trained_planners(dataset) for dataset in config.data):
        raise DiffplanError("[train] has no effect, because every entry of [data] is already trained")
    config.select_pairs()
    _validate_point(config)
    for setting, values in config.sweep.items():
        for value in values:
            _validate_point(config.apply_sweep_value(setting, value))
        _check_unique(setting, values)


def _check_unique(name: str, values: Sequence[Any]) -> None:
    seen = set()
    for value in values:
        key = value if isinstance(value, int | float) else repr(value)  # 1 and 1.0 are the same value
        if key in seen:
            raise DiffplanError(f"{name} has {value!r} twice")
        seen.add(key)


def _validate_point(config: StudyConfig) -> None:
    for dataset, entry in config.data.items():
        overrides = config.get_train_overrides(dataset)
        if "seed" in overrides:
            raise DiffplanError("set the training seeds as seeds = [...] at the top of the file, not as train.seed")
        if entry.train and config.find_trained_planners(dataset):
            raise DiffplanError(f"data.{dataset!r} is already trained, so its training settings cannot change")
        parse_train_config(overrides)
        config.build_comparison_config(dataset)
    if config.budget and {"candidates", "steps"} <= config.sampling.keys():
        raise DiffplanError("budget sets candidates or steps, so at most one of them can be specified")
    _validate_sampling(config)


def _validate_sampling(config: StudyConfig) -> None:
    rules = config.load_guided_rules()
    rule_settings = {name for rule in rules for name in rule.setting_names}
    for name in sorted(config.sampling.keys() - rule_settings - SamplerConfig.model_fields.keys()):
        train_keys = [TRAIN_PREFIX + (field.alias or key) for key, field in TrainConfig.model_fields.items()]
        known_names = [*SamplerConfig.model_fields, *rule_settings, *SWEEPABLE_OPTIONS, *train_keys]
        raise make_unknown_name_error("setting", name, known_names)
    validate_overrides(config.sampling, config.load_rules().values())
    shared = {name: value for name, value in config.sampling.items() if name not in rule_settings}
    shared_config = SamplerConfig.parse(WIDEST_NOISE_RANGE | shared)
    for rule in rules:
        rule.apply_overrides(
            shared_config, {name: config.sampling[name] for name in config.sampling.keys() & rule.setting_names}
        )
