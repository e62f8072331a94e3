"""Read Minari datasets through Minari's storage classes.

`minari.load_dataset` is not used, because it imports the stored entry point if the metadata lacks the spaces.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Space

from ..envs.tasks import canonicalize_task, is_registered, make_env
from ..envs.wrappers import PASSIVE_WRAPPERS, REBUILDABLE_WRAPPERS
from ..utils.errors import DiffplanError, make_missing_extra_error
from ..utils.provenance import Task
from .array_io import MAX_ROWS
from .layouts import read_transitions
from .minari_check import MinariRecording
from .raw_dataset import RawDataset
from .seed_replay import MAX_EPISODE_COUNT
from .transitions import Transitions

STEP_KEYS = ("actions", "rewards", "terminations", "truncations")
MAX_LISTED_EPISODES = 10


def read_minari_dataset(dataset_id: str) -> RawDataset:
    """Read the local Minari dataset `dataset_id`, without importing any module that it names."""
    try:
        import minari
        from minari.dataset._storages import get_minari_storage
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage.datasets_root_dir import get_dataset_path
    except ImportError:
        feature = f"{dataset_id} is not a file or a benchmark name; reading it as a Minari id"
        raise make_missing_extra_error(feature, "minari") from None
    directory = get_dataset_path(dataset_id) / "data"
    if not directory.is_dir():
        raise DiffplanError(f"no file or local Minari dataset {dataset_id}; try: minari download {dataset_id}")
    try:
        metadata = MinariStorage.read_raw_metadata(directory)
        if metadata["minari_version"] not in minari.supported_dataset_versions:
            raise DiffplanError(f"Minari {metadata['minari_version']} wrote it, and this is {minari.__version__}")
        if not 0 < metadata["total_steps"] <= MAX_ROWS:
            raise DiffplanError(f"it declares {metadata['total_steps']:,} steps; the limit is 1 to {MAX_ROWS:,}")
        # As plain JSON, because the keys of a stored EnvSpec differ between Gymnasium versions.
        specs = [json.loads(metadata[key]) for key in ("env_spec", "eval_env_spec") if metadata.get(key)]
        task = _parse_task(specs[-1], metadata) if specs else None
        observation_space, action_space = _read_spaces(metadata, task)
        storage = get_minari_storage(metadata["data_format"])(directory, observation_space, action_space)
        episodes = list(storage.get_episodes(range(metadata["total_episodes"])))
        transitions, notes = _concatenate_episodes(episodes)
        if task:
            task = task.replace(goal_indices=transitions.goal_indices)
            task, time_limit_notes = _correct_time_limit(task, specs, episodes)
            notes += time_limit_notes
        seeds = [entry.get("seed") for entry in storage.get_episode_metadata(range(len(episodes))[:MAX_EPISODE_COUNT])]
        recording = MinariRecording(
            transitions=transitions,
            seeds=[int(seed) if str(seed).isdecimal() else None for seed in seeds],
            task=_parse_task(specs[0], metadata) if specs else None,
            dropped_wrappers=sorted({name for spec in specs for name in _list_dropped_wrappers(spec)}),
            requirements=[str(requirement) for requirement in metadata.get("requirements") or []],
            notes=notes,
        )
    except ImportError as error:
        cause = " ".join(str(error).split()[:4])
        raise make_missing_extra_error(f"reading {dataset_id} ({cause})", "minari") from None
    except DiffplanError as error:
        raise DiffplanError(f"{dataset_id}: {error}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError, NotImplementedError) as error:
        raise DiffplanError(f"{dataset_id} is incomplete or corrupt ({type(error).__name__}: {error})") from None
    action_bounds = np.array([action_space.low.ravel(), action_space.high.ravel()], float)
    return RawDataset(dataset_id, transitions, task, "minari", False, recording.validate_task, action_bounds)


def _parse_task(spec: Mapping[str, Any], metadata: Mapping[str, Any]) -> Task:
    name, entry_point = spec["id"], spec.get("entry_point")
    if not is_registered(name) and isinstance(entry_point, str):
        # The package is not imported. It lets the error suggest the value of --task.
        name = f"{entry_point.partition(':')[0].partition('.')[0]}:{name}"
    reference_returns = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    wrappers = [wrapper for wrapper in spec.get("additional_wrappers") or [] if _is_rebuildable(wrapper)]
    return Task.parse(
        {
            "name": name,
            "time_limit": spec.get("max_episode_steps"),
            "reference_returns": None if None in reference_returns else reference_returns,
            "arguments": {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"},
            "wrappers": [(wrapper["name"], wrapper["kwargs"]) for wrapper in wrappers],
        }
    )


def _is_rebuildable(wrapper: Mapping[str, Any]) -> bool:
    is_listed = wrapper["entry_point"].startswith("gymnasium.") and wrapper["name"] in REBUILDABLE_WRAPPERS
    return is_listed and wrapper["kwargs"] is not None


def _list_dropped_wrappers(spec: Mapping[str, Any]) -> list[str]:
    """List the stored wrappers that the task omits although they may change a step."""
    return [
        wrapper["name"]
        for wrapper in spec.get("additional_wrappers") or []
        if not _is_rebuildable(wrapper)
        and not (wrapper["entry_point"].startswith("gymnasium.") and wrapper["name"] in PASSIVE_WRAPPERS)
    ]


def _read_spaces(metadata: Mapping[str, Any], task: Task | None) -> tuple[Space[Any], Box]:
    from minari.serialization import deserialize_space

    if "observation_space" in metadata and "action_space" in metadata:
        observation_space, action_space = (
            deserialize_space(metadata[key]) for key in ("observation_space", "action_space")
        )
    elif task is None:
        raise DiffplanError("its metadata has neither spaces nor an environment")
    else:
        with make_env(canonicalize_task(task)) as env:
            observation_space, action_space = env.observation_space, env.action_space
    if not isinstance(observation_space, Box | Dict) or not isinstance(action_space, Box):
        raise DiffplanError(
            f"the action space must be a Box and the observation space a Box or a Dict, "
            f"got {type(action_space).__name__} and {type(observation_space).__name__}"
        )
    return observation_space, action_space


def _concatenate_episodes(episodes: Sequence[Mapping[str, Any]]) -> tuple[Transitions, list[str]]:
    """Return the transitions, and a note on episodes that lack their final observation."""
    lengths, incomplete_episodes = [len(episode["actions"]) for episode in episodes], set()

    def concatenate_arrays(key: str, arrays: list[Any], is_observation: bool = False) -> Any:
        if isinstance(arrays[0], Mapping):
            return {name: concatenate_arrays(name, [group[name] for group in arrays], True) for name in arrays[0]}
        for index, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
            if len(array) not in (length, length + is_observation):
                raise DiffplanError(f"episode {index} has {length} actions, but {len(array)} rows in {key!r}")
            if is_observation and len(array) == length:
                incomplete_episodes.add(index)
        return np.concatenate([array[:length] for array, length in zip(arrays, lengths, strict=True)])

    arrays = {
        key: concatenate_arrays(key, [episode[key] for episode in episodes], key == "observations")
        for key in ("observations", *STEP_KEYS)
    }
    discontinuities = np.zeros(sum(lengths), bool)
    discontinuities[np.cumsum(lengths) - 1] = True
    listing = ", ".join(map(str, sorted(incomplete_episodes)[:MAX_LISTED_EPISODES]))
    note = (
        f"{len(incomplete_episodes)} episodes, such as {listing}, lack a final observation; training does not use it."
    )
    return read_transitions(arrays, discontinuities), [note] if incomplete_episodes else []


def _correct_time_limit(
    task: Task, specs: Sequence[Mapping[str, Any]], episodes: Sequence[Mapping[str, Any]]
) -> tuple[Task, list[str]]:
    """Replace a stored time limit that was the collection budget: the episodes are truncated, but never by it."""
    env_id, longest = specs[-1]["id"], max(len(episode["actions"]) for episode in episodes)
    registered_limit = gymnasium.spec(env_id).max_episode_steps if is_registered(env_id) else None
    lengths = [len(episode["actions"]) for episode in episodes if not np.any(episode["terminations"])]
    is_recording_limit = task.time_limit == specs[0].get("max_episode_steps") and task.time_limit != registered_limit
    if not is_recording_limit or not task.time_limit or task.time_limit <= 2 * longest or len(lengths) < 2:
        return task, []
    is_uniform = min(lengths[:-1]) == longest
    time_limit = longest if is_uniform else min(registered_limit or longest, task.time_limit)
    note = (
        f"The stored time limit is {task.time_limit:,} steps, but no episode exceeds {longest:,}, "
        f"so the task's is {time_limit:,} unless --time-limit overrides it."
    )
    return task.replace(time_limit=time_limit), [note]
