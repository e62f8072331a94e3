"""The options of an evaluation. The CLI, the Python API and study files all take their fields from these classes."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, StrictBool, field_validator, model_validator

from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.parts import load_part
from ..utils.provenance import Physics
from ..utils.user_code import load_function
from ..utils.validation import FrozenModel

UserFunction = str | Callable[..., Any]  # a function, or its name as file.py:function or module:function

MAX_EPISODES = 100_000
MAX_SEED = 2**32
MAX_BEST_OF = 4096  # the sampler's limit on `candidates`
DEFAULT_MARGIN = 1.0
DEFAULT_TUNING_EPISODES = 8
MAX_TUNING_EPISODES = 1000
TUNING_BUDGET_MULTIPLIER = 24
BASELINE_POLICY_NAMES = ("actor",)  # the keys of `BASELINES`, which imports torch
POLICY_OPTIONS = ("warm_start_steps", "replan_threshold")

_LIMIT_PATTERN = re.compile(r"\s*(.+?)\s*([<>])=?\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*")


def compute_tuning_budget(tuning_episodes: int | None) -> int:
    """Return the number of episodes that tuning runs for each rule."""
    return TUNING_BUDGET_MULTIPLIER * (tuning_episodes or DEFAULT_TUNING_EPISODES)


@dataclass(frozen=True)
class MetricLimit:
    """A bound on the mean of a metric, which takes priority over the score in tuning."""

    metric: str
    relation: str  # "<=" or ">="
    bound: float

    @classmethod
    def parse(cls, text: str, metric_names: Iterable[str]) -> Self:
        """Parse `NAME<=BOUND` or `NAME>=BOUND`, where NAME must be one of `metric_names`."""
        match = _LIMIT_PATTERN.fullmatch(text)
        if not match:
            raise DiffplanError(f"limit must have the form METRIC<=NUMBER or METRIC>=NUMBER, got {text!r}")
        if not (names := list(metric_names)):
            raise DiffplanError(f"limit {text!r} needs its metric, but no metric was specified")
        if match[1] not in names:
            raise make_unknown_name_error("metric", match[1], names)
        return cls(match[1], f"{match[2]}=", float(match[3]))

    def compute_violation(self, value: float) -> float:
        """Return the distance by which `value` exceeds the bound. It is negative within the bound."""
        return value - self.bound if self.relation == "<=" else self.bound - value

    def __str__(self) -> str:
        return f"{self.metric} {self.relation} {self.bound:g}"


@dataclass(frozen=True)
class _NamedMetric:
    """A metric that was passed in a mapping from names to functions."""

    name: str
    function: UserFunction

    def __call__(self, episode: Any) -> Any:
        return _load_user_function(self.function, "metric")(episode)


class ObjectiveConfig(FrozenModel):
    """What plans should optimize and satisfy, in addition to or in place of the learned value."""

    objective: UserFunction | None = None
    """FILE.py:NAME of a function of a plan to maximize."""
    value_weight: Annotated[float, Field(ge=0, strict=True)] = 0.0
    """The weight of the learned value relative to the objective."""
    constraint: UserFunction | None = None
    """FILE.py:NAME of a projection to apply at each denoising step."""
    backbone: tuple[UserFunction, ...] = ()
    """FILE.py:CLASS of the custom backbones that the planners were trained with."""

    @classmethod
    def split_keywords(cls, keywords: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Return the config made of the `keywords` that are its fields, and the remaining keywords."""
        config = cls.parse({name: value for name, value in keywords.items() if name in cls.model_fields})
        return config, {name: value for name, value in keywords.items() if name not in cls.model_fields}

    @field_validator("*", mode="before")
    @classmethod
    def _convert_numpy_scalar(cls, value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else value

    @field_validator("objective", "constraint", mode="before")
    @classmethod
    def _check_function(cls, value: Any) -> Any:
        if not (value is None or isinstance(value, str) or callable(value)):
            raise ValueError("must be a function, or its name as file.py:function")
        return value

    @field_validator("backbone", mode="before")
    @classmethod
    def _collect_backbones(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) or callable(value) else value

    @model_validator(mode="after")
    def _check_value_weight(self) -> Self:
        if self.value_weight and self.objective is None:
            raise ValueError(f"value_weight={self.value_weight} has no effect without an objective")
        return self

    def load_functions(self, directory: Path | None = None) -> Self:
        """Return a copy in which each function name is replaced by the function. Files are relative to `directory`."""
        sources = {"objective": self.objective, "constraint": self.constraint}
        functions = {
            kind: _load_user_function(source, kind, directory) for kind, source in sources.items() if source is not None
        }
        backbones = tuple(load_part(source, "backbone", directory) for source in self.backbone)
        return self.model_copy(update={**functions, "backbone": backbones})

    def get_planner_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that `Planner` takes from this config."""
        return {name: getattr(self, name) for name in ("objective", "value_weight", "constraint")}

    def describe_objective(self) -> dict[str, str]:
        """Return the options that change what is optimized, as text for reports."""
        return {
            name: _get_function_name(value) if callable(value) or isinstance(value, str) else str(value)
            for name, value in self.get_planner_arguments().items()
            if value
        }

    def get_metrics(self) -> dict[str, Callable[..., Any]]:
        """Return the user-defined metrics by name."""
        return {}

    def parse_limit(self) -> MetricLimit | None:
        """Return the limit that tuning must satisfy, if there is one."""
        return None


class RolloutConfig(ObjectiveConfig):
    """The options that determine an episode, apart from the sampler config."""

    physics: Physics | None = None
    """The simulator model. By default, the one that generated the dataset."""
    replan_every: int | Literal["never"] | None = None
    """Environment steps between planning calls, or never. By default, the checkpoint's interval."""
    warm_start_steps: Annotated[int, Field(ge=1, strict=True)] | None = None
    """Replan from the previous plan, shifted and noised, with only this many denoising steps."""
    replan_threshold: Annotated[float, Field(gt=0, strict=True)] | None = None
    """Also replan when the observation's RMS distance from the plan exceeds this many standard deviations."""
    device: str | None = None
    """Where the planner runs: cpu, cuda, cuda:N, mps or auto. By default, cpu."""
    any_goal: StrictBool = False
    """In a maze, sample a goal for each episode."""
    task: str | None = None
    """MODULE:ID, if the planner's environment is registered by a module that you trust."""
    seed: Annotated[int, Field(ge=0, le=MAX_SEED, strict=True)] = 0
    """The seed of the first episode. Later episodes count up from it."""

    @field_validator("replan_every", mode="before")
    @classmethod
    def _check_replan_every(cls, value: Any) -> Any:
        is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if not (value >= 1 if is_integer else value in (None, "never")):
            raise ValueError("must be an integer of at least 1, or never")
        return value

    def get_policy_arguments(self) -> dict[str, Any]:
        """Return the options of `Planner.make_policy` that are set, other than `replan_every`."""
        return self.model_dump(include=set(POLICY_OPTIONS), exclude_none=True)


class EvaluationConfig(RolloutConfig):
    """The options of `evaluate`."""

    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES, strict=True)] = 50
    """Test episodes for each method."""
    metric: tuple[UserFunction, ...] = ()
    """FILE.py:NAME of functions that map an executed episode to a number."""

    @field_validator("metric", mode="before")
    @classmethod
    def _collect_metrics(cls, value: Any) -> tuple[UserFunction, ...]:
        if isinstance(value, Mapping):
            functions, metrics = [*value.values()], [_NamedMetric(str(name), value[name]) for name in value]
        else:
            functions = metrics = [*value] if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if not all(isinstance(function, str) or callable(function) for function in functions):
            raise ValueError("must be a function, or its name as file.py:function")
        if len({_get_function_name(metric) for metric in metrics}) < len(metrics):
            raise ValueError("two metrics have the same name; in Python, pass a dict from names to functions")
        return tuple(metrics)

    @property
    def test_seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)

    def load_functions(self, directory: Path | None = None) -> Self:
        metrics = tuple(_NamedMetric(name, function) for name, function in self.get_metrics(directory).items())
        return super().load_functions(directory).model_copy(update={"metric": metrics})

    def get_metrics(self, directory: Path | None = None) -> dict[str, Callable[..., Any]]:
        return {
            _get_function_name(metric): _load_user_function(
                metric.function if isinstance(metric, _NamedMetric) else metric, "metric", directory
            )
            for metric in self.metric
        }


class ComparisonConfig(EvaluationConfig):
    """The options of `compare` and of a study file."""

    focus: str | None = None
    """The method to test against every other. The first other rule in --guidance makes the primary comparison."""
    tune: StrictBool | None = None
    """Tune each rule first. By default, only if the stored settings were not tuned under the same options."""
    tuning_episodes: Annotated[int, Field(ge=1, le=MAX_TUNING_EPISODES, strict=True)] | None = None
    """The size of the search: each rule gets 24 times this many episodes. By default 8, for 192 episodes."""
    margin: Annotated[float, Field(gt=0, strict=True)] | None = None
    """Differences within this margin count as equivalent. By default 1 for normalized scores, and none for returns."""
    best_of: Annotated[int, Field(ge=0, le=MAX_BEST_OF, strict=True)] = 8
    """Candidates of the unguided best-of-N baseline; 0 omits it."""
    budget: Annotated[float, Field(gt=0, strict=True)] | None = None
    """Match the methods at this many denoiser plus value evaluations per environment step, through their candidates."""
    limit: str | None = None
    """Tune for the best score that keeps a metric's mean within a bound, such as 'too_high<=0.03'."""

    @property
    def best_of_label(self) -> str:
        """The label of the best-of-N baseline. Under a budget, N may differ between planners."""
        return f"best-of-{'N' if self.budget else self.best_of}"

    def load_functions(self, directory: Path | None = None) -> Self:
        self.parse_limit()
        return super().load_functions(directory)

    def parse_limit(self) -> MetricLimit | None:
        return None if self.limit is None else MetricLimit.parse(self.limit, map(_get_function_name, self.metric))

    def describe_objective(self) -> dict[str, str]:
        limit = self.parse_limit()
        return super().describe_objective() | ({"limit": str(limit)} if limit else {})


def _load_user_function(source: UserFunction, kind: str, directory: Path | None = None) -> Callable[..., Any]:
    return load_function(source, kind, directory) if isinstance(source, str) else source


def _get_function_name(source: UserFunction) -> str:
    if isinstance(source, str):
        return source.rpartition(":")[2]
    if isinstance(source, _NamedMetric):
        return source.name
    if isinstance(source, partial):
        return _get_function_name(source.func)
    return getattr(source, "__name__", type(source).__name__)
