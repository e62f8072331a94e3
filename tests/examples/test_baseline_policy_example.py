import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "baseline_policy.py"


def test_example_prints_table_with_both_policies(tiny_run, capsys):
    runpy.run_path(str(EXAMPLE))["main"](tiny_run, episodes=2, workers=1, best_of=0, steps=1)
    header, _, scores, denoiser_counts, *_ = capsys.readouterr().out.splitlines()[2:]
    assert header.endswith(r"| dcg | hold\_joints | smoothed noise |")
    assert scores.count("±") == 5
    assert denoiser_counts == "| Denoiser /step | 1 | 0 | 1 | n/a | n/a |"
