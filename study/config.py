"""The keys of a study file, and the rules, functions and paths that they name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr, StrictBool, field_validator

from ..evaluate.analysis import BASELINE_LABELS, Pair, find_method, select_pairs
from ..evaluate.config import POLICY_OPTIONS, ComparisonConfig
from ..evaluate.methods import ResolvedRule, resolve_rules
from ..evaluate.results import PublishedScores
from ..guidance.rule import Rule
from ..guidance.solvers import load_solver
from ..planner.checkpoint import CHECKPOINT_FILENAME, PRETRAINED_CHECKPOINTS
from ..train.overrides import load_parts
from ..utils.errors import DiffplanError
from ..utils.user_code import load_function
from ..utils.validation import FrozenModel, drop_none_values, flatten_dict, merge_dicts, unflatten_dict

TRAIN_PREFIX = "train."
UNTUNED_SUFFIX = " untuned"
SWEEPABLE_OPTIONS = (
    "replan_every",
    *POLICY_OPTIONS,
    "any_goal",
    "physics",
    "value_weight",
    "tuning_episodes",
    "budget",
)
# The options of `compare` that have another key in a study file.
FILE_KEYS = {"seed": "first_test_seed", "metric": "metrics"}


class DatasetEntry(FrozenModel):
    """One entry of `[data]`, which becomes one row of the results table."""

    sources: Annotated[list[str], Field(min_length=1)]
    """Datasets to train on together, or trained planners, one for each training seed."""
    task: str | None = None
    """As `--task`: for data that does not determine its task, and for `module:Id`, which no stored file can choose."""
    train: dict[str, Any] = Field(default_factory=dict)
    """Training settings for this entry only."""


class StudyConfig(ComparisonConfig):
    """A study file: the options of `compare`, with the datasets, training seeds and sweeps to apply them to."""

    model_config = ConfigDict(alias_generator=lambda name: FILE_KEYS.get(name, name))

    data: Annotated[dict[str, DatasetEntry], Field(min_length=1)]
    """The datasets, by label."""
    seeds: Annotated[list[Annotated[int, Field(ge=0, strict=True)]], Field(min_length=1)] | None = None
    """The training seeds. By default seed 0, or every seed in a directory of finished runs."""
    guidance: Annotated[list[str], Field(min_length=1)] = Field(default_factory=lambda: ["pdg", "dcg"])
    """The methods. The baseline `none` is always added, and `actor` for every planner that has one."""
    tune: StrictBool | Literal["both"] | None = None  # type: ignore[assignment]
    """As in `compare`. "both" tunes, and adds a column for each rule untuned."""
    train: dict[str, Any] = Field(default_factory=dict)
    """Keys of a training config, and `reward`, `from_planner` and `trust_rows`."""
    sampling: dict[str, Any] = Field(default_factory=dict)
    """Sampler settings and rule parameters that tuning holds fixed."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """The settings to vary one at a time, with their values."""
    labels: dict[str, str] = Field(default_factory=dict)
    """The display name of each method."""
    published: dict[str, PublishedScores] = Field(default_factory=dict)
    """Columns of scores that others reported."""

    _directory: Path = PrivateAttr(default_factory=Path)  # the base of relative paths

    @field_validator("data", mode="before")
    @classmethod
    def _expand_entries(cls, entries: Any) -> Any:
        """Accept a source or a list of sources in place of a table."""

        def expand(entry: Any) -> Any:
            entry = dict(entry) if isinstance(entry, Mapping | DatasetEntry) else {"sources": entry}
            return {**entry, "sources": [entry["sources"]]} if isinstance(entry.get("sources"), str) else entry

        return {label: expand(entry) for label, entry in entries.items()} if isinstance(entries, Mapping) else entries

    @field_validator("sweep", mode="before")
    @classmethod
    def _flatten_sweep(cls, sweep: Any) -> Any:
        """Accept train.horizon without quotes, which TOML reads as a nested table."""
        return dict(flatten_dict(sweep)) if isinstance(sweep, Mapping) else sweep

    @classmethod
    def parse_file_values(cls, values: Mapping[str, Any], directory: Path) -> Self:
        """Validate the `values` of a file in `directory`. Unlike `compare`, a study has no best-of-N by default."""
        return cls.parse({"best_of": 0, **values})._bind_directory(directory)

    def _bind_directory(self, directory: Path) -> Self:
        """Return a copy whose paths are relative to `directory`, with any user's solver loaded from there."""
        solver = {"solver": load_solver(self.sampling["solver"], directory)} if "solver" in self.sampling else {}
        config = self.model_copy(update={"sampling": self.sampling | solver})
        config._directory = directory
        return config

    def load_rules(self) -> dict[str, ResolvedRule]:
        """Return the methods in `guidance` by label: a `Rule`, a user's policy, or the name of a baseline."""
        return resolve_rules(self.guidance, self._directory)

    def load_guided_rules(self) -> list[Rule]:
        """Return the rules in `guidance` that have settings to tune."""
        return [rule for rule in self.load_rules().values() if isinstance(rule, Rule) and rule.setting_names]

    @property
    def should_tune(self) -> bool | None:
        """Whether to tune, or None if that depends on each planner's stored settings."""
        if "scale" in self.sampling:
            return False
        return None if self.tune is None and not (self.tuning_episodes or self.sampling) else self.tune is not False

    def list_methods(self) -> list[str]:
        """Return the labels of the methods in `guidance`, then those of the remaining baselines."""
        best_of = [self.best_of_label] if self.best_of > 1 else []
        return list(dict.fromkeys([*self.load_rules(), *BASELINE_LABELS, *best_of]))

    def find_method(self, name: str) -> str:
        """Return the label of the method that `name` refers to: a label, a function name or an entry of `guidance`."""
        labels = {source: label for source in self.guidance for label in resolve_rules([source], self._directory)}
        return find_method(name, self.list_methods(), labels, "method")

    def select_pairs(self) -> list[Pair]:
        """Return the pairs of methods to test, the primary comparison first."""
        if self.focus:
            pairs = select_pairs(self.list_methods(), self.find_method(self.focus))
        else:
            pairs = select_pairs([*self.load_rules(), *BASELINE_LABELS])
        return pairs + [(first, first + UNTUNED_SUFFIX) for first, _ in pairs[:1] if self.tune == "both"]

    def get_display_labels(self) -> dict[str, str]:
        """Return `labels` keyed by method label, with entries for the untuned columns."""
        labels = {self.find_method(name): label for name, label in self.labels.items()}
        return labels | {name + UNTUNED_SUFFIX: label + UNTUNED_SUFFIX for name, label in labels.items()}

    def build_comparison_config(self, dataset: str) -> ComparisonConfig:
        """Return the options of `compare` for the entry `dataset`, with the user's functions loaded."""
        options = {name: getattr(self, name) for name in ComparisonConfig.model_fields}
        options |= {"task": self.get_train_overrides(dataset).get("task"), "tune": self.should_tune}
        return ComparisonConfig.parse(options).load_functions(self._directory)

    def apply_sweep_value(self, setting: str, value: Any) -> Self:
        """Return the same study with `setting` at `value`, and no sweeps."""
        changes: dict[str, Any]
        if setting.startswith(TRAIN_PREFIX):
            overrides = unflatten_dict({setting.removeprefix(TRAIN_PREFIX): value})
            data = {
                label: entry.replace(train=merge_dicts(entry.train, overrides)) for label, entry in self.data.items()
            }
            changes = {"data": data}
        elif setting in SWEEPABLE_OPTIONS:
            changes = {setting: value}
        else:
            changes = {"sampling": self.sampling | {setting: value}}
        config = self.replace(**changes, sweep={}, tune=self.tune is not False)  # one tuning budget for every value
        return config._bind_directory(self._directory)

    def get_train_overrides(self, dataset: str, seed: int | None = None) -> dict[str, Any]:
        """Return the keywords of `train` for `dataset`. A `from_planner` directory of seeds resolves to `seed`'s."""
        entry = self.data[dataset]
        overrides = merge_dicts(drop_none_values(task=self.task) | self.train, entry.train)
        overrides |= drop_none_values(task=entry.task)
        for key in overrides.keys() & {"reward", "from_planner"}:
            if not isinstance(overrides[key], str):
                raise DiffplanError(f"train.{key} must be a string, got {overrides[key]!r:.40}")
        if "reward" in overrides:
            overrides["reward"] = resolve_function_path(overrides["reward"], "reward", self._directory)
        if "from_planner" in overrides:
            base = self._resolve_source(overrides["from_planner"])
            has_seeds = isinstance(base, Path) and base.is_dir() and not (base / CHECKPOINT_FILENAME).exists()
            overrides["from_planner"] = Path(base, f"seed-{seed}") if has_seeds and seed is not None else base
        return load_parts(overrides, self._directory)

    def resolve_sources(self, dataset: str) -> list[str | Path]:
        """Return the sources of `dataset`: names of datasets and pretrained planners as text, and the rest as paths."""
        return [self._resolve_source(source) for source in self.data[dataset].sources]

    def find_trained_planners(self, dataset: str) -> dict[str, str | Path]:
        """Return the planners of `dataset` by their names in the results. Empty if it lists data to train on."""
        by_source = [self._find_planners(source) for source in self.data[dataset].sources]
        if any(by_source) and not all(by_source):
            raise DiffplanError(f"data.{dataset!r} mixes datasets with trained planners; list one kind only")
        return {name: source for planners in by_source for name, source in planners.items()}

    def _find_planners(self, name: str) -> dict[str, str | Path]:
        source = self._resolve_source(name)
        if isinstance(source, str):
            return {name: source} if source in PRETRAINED_CHECKPOINTS else {}
        if not source.is_dir() or (source / CHECKPOINT_FILENAME).exists():
            return {name: source} if source.is_dir() or source.suffix == ".safetensors" else {}
        matches = (re.fullmatch(r"seed-(\d+)", path.name) for path in source.iterdir())
        seeds = self.seeds or sorted(int(match[1]) for match in matches if match)
        if not seeds:
            raise DiffplanError(f"{source} contains neither a {CHECKPOINT_FILENAME} nor runs named seed-N")
        return {f"{name.rstrip('/')}/seed-{seed}": source / f"seed-{seed}" for seed in seeds}

    def _resolve_source(self, source: str) -> str | Path:
        path = self._directory / Path(source).expanduser()
        is_name = source in PRETRAINED_CHECKPOINTS or re.search(r"-v\d+$", source)
        return source if is_name and not path.exists() else path


def resolve_function_path(source: str, kind: str, directory: Path) -> str:
    """Load the function `source` from `directory`, and return a name for it that holds in any working directory."""
    load_function(source, kind, directory)
    module, _, name = source.rpartition(":")
    return f"{directory.resolve() / Path(module).expanduser()}:{name}" if module.endswith(".py") else source
