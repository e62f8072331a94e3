"""Progress bars and log messages. Both go to stderr, so that stdout holds only results."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

type AdvanceFunction = Callable[..., None]

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    """Print through `console`, which keeps messages above an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), soft_wrap=True)


logger = logging.getLogger("diffplan")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


@contextmanager
def show_progress(label: str, total: int, completed: int = 0) -> Iterator[AdvanceFunction]:
    """Yield `advance(count, note=...)`. The bar is visible only in terminals and notebooks."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("ETA"),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    is_hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, disable=is_hidden, refresh_per_second=2) as progress:
        task = progress.add_task(label, total=total, completed=completed, note="")
        yield lambda count, **fields: progress.update(task, advance=count, **fields)
