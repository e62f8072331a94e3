"""The fields of an `Evaluation` that its episodes determine. Imports no torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..utils.provenance import Task
from .rollout.cache import EpisodeResult
from .statistics.estimates import estimate_mean


def summarize_episodes(task: Task, results: Sequence[EpisodeResult]) -> dict[str, Any]:
    """Return keyword arguments of `Evaluation` for the episodes `results` in `task`."""
    returns = np.array([result.episode_return for result in results])
    mean_return, score = estimate_mean([returns]), estimate_mean([task.normalize_returns(returns)])
    return {
        "score": score.value if task.reference_returns else None,
        "score_interval": score.bounds if task.reference_returns else None,
        "mean_return": mean_return.value,
        "return_interval": mean_return.bounds,
        "termination_count": sum(result.terminated for result in results),
        "latency_ms": 1000 * float(np.mean([result.latency_seconds for result in results])),
        "returns": returns.tolist(),
        "seeds": [result.seed for result in results],
        "steps": [result.step_count for result in results],
        "fell": [result.terminated for result in results],
        "promised": [result.predicted_return for result in results],
        "realised": [result.actual_return for result in results],
        "feasibility_error": [result.feasibility_error for result in results],
        "failure_cause": [result.failure_cause for result in results],
        "denoiser_evaluations": _divide_by_steps(results, "denoiser_evaluations"),
        "value_evaluations": _divide_by_steps(results, "value_evaluations"),
        "plan_count": [result.plan_count for result in results],
        "backend": " and ".join(sorted({result.backend for result in results if result.backend})) or None,
    }


def _divide_by_steps(results: Sequence[EpisodeResult], name: str) -> list[float | None]:
    return [None if (total := getattr(result, name)) is None else total / result.step_count for result in results]
