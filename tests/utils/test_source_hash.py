import dataclasses
import enum
import functools
import linecache
import operator
import os
import subprocess
import sys
import threading
import time
import typing
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from diffplan.utils.source_hash import compute_code_hash, compute_package_hash
from diffplan.utils.user_code import PickleByValue, load_function

SOURCE = """
import numpy as np
import {helpers}

LIMITS = {{"low": np.array([1.0, 2.0]), "names": {{"a", "b", "c"}}}}

def double(x):
    return 2 * x

def compute_reward(x):
    return double({helpers}.shift(x)) + sum(LIMITS["low"][i] for i in range(2))
"""
PORTABLE_SOURCE = """
import dataclasses, enum, functools, math, typing

@dataclasses.dataclass(frozen=True)
class Options:
    weight: float = 1.0
    names: tuple = dataclasses.field(default_factory=tuple)

class Pair(typing.NamedTuple):
    low: float = 0.0

class Mode(enum.Enum):
    FAST = 1

def scale(x: float, *, mode=Mode.FAST) -> float:
    from math import tau
    return [math.exp(f"{x!r:>{Pair().low}}" == "") * Options().weight * tau for _ in (1, 2) if mode]

function = functools.partial(scale, 2.0)
"""


def load_reward(directory, helpers, old="", new=""):
    Path(directory).mkdir(exist_ok=True)
    Path(directory, f"{helpers}.py").write_text("import time\nOFFSET = 1\ndef shift(x):\n    return x + OFFSET\n")
    Path(directory, "goals.py").write_text(SOURCE.format(helpers=helpers).replace(old, new), encoding="utf-8-sig")
    return load_function("goals.py:compute_reward", "reward", Path(directory))


def assert_hash_tracks(value, changes):
    hashes = [compute_code_hash(value)]
    for change in changes:
        change()
        hashes.append(compute_code_hash(value))
    assert None not in hashes
    assert len(set(hashes)) == len(hashes)
    assert compute_code_hash(value) == hashes[-1]


def test_hash_tracks_helpers_and_globals():
    reward = load_reward("a", "helpers_one")
    assert_hash_tracks(reward, [lambda: setattr(sys.modules["helpers_one"], "OFFSET", 5)])
    edits = [("", ""), ("2 * x", "200 * x"), ("2.0]", "2.5]")]
    assert len({compute_code_hash(load_reward("a", "helpers_one", *edit)) for edit in edits} - {None}) == 3


@pytest.mark.parametrize(
    "edit", [("def double", "# comment\n\ndef double"), ("2 * x", "(2*x)  # twice"), ("LIMITS =", "unused = LIMITS =")]
)
def test_hash_ignores_formatting_location_and_unused_code(edit):
    expected = compute_code_hash(load_reward("a", "helpers_two"))
    assert expected is not None
    assert compute_code_hash(PickleByValue(load_reward("b", "helpers_two", *edit))) == expected


def test_hash_tracks_function_from_installed_package():
    load_reward("site-packages", "helpers_installed")
    shift = load_function("helpers_installed:shift", "reward")
    assert_hash_tracks(shift, [lambda: setattr(sys.modules["helpers_installed"], "OFFSET", 5)])


def test_hash_is_same_in_other_process_without_torch():
    expected = compute_code_hash(load_reward("b", "helpers_three"))
    code = "from diffplan.utils import source_hash, user_code; import sys"
    code += "; print(source_hash.compute_code_hash(user_code.load_function('b/goals.py:compute_reward', '')))"
    code += "; assert 'torch' not in sys.modules"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected


def test_hash_is_stable_across_python_versions():
    """Checkpoints store tuned settings under this hash. Python 3.14 and 3.15 both give this value."""
    Path("portable.py").write_text(PORTABLE_SOURCE)
    assert compute_code_hash(load_function("portable.py:function", "rule"))[:16] == "66fb721390dc42e3"


def test_library_version_counts_only_on_request(monkeypatch):
    before = [compute_code_hash(np.exp, with_versions=flag) for flag in (False, True)]
    monkeypatch.setattr(np, "__version__", "0.0")
    assert compute_code_hash(np.exp) == before[0]
    assert compute_code_hash(np.exp, with_versions=True) != before[1]


@pytest.mark.parametrize(
    "expression", ["module.GAINS[0]", "getattr(module, 'GAI' + 'NS')", "vars(module)['GAINS']", "get(module)"]
)
def test_hash_tracks_module_passed_as_argument(expression):
    Path("rules.py").write_text(
        "import operator, hashed_config\nget = operator.attrgetter('GAINS')\n"
        f"def read_gain(module):\n    return {expression}\n"
        "def rule(x):\n    return read_gain(hashed_config), hashed_config.BIAS\n"
    )
    hashes = []
    for gain in (1, 2):
        Path("hashed_config.py").write_text(f"GAINS = [{gain}]\nBIAS = 0\n")
        hashes.append(compute_code_hash(rule := load_function("rules.py:rule", "rule")))
    assert len(set(hashes) - {None}) == 2
    assert_hash_tracks(rule, [lambda: setattr(rule.__globals__["hashed_config"], "GAINS", [3])])


def test_hash_tracks_closed_over_values():
    @dataclasses.dataclass
    class Options:
        weight: float = 1.0

        @property
        def twice(self):
            return 2 * self.weight

    class Pair(typing.NamedTuple):
        low: float

    class Mode(enum.Enum):
        FAST, SLOW = 1, 2

    tensor, array, number, layer, options = torch.ones(2), np.ones(2), 1, torch.nn.Linear(1, 1), Options()
    values, config = [Pair(1), Mode.FAST], ModuleType("config")
    get_number = functools.cache(lambda: number)
    relu, exp = torch.relu, np.exp

    def compute_objective(x, bias=0, *, gain=1):
        return relu(tensor) + exp(array) + get_number() + layer(x) + options.twice, values, config

    def set_number():
        nonlocal number
        number = 2

    objective = functools.partial(compute_objective, gain=2)
    changes = [
        tensor.zero_,
        lambda: setattr(tensor, "unit", 2),
        lambda: array.fill(3),
        layer.weight.data.zero_,
        lambda: setattr(options, "weight", 2),
        lambda: operator.setitem(values, 0, Pair(2)),
        lambda: operator.setitem(values, 1, Mode.SLOW),
        lambda: setattr(config, "GAIN", 2),
        lambda: setattr(compute_objective, "__defaults__", (1,)),
        lambda: objective.keywords.update(gain=3),
        set_number,
    ]
    assert_hash_tracks(objective, changes)


def test_hash_tracks_state_that_pickling_omits():
    class Rule:
        gain = 1

        def __getstate__(self):
            return None

        @torch.no_grad()
        def __call__(self):
            return self.gain * factor[0]

    rule, factor = Rule(), [1]
    changes = [lambda: setattr(Rule, "gain", 2), lambda: setattr(rule, "gain", 3), lambda: factor.insert(0, 2)]
    assert_hash_tracks(rule, changes)


def test_distinct_values_have_distinct_hashes():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        (1,),
        [1],
        0.0,
        -0.0,
        torch.tensor(2**60),
        torch.tensor(2**60 + 1),
        torch.tensor(1j),
    ]
    values += [lambda x: x + 1, lambda x: x + 2, torch.ones(1, dtype=torch.bfloat16), np.ones(1), np.ones((1, 1))]
    assert len({compute_code_hash(value) for value in values} - {None}) == len(values)


def run_notebook_cell(monkeypatch, namespace, *statements):
    """Compile each statement separately, and register the cell's source, as IPython does."""
    filename, lines = f"<cell-{hash(statements)}>", [f"{statement}\n" for statement in statements]
    monkeypatch.setitem(linecache.cache, filename, (0, None, lines, filename))
    for index, line in enumerate(lines):
        exec(compile("\n" * index + line, filename, "exec"), namespace)


def test_hash_tracks_notebook_edits(monkeypatch):
    namespace = {"__name__": "__main__"}
    run_cell = functools.partial(run_notebook_cell, monkeypatch, namespace)
    run_cell("import math", "GAIN = 1", "def helper(x): return x", "def rule(x): return GAIN * math.exp(helper(x))")
    assert_hash_tracks(namespace["rule"], [lambda: run_cell("def helper(x): return -x"), lambda: run_cell("GAIN = 2")])


def test_hash_is_none_if_source_differs_from_loaded_code():
    Path("edited.py").write_text("def rule(x):\n    return 12345 * x\n")
    rule = load_function("edited.py:rule", "rule")
    Path("edited.py").write_text("def rule(x):\n    return 54321 * x\n")
    assert compute_code_hash(rule) is None


@pytest.mark.parametrize(
    "value",
    [
        lambda: time.time(),
        lambda: os.environ["A"],
        lambda: np.load("a.npy"),
        lambda: Path("a").read_text(),
        lambda: __import__("time"),
        eval("lambda: 'no source'"),
        threading.Lock(),
        torch.eye(2).to_sparse(),
        list(range(200_000)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_hash_is_none_if_input_cannot_be_inspected(value):
    assert compute_code_hash(value) is None


def test_impure_code_is_hashed_on_request():
    functions = [lambda: time.time() + np.load("a.npy"), lambda: time.time() - np.load("a.npy")]
    assert len({compute_code_hash(function, allow_impure=True) for function in functions} - {None}) == 2


def test_package_hash_covers_linked_subpackages(monkeypatch):
    for directory in ("hashed_package", "elsewhere"):
        Path(directory).mkdir()
        Path(directory, "__init__.py").touch()
    Path("hashed_package/linked").symlink_to("../elsewhere")
    monkeypatch.syspath_prepend(Path.cwd())
    before = compute_package_hash.__wrapped__("hashed_package")
    Path("elsewhere/__init__.py").write_text("GAIN = 2")
    assert compute_package_hash.__wrapped__("hashed_package") != before
