"""Validate transitions by replaying them in the task's simulator, one step at a time."""

from dataclasses import replace

import numpy as np

from ..utils.provenance import Task
from .diagnosis import (
    JUMP_CAUSES,
    MAX_DYNAMICS_ERROR,
    MIN_JUMP_ERROR,
    OUTLIER_FACTOR,
    diagnose_actions,
    diagnose_observations,
)
from .simulator import MIN_MATCH_FRACTION, ReplayedSteps, Simulator
from .statistics import compute_jump_sizes, compute_rms, compute_upper_quartile, find_largest, subsample_indices
from .step_index import SAMPLED_STEP_COUNT, StepIndex
from .transitions import Floats, Indices, Mask
from .validation_report import ValidationReport, format_reward_mismatch

# Replayed besides the random sample: complete episodes, the first and last steps of others, and extreme rewards.
COMPLETE_EPISODE_COUNT = 5
MAX_EPISODE_LENGTH = 1000
EDGE_EPISODE_COUNT = 50
EXTREME_REWARD_COUNT = 25
DIAGNOSED_STEP_COUNT = 100

MIN_EXACT_FRACTION = 0.95  # of the sample matches if this simulator made the data
MIN_OUTLIER_ERROR = 0.25
MIN_CLIPPED_JUMP_ERROR = 3.0  # twice the worst that clipped velocities cause in a million real Walker2d steps
# Rounding can flip a contact in a few steps. Outliers are an error only in this many episodes (or half of all), in
# this many of the complete episodes, or in this fraction of the sample.
MIN_AFFECTED_EPISODES = 10
MIN_AFFECTED_COMPLETE_EPISODES = 2
MAX_OUTLIER_FRACTION = 0.01
MAX_WRONG_REWARD_FRACTION = 0.05
MAX_WRONG_SPECIAL_REWARD_FRACTION = 0.25  # of the first, last or extreme rewards


def check_dynamics(steps: StepIndex, simulator: Simulator, task: Task) -> ValidationReport | None:
    """Replay `steps` in `simulator`. Returns None if every sampled observation is clipped."""
    sample = simulator.replay_steps(subsample_indices(steps.indices, SAMPLED_STEP_COUNT))
    if sample.is_clipped.all():
        return None
    errors = simulator.compute_errors(sample)[~sample.is_clipped]
    match_fraction = simulator.compute_match_fraction(sample)
    # The tolerance for float16 data is estimated for the upper quartile.
    dynamics_match = match_fraction >= (MIN_MATCH_FRACTION if simulator.rounding else MIN_EXACT_FRACTION)
    report = ValidationReport(replay_errors=errors.max(axis=1), dynamics_match=dynamics_match)
    if not dynamics_match and (cause := _find_contradiction(steps, simulator, sample)):
        return replace(report, errors=(f"the simulator of {task.name} contradicts the transitions: {cause}",))

    report = _check_outliers(steps, simulator, sample, task, report)
    if not dynamics_match:
        report = report.add_notes(
            f"The data comes from a slightly different simulator: {match_fraction:.0%} of the replayed steps match, "
            f"and the median error is {np.median(report.replay_errors):.1e}."
        )
    if not report.errors and _has_reward_mismatch(steps, simulator, sample):
        report = replace(report, has_reward_mismatch=True).add_notes(format_reward_mismatch(task.name))
    return report


def _find_contradiction(steps: StepIndex, simulator: Simulator, sample: ReplayedSteps) -> str | None:
    def summarize_errors(errors: Floats) -> float:
        return compute_upper_quartile(compute_rms(errors / steps.scale))

    def compute_error(actions: Floats) -> float:
        return summarize_errors(simulator.compute_errors(simulator.replay_steps(indices, actions)))

    error = summarize_errors(simulator.compute_errors(sample)[~sample.is_clipped])
    indices = subsample_indices(sample.indices[~sample.is_clipped], DIAGNOSED_STEP_COUNT)
    cause = diagnose_actions(steps.transitions, indices, simulator.action_space, error, compute_error)
    return cause or (diagnose_observations(steps) if error > MAX_DYNAMICS_ERROR else None)


def _check_outliers(
    steps: StepIndex, simulator: Simulator, sample: ReplayedSteps, task: Task, report: ValidationReport
) -> ValidationReport:
    """Add the single steps that contradict the simulator, although the sample as a whole does not."""
    episodes = steps.sample_episodes(COMPLETE_EPISODE_COUNT, MAX_EPISODE_LENGTH)
    edges = [steps.episode_starts, steps.last_indices[steps.last_indices > 0] - 1]
    edges = [subsample_indices(indices, EDGE_EPISODE_COUNT) for indices in edges]
    indices = steps.exclude_last_rows(np.concatenate([sample.indices, *episodes, *edges, steps.find_longest_steps()]))
    replayed = simulator.replay_steps(indices)
    errors = simulator.compute_errors(replayed) / steps.scale
    typical_errors = simulator.compute_errors(sample)[~sample.is_clipped] / steps.scale

    def find_outliers(values: Floats, typical_values: Floats, minimum: float) -> Mask:
        return values > max(minimum, OUTLIER_FACTOR * compute_upper_quartile(typical_values))

    def affects_many_episodes(affected_indices: Indices) -> bool:
        return steps.count_episodes(affected_indices) >= min(MIN_AFFECTED_EPISODES, len(steps.episode_starts) / 2)

    jump_sizes = compute_jump_sizes(errors)
    is_jump = find_outliers(jump_sizes, compute_jump_sizes(typical_errors), MIN_JUMP_ERROR)
    is_outlier = np.where(replayed.is_clipped, jump_sizes > MIN_CLIPPED_JUMP_ERROR, is_jump)
    if report.dynamics_match and not simulator.rounding:  # float16 rounding often flips a contact
        is_large = find_outliers(compute_rms(errors), compute_rms(typical_errors), MIN_OUTLIER_ERROR)
        is_outlier |= is_large & ~replayed.is_clipped

    messages = []
    if len(outliers := indices[is_outlier]):
        example = f"row {outliers[0] + 1:,} does not follow from the row before it"
        if (
            np.isin(sample.indices, outliers).mean() > MAX_OUTLIER_FRACTION
            or affects_many_episodes(outliers)
            or sum(np.isin(episode, outliers).any() for episode in episodes) >= MIN_AFFECTED_COMPLETE_EPISODES
        ):
            count = steps.count_episodes(outliers)
            messages.append(f"{example}, and {count} of the examined episodes have such rows; {JUMP_CAUSES}")
        else:
            report = report.add_notes(f"{len(outliers)} of {len(indices):,} replayed steps are outliers: {example}.")
    missed_terminations = indices[replayed.terminated & ~replayed.is_clipped & ~is_outlier]
    if simulator.has_known_outcomes and len(missed_terminations) and affects_many_episodes(missed_terminations):
        messages.append(
            f"{task.name} terminates at row {missed_terminations[0]:,} and others, but the episodes continue; "
            "the flags may be late, or the data recorded with other --env-arguments"
        )
    return replace(report, errors=tuple(messages))


def _has_reward_mismatch(steps: StepIndex, simulator: Simulator, sample: ReplayedSteps) -> bool:
    errors = simulator.compute_errors(sample).max(axis=1)
    if simulator.find_wrong_rewards(sample, errors)[~sample.is_clipped].mean() > MAX_WRONG_REWARD_FRACTION:
        return True
    # A terminal penalty or a rare bonus would hardly appear in the sample.
    typical_error, transitions = float(np.quantile(errors[~sample.is_clipped], 0.9)), steps.transitions
    edges = [subsample_indices(edge, EDGE_EPISODE_COUNT) for edge in (steps.episode_starts, steps.last_indices[:-1])]
    extremes = [find_largest(sign * transitions.rewards, EXTREME_REWARD_COUNT) for sign in (1, -1)]
    for indices in (*edges, *extremes):
        replayed = simulator.replay_steps(indices)
        has_next = np.isin(indices, steps.last_indices, invert=True)
        errors = np.full(len(indices), typical_error)
        differences = replayed.next_observations[has_next] - transitions.observations[indices[has_next] + 1]
        errors[has_next] = np.abs(differences).max(axis=1)
        wrong_count = simulator.find_wrong_rewards(replayed, errors).sum()
        if wrong_count > MAX_WRONG_SPECIAL_REWARD_FRACTION * (~replayed.is_clipped).sum():
            return True
    return False
