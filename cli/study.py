"""The `study` command."""

from pathlib import Path

from . import options


def run_study(
    file: Path,
    /,
    *,
    out: Path,
    objective: str | None = None,
    metric: options.Metrics = (),
    dry_run: bool = False,
    details: options.Details = False,
    device: str | None = None,
    wandb: options.Wandb = False,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    json: options.Json = False,
) -> None:
    """Train, tune, test and report everything in a study file. Repeating the command resumes it.

    Args:
        file: A TOML file of datasets, training seeds, methods and sweeps.
        out: The directory for the runs and the report.
        objective: FILE.py:NAME of a function of a plan to maximize, in place of the file's.
        dry_run: Validate the study, print its schedule and estimated time, and stop.
        device: The device for training and planning: cpu, cuda, mps or auto. By default the file's, or cpu.
    """
    from ..study import plan_study, study
    from ..study.cost import describe_schedule, estimate_cost
    from ..utils.pools import open_pool
    from .output import print_blocks, print_json, print_study

    if dry_run:
        schedule = plan_study(file, out, objective=objective, metric=metric)
        with open_pool(workers, ray_address) as pool:
            if json:
                run_directories = [str(run.directory) for run in schedule.runs]
                print_json({"runs": run_directories, **estimate_cost(schedule, pool.workers)._asdict()})
            else:
                print_blocks(describe_schedule(schedule, pool.workers))
        return
    result = study(
        file,
        out,
        objective=objective,
        metric=metric,
        workers=workers,
        ray_address=ray_address,
        device=device,
        wandb=wandb,
    )
    if json:
        print_json(result.model_dump(mode="json"))
    else:
        print_study(result, details)
        print_blocks([f"Report: {out / 'report.html'}. Results table: {out / 'table.md'} and {out / 'table.tex'}."])
