"""Print results to stdout."""

import json
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from ..evaluate.report.formats import Table

REDIRECTED_WIDTH = 200  # characters; tables in a file or a pipe need no wrapping


def print_blocks(blocks: Iterable[Table | str]) -> None:
    """Print lines of text, and tables with their titles and notes. Empty tables are skipped."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = REDIRECTED_WIDTH
    for block in blocks:
        if isinstance(block, str):
            console.print(block, soft_wrap=True)
        elif block.rows:
            table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for heading, alignment in zip(block.header, block.alignments, strict=True):
                table.add_column(heading, justify=alignment, overflow="fold")
            for row in block.rows:
                table.add_row(*row)
            console.print(block.title, style="bold", soft_wrap=True)
            console.print(table)
            console.print(*block.notes, end="\n\n" if block.notes else "\n", soft_wrap=True)


def print_json(value: Any) -> None:
    """Print `value` as one line of strict JSON."""
    print(json.dumps(value, allow_nan=False))


def print_study(study: Any, details: bool = False) -> None:
    """Print the summary of a `Study`, and with `details` all its other tables."""
    from ..evaluate.report import terminal  # imports scipy, which other commands do not need

    print_blocks(terminal.build_study_summary(study, details))
