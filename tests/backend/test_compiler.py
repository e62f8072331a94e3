"""User code runs as a graph where it can, and a graph is never stale."""

import copy
import functools
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from numpy.random import default_rng

from diffplan import DiffplanError
from diffplan.planner.backend.compiler import MAX_CACHE_SIZE, Compiler, Program, export_onnx
from diffplan.planner.backend.eager import EagerFunction
from diffplan.planner.backend.runtime import OnnxFunction, onnxruntime
from diffplan.utils.user_code import load_function

INPUTS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def make_examples(batch_size, generator):
    return {"x": torch.randn(batch_size, 3, generator=generator)}


def make_program(function):
    return Program(lambda device: function, make_examples, key=None, user_code=(function,))


@pytest.fixture
def eager_calls(monkeypatch):
    calls, call = [], EagerFunction.__call__
    monkeypatch.setattr(EagerFunction, "__call__", lambda self, *arrays: calls.append(1) or call(self, *arrays))
    return calls


def assert_tracks_changes(function, changes, expect_graph=True):
    """After each change, both entry points must give torch's new result."""
    compiler, results = Compiler(), []
    for change in [lambda: None, *changes]:
        change()
        results.append(function(torch.tensor(INPUTS)).numpy(force=True))
        for _ in range(2 ** len(changes) + 1):  # enough calls to reach the retrace threshold
            np.testing.assert_allclose(compiler.run(make_program(function), INPUTS), results[-1], atol=1e-5)
        compiled = pickle.loads(pickle.dumps(compiler.compile(make_program(function))))
        np.testing.assert_allclose(compiled(INPUTS), results[-1], atol=1e-5)
        assert isinstance(compiled, OnnxFunction) or not expect_graph
    assert len({result.tobytes() for result in results}) == len(results)


def test_builtin_program_is_traced_once_per_key_and_batch_size(eager_calls):
    compiler = Compiler()
    sine, cosine = (Program(lambda device, f=f: f, make_examples, f.__name__) for f in (torch.sin, torch.cos))
    assert compiler.compile(sine) is compiler.compile(sine) is not compiler.compile(sine, batch_size=1)
    np.testing.assert_allclose(compiler.run(sine, INPUTS), np.sin(INPUTS), atol=1e-6)
    np.testing.assert_allclose(compiler.run(cosine, INPUTS), np.cos(INPUTS), atol=1e-6)
    assert not eager_calls


def test_cache_size_is_bounded():
    compiler = Compiler()
    for key in range(MAX_CACHE_SIZE + 2):
        compiler.compile(Program(lambda device: torch.sin, make_examples, key), batch_size=1)
    assert len(compiler._functions) == MAX_CACHE_SIZE


def test_changed_tensor_reuses_graph(eager_calls):
    targets = torch.tensor([[-0.5], [0.0], [0.5], [0.9]])
    compiler, program = Compiler(), make_program(lambda x: x - targets.data)

    def assert_current():
        np.testing.assert_allclose(compiler.run(program, INPUTS, batch_size=4), INPUTS - targets.numpy())

    assert_current()
    targets *= -1
    assert_current()
    targets.numpy()[:] = 0.3  # torch's version counter does not change
    assert_current()
    targets = torch.full((4, 1), -0.3)
    assert_current()
    assert len(eager_calls) == 1


def test_compiled_function_keeps_values_at_compile_time():
    offset = torch.zeros(3)
    compiled = Compiler().compile(make_program(lambda x: x + offset))
    offset += 1
    np.testing.assert_array_equal(compiled(INPUTS), INPUTS)


def test_graph_tracks_containers_arrays_and_helpers():
    options, array, number = {"sign": 1}, np.zeros(1), 0.5

    def shift(x):
        return x - number

    def set_number():
        nonlocal number
        number = 2

    changes = [lambda: options.update(sign=-1), lambda: array.fill(-1), set_number]
    assert_tracks_changes(lambda x: options["sign"] * (shift(x) - torch.tensor(array)).float(), changes)


def test_graph_tracks_attributes_of_tensor():
    tensor = torch.ones(3, requires_grad=True)
    tensor.gain, tensor.offset, tensor.grad = 1.0, torch.zeros(3), torch.zeros(3)
    changes = [lambda: setattr(tensor, "gain", 2.0), lambda: tensor.offset.add_(1), lambda: tensor.grad.add_(1)]
    assert_tracks_changes(lambda x: x * tensor.gain + tensor.offset + tensor.grad, changes)


@pytest.mark.parametrize(
    "read",
    [
        lambda tensor: tensor.T,
        lambda tensor: tensor.real,
        lambda tensor: tensor.as_subclass(torch.Tensor),
        lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
        lambda tensor: torch.Tensor(tensor),
        lambda tensor: torch.asarray(tensor, copy=True),
        lambda tensor: torch.from_dlpack(tensor),
        lambda tensor: torch.from_dlpack(torch.to_dlpack(tensor)),
        lambda tensor: torch.empty(0).set_(tensor.untyped_storage()) * 1,
        lambda tensor: tensor._base * 1,
        lambda tensor: float(f"{tensor[0, 0]:.3f}"),
        copy.copy,
        copy.deepcopy,
    ],
)
def test_graph_tracks_tensor_however_it_is_read(read):
    tensor = torch.ones(1).view(1, 1)
    assert_tracks_changes(lambda x: x * read(tensor), [lambda: tensor.add_(1)], expect_graph=False)


def test_graph_tracks_state_of_callable_object():
    class Gain(torch.nn.Module):
        exponent = 1

        def __init__(self):
            super().__init__()
            self.weight, self.offset = torch.nn.Parameter(torch.ones(3), requires_grad=False), torch.zeros(3)

        def forward(self, x):
            return self.weight * x**self.exponent + self.offset

    gain = Gain()
    changes = [lambda: gain.weight.add_(1), lambda: setattr(gain, "offset", torch.ones(3))]
    assert_tracks_changes(functools.partial(gain), [*changes, lambda: setattr(Gain, "exponent", 2)])


def test_graph_tracks_module_passed_as_argument(monkeypatch):
    Path("gain_config.py").write_text("GAIN = 1.0\nBIAS = 0.0\n")
    Path("rules.py").write_text(
        "import gain_config\n"
        "def read_gain(module):\n    return module.GAIN\n"
        "def scale(x):\n    return x * read_gain(gain_config) + gain_config.BIAS\n"
    )
    scale = load_function("rules.py:scale", "rule")
    assert_tracks_changes(scale, [lambda: setattr(sys.modules["gain_config"], "GAIN", 3.0)])


def test_graph_tracks_notebook_edits_without_source(monkeypatch):
    config = ModuleType("notebook_config")
    config.gains = [1.0]
    monkeypatch.setitem(sys.modules, config.__name__, config)
    namespace = {"__name__": "__main__", "config": config}
    exec("def helper(x): return x\ndef scale(x): return config.gains[0] * helper(x)", namespace)
    changes = [
        lambda: exec("def helper(x): return x + 1", namespace),
        lambda: setattr(namespace["helper"], "__code__", (lambda x: x + 2).__code__),  # as %autoreload does
        lambda: config.gains.insert(0, 5.0),
    ]
    assert_tracks_changes(namespace["scale"], changes)


def test_changing_number_is_not_retraced_on_each_call(capsys):
    compiler = Compiler()
    for target in np.linspace(0, 1, 70).tolist():
        compiler.run(make_program(lambda x, target=target: x - target), INPUTS)
    assert len(compiler._functions) == 1
    assert capsys.readouterr().err.count("store it in a tensor") == 1


def make_logging_function(log):
    return lambda x: log.append(len(x)) or x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * min(1, 1e6 / x.abs().max().item()), "to Python"),
        (lambda x: x + 0 * time.time(), "it uses time"),
        (lambda x: x + 0 * np.random.default_rng().normal(), "random numbers"),
        (lambda x: x + 0 * default_rng().normal(), "random numbers"),
        (lambda x: x + 0 * torch.special.i0(x), "no ONNX translation"),
        (make_logging_function([]), "modifies values that it closes over"),
    ],
)
def test_untraceable_code_runs_eagerly_with_one_message(capfd, function, reason):
    compiler, program = Compiler(), make_program(function)
    for _ in range(2):
        np.testing.assert_array_equal(compiler.run(program, INPUTS), INPUTS)
    compiled = pickle.loads(pickle.dumps(compiler.compile(program)))
    assert not isinstance(compiled, OnnxFunction)
    np.testing.assert_array_equal(compiled(INPUTS), INPUTS)
    output = capfd.readouterr()
    (line,) = output.err.splitlines()
    assert reason in line
    assert not output.out


def test_side_effects_come_from_real_calls_only():
    log = []
    compiler, program = Compiler(), make_program(make_logging_function(log))
    for _ in range(3):
        compiler.run(program, INPUTS)
    assert log == [4, 4, 4]


def test_exported_model_has_named_inputs_and_output():
    session = onnxruntime.InferenceSession(export_onnx(torch.neg, make_examples, "action"))
    np.testing.assert_array_equal(session.run(["action"], {"x": INPUTS})[0], -INPUTS)


def test_graph_error_is_one_line():
    table = torch.arange(100.0)
    graph = Compiler().compile(make_program(lambda x: table[x.abs().long()]))
    with pytest.raises(DiffplanError, match=r"^ONNX Runtime failed: .*out of data bounds.*$"):
        graph(np.full((1, 3), 1000, np.float32))


def test_graph_runs_without_torch():
    code = "import pickle, sys; graph, x = pickle.load(sys.stdin.buffer); assert (graph(x) == -x).all()"
    code += "; assert 'torch' not in sys.modules"
    pickled = pickle.dumps((Compiler().compile(make_program(lambda x: -x)), INPUTS))
    subprocess.run([sys.executable, "-c", code], input=pickled, check=True)


def test_telemetry_is_disabled_before_onnxruntime_is_imported(tmp_path):
    """The mock library only checks the variable."""
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nassert os.environ['ORT_DISABLE_TELEMETRY'] == '1'\ndisable_telemetry_events = dict\n"
    )
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); print(sys.modules['onnxruntime'].__file__)"
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), environment.get("PYTHONPATH", "")])
    output = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps(OnnxFunction(b"")), env=environment
    )
    assert str(tmp_path) in output.decode()
