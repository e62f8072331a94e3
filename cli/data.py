"""The `data` commands."""

from pathlib import Path

from ..utils.errors import DiffplanError
from ..utils.validation import drop_none_values
from . import options

HISTOGRAM_WIDTH = 40


def run_info(
    datasets: list[str],
    /,
    *,
    task: options.TaskName = None,
    physics: options.PhysicsName = None,
    time_limit: int | None = None,
    env_arguments: str | None = None,
    json: options.Json = False,
) -> None:
    """Summarize a dataset, and validate it against the simulator.

    Args:
        datasets: D4RL or OGBench names, Minari ids, or HDF5 or npz files.
        time_limit: The episode length in steps, if not the task's.
        env_arguments: Keyword arguments of the environment, as a JSON object.
    """
    from ..data.info import describe_dataset
    from ..data.loading import inspect_dataset
    from ..envs.tasks import parse_arguments
    from ..evaluate.report.formats import Table
    from .output import print_blocks, print_json

    arguments = None if env_arguments is None else parse_arguments(env_arguments)
    dataset = inspect_dataset(datasets, task, physics, time_limit, arguments)
    info = describe_dataset(dataset)
    if json:
        print_json(info)
        return
    lines = [
        "{name}: {origin} data, observation dimension {observation_size}, action dimension {action_size}",
        "Task: {task}, {physics} physics" if info["has_simulator"] else "Task: no simulator; --task names one",
        "{steps:,} transitions in {episodes:,} episodes",
        "Episodes: {terminated:,} terminated, {timeouts:,} truncated, {unfinished:,} unfinished",
    ]
    if dataset.has_rewards:
        score = "" if info["score"] is None else ", score {score:.1f}"
        lines.append("Return: mean {mean_return:.1f}, std {return_std:.1f}" + score)
    if info["replay_error"]:
        lines.append(
            "One-step replay error on {replay_error[rows]} transitions: median {replay_error[median]:.1e}, "
            "maximum {replay_error[worst]:.1e}; the simulator "
            + ("matches the data" if dataset.validation.dynamics_match else "does not match the data")
        )
    lines = [line.format(**info) for line in lines] + info["notes"]
    if dataset.validation.errors:
        lines.append("train rejects this dataset without --trust-rows.")
    edges, counts = info["histogram"]["edges"], info["histogram"]["counts"]
    bins = [
        [f"{low:z.0f} to {high:z.0f}", str(count), "█" * round(HISTOGRAM_WIDTH * count / max(counts))]
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]
    title = "Returns of episode-length segments" if dataset.segment_length else "Returns of complete episodes"
    histogram = Table(title, ["return", "episodes", ""], bins, label_column_count=3)
    print_blocks([*lines, "", histogram] if info["return_std"] else lines)


def run_fetch(names: list[str], /, *, json: options.Json = False) -> None:
    """Download datasets, verify them, and print their paths.

    Args:
        names: D4RL or OGBench names, such as hopper-medium-v2, maze2d-large-v1 or pointmaze-giant-stitch-v0.
    """
    from ..data.download import fetch_dataset
    from .output import print_blocks, print_json

    paths = {name: str(fetch_dataset(name)) for name in names}
    if json:
        print_json(paths)
    else:
        print_blocks(paths.values())


def run_regenerate(
    file: str,
    /,
    *,
    out: Path | None = None,
    random: bool = False,
    policy: Path | None = None,
    steps: int | None = None,
    seed: int = 0,
    task: options.TaskName = None,
    physics: options.PhysicsName = None,
    workers: options.Workers = None,
    json: options.Json = False,
) -> None:
    """Generate a dataset from a maze's scripted policy, a policy stored in a file, or random actions.

    It is labeled regenerated if the behavior is the benchmark's own, and otherwise stand-in.

    Args:
        file: A maze dataset such as maze2d-large, pointmaze-giant-stitch or antmaze-large-diverse, or a D4RL name or
            HDF5 file that has metadata/policy.
        out: The HDF5 or npz file to write. By default, FILE's name with -regenerated.hdf5 or -random.hdf5.
        random: FILE names a task, such as hopper, in which to take uniformly random actions.
        policy: For AntMaze, an HDF5 file with a goal-reaching policy under metadata/policy.
        steps: The number of transitions. By default, about a million.
        seed: Determines the draw.
    """
    from ..data.regenerate import regenerate_dataset, write_random_dataset

    path = out or Path(f"{Path(file.rpartition(':')[2]).stem}-{'random' if random else 'regenerated'}.hdf5")
    if not random:
        regenerate_dataset(
            file,
            path,
            transition_count=steps,
            seed=seed,
            task=task,
            physics=physics,
            workers=workers,
            policy_path=policy,
        )
    elif task is not None or policy is not None:
        raise DiffplanError("with --random, FILE names the task and there is no policy; remove --task and --policy")
    else:
        write_random_dataset(file, path, transition_count=steps, seed=seed, physics=physics, workers=workers)
    run_info([str(path)], json=json)


def run_collect(
    planner: options.PlannerName,
    /,
    *,
    out: Path | None = None,
    steps: int = 100_000,
    guidance: options.Guidance = "none",
    scale: float | None = None,
    temperature: float = 1.0,
    seed: int = 0,
    task: options.TaskModule = None,
    physics: options.PhysicsName = None,
    workers: options.Workers = None,
    json: options.Json = False,
    **parameters: options.RuleParameter,
) -> None:
    """Generate a dataset from a planner's rollouts, labeled collected.

    Args:
        out: The HDF5 or npz file to write. By default, the planner's name with -collected.hdf5.
        steps: The number of transitions.
        scale: The guidance scale. By default, the checkpoint's.
        temperature: Multiplies the sampler's noise.
        seed: Determines the draw.
    """
    from ..evaluate.collection import collect

    path = out or Path(f"{Path(planner).resolve().stem}-collected.hdf5")
    collect(
        planner,
        path,
        guidance,
        steps=steps,
        seed=seed,
        task=task,
        physics=physics,
        workers=workers,
        temperature=temperature,
        **drop_none_values(scale=scale),
        **options.parse_rule_parameters(run_collect, [guidance], parameters),
    )
    run_info([str(path)], json=json)
