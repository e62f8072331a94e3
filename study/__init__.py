"""Studies: datasets × training seeds × methods × sweeps, from one TOML file."""

from .runner import run_study as study
from .schedule import StudySchedule, plan_study

__all__ = ["StudySchedule", "plan_study", "study"]
