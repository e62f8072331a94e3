"""The `train` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from . import options

Bounds = Annotated[list[float] | None, Parameter(consume_multiple=True, negative=())]


def run_train(
    datasets: list[str],
    /,
    *,
    out: Path,
    task: options.TaskName = None,
    physics: options.PhysicsName = None,
    time_limit: int | None = None,
    env_arguments: str | None = None,
    action_low: Bounds = None,
    action_high: Bounds = None,
    trust_rows: bool = False,
    recipe: str | None = None,
    config: Path | None = None,
    seed: int | None = None,
    seeds: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    steps: int | None = None,
    horizon: int | None = None,
    backbone: str | None = None,
    critics: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    solver: str | None = None,
    reward: str | None = None,
    from_planner: Annotated[str | None, Parameter(name="--from")] = None,
    device: str = "cpu",
    save_every: int = 500,
    workers: int | None = None,
    ray_address: str | None = None,
    wandb: options.Wandb = False,
    json: options.Json = False,
) -> None:
    """Train a planner. Repeating the command resumes it.

    Data of no known task trains with no simulator, and the run reports its errors on held-out episodes.

    Args:
        datasets: D4RL names, Minari ids, or HDF5 or npz files.
        out: The run directory.
        time_limit: The maximum number of steps in an episode. By default, the task's.
        env_arguments: Keyword arguments for the environment, as a JSON object.
        action_low: With no simulator, the lower bound of all actions, or of each. By default, the data's minimum.
        action_high: With no simulator, the upper bound of all actions, or of each. By default, the data's maximum.
        trust_rows: Train even if data validation fails.
        recipe: The preset: default, long for a horizon of 32, or diffuser for Diffuser's networks and sampler settings.
        config: A TOML config file. Flags override it.
        seed: The training seed. By default, 0.
        seeds: Train several seeds concurrently, in OUT/seed-N.
        steps: Cap the gradient steps of every stage.
        horizon: The number of steps in a plan.
        backbone: unet, transformer, diffuser-unet, or a custom backbone as FILE.py:CLASS.
        critics: Any of critic, actor_critic, progress, return, or a custom critic as FILE.py:CLASS.
        solver: The planner's default solver: ddim, ddpm, dpmpp2m, or a custom solver as FILE.py:NAME.
        reward: FILE.py:FUNCTION of a reward that replaces the dataset's.
        from_planner: Freeze this planner's denoiser, and train only the critics and the value model.
        device: cpu, cuda, mps, or auto for the first GPU found. The GPU paths are untested.
        save_every: Gradient steps of the longest running stage between saves.
        workers: The number of processes that train --seeds. Needs --seeds. By default, one per core.
        ray_address: HOST:PORT of a running Ray cluster that trains --seeds. Needs --seeds.
    """
    from ..envs.tasks import parse_arguments
    from ..train import read_offline_report, train
    from .output import print_blocks, print_json

    result = train(
        datasets, out, seeds=seeds, config=config, reward=reward, from_planner=from_planner, trust_rows=trust_rows,
        device=device, save_every=save_every, workers=workers, ray_address=ray_address, wandb=wandb,
        task=task, physics=physics, time_limit=time_limit, action_low=action_low, action_high=action_high,
        env_arguments=env_arguments and parse_arguments(env_arguments),
        recipe=recipe, seed=seed, steps=steps, horizon=horizon, backbone=backbone, critics=critics, solver=solver,
    )  # fmt: skip
    run_paths = result if isinstance(result, list) else [result]
    reports = [report for path in run_paths if (report := read_offline_report(path))]
    if json:
        print_json({"runs": [str(path) for path in run_paths]} | ({"offline": reports} if reports else {}))
    else:
        suffix = ", with no simulator to validate the data or to score the planner" if reports else ""
        print_blocks(f"trained {path}{suffix}" for path in run_paths)
