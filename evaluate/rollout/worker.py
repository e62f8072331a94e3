"""Run and measure a batch of episodes in a worker process. Imports no torch."""

import copy
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.envs.registration import EnvSpec

from ...envs.rollout import Episode, run_episodes
from ...utils.errors import DiffplanError
from ...utils.policy import Policy
from ...utils.user_code import format_exception
from ..user_policy import UserPolicyAdapter, restore_global_generators
from .cache import EpisodeResult
from .diagnostics import DiagnosticsCollector, DiagnosticsSpec, EpisodeDiagnostics

type Metric = Callable[[Episode], Any]


class MeteredPolicy(Policy, Protocol):
    """A policy that measures its own cost since the last reset."""

    backend: str
    planning_seconds: float
    planning_count: int

    def get_evaluation_count(self, episode: int) -> Sequence[float | None]:
        """Return the denoiser evaluations and the value evaluations of `episode`. None means unknown."""


@dataclass(frozen=True)
class RolloutJob:
    """One batch of episodes of one policy."""

    env_spec: EnvSpec
    policy: MeteredPolicy
    seeds: Sequence[int]
    replan_every: int = 1  # the policy's interval, which determines the steps that are diagnosed
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    diagnostics: DiagnosticsSpec | None = None


class JobOutput(NamedTuple):
    """A job's results by episode index, and its first error. An error is returned so that other jobs can finish."""

    job_index: int
    results: dict[int, EpisodeResult]
    error: Exception | None
    seconds: float


def run_job(indexed_job: tuple[int, RolloutJob]) -> JobOutput:
    """Run a job, which is paired with an index because a pool returns outputs in any order."""
    job_index, job = indexed_job
    results, errors, start_time = {}, list[Exception](), time.perf_counter()
    try:
        for index, result in enumerate(_iterate_results(job)):
            if isinstance(result, DiffplanError):
                errors.append(result)
            else:
                results[index] = result
    except Exception as error:
        if not isinstance(error, DiffplanError):
            error.add_note(f"In the worker:\n{traceback.format_exc()}")  # pickling drops the traceback
        errors = [error]
    return JobOutput(job_index, results, errors[0] if errors else None, time.perf_counter() - start_time)


def _iterate_results(job: RolloutJob) -> Iterator[EpisodeResult | DiffplanError]:
    """Yield each episode's result, or the error of a metric that failed on it."""
    if not isinstance(job.policy, UserPolicyAdapter):
        yield from _run_batch(job, job.seeds)
        return
    with restore_global_generators():
        for seeds in [[seed] for seed in job.seeds] if job.policy.is_sequential else [job.seeds]:
            yield from _run_batch(job, seeds)


def _run_batch(job: RolloutJob, seeds: Sequence[int]) -> Iterator[EpisodeResult | DiffplanError]:
    policy = job.policy
    collector = DiagnosticsCollector(job.env_spec, job.diagnostics, job.replan_every) if job.diagnostics else None
    with closing(collector) if collector else nullcontext():
        episodes = run_episodes(job.env_spec, policy, seeds, callback=collector)
    for index, episode in enumerate(episodes):
        denoiser_evaluations, value_evaluations = policy.get_evaluation_count(index)
        try:
            yield EpisodeResult(
                episode.seed,
                float(episode.rewards.sum()),
                len(episode.rewards),
                episode.terminated,
                policy.planning_seconds / policy.planning_count,
                **(collector.summarize_episode(index, episode) if collector else EpisodeDiagnostics())._asdict(),
                metrics={name: _compute_metric(name, metric, episode) for name, metric in job.metrics.items()},
                backend=policy.backend,
                plan_count=policy.get_plan_count(index) if hasattr(policy, "get_plan_count") else len(episode.rewards),
                denoiser_evaluations=denoiser_evaluations,
                value_evaluations=value_evaluations,
            )
        except DiffplanError as error:
            yield error


def _compute_metric(name: str, metric: Metric, episode: Episode) -> float:
    try:
        value = metric(copy.deepcopy(episode))  # a metric may modify the arrays
        number = np.asarray(value)
    except Exception as error:
        raise DiffplanError(f"metric {name} failed: {format_exception(error)}") from None
    if number.shape or number.dtype.kind not in "biuf" or not np.isfinite(number):
        actual = f"an array of shape {number.shape}" if number.shape else f"{value!r:.40}"
        raise DiffplanError(f"metric {name} must return one finite number for an episode, got {actual}")
    return float(number)
