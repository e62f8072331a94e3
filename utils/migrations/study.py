"""Migrate results.json and episodes.sqlite.

| Release | results.json | episodes.sqlite |
|---|---|---|
| 0.1.0, 0.2.0 | 1 | 1 |
| 0.3.0 | 2 | 1 |
"""

import json
import sqlite3
from collections.abc import Mapping
from typing import Any

from ..errors import DiffplanError
from .checkpoint import migrate_tuning
from .provenance import migrate_data_summary, migrate_task, rename_keys

RESULTS_FORMAT_VERSION = 3
CACHE_FORMAT_VERSION = 2

EPISODE_KEYS = {
    "total": "episode_return",
    "steps": "step_count",
    "fell": "terminated",
    "seconds_per_decision": "latency_seconds",
    "promised": "predicted_return",
    "realised": "actual_return",
}
EVALUATION_KEYS = {
    "falls": "termination_count",
    "ms_per_decision": "latency_ms",
    "settings": "sampler_config",
    "own_settings": "method_settings",
    "control": "is_baseline",
    "tuning_stored": "is_tuning_stored",
    "aim": "objective_spec",
}
GROUP_KEYS = {"normalised": "is_normalized", "data_mean": "data_score", "arms": "methods", "audits": "diagnostics"}
VERDICT_KEYS = {"corrected": "corrected_difference", "needed": "required_unit_count"}


def migrate_episode_cache(database: sqlite3.Connection) -> None:
    """Upgrade the table `episodes` of `database` in place, in one transaction."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > CACHE_FORMAT_VERSION:
        raise DiffplanError(f"a newer diffplan wrote this episode cache, in format {version}; upgrade to continue it")
    if version < CACHE_FORMAT_VERSION:
        database.create_function("migrate", 1, lambda text: json.dumps(rename_keys(json.loads(text), EPISODE_KEYS)))
        with database:
            database.execute("UPDATE episodes SET outcome = migrate(outcome)")
            database.execute(f"PRAGMA user_version = {CACHE_FORMAT_VERSION}")


def migrate_evaluation(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the current fields of a stored `Evaluation`. A current record is returned unchanged."""
    if _is_current(stored):
        return stored
    evaluation = rename_keys(stored, EVALUATION_KEYS)
    label, config = evaluation["guidance"], evaluation["sampler_config"]
    is_best_of, has_plans = label.startswith("best-of-"), any(value is not None for value in evaluation["promised"])
    is_baseline = evaluation.get("is_baseline", label == "none" or is_best_of)
    is_actor = is_baseline and not (has_plans or is_best_of or label == "none")  # it may have been relabeled
    settings = dict(evaluation.get("method_settings", {}))
    # `proposal` had an effect only where it was among the method's own settings, and only at a positive scale.
    if not (settings.get("proposal") and config["scale"]):
        settings.pop("proposal", None)
    is_unguided = not (config["scale"] or config["target"] or is_actor or is_best_of)
    return evaluation | {
        "format": RESULTS_FORMAT_VERSION,
        "sampler_config": None if is_actor else {**config, "proposal": settings.get("proposal", 0.0)},
        "method_settings": settings,
        "is_baseline": is_baseline,
        "is_guidance_off": is_unguided,
        "tuning": evaluation["tuning"] and migrate_tuning(evaluation["tuning"]),
        "task": migrate_task(evaluation["task"]),
        "data": migrate_data_summary(evaluation["data"]),
    }


def migrate_study(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the current fields of a stored `StudyResult`. A current record is returned unchanged."""
    if _is_current(stored):
        return stored
    margin = stored["margin"]
    sweeps = [
        {**sweep, "points": [_migrate_analysis(point, margin) for point in sweep["points"]]}
        for sweep in stored.get("sweeps", [])
    ]
    study = rename_keys(_migrate_analysis(stored, margin), {"held": "fixed_parameters"})
    return {"correction": "bonferroni"} | study | {"format": RESULTS_FORMAT_VERSION, "sweeps": sweeps}


def _is_current(stored: Mapping[str, Any]) -> bool:
    version = stored.get("format", RESULTS_FORMAT_VERSION)
    if isinstance(version, int) and version > RESULTS_FORMAT_VERSION:
        raise DiffplanError(f"a newer diffplan wrote these results, in format {version}; upgrade to open them")
    return version not in range(1, RESULTS_FORMAT_VERSION)


def _migrate_analysis(stored: Mapping[str, Any], margin: float) -> dict[str, Any]:
    evaluations = [migrate_evaluation(evaluation) for evaluation in stored["evaluations"]]
    guided = {(entry["planner"], entry["guidance"]) for entry in evaluations if not entry["is_guidance_off"]}

    def migrate_comparisons(summary: Mapping[str, Any], planners: list[str]) -> dict[str, Any]:
        comparisons = []
        for comparison in summary["comparisons"]:
            verdict = rename_keys(comparison["verdict"], VERDICT_KEYS)
            methods = {(planner, comparison[side]) for planner in planners for side in ("first", "second")}
            if verdict["outcome"] not in ("better", "worse") and not methods & guided:
                verdict |= {"outcome": "guidance off", "required_unit_count": None}
            comparisons.append({**comparison, "verdict": verdict})
        return {**summary, "comparisons": comparisons}

    def migrate_group(stored_group: Mapping[str, Any]) -> dict[str, Any]:
        planners = stored_group["planners"]
        group = rename_keys(migrate_comparisons(stored_group, planners), GROUP_KEYS)
        group["margin"] = margin
        for key in ("metrics", "diagnostics"):
            group[key] = {name: migrate_comparisons(metric, planners) for name, metric in group.get(key, {}).items()}
        return group

    analysis = {**stored, "evaluations": evaluations, "groups": [*map(migrate_group, stored["groups"])]}
    tasks = [entry["task"] for entry in evaluations]
    score_scales = {None if task["reference_returns"] else (task["name"], task["time_limit"]) for task in tasks}
    if stored["overall"] and len(score_scales) > 1:  # it averaged scores of different scales
        return analysis | {"overall": None} | ({"changes": stored["changes"][1:]} if "changes" in stored else {})
    return analysis | {"overall": stored["overall"] and migrate_group(stored["overall"])}
