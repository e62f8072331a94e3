"""Load any supported source as a `Dataset` that has been validated against its task."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ..envs.registry import GENERATORS, TASK_REGISTRY
from ..envs.tasks import (
    UnnamedModuleError,
    apply_options,
    apply_physics,
    can_step,
    find_task,
    get_family,
    get_spaces,
    make_env_spec,
    resolve_goals,
)
from ..utils.dict_observations import format_observation_keys
from ..utils.errors import DiffplanError
from ..utils.files import PathLike
from ..utils.provenance import NO_TASK, Physics, Task
from ..utils.validation import check_boolean
from .array_io import Arrays
from .catalog import CATALOG
from .continuous_trajectories import join_trajectory
from .dataset import Dataset, concatenate_datasets
from .episodes import find_boundaries, infer_time_limit
from .layouts import read_transitions
from .logs import find_log_boundaries
from .minari_source import read_minari_dataset
from .padding import remove_padding
from .provenance import UNVERIFIED_ORIGINAL_NOTE, classify_provenance, has_official_name
from .raw_dataset import RawDataset, read_dataset_file
from .source_names import is_minari_id, make_unknown_dataset_error
from .task_inference import infer_recorded_task, list_similar_tasks
from .terminal_flags import clear_all_terminals, clear_continuing_terminals
from .transitions import Transitions
from .validation import validate_transitions
from .validation_report import ValidationReport

type Source = PathLike | Arrays
type Sources = Source | Sequence[Source] | Dataset


@dataclass(frozen=True)
class _TaskOverrides:
    task: Task | None
    physics: Physics | None
    time_limit: int | None
    env_arguments: Mapping[str, Any] | None


def load_dataset(
    sources: Sources,
    task: str | None = None,
    physics: Physics | None = None,
    time_limit: int | None = None,
    env_arguments: Mapping[str, Any] | None = None,
    trust_rows: bool = False,
    *,
    require_rewards: bool = True,
) -> Dataset:
    """Read, validate and concatenate `sources`.

    Args:
        sources: One or more benchmark names, Minari ids, HDF5 or npz paths, or dicts of arrays.
        task: A built-in task, a Gymnasium id, `module:id`, or "none". By default, it is inferred from the data.
        physics: The physics of a locomotion task. By default, the one that replays the data.
        time_limit: The episode length in steps, if not the task's.
        env_arguments: Keyword arguments of the environment, as JSON values.
        trust_rows: Whether to return the dataset even if validation fails.
        require_rewards: Whether to reject a source without rewards, unless its task has goals.

    Raises:
        DiffplanError: If a source cannot be read, or its transitions are not consecutive steps of the task.
    """
    check_boolean("trust_rows", trust_rows)
    if isinstance(sources, Dataset):
        return sources
    dataset = inspect_dataset(sources, task, physics, time_limit, env_arguments)
    if dataset.task.has_simulator:
        make_env_spec(dataset.task)  # rejects a task whose module the user has not named
    if require_rewards and not dataset.has_rewards and not dataset.task.has_goal:
        raise DiffplanError(
            f"{dataset.name}: the key 'rewards' is missing, and the task has no goals to learn from instead; "
            "add the rewards, or pass --reward"
        )
    if dataset.validation.errors and not trust_rows:
        raise DiffplanError(f"{dataset.validation.errors[0]}. To use the data as it is, pass --trust-rows")
    return dataset


def inspect_dataset(
    sources: Source | Sequence[Source],
    task: str | None = None,
    physics: Physics | None = None,
    time_limit: int | None = None,
    env_arguments: Mapping[str, Any] | None = None,
) -> Dataset:
    """Like `load_dataset`, but only record validation errors, in `Dataset.validation`."""
    overrides = _TaskOverrides(find_task(task, physics) if task else None, physics, time_limit, env_arguments)
    source_list: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
    if not source_list:
        raise DiffplanError("no dataset was specified")
    datasets = [_build_dataset(_read_source(source), overrides) for source in source_list]
    # Sources that were truncated at different lengths share the longest time limit.
    longest = max(dataset.task.time_limit or 0 for dataset in datasets) or None
    return concatenate_datasets([replace(dataset, task=apply_options(dataset.task, longest)) for dataset in datasets])


def resolve_source_path(source: PathLike) -> Path:
    """Return the local file for a path or a benchmark name, downloading it if necessary."""
    if isinstance(source, str) and source in CATALOG:
        from .download import fetch_dataset  # its HTTP libraries are slow to import

        return fetch_dataset(source)
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if isinstance(source, str) and (source in GENERATORS or any(name.startswith(f"{source}-v") for name in CATALOG)):
        raise make_unknown_dataset_error(source)
    if path.is_dir():
        raise DiffplanError(f"{source} is a directory; pass an HDF5 or npz file, or a Minari dataset's id")
    raise DiffplanError(f"no such file: {source}")


def _read_source(source: Source) -> RawDataset:
    if isinstance(source, str) and is_minari_id(source):
        return read_minari_dataset(source)
    if isinstance(source, str | os.PathLike):
        return read_dataset_file(resolve_source_path(source))
    if not (hasattr(source, "keys") and hasattr(source, "__getitem__")):
        raise DiffplanError(f"a dataset must be a name, a path or a dict of arrays, got {type(source).__name__}")
    return RawDataset("arrays", read_transitions(source))


def _build_dataset(raw: RawDataset, overrides: _TaskOverrides) -> Dataset:
    recorded_task = infer_recorded_task(raw, overrides.task)
    task, spaces, notes = _resolve_task(raw, recorded_task, overrides)
    if task.has_simulator and raw.transitions.repairs:
        raise DiffplanError(f"{raw.name}: {raw.transitions.repairs[0].error}")
    transitions, correction_notes = _correct_layout(raw, task)
    report, boundaries, replays_as_official = ValidationReport(), find_boundaries(transitions, task), False
    if not task.has_simulator:
        boundaries, boundary_notes = find_log_boundaries(transitions, task)
        notes += [repair.note for repair in transitions.repairs] + boundary_notes
        report, boundaries = validate_transitions(transitions, boundaries, task, spaces)
    elif spaces:
        report, boundaries = validate_transitions(transitions, boundaries, task)
        if has_official_name(raw, task) and recorded_task.physics == TASK_REGISTRY[task.name].task.physics:
            is_same_physics = task.physics == recorded_task.physics
            official = report if is_same_physics else validate_transitions(transitions, boundaries, recorded_task)[0]
            replays_as_official = official.is_reproduced
        report = raw.validate_metadata(task, report)
        if raw.is_published and task == recorded_task:
            report = replace(report, errors=())
        # A task that has only raw returns takes the data's time limit, so that the two returns are comparable.
        if transitions.has_rewards and not (overrides.time_limit or raw.task or task.name in TASK_REGISTRY):
            time_limit = infer_time_limit(boundaries)
            if time_limit not in (None, task.time_limit):
                task = apply_options(task, time_limit)
                notes.append(
                    f"The dataset's episodes are truncated at {time_limit} steps, so the task's are too; "
                    "--time-limit overrides that."
                )

    provenance = classify_provenance(raw, bool(report.errors) or report.has_reward_mismatch, replays_as_official)
    if provenance == "original" and not raw.is_published:
        notes.append(UNVERIFIED_ORIGINAL_NOTE)
    action_bounds = [spaces[1].low.ravel(), spaces[1].high.ravel()] if spaces else raw.action_bounds
    if action_bounds is None:
        action_bounds = np.outer([-np.inf, np.inf], np.ones(transitions.actions.shape[1]))
    errors = tuple(f"{raw.name}: {error}" for error in report.errors)
    return Dataset(
        observations=transitions.observations,
        actions=transitions.actions,
        rewards=transitions.rewards,
        episode_lengths=boundaries.lengths,
        terminated=boundaries.terminated,
        truncated=boundaries.truncated,
        task=task,
        name=raw.name,
        provenance=provenance,
        action_bounds=np.array(action_bounds, float),
        validation=replace(report, errors=errors, notes=(*correction_notes, *notes, *report.notes)),
        has_rewards=transitions.has_rewards,
    )


def _resolve_task(
    raw: RawDataset, task: Task, overrides: _TaskOverrides
) -> tuple[Task, tuple[Box, Box] | None, list[str]]:
    """Return the complete task, its spaces if its environment can be made, and notes."""
    keys, goal_indices = raw.transitions.observation_keys, raw.transitions.goal_indices
    notes = [f"The observations concatenate {format_observation_keys(keys)}."] if keys else []
    if task.name == NO_TASK.name:
        if overrides.env_arguments or overrides.physics not in (None, NO_TASK.physics):
            raise DiffplanError(f"--physics and --env-arguments need a task, but {raw.name} has none; pass --task")
        task = apply_options(task, overrides.time_limit).replace(goal_indices=goal_indices, observation_keys=keys)
        return task, None, notes + list_similar_tasks(raw)
    task = apply_options(apply_physics(task, overrides.physics), overrides.time_limit, overrides.env_arguments)
    try:
        has_simulator = can_step(task)
        task = resolve_goals(task if has_simulator else task.replace(goal_indices=goal_indices))
        spaces = get_spaces(task)
    except UnnamedModuleError as error:
        return task, None, [*notes, f"The transitions are unchecked: {error}."]
    _check_dimensions(raw, task, spaces)
    return task.replace(has_simulator=has_simulator), spaces, notes


def _correct_layout(raw: RawDataset, task: Task) -> tuple[Transitions, list[str]]:
    """Return transitions whose rows are steps and whose flags are episode ends, and a note for each correction."""
    layout = get_family(task).data_layout
    if layout == "continuous":
        return join_trajectory(raw.transitions, task), []
    transitions, padding_notes = remove_padding(raw.transitions)
    if layout == "truncated":
        return clear_all_terminals(transitions), padding_notes
    transitions, terminal_notes = clear_continuing_terminals(transitions)
    return transitions, padding_notes + terminal_notes


def _check_dimensions(raw: RawDataset, task: Task, spaces: tuple[Box, Box]) -> None:
    """Reject data whose keys or dimensions are not the task's."""
    keys = raw.transitions.observation_keys
    if keys and task.observation_keys and keys != task.observation_keys:
        raise DiffplanError(
            f"{raw.name}: the observations have the keys {format_observation_keys(keys)}, "
            f"but those of {task.name} have {format_observation_keys(task.observation_keys)}"
        )
    for key, space in zip(("observations", "actions"), spaces, strict=True):
        actual, expected = getattr(raw.transitions, key).shape[1], np.prod(space.shape)
        if actual == expected:
            continue
        message = f"{raw.name}: wrong task or layout: {key!r} has {actual} columns, but {task.name} has {expected}"
        if key == "observations" and task.has_goal and task.name not in TASK_REGISTRY:
            message += (
                f": its key 'observation', with 'achieved_goal' in columns {list(task.goal_indices)}, "
                "and without 'desired_goal'"
            )
        raise DiffplanError(f"{message}. For data with no simulator, pass --task none")
