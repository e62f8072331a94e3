"""The statistics and validation results that `data info` prints."""

from typing import Any

import numpy as np

from ..utils.provenance import NO_TASK
from .dataset import Dataset

HISTOGRAM_BIN_COUNT = 10


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the JSON object of `data info --json`. Its keys are a stable interface for users' scripts."""
    task, returns, summary, report = dataset.task, dataset.complete_returns, dataset.summarize(), dataset.validation
    margin = 1e-6 * max(1, np.abs(returns).max())  # equal returns still need bins of positive width
    counts, edges = np.histogram(returns, HISTOGRAM_BIN_COUNT, (returns.min() - margin, returns.max() + margin))
    errors, replay_error = np.fmin(report.replay_errors, np.finfo(np.float32).max), None  # JSON has no infinity
    if len(errors):
        replay_error = {
            "rows": len(errors),
            "median": float(np.median(errors)),
            "worst": float(errors.max()),
            "matches": report.dynamics_match,
        }
    has_score = task.reference_returns is not None and summary.comparable
    return {
        "name": summary.name,
        "origin": summary.provenance,
        "sha256": summary.sha256,
        "steps": summary.transition_count,
        "episodes": summary.episode_count,
        "mean_return": summary.mean_return,
        "comparable": summary.comparable,
        "notes": list(summary.notes),
        "task": None if task.name == NO_TASK.name else task.name,
        "has_simulator": task.has_simulator,
        "physics": task.physics if task.has_simulator else None,
        "time_limit": task.time_limit,
        "observation_size": dataset.observations.shape[1],
        "action_size": dataset.actions.shape[1],
        "terminated": int(dataset.terminated.sum()),
        "timeouts": int(dataset.truncated.sum()),
        "unfinished": int((~dataset.terminated & ~dataset.truncated).sum()),
        "return_std": float(returns.std()),
        "score": float(task.normalize_returns(returns.mean())) if has_score else None,
        "histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        "replay_error": replay_error,
        "faults": list(report.errors),
    }
