import runpy
from pathlib import Path

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "custom_networks.py"


def test_custom_networks_example_trains_and_runs_in_traced_graph(capsys, cli):
    runpy.run_path(str(EXAMPLE_PATH))["main"]("run", episode_count=2, steps=2)
    assert "backend: onnxruntime" in capsys.readouterr().out
    parts = "--backbone", f"{EXAMPLE_PATH}:Mixer", "--solver", f"{EXAMPLE_PATH}:step_half_eta"
    assert "step_half_eta@" in cli("evaluate", "run", *parts, "--episodes", 1, "--workers", 1, "--json")
