"""The public `train` function, which turns a user's arguments into finished run directories."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, overload

from ..data.dataset import Dataset
from ..data.loading import Sources, load_dataset
from ..planner.backend.devices import select_device, translate_device_errors
from ..planner.checkpoint import Checkpoint, read_checkpoint
from ..planner.objectives import Objective
from ..utils.errors import DiffplanError
from ..utils.files import PathLike
from ..utils.progress import logger
from ..utils.provenance import NO_SIMULATOR_NOTE
from ..utils.validation import check_boolean, check_integer, drop_none_values
from .config import MAX_SEED, TrainConfig
from .offline import (
    describe_action_bounds,
    format_offline_report,
    read_offline_report,
    resolve_action_bounds,
    split_dataset,
)
from .overrides import FROZEN_KEYS, load_overrides, resolve_config, validate_overrides
from .parallel import execute_runs, open_training_pool
from .rewards import has_reward_signal, relabel_rewards
from .run import Run, RunOptions

MAX_SEED_COUNT = 1000
CUSTOM_REWARD_NOTE = "The critics were trained on a user-defined reward. Scores use the task's reward."
CONSTANT_REWARD_NOTE = "The rewards are constant ({:g}), so they cannot guide: every rule's default scale is 0."
OTHER_DATA_NOTE = "The frozen denoiser was trained on other data or rewards, which may include the held-out episodes."
ACTION_BOUND_KEYS = ("action_low", "action_high")


@overload
def train(dataset: Sources, out: PathLike, *, seeds: None = None, **keywords: Any) -> Path: ...
@overload
def train(dataset: Sources, out: PathLike, *, seeds: Iterable[int], **keywords: Any) -> list[Path]: ...
def train(
    dataset: Sources,
    out: PathLike,
    *,
    seeds: Iterable[int] | None = None,
    device: str = "cpu",
    save_every: int = 500,
    workers: int | None = None,
    ray_address: str | None = None,
    wandb: bool = False,
    **keywords: Any,
) -> Path | list[Path]:
    """Train a planner, or resume the run that is already in `out`.

    If the dataset has no task, or its environment cannot step, some episodes are held out, and `read_offline_report`
    returns the errors on them.

    Args:
        dataset: A D4RL name, a Minari id, an HDF5 or npz file, a dict of arrays, or a list of these.
        out: The run directory.
        seeds: Train one run for each of these seeds, in `out/seed-N`.
        device: "cpu", "cuda", "cuda:N", "mps" or "auto".
        save_every: The gradient steps of the longest running stage between saves of the resume state.
        workers: The number of processes that train `seeds`. By default, one per core.
        ray_address: "HOST:PORT" of a Ray cluster that trains `seeds`.
        wandb: Also log to Weights & Biases.
        **keywords: The keys of config.toml, with a dict for each table, and the following. `recipe`: the name of a
            preset. `config`: a TOML file, which keywords override. `trust_rows`: train even if data validation fails.
            `reward`: a function, or its "FILE.py:NAME", that replaces the dataset's rewards. `from_planner`: a planner
            whose denoiser is frozen and reused. `backbone`: short for `denoiser.backbone`. It, `critics` and
            `planning.solver` also take a user's class or function, or its "FILE.py:NAME".

    Returns:
        The run directory, or one for each of `seeds`.

    Raises:
        DiffplanError: If an argument or the dataset is invalid, or if `out` holds another run or other files.
    """
    options = RunOptions(device, save_every, wandb)
    if seeds is not None:
        seeds = _validate_seeds(seeds, keywords.get("seed"))
    for flag, value in drop_none_values(**{"--workers": workers, "--ray-address": ray_address}).items():
        if seeds is None:
            raise DiffplanError(f"{flag} {value} needs --seeds: it runs seeds concurrently, and one run is one process")
    if ray_address is None:
        select_device(device)  # fail before loading the dataset
    run = create_run(dataset, out, **keywords)
    if seeds is None:
        run.execute(options)
        _log_offline_report(run)
        return run.path

    runs = [replace(run, config=run.config.replace(seed=seed), path=run.path / f"seed-{seed}") for seed in seeds]
    with open_training_pool(device, workers, ray_address) as pool:
        for run in runs:
            with run.open_directory():
                pass  # reject a conflicting directory before any run starts
        list(execute_runs(runs, pool, options))
    for run in runs:
        _log_offline_report(run)
    return [run.path for run in runs]


def _log_offline_report(run: Run) -> None:
    if run.held_out and (report := read_offline_report(run.path)):
        logger.info(f"{run.path}: {NO_SIMULATOR_NOTE}\n{format_offline_report(report)}")


@translate_device_errors()
def create_run(
    dataset: Sources,
    out: PathLike,
    *,
    config: PathLike | None = None,
    reward: str | Objective | None = None,
    from_planner: PathLike | None = None,
    **keywords: Any,
) -> Run:
    """Load the dataset and resolve the config of a run, without writing anything. See `train` for the arguments."""
    for name, path in {"out": out, **drop_none_values(config=config, from_planner=from_planner)}.items():
        if not isinstance(path, str | os.PathLike):
            raise DiffplanError(f"{name} must be a path, got {path!r:.60}")
    base = None if from_planner is None else read_checkpoint(from_planner, keywords.get("backbone") or ())
    loaded, train_config = load_dataset_and_config(dataset, config, keywords, base, require_rewards=reward is None)
    summary = loaded.summarize()
    if reward is not None:
        if loaded.task.has_goal:
            raise DiffplanError("goal-conditioned training uses no reward; pass an objective when planning instead")
        loaded = relabel_rewards(loaded, reward)
        summary = summary.replace(sha256=loaded.summarize().sha256, notes=(*summary.notes, CUSTOM_REWARD_NOTE))
    held_out = None
    if not loaded.task.has_simulator:
        if len(loaded.rewards) < 2:
            raise DiffplanError(f"{loaded.name} has one transition, but training with no simulator holds some out")
        loaded, held_out = split_dataset(loaded)
        loaded = resolve_action_bounds(loaded, train_config)
        base_notes = [OTHER_DATA_NOTE] if base and base.metadata.data.sha256 != summary.sha256 else []
        summary = summary.replace(notes=(*summary.notes, describe_action_bounds(loaded), *base_notes))
    if not (train_config.prior_only or has_reward_signal(loaded)):
        summary = summary.replace(notes=(*summary.notes, CONSTANT_REWARD_NOTE.format(loaded.rewards[0])))
    return Run(loaded, summary, train_config, Path(out).expanduser(), base, reward is not None, held_out)


def load_dataset_and_config(
    sources: Sources,
    config_path: PathLike | None,
    keywords: Mapping[str, Any],
    base: Checkpoint | None = None,
    *,
    require_rewards: bool = True,
) -> tuple[Dataset, TrainConfig]:
    """Return the validated dataset and its complete config. `keywords` are config keys, `recipe` and `trust_rows`."""
    keywords = drop_none_values(**keywords)
    skip_validation = check_boolean("trust_rows", keywords.pop("trust_rows", False))
    overrides = load_overrides(config_path, keywords, FROZEN_KEYS if base else ())
    requested = validate_overrides(overrides)
    dataset = load_dataset(
        sources,
        requested.task,
        requested.physics,
        requested.time_limit,
        requested.env_arguments,
        skip_validation,
        require_rewards=require_rewards and not requested.prior_only,
    )
    task = dataset.task
    if task.has_simulator and (keys := [key for key in ACTION_BOUND_KEYS if key in overrides]):
        raise DiffplanError(f"{keys[0]} applies only with no simulator; the action space of {task.name} has the bounds")
    if base:
        base_task, base_config = base.metadata.task, base.metadata.train_config
        if base_task.name != task.name:
            raise DiffplanError(f"{base.name} plans for {base_task.name}, but the dataset's task is {task.name}")
        if base_task.observation_keys != task.observation_keys:
            raise DiffplanError(
                f"{base.name} has the observation keys {dict(base_task.observation_keys)}, "
                f"but the dataset has {dict(task.observation_keys)}"
            )
        overrides = drop_none_values(**{key: base_config.get(key) for key in ACTION_BOUND_KEYS}) | overrides
    return dataset, resolve_config(dataset, overrides, base)


def _validate_seeds(seeds: Any, seed: Any) -> list[int]:
    if seed is not None:
        raise DiffplanError(f"seed and seeds are mutually exclusive, got seed={seed!r} and seeds={seeds!r:.60}")
    if isinstance(seeds, str | bytes) or not isinstance(seeds, Iterable):
        raise DiffplanError(f"seeds must be a list of integers, got {seeds!r:.60}")
    values = [check_integer("each of seeds", value, maximum=MAX_SEED) for value in islice(seeds, MAX_SEED_COUNT + 1)]
    if not 1 <= len(values) <= MAX_SEED_COUNT or len(set(values)) < len(values):
        raise DiffplanError(f"seeds must be 1 to {MAX_SEED_COUNT:,} unique integers, got {seeds!r:.60}")
    return values
