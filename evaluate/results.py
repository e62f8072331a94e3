"""The records that `evaluate`, `compare` and `study` return. Their JSON has the same fields."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field, StrictFloat, model_validator

from ..guidance.config import SamplerConfig
from ..planner.metadata import TuningRecord
from ..utils.migrations.study import RESULTS_FORMAT_VERSION, migrate_evaluation, migrate_study
from ..utils.provenance import DataSummary, Task
from ..utils.validation import FrozenModel, drop_none_values
from .statistics.estimates import Array, IntervalEstimate
from .statistics.hypothesis_tests import HypothesisTestResult

DIAGNOSTIC_NAMES = ("promised", "realised", "feasibility_error")
COST_NAMES = ("denoiser_evaluations", "value_evaluations")


class Evaluation(FrozenModel):
    """The test episodes of one method on one planner. Each list has one entry for each episode."""

    format: int = RESULTS_FORMAT_VERSION
    planner: str
    """The name of the checkpoint."""
    guidance: str
    """The label of the method."""
    score: float | None
    """The mean normalized return, or None if the task has no reference returns."""
    score_interval: tuple[float, float] | None
    mean_return: float
    return_interval: tuple[float, float] | None
    termination_count: int
    latency_ms: float
    """The policy's time for a batch, divided by the planning calls of its episodes."""

    returns: list[float]
    seeds: list[int]
    steps: list[int]
    """Episode lengths."""
    fell: list[bool]
    """Whether the environment terminated the episode before its time limit."""
    promised: list[float | None]
    """The discounted return that the value model predicted for the plans."""
    realised: list[float | None]
    """The actual discounted return that followed those plans."""
    feasibility_error: list[float | None]
    """The RMS distance of planned from simulated states, in standard deviations of the dataset."""
    failure_cause: list[str | None] = Field(default_factory=list)
    """Why a route planner did not reach the goal. None if it did, and for other methods."""
    metrics: dict[str, list[float]] = Field(default_factory=dict)
    """The user-defined metrics, by name."""
    denoiser_evaluations: list[float | None] = Field(default_factory=list)
    """Forward and backward passes of one candidate, per environment step. None if a user's policy reports none."""
    value_evaluations: list[float | None] = Field(default_factory=list)
    """Likewise, through the value model or the objective. These lists are empty in results of 0.3.0 and earlier."""
    plan_count: list[int | None] = Field(default_factory=list)
    """Planning calls."""

    sampler_config: SamplerConfig | None
    """None for a method that does not sample, such as the actor."""
    method_settings: dict[str, Any] = Field(default_factory=dict)
    """The rule's settings and parameters, and every other setting in which this method may differ from the others."""
    is_baseline: bool = False
    """True for none, best-of-N, actor and users' policies."""
    is_guidance_off: bool = False
    """True for none, and for a gradient rule at scale 0."""
    tuning: TuningRecord | None
    is_tuning_stored: bool = False
    """Whether `tuning` came with the checkpoint, and was not run for this evaluation."""
    replan_every: int
    policy_options: dict[str, int | float] = Field(default_factory=dict)
    """Any warm_start_steps and replan_threshold."""
    budget: float | None = None
    """The evaluations per environment step at which the comparison's methods were matched."""
    objective_spec: dict[str, str] = Field(default_factory=dict)
    """Any objective, value_weight, constraint and limit, as text."""
    task: Task
    is_reproducible: bool = True
    """False if the environment gives different episodes for equal seeds and actions."""
    data: DataSummary
    training_seed: int | None = None
    weights_sha256: str
    backend: str | None = None
    """What executed the policy. Latencies of different backends are not comparable."""
    versions: dict[str, str]

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        return migrate_evaluation(values) if isinstance(values, Mapping) else values

    @property
    def scores(self) -> Array:
        """Normalized returns, or raw returns if the task has no reference returns."""
        scores: Array = self.task.normalize_returns(np.array(self.returns))
        return scores

    @property
    def actor_mixing_weight(self) -> float:
        """The `proposal` that was in effect."""
        return self.sampler_config.proposal if self.sampler_config else 0.0

    def get_summary_metrics(self) -> dict[str, Any]:
        """Return the means that are logged to Weights & Biases."""
        metrics = {f"metrics/{name}": float(np.mean(values)) for name, values in self.metrics.items()}
        means = {name: getattr(self, name) for name in ("score", "mean_return", "termination_count", "latency_ms")}
        return drop_none_values(**means, **compute_diagnostic_means([self]), **compute_cost_means([self])) | metrics

    def __repr__(self) -> str:
        mean = f"return {self.mean_return:.1f}" if self.score is None else f"score {self.score:.1f}"
        return f"<Evaluation of {self.guidance} on {self.planner}: {mean} over {len(self.seeds)} episodes>"

    __str__ = __repr__


def compute_cost_means(evaluations: Sequence[Evaluation]) -> dict[str, float | None]:
    """Return the mean denoiser and value evaluations over all environment steps, or None if an episode has no count."""
    steps = [count for evaluation in evaluations for count in evaluation.steps]
    means: dict[str, float | None] = {}
    for name in COST_NAMES:
        values = [value for evaluation in evaluations for value in getattr(evaluation, name) if value is not None]
        means[name] = float(np.average(values, weights=steps)) if values and len(values) == len(steps) else None
    return means


def compute_diagnostic_means(evaluations: Sequence[Evaluation]) -> dict[str, float | None]:
    """Return the mean of each diagnostic over the episodes that have it, or None if none does."""
    means: dict[str, float | None] = {}
    for name in DIAGNOSTIC_NAMES:
        values = [value for evaluation in evaluations for value in getattr(evaluation, name) if value is not None]
        means[name] = float(np.mean(values)) if values else None
    return means


class MethodSummary(FrozenModel):
    """The scores of one method in one group."""

    mean: IntervalEstimate
    """With a t interval."""
    bootstrap_mean: IntervalEstimate
    interquartile_mean: IntervalEstimate
    profile: list[float]
    """The fraction of units above each of the group's thresholds."""


class Comparison(FrozenModel):
    """A test of the difference `first` − `second` between two methods."""

    first: str
    second: str
    verdict: HypothesisTestResult
    probability_of_improvement: IntervalEstimate
    is_paired: bool = True
    """False if an environment is not reproducible, so that equal seeds did not give the methods equal episodes."""


class MetricSummary(FrozenModel):
    """A per-episode quantity other than the score. The outcome "better" means higher."""

    means: dict[str, IntervalEstimate]
    """By method."""
    comparisons: list[Comparison]


class GroupSummary(FrozenModel):
    """The training seeds of one config on one dataset, or all such groups together."""

    name: str
    planners: list[str]
    is_normalized: bool
    """Whether the values are normalized scores. Otherwise all are raw returns."""
    margin: float
    """The equivalence margin of `comparisons`, or 0 if none was applied."""
    unit: str
    """The statistical unit: episodes, training seeds, or both."""
    data_score: float | None
    """The mean score of the dataset's episodes, if it is comparable."""
    thresholds: list[float]
    """The scores at which performance profiles are evaluated."""
    methods: dict[str, MethodSummary]
    comparisons: list[Comparison]
    """The primary comparison is first."""
    metrics: dict[str, MetricSummary] = Field(default_factory=dict)
    diagnostics: dict[str, MetricSummary] = Field(default_factory=dict)


class Analysis(FrozenModel):
    """The same methods on every dataset, under one config."""

    groups: list[GroupSummary]
    overall: GroupSummary | None
    """None if there is one group, or if the groups' scores have no common scale."""
    evaluations: list[Evaluation]

    @property
    def summaries(self) -> list[GroupSummary]:
        """The overall summary, if there is one, and then the groups."""
        return [self.overall, *self.groups] if self.overall else self.groups

    def select_evaluations(self, summary: GroupSummary, method: str) -> list[Evaluation]:
        """Return the evaluations of `method` on the planners of `summary`."""
        planners = set(summary.planners)
        return [entry for entry in self.evaluations if entry.guidance == method and entry.planner in planners]

    def get_strata(self, summary: GroupSummary, method: str) -> list[list[Evaluation]]:
        """Return the evaluations of `method` in `summary`, indexed by dataset and then by training seed."""
        groups = self.groups if summary is self.overall else [summary]
        return [self.select_evaluations(group, method) for group in groups]


class SweepPoint(Analysis):
    """The analysis at one value of a swept setting."""

    value: Any
    changes: list[dict[str, IntervalEstimate]]
    """For each of `summaries` and each method, the paired difference from the sweep's first point."""


class Sweep(FrozenModel):
    """The analyses at each value of one setting."""

    setting: str
    points: list[SweepPoint]


class PublishedScores(FrozenModel):
    """Scores that others reported. They are shown in tables and never tested."""

    source: str
    scores: dict[str, StrictFloat]
    """By the label of the dataset."""


class StudyResult(Analysis):
    """The content of results.json. Files of earlier releases are migrated on validation."""

    format: int = RESULTS_FORMAT_VERSION
    margin: float | None = None
    """The margin that the user specified. `GroupSummary.margin` is the one that was applied."""
    correction: Literal["bonferroni", "holm"] = "holm"
    """Format 1 applied Bonferroni's correction to all comparisons, including the primary one."""
    labels: dict[str, str] = Field(default_factory=dict)
    """Display names, by method."""
    published: dict[str, PublishedScores] = Field(default_factory=dict)
    sweeps: list[Sweep] = Field(default_factory=list)
    fixed_parameters: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """By planner, the value outside its sweep of each swept setting that `Evaluation` does not record."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        return migrate_study(values) if isinstance(values, Mapping) else values

    @property
    def analyses(self) -> Iterator[Analysis]:
        """The main comparison, and then every point of every sweep."""
        yield self
        yield from (point for sweep in self.sweeps for point in sweep.points)

    def get_label(self, method: str) -> str:
        """Return the display name of `method`."""
        return self.labels.get(method, method)

    def __repr__(self) -> str:
        methods = ", ".join(map(self.get_label, dict.fromkeys(entry.guidance for entry in self.evaluations)))
        datasets = self.groups[0].name if len(self.groups) == 1 else f"{len(self.groups)} datasets"
        sweeps = "".join(f"; sweep of {sweep.setting}" for sweep in self.sweeps)
        return f"<Study of {methods} on {datasets}; {len(self.evaluations[0].seeds)} episodes each{sweeps}>"

    __str__ = __repr__
