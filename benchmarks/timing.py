"""The timers and the Markdown output that the sections of speed.py share."""

import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

CORE_COUNT = joblib.cpu_count()
IS_SMOKE_TEST = "--smoke" in sys.argv


def select_size[Size](full: Size, smoke: Size) -> Size:
    return smoke if IS_SMOKE_TEST else full


def time_call(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_calls(function: Callable[[], Any], seconds: float, min_count: int = 3) -> np.ndarray:
    """Return the duration of each call of `function` in about `seconds`, after one warm-up call."""
    function()
    durations, deadline = [], time.perf_counter() + select_size(seconds, 0)
    while len(durations) < select_size(min_count, 1) or time.perf_counter() < deadline:
        durations.append(time_call(function))
    return np.array(durations)


def measure_median(function: Callable[[], Any], seconds: float = 1.0, min_count: int = 3) -> float:
    return float(np.median(time_calls(function, seconds, min_count)))


def measure_interleaved(functions: Mapping[str, Callable[[], Any]], round_count: int = 10) -> dict[str, float]:
    """Return the median duration of each function, measured in turns so that all see the same machine load."""
    rounds = [[measure_median(f, 0.1) for f in functions.values()] for _ in range(select_size(round_count, 1))]
    return dict(zip(functions, np.median(rounds, axis=0), strict=True))


def run_command(*arguments: Any, **options: Any) -> str:
    """Run `diffplan` with `arguments` and a flag for each of `options`, and return its output."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = subprocess.run(
        [sys.executable, "-m", "diffplan", *map(str, arguments), *flags], capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"diffplan {arguments[0]} failed: {result.stderr}")
    return result.stdout


def time_command(*arguments: Any, **options: Any) -> float:
    return time_call(partial(run_command, *arguments, **options))


def describe_processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
        name = f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return f"{CORE_COUNT} cores of {name}, with {torch.backends.cpu.get_cpu_capability()}"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.1 else f"{1e3 * seconds:.0f} ms"


def format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 20 else f"{ratio:.1f}×" if ratio >= 3 else f"{ratio:.2f}×"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, one row at a time."""
    print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
