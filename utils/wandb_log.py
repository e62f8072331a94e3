"""Optional logging to Weights & Biases. Nothing is imported or uploaded unless the user enables it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .errors import DiffplanError, make_missing_extra_error
from .validation import check_boolean


@contextmanager
def open_wandb_run(
    enabled: bool, job_type: str, config: dict[str, Any], **options: Any
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that logs one dict, or does nothing unless `enabled`. `options` go to `wandb.init`."""
    if not check_boolean("wandb", enabled):
        yield lambda values: None
        return
    try:
        import wandb
    except ImportError:
        raise make_missing_extra_error("--wandb", "wandb") from None
    try:
        project = wandb.setup().settings.project or "diffplan"
        run = wandb.init(project=project, job_type=job_type, config=config, **options)
    except wandb.Error as error:
        raise DiffplanError(f"wandb: {' '.join(str(error).split())}") from None
    with run:
        yield run.log
