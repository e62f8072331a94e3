"""The resources that `evaluate`, `compare` and `study` hold while they run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..planner.backend.devices import select_device
from ..utils.errors import DiffplanError
from ..utils.files import PathLike
from ..utils.pools import Pool, open_pool
from ..utils.wandb_log import open_wandb_run
from .report.manifest import check_report_directory
from .results import StudyResult
from .rollout.cache import EpisodeCache, open_episode_cache


@dataclass(frozen=True)
class EvaluationResources:
    output_directory: Path | None
    cache: EpisodeCache
    pool: Pool
    log_to_wandb: Callable[[dict[str, Any]], None]

    def log_study(self, study: StudyResult) -> None:
        """Log the means of every evaluation, under PLANNER/METHOD, and those of a sweep under SETTING=VALUE too."""
        points = ((f"{sweep.setting}={point.value}/", point) for sweep in study.sweeps for point in sweep.points)
        for prefix, analysis in [("", study), *points]:
            for entry in analysis.evaluations:
                path, metrics = f"{prefix}{entry.planner}/{entry.guidance}", entry.get_summary_metrics()
                self.log_to_wandb({f"{path}/{name}": value for name, value in metrics.items()})

    def write_report(self, study: StudyResult) -> None:
        """Write the report of `study` to `output_directory`, if there is one."""
        if self.output_directory is not None:
            from .report.writer import write_report  # matplotlib is slow to import

            write_report(study, self.output_directory)


@contextmanager
def open_resources(
    job_type: str,
    description: dict[str, Any],
    out: PathLike | None,
    workers: int | None,
    ray_address: str | None,
    wandb: bool,
    device: str | None,
) -> Iterator[EvaluationResources]:
    """Lock the directory `out`, and open its cache, the pool, and a W&B run with `job_type` and `description`."""
    if select_device(device or "cpu").type != "cpu":
        if ray_address is not None:
            raise DiffplanError(f"episodes on a Ray cluster run on its CPUs; remove device={device!r}")
        workers = 1 if workers is None else workers  # each process would hold its own context on the GPU
    directory = None if out is None else Path(out).expanduser()
    with open_pool(workers, ray_address) as pool, open_episode_cache(directory) as cache:
        if directory is not None:
            check_report_directory(directory)
        with open_wandb_run(wandb, job_type, description) as log:
            yield EvaluationResources(directory, cache, pool, log)
