"""Transitions split into episodes, with terminations and truncations kept apart."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..envs.tasks import get_family, has_continuous_data
from ..utils.errors import DiffplanError
from ..utils.provenance import NO_SIMULATOR_NOTE, DataSummary, Task
from ..utils.validation import find_first_difference
from .validation_report import ValidationReport

# An episode with this fraction of the full length counts as complete, because some tools drop the last transition.
MIN_COMPLETE_FRACTION = 0.99


@dataclass(frozen=True)
class Dataset:
    """Episodes of one task, concatenated in time order, in the environment's units.

    Attributes:
        observations: Shape (transition_count, observation_dim). float64 if the source is, otherwise float32.
        actions: Shape (transition_count, action_dim).
        rewards: Shape (transition_count,). All zero unless `has_rewards`.
        episode_lengths: Shape (episode_count,).
        terminated: Shape (episode_count,). Whether each episode ends in a terminal state.
        truncated: Shape (episode_count,). An episode that is neither terminated nor truncated is unfinished.
        task: `NO_TASK` if it was neither specified nor inferred.
        name: The names of the sources.
        provenance: See `DataSummary.provenance`.
        action_bounds: Shape (2, action_dim), so that a worker can train where the environment is not registered.
            Infinite if neither the task nor the source has an action space.
        validation: The result of validating the transitions against the task.
        has_rewards: Whether the source stores rewards.
    """

    observations: NDArray[np.floating[Any]]
    actions: NDArray[np.float32]
    rewards: NDArray[np.float32]
    episode_lengths: NDArray[np.int64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    task: Task
    name: str
    provenance: str
    action_bounds: NDArray[np.float64]
    validation: ValidationReport = field(default_factory=ValidationReport)
    has_rewards: bool = True

    @property
    def episode_starts(self) -> NDArray[np.int64]:
        """The index of each episode's first transition."""
        return np.cumsum(self.episode_lengths) - self.episode_lengths

    @property
    def episode_returns(self) -> NDArray[np.float64]:
        """The undiscounted return of each episode."""
        return np.add.reduceat(self.rewards.astype(np.float64), self.episode_starts)

    @property
    def complete_returns(self) -> NDArray[np.float64]:
        """The returns of complete episodes or, for a continuous trajectory, of segments of `segment_length`."""
        if not (length := self.segment_length):
            return self.episode_returns[self._is_complete]
        episodes = np.split(self.rewards.astype(np.float64), self.episode_starts[1:])
        segments = [rewards[: len(rewards) - len(rewards) % length].reshape(-1, length) for rewards in episodes]
        return np.concatenate(segments).sum(axis=1)

    @property
    def segment_length(self) -> int | None:
        """The task's time limit if the data is a continuous trajectory that exceeds it, otherwise None."""
        time_limit = self.task.time_limit if has_continuous_data(self.task) else None
        return time_limit if time_limit and self.episode_lengths.max() > time_limit else None

    @property
    def _is_complete(self) -> NDArray[np.bool_]:
        has_full_length: NDArray[np.bool_] = self.episode_lengths >= MIN_COMPLETE_FRACTION * self.episode_lengths.max()
        return self.terminated | self.truncated | has_full_length

    def summarize(self) -> DataSummary:
        """Return the identity and statistics that run directories and checkpoints store."""
        digest = hashlib.sha256()
        # Stored runs resume only if this hash is unchanged, so it is defined on float32 observations.
        observations = self.observations.astype(np.float32, copy=False)
        for array in (observations, self.actions, self.rewards, self.episode_lengths, self.terminated):
            digest.update(np.ascontiguousarray(array).data)
        failures = [f"A check failed on {error}." for error in self.validation.errors]
        if not self.task.has_simulator:
            failures.insert(0, NO_SIMULATOR_NOTE)
        return_notes = self._explain_incomparable_returns()
        return DataSummary(
            name=self.name,
            provenance=self.provenance,
            sha256=digest.hexdigest(),
            transition_count=len(self.rewards),
            episode_count=len(self.episode_lengths),
            mean_return=self.complete_returns.mean(),
            comparable=not (failures or return_notes or self.validation.has_reward_mismatch),
            notes=(*failures, *self.validation.notes, *return_notes),
        )

    def _explain_incomparable_returns(self) -> list[str]:
        if not self.has_rewards:
            return ["The dataset stores no rewards, so it has no return to compare with."]
        if get_family(self.task).data_layout == "truncated":
            return ["The dataset's episodes continue past the goal, so their returns are not scores of the task."]
        time_limit = self.task.time_limit
        if time_limit is None or self.segment_length:
            return []
        lengths, terminated = self.episode_lengths[self._is_complete], self.terminated[self._is_complete]
        mismatched = lengths[(lengths > time_limit) | (~terminated & (lengths < MIN_COMPLETE_FRACTION * time_limit))]
        if len(mismatched) <= len(lengths) / 2:
            return []
        return [
            f"The dataset's episodes last about {np.median(mismatched):.0f} steps and the task's {time_limit}, "
            "so their returns cannot be compared; --time-limit sets the task's."
        ]


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Join `datasets`, or raise `DiffplanError` if their dimensions or tasks differ."""
    first = datasets[0]
    if len(datasets) == 1:
        return first
    for dataset in datasets[1:]:
        _check_compatible(first, dataset)
    array_fields = ("observations", "actions", "rewards", "episode_lengths", "terminated", "truncated")
    provenances = {dataset.provenance for dataset in datasets}
    reports = [dataset.validation for dataset in datasets]
    return Dataset(
        **{name: np.concatenate([getattr(dataset, name) for dataset in datasets]) for name in array_fields},
        task=first.task,
        name=" + ".join(dataset.name for dataset in datasets),
        provenance="stand-in" if "stand-in" in provenances else "+".join(sorted(provenances)),
        action_bounds=first.action_bounds,
        validation=ValidationReport(
            errors=tuple(error for report in reports for error in report.errors),
            notes=tuple(f"{dataset.name}: {note}" for dataset in datasets for note in dataset.validation.notes),
            replay_errors=np.concatenate([report.replay_errors for report in reports]),
            dynamics_match=all(report.dynamics_match for report in reports),
            has_reward_mismatch=any(report.has_reward_mismatch for report in reports),
        ),
        has_rewards=all(dataset.has_rewards for dataset in datasets),
    )


def _check_compatible(first: Dataset, second: Dataset) -> None:
    for key in ("observations", "actions"):
        expected, actual = (getattr(dataset, key).shape[1] for dataset in (first, second))
        if actual != expected:
            raise DiffplanError(f"{key!r} has {actual} columns in {second.name}, but {expected} in {first.name}")
    if first.task == second.task:
        return
    labels = [
        f"{task.name} ({f'{task.physics} physics' if task.has_simulator else 'no simulator'})"
        for task in (first.task, second.task)
    ]
    if labels[0] == labels[1]:
        labels[1] = f"different: {find_first_difference(first.task.model_dump(), second.task.model_dump())}"
    raise DiffplanError(f"the task of {first.name} is {labels[0]}, but that of {second.name} is {labels[1]}")
