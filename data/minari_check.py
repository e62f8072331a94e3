"""Compare what a Minari dataset's metadata says about its recording with the data and the evaluation task."""

import re
from dataclasses import dataclass, replace
from importlib.metadata import version

from ..envs.tasks import canonicalize_task, is_same_environment, make_env
from ..envs.wrappers import NORMALIZING_WRAPPERS
from ..utils.provenance import Task
from .seed_replay import SeedReplay, replay_from_seeds
from .transitions import Transitions
from .validation_report import ValidationReport, format_reward_mismatch

MIN_CONTRADICTED_EPISODES = 2


@dataclass(frozen=True)
class MinariRecording:
    """How a Minari dataset was recorded.

    Attributes:
        seeds: The reset seeds of the first episodes, where they are stored.
        task: The recording environment, `env_spec`. Evaluation uses `eval_env_spec` if there is one.
        dropped_wrappers: The stored wrappers that cannot be rebuilt and may change a step.
        requirements: The stored package requirements, such as "mujoco==3.2.3".
        notes: Corrections that were made in reading.
    """

    transitions: Transitions
    seeds: list[int | None]
    task: Task | None
    dropped_wrappers: list[str]
    requirements: list[str]
    notes: list[str]

    def validate_task(self, task: Task, report: ValidationReport) -> ValidationReport:
        """Return `report` with the contradictions between this recording and `task`, and their known causes."""
        replay = SeedReplay()
        if not report.dynamics_match:
            replay = replay_from_seeds(self.transitions, self.seeds, task)
            report = _add_seed_replay(report, replay, task)
        is_exact = report.dynamics_match or 0 < replay.matched_count == replay.episode_count
        has_deviated = len(report.replay_errors) > 0 or replay.episode_count > 0
        causes = self._list_task_differences(task) + ([] if is_exact else self._list_version_causes(task, has_deviated))
        errors = ["; ".join([error, *causes]) for error in report.errors]
        if not errors:
            report = report.add_notes(*(f"{cause[0].upper()}{cause[1:]}." for cause in causes))
        is_reproduced = is_exact and not replay.wrong_reward_count
        return replace(report, errors=(*self._check_wrappers(task, is_reproduced), *errors)).add_notes(*self.notes)

    def _check_wrappers(self, task: Task, is_reproduced: bool) -> list[str]:
        if normalizers := [name for name in self.dropped_wrappers if name in NORMALIZING_WRAPPERS]:
            return [
                f"it was recorded through the wrapper {normalizers[0]}, whose running statistics are not stored, so "
                "the original values are lost; record it again without that wrapper"
            ]
        if self.dropped_wrappers and not is_reproduced:
            return [
                f"it was recorded through the wrapper {', '.join(self.dropped_wrappers)}, which cannot be rebuilt, and "
                f"{task.name} alone does not reproduce it; register an environment that includes the wrapper, and pass "
                "that as --task"
            ]
        return []

    def _list_task_differences(self, task: Task) -> list[str]:
        if self.task is None:
            return []
        recorded = canonicalize_task(self.task)
        if not is_same_environment(recorded, task):
            return [f"the data was recorded in {recorded.name}, but is evaluated in {task.name}"]
        recorded_values, values = (each.arguments | {"wrappers": each.wrappers} for each in (recorded, task))
        differences = [
            f"{key}={_format_value(recorded_values, key)}, but is evaluated with {key}={_format_value(values, key)}"
            for key in recorded_values | values
            if recorded_values.get(key) != values.get(key)
        ]
        advice = " (--env-arguments sets the evaluation's arguments)"
        return [f"the data was recorded with {', and with '.join(differences)}{advice}"] if differences else []

    def _list_version_causes(self, task: Task, has_deviated: bool) -> list[str]:
        from packaging.specifiers import InvalidSpecifier, SpecifierSet  # a dependency of Minari

        with make_env(task) as env:
            if not hasattr(env.unwrapped, "model"):
                return []
        installed = version("mujoco")
        for requirement in self.requirements:
            if not (match := re.fullmatch(r"\s*mujoco\s*([<>=!~].*)", requirement, re.IGNORECASE)):
                continue
            try:
                is_satisfied = SpecifierSet(match[1]).contains(installed, prereleases=True)
            except InvalidSpecifier:
                continue
            cause = f"the dataset requires {requirement}, but MuJoCo {installed} is installed, whose physics may differ"
            return [] if is_satisfied else [cause]
        cause = f"the dataset names no MuJoCo version, and may have been recorded with another one than {installed}"
        return [cause] if has_deviated else []


def _format_value(values: dict[str, object], key: str) -> str:
    return f"{values[key]!r:.200}" if key in values else "its default"


def _add_seed_replay(report: ValidationReport, replay: SeedReplay, task: Task) -> ValidationReport:
    if len(report.replay_errors) or report.errors:  # one-step replay is more precise, and other errors name a cause
        return report
    outcome = f"of {replay.episode_count} episodes replayed from their seeds"
    if replay.contradicted_count >= MIN_CONTRADICTED_EPISODES:
        error = f"the evaluation environment {task.name} contradicts {replay.contradicted_count} {outcome}"
        return replace(report, errors=(error,))
    if deviation_count := replay.drifted_count + replay.contradicted_count:
        return report.add_notes(
            f"The data comes from a slightly different simulator: {deviation_count} {outcome} deviate."
        )
    if replay.wrong_reward_count > replay.matched_count / 2:
        return replace(report, has_reward_mismatch=True, notes=(format_reward_mismatch(task.name),))
    return report
