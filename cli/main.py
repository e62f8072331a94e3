"""The command tree, and the conversion of exceptions to one-line error messages."""

import atexit
import codecs
import gc
import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import get_args

from cyclopts import App, ArgumentCollection, CycloptsError, Parameter

from ..utils.errors import DiffplanError

# By help section: the command, its module and its description. Command NAME calls `run_NAME` in that module.
COMMANDS = {
    "Planners": [
        ("train", "training", "Train a planner on offline data. Repeat the command to resume it."),
        ("evaluate", "planners", "Evaluate a planner under one guidance rule in the simulator."),
        ("compare", "planners", "Compare guidance rules on paired seeds, each tuned with the same budget."),
        ("study", "study", "Train, tune, evaluate and report everything in a study file. Repeat it to resume."),
        ("render", "planners", "Render one episode of several rules side by side, and plot their plans."),
        ("export", "planners", "Export a guided planner as one ONNX graph, from observation and noise to action."),
    ],
    "Experiments": [
        ("geometry", "experiments", "Run the gradient rules on a subspace, a box and a sphere with known optima."),
        ("track", "experiments", "Track reference paths with a learned prior, and execute the plans open loop."),
    ],
}
DATA_COMMANDS = {
    "info": "Summarize a dataset, and validate it against the simulator.",
    "fetch": "Download datasets, verify them, and print their paths.",
    "regenerate": "Generate a dataset from a maze's scripted policy, a policy stored in a file, or random actions.",
    "collect": "Generate a dataset from a planner's rollouts.",
}

# For streams whose encoding lacks these characters, as when Windows redirects output to a file.
ASCII_REPLACEMENTS = dict(zip("−±×≤≥ση…†", ["-", "+/-", "x", "<=", ">=", "sigma", "eta", "...", "*"], strict=True))
# torch, ONNX Runtime and MuJoCo report a failed allocation as a generic exception with one of these messages.
ALLOCATION_FAILURE = re.compile(
    r"(can't|cannot|could not|failed to) allocate|out of memory|not enough memory|bad[_ ]alloc", re.IGNORECASE
)
UNKNOWN_HOME_DIRECTORY = "Could not determine home directory"  # pathlib's RuntimeError for ~NAME


def _check_integer_flags(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Reject a fraction for an integer flag, which cyclopts would round. Exact values such as 1e6 are accepted."""
    for argument in arguments:
        if int in (types := _list_leaf_types(argument.hint)) and float not in types:
            for token in argument.tokens:
                with suppress(InvalidOperation):  # not a number, which cyclopts reports
                    if (number := Decimal(token.value)) != number.to_integral_value():
                        raise DiffplanError(f"{argument.name} must be an integer, got {token.value}")


def _list_leaf_types(hint: object) -> list[object]:
    return [leaf for member in get_args(hint) for leaf in _list_leaf_types(member)] or [hint]


app = App(
    name="diffplan",
    help="Train a diffusion planner on offline data, run it in MuJoCo, and compare guidance rules.",
    default_parameter=Parameter(negative=()),
    config=_check_integer_flags,
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
data_app = App(name="data", help="Inspect, download and generate datasets.")
app.command(data_app)
for group, commands in COMMANDS.items():
    for name, module, description in commands:
        app.command(f"{__package__}.{module}:run_{name}", name=name, help=description, group=group)
for name, description in DATA_COMMANDS.items():
    data_app.command(f"{__package__}.data:run_{name}", name=name, help=description)


def run() -> int:
    """Call `main` as the process's entry point. Garbage collection over torch's objects would add a second."""
    gc.set_threshold(10_000, 10, 100)
    # Extensions built with nanobind, such as triton, report frozen objects as leaks after the last exit handler.
    atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))
    try:
        return main()
    finally:
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    codecs.register_error("transliterate", _transliterate_characters)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="transliterate")
    try:
        app(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        return _print_error(error, 2)
    except DiffplanError as error:
        return _print_error(error)
    except OSError as error:
        return _print_error(f"{error.strerror}: {error.filename}" if error.filename else error)
    except KeyboardInterrupt:
        return _print_error("interrupted; train, study and compare --out resume when the command is repeated", 130)
    except Exception as error:
        if isinstance(error, MemoryError) or ALLOCATION_FAILURE.search(str(error)):
            return _print_error("out of memory; use less data, fewer candidates or workers, or a smaller batch size")
        if str(error).startswith(UNKNOWN_HOME_DIRECTORY):
            return _print_error("a path starts with ~, but that home directory does not exist")
        raise
    return 0


def _transliterate_characters(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    characters = error.object[error.start : error.end]
    return "".join(ASCII_REPLACEMENTS.get(character, ascii(character)[1:-1]) for character in characters), error.end


def _print_error(message: object, status: int = 1) -> int:
    print("error:", *str(message).split(), file=sys.stderr)
    return status
