import importlib
import operator
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from diffplan import DiffplanError
from diffplan.utils.pools import LocalPool
from diffplan.utils.source_hash import compute_code_hash
from diffplan.utils.user_code import PickleByValue, format_exception, load_function

# Each returns the GAIN of its own directory.
RULE_SOURCES = {
    "import": "import helpers\ndef get_gain():\n    return helpers.GAIN",
    "from import": "from helpers import read_gain\ndef get_gain():\n    return read_gain()",
    "import in function": "def get_gain():\n    import helpers\n    return helpers.GAIN",
    "import in nested function": (
        "def get_gain():\n    def read():\n        from helpers import GAIN\n        return GAIN\n    return read()"
    ),
    "indirect import in function": "from indirect import get_gain",
    "package": "from helper_package.gains import get_gain",
    "submodule in function": "def get_gain():\n    from helper_package import gains\n    return gains.get_gain()",
}


@pytest.fixture(autouse=True)
def _restore_import_state(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name, module in sys.modules.copy().items():
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write_project(directory, gain, rule_source=RULE_SOURCES["import"]):
    sources = {
        "rules.py": rule_source,
        "helpers.py": f"GAIN = {gain}\ndef read_gain():\n    return GAIN",
        "indirect.py": RULE_SOURCES["import in function"],
        "helper_package/__init__.py": f"GAIN = {gain}",
        "helper_package/gains.py": "def get_gain():\n    from . import GAIN\n    return GAIN",
    }
    for name, source in sources.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        os.utime(path, (0, 0))  # cached bytecode cannot detect an edit of the same size and time


def call_in_new_process(functions):
    code = "import pickle, sys; print([function() for function in pickle.load(sys.stdin.buffer)])"
    pickled = pickle.dumps([PickleByValue(function) for function in functions])
    return subprocess.check_output([sys.executable, "-c", code], input=pickled).decode().strip()


@pytest.mark.parametrize("name", RULE_SOURCES)
def test_each_directory_imports_its_own_helpers(name):
    for gain in (1, 2):
        write_project(f"project{gain}", gain, RULE_SOURCES[name])
    functions = [load_function(f"project{gain}/rules.py:get_gain", "rule") for gain in (1, 2)]
    hashes = [compute_code_hash(function) for function in functions]
    assert len(set(hashes) - {None}) == 2
    assert [function() for function in functions * 2] == [1, 2, 1, 2]
    assert [compute_code_hash(function) for function in functions] == hashes
    assert call_in_new_process(functions) == "[1, 2]"


@pytest.mark.parametrize("name", RULE_SOURCES)
def test_edited_helper_is_reloaded(name):
    for gain in (1, 2):
        write_project("project", gain, RULE_SOURCES[name])
        function = load_function("project/rules.py:get_gain", "rule")
        assert function() == gain
        assert pickle.loads(pickle.dumps(PickleByValue(function)))() == gain
        assert load_function("project/rules.py:get_gain", "rule") is function


def test_module_form_uses_its_directory_and_is_reloaded():
    for directory, gain in (("a", 1), ("b", 2), ("a", 3)):
        write_project(directory, gain)
        assert load_function("helpers:read_gain", "rule", Path(directory))() == gain


def test_helper_is_shared_with_script_only_in_same_directory(monkeypatch):
    write_project("a", 1)
    write_project("b", 2)
    monkeypatch.syspath_prepend(Path("a").resolve())
    monkeypatch.delitem(sys.modules, "helpers", raising=False)  # another test's
    helpers = importlib.import_module("helpers")
    helpers.GAIN = 5
    assert [load_function(f"{directory}/rules.py:get_gain", "rule")() for directory in "ba"] == [2, 5]
    assert sys.modules["helpers"] is helpers


def test_sibling_file_does_not_shadow_library(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    Path("colorsys.py").write_text("raise RuntimeError")
    Path("rules.py").write_text("from colorsys import rgb_to_hsv")
    assert load_function("rules.py:rgb_to_hsv", "rule")(1, 0, 0) == (0, 1, 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("rules.py", "specify the rule as file.py:function"),
        ("missing.py:f", "no such file for the rule f"),
        ("missing:f", "cannot load missing: ModuleNotFoundError"),
        ("rules.py:get_gian", "did you mean 'get_gain'"),
        ("helpers.py:GAIN", "must be a function, got int"),
        ("broken.py:f", r"cannot load broken.py: ZeroDivisionError: .* \(broken.py, line 2\)"),
    ],
)
def test_invalid_source_raises_clear_error(source, message):
    write_project(".", 1)
    Path("broken.py").write_text("\n1 / 0")
    with pytest.raises(DiffplanError, match=message):
        load_function(source, "rule")


def test_exception_is_formatted_as_one_line():
    assert format_exception(ValueError("first\n  second")) == "ValueError: first second"


def test_unpicklable_function_raises_clear_error():
    lock = threading.Lock()
    with pytest.raises(DiffplanError, match="cannot be sent to workers"):
        pickle.dumps(PickleByValue(lambda: lock))


def test_reused_workers_run_current_helpers():
    """Workers inherit `sys.path` and outlive a pool, so one that imported a helper itself would keep it."""
    for gains in ((1, 2), (3, 4)):
        for directory, gain in zip("ab", gains, strict=True):
            write_project(directory, gain, RULE_SOURCES["indirect import in function"])
        jobs = [PickleByValue(load_function(f"{directory}/rules.py:get_gain", "rule")) for directory in "abab"]
        assert sorted(LocalPool(2).map(operator.call, jobs)) == sorted(2 * gains)


def test_modules_that_import_each_other_are_sent_to_workers():
    Path("first.py").write_text("import second\nGAIN = 7\ndef get_gain():\n    return second.read_gain()")
    Path("second.py").write_text("def read_gain():\n    import first\n    return first.GAIN")
    function = load_function("first:get_gain", "rule")
    assert function() == 7
    Path("first.py").unlink()
    assert call_in_new_process([function]) == "[7]"
