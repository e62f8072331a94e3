"""Infer the task in which transitions were recorded."""

import re

import gymnasium
import numpy as np

from ..envs.locomotion_specs import LOCOMOTION_SPECS
from ..envs.registry import TASK_REGISTRY, TaskSpec
from ..envs.tasks import apply_physics, canonicalize_task, find_task, is_same_environment
from ..utils.errors import DiffplanError
from ..utils.provenance import NO_TASK, Task
from .catalog import find_entry_by_filename
from .raw_dataset import RawDataset
from .simulator import MATCH_TOLERANCE, MAX_SIMULATED_MAGNITUDE, MIN_MATCH_FRACTION, open_simulator
from .statistics import subsample_indices
from .transitions import Transitions

REPLAYED_STEP_COUNT = 100
REPLAYED_END_COUNT = 10
NO_MATCH = (np.inf, np.inf)


def infer_recorded_task(raw: RawDataset, requested: Task | None) -> Task:
    """Return the task of `raw` according to the user, its metadata, a replay or its name, or else `NO_TASK`.

    Raises:
        DiffplanError: If `requested` is a built-in task and the data is evidently of another one, or if only
            the name of `raw` suggests a Gymnasium environment.
    """
    if requested and requested.name not in TASK_REGISTRY and not (raw.task and requested.has_simulator):
        return requested
    hint = requested or _find_task_in_name(raw.name)
    inferred = canonicalize_task(raw.task) if raw.task else _identify_task(raw.transitions, hint)
    if not (requested and inferred):
        return inferred or hint or _check_name_has_no_task(raw.name)
    if is_same_environment(requested, inferred):
        return inferred.replace(name=requested.name)
    if {requested.name, inferred.name} <= TASK_REGISTRY.keys():
        raise DiffplanError(f"{raw.name}: wrong task: the transitions are of {inferred.name}, not {requested.name}")
    # Data from Gymnasium's version of a locomotion task is closest to ours in Gymnasium's physics.
    is_gymnasium_version = inferred.name.lower().startswith(f"{requested.name}-v")
    return apply_physics(requested, "gymnasium") if is_gymnasium_version else requested


def list_similar_tasks(raw: RawDataset) -> list[str]:
    """Return a note if data that is read without a simulator has the metadata or the dimensions of a known task."""
    if raw.task:
        return [f"The data names the task {raw.task.name}, which is not used."]
    if names := ", ".join(_find_specs(raw.transitions)):
        return [f"The dimensions are those of {names}. If the data is of such a task, pass --task to validate it."]
    return []


def _check_name_has_no_task(filename: str) -> Task:
    """Return `NO_TASK`, unless a word of `filename` is the name of a Gymnasium environment."""
    words = re.findall(r"[a-z0-9]+", filename.lower())
    if env_ids := [env_id for env_id in gymnasium.registry if env_id.lower().rpartition("-v")[0] in words]:
        raise DiffplanError(
            f"{filename} is named like a known task; pass --task {env_ids[-1]}, or --task none if it has no simulator"
        )
    return NO_TASK


def _find_specs(transitions: Transitions) -> dict[str, TaskSpec]:
    dims = transitions.observations.shape[1], transitions.actions.shape[1]
    return {name: spec for name, spec in TASK_REGISTRY.items() if (spec.observation_dim, spec.action_dim) == dims}


def _find_task_in_name(filename: str) -> Task | None:
    if entry := find_entry_by_filename(filename):
        return find_task(entry.task_name)
    matches = [name for name in TASK_REGISTRY if name in filename.lower().replace("_", "-")]
    return find_task(matches[0]) if len(matches) == 1 else None


def _identify_task(transitions: Transitions, hint: Task | None) -> Task | None:
    """Return the task and physics that replay `transitions` best, if any match. `hint` wins a tie."""
    specs = _find_specs(transitions)
    candidates = [find_task(name, physics) for name, spec in specs.items() for physics in spec.physics_choices]
    candidates.sort(key=lambda task: hint is None or task.name != hint.name)
    # Gymnasium's v5 drops the healthy reward on the last step, and changes Walker2d's friction. HalfCheetah is as v4.
    candidates += [
        find_task(f"{LOCOMOTION_SPECS[name].title}-v5")
        for name, spec in specs.items()
        if name in LOCOMOTION_SPECS and spec.task.terminates_on_fall
    ]
    best_task, best_mismatch = None, NO_MATCH
    for task in candidates:
        if (mismatch := _measure_mismatch(transitions, task)) < best_mismatch:
            best_task, best_mismatch = task, mismatch
        if not any(best_mismatch):
            break
    return best_task


def _measure_mismatch(transitions: Transitions, task: Task) -> tuple[float, float]:
    """Return a score of the state errors and the number of wrong rewards. Both are 0 for a perfect match."""
    is_last = transitions.is_last
    indices = np.flatnonzero(~is_last[:-1] & ~np.roll(is_last, 1)[:-1])  # the row after a flag may be padding
    with open_simulator(task, transitions) as simulator:
        if simulator is None:
            return NO_MATCH
        steps = simulator.replay_steps(subsample_indices(indices, REPLAYED_STEP_COUNT))
        if simulator.compute_match_fraction(steps) < MIN_MATCH_FRACTION:
            return NO_MATCH
        errors = simulator.compute_errors(steps).max(axis=1)
        ends = simulator.replay_steps(subsample_indices(np.flatnonzero(transitions.terminals), REPLAYED_END_COUNT))
        wrong_count = simulator.find_wrong_rewards(steps, errors).sum()
        wrong_count += simulator.find_wrong_rewards(ends, simulator.estimate_tolerance(steps)).sum()
    # Logarithmic, so that a few outliers cannot dominate. Rounded, so that equivalent simulators tie.
    excess = np.log10(errors[~steps.is_clipped].clip(MATCH_TOLERANCE, MAX_SIMULATED_MAGNITUDE) / MATCH_TOLERANCE)
    return round(float(excess.sum()), 1), float(wrong_count)
