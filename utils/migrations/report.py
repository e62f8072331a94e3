"""The report files of releases up to 0.3.0, which wrote no manifest."""

import json
import re
from pathlib import Path


def list_legacy_report_files(directory: Path) -> set[str]:
    """Return the names of the files that were written together with the results.json in `directory`, if it has one."""
    try:
        results = json.loads((directory / "results.json").read_bytes())
        version, tunings = results["format"], [evaluation["tuning"] for evaluation in results["evaluations"]]
        sweeps = ["sweep-" + re.sub(r"\W", "-", sweep["setting"]) for sweep in results.get("sweeps", [])]
        has_budget = any(tuning and tuning.get("best_so_far") for tuning in tunings)
    except OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError:  # missing, or not ours
        return set()
    filenames = {"results.json", "episodes.csv", "tables.md", "tables.tex", "report.html"}
    figures = ["scores", "profiles", "execution", *sweeps] + ["tuning"] * any(tunings) + ["budget"] * has_budget
    filenames |= {f"{figure}.svg" for figure in figures}
    return filenames if version == 1 else filenames | {"table.md", "table.tex", *(f"{name}.pdf" for name in figures)}
