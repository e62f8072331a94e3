import runpy
from pathlib import Path

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "particle_rule.py"


def test_particle_rule_example_runs_in_traced_graph(capsys):
    example = runpy.run_path(str(EXAMPLE_PATH))
    example["main"]()
    particle_steps = 8 * example["diffplan"].load("hopper-medium").settings.steps
    output = capsys.readouterr().out
    assert "backend: onnxruntime" in output
    # In each step one value, and one gradient at the resampled particles; then the ranking.
    assert f"denoiser={particle_steps}, value={3 * particle_steps + 8}" in output
