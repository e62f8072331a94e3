import re
import runpy
import sys
from pathlib import Path

import onnx


def test_no_simulator_example_trains_acts_and_exports(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["no_simulator.py", "3"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/no_simulator.py"), run_name="__main__")
    assert 0 <= float(re.search(r"power at 17 °C: (.*) kW", capsys.readouterr().out)[1]) <= 4
    assert [value.name for value in onnx.load("heater.onnx").graph.input] == ["observation", "noise"]
