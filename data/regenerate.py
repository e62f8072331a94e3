"""Generate benchmark datasets, or stand-ins for them, from a maze's generator, a stored policy or noise."""

import numpy as np

from ..envs.registry import GENERATORS, TASK_REGISTRY, DatasetGenerator
from ..envs.tasks import find_task, get_spaces, resolve_goals
from ..utils.errors import DiffplanError
from ..utils.files import PathLike, check_new_file
from ..utils.provenance import Physics
from .behavior_policies import StochasticPolicy, TanhGaussianActor, UniformActor, read_actor
from .catalog import CATALOG, POLICY_CHECKSUMS, has_published_checksum
from .loading import inspect_dataset, resolve_source_path
from .writer import derive_first_seed, write_chunks, write_rollouts

DEFAULT_TRANSITION_COUNT = 1_000_000


def regenerate_dataset(
    source: PathLike,
    output_path: PathLike,
    *,
    transition_count: int | None = None,
    seed: int = 0,
    task: str | None = None,
    physics: Physics | None = None,
    workers: int | None = None,
    policy_path: PathLike | None = None,
) -> None:
    """Write a new dataset, labeled regenerated if the behavior is the benchmark's own, and otherwise stand-in.

    Args:
        source: A maze dataset such as "pointmaze-giant-stitch", or a D4RL name or file that has `metadata/policy`.
        output_path: A new file. It is npz if the name ends in .npz, otherwise HDF5.
        transition_count: By default 1,000,000, or the generator's own count for a maze.
        seed: Determines the draw.
        task: The task of `source`, if it cannot be inferred.
        physics: The physics of a locomotion task. By default, the one that replays `source`.
        workers: The number of processes for a policy network. By default, one for each core.
        policy_path: A file with the goal-reaching policy that AntMaze's generator requires, under `metadata/policy`.
    """
    check_new_file(output_path)
    name = source.rpartition("-v")[0] if isinstance(source, str) and source in CATALOG else source
    if isinstance(name, str) and (generator := GENERATORS.get(name)):
        if task is not None and find_task(task).name != generator.task_name:
            raise DiffplanError(f"{name} is a dataset of {generator.task_name}, but task is {task}")
        count = generator.transition_count if transition_count is None else transition_count
        chunks = generator.generate(
            derive_first_seed(seed), count, _read_generator_actor(generator, policy_path), workers
        )
        write_chunks(chunks, find_task(generator.task_name, physics), output_path, generator.provenance, count)
        return
    if isinstance(source, str) and source in TASK_REGISTRY:
        names = [name for name, generator in GENERATORS.items() if generator.task_name == source]
        advice = f"pass {' or '.join(names)}" if names else "pass a dataset that stores its policy, or --random"
        raise DiffplanError(f"{source} is a task, not a dataset; {advice}")
    if policy_path is not None:
        raise DiffplanError(f"--policy applies only to AntMaze datasets; the policy is read from {source} itself")

    path = resolve_source_path(source)
    actor, dataset = read_actor(path), inspect_dataset(path, task, physics)  # the transitions identify the task
    action_dim = dataset.actions.shape[1]
    actor.check_dimensions(path, dataset.observations.shape[1], action_dim)
    is_official = actor.sha256 in POLICY_CHECKSUMS.values() or has_published_checksum(path)
    count = DEFAULT_TRANSITION_COUNT if transition_count is None else transition_count
    policy, provenance = StochasticPolicy(actor, action_dim), "regenerated" if is_official else "stand-in"
    write_rollouts(dataset.task, policy, output_path, provenance, count, seed, workers)


def write_random_dataset(
    task: str,
    output_path: PathLike,
    *,
    transition_count: int | None = None,
    seed: int = 0,
    physics: Physics | None = None,
    workers: int | None = None,
) -> None:
    """Write a stand-in dataset of uniformly random actions in `task`. See `regenerate_dataset` for the arguments."""
    resolved_task = resolve_goals(find_task(task, physics))
    _, action_space = get_spaces(resolved_task)
    if not action_space.is_bounded():
        raise DiffplanError(f"uniform actions require a bounded action space, but {task} has {action_space}")
    low, high = (bound.ravel().astype(np.float32) for bound in (action_space.low, action_space.high))
    count = DEFAULT_TRANSITION_COUNT if transition_count is None else transition_count
    policy = StochasticPolicy(UniformActor(low, high), len(low))
    write_rollouts(resolved_task, policy, output_path, "stand-in", count, seed, workers)


def _read_generator_actor(generator: DatasetGenerator, policy_path: PathLike | None) -> TanhGaussianActor | None:
    if generator.policy_dims is None:
        if policy_path is not None:
            raise DiffplanError(f"{generator.name} has a scripted policy; remove --policy")
        return None
    if policy_path is None:
        raise DiffplanError(
            f"{generator.name} requires a goal-reaching policy; pass --policy FILE, which has it under metadata/policy"
        )
    path = resolve_source_path(policy_path)
    actor = read_actor(path)
    actor.check_dimensions(path, *generator.policy_dims)
    return actor
