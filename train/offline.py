"""Training with no simulator: action bounds, held-out episodes, and what can be measured on them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.dataset import Dataset
from ..data.statistics import subsample_indices
from ..planner.checkpoint import Checkpoint
from ..planner.planner import Planner
from ..utils.errors import DiffplanError
from ..utils.files import PathLike
from .config import TrainConfig

REPORT_FILENAME = "offline.json"
HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT = 0.1, 20_000
MIN_PLAN_COUNT, MAX_SAMPLE_COUNT = 8, 256  # a plan takes one sample for each candidate
MAX_PRINTED_STEPS = 8

type OfflineReport = dict[str, Any]


def split_dataset(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Return the training part and the held-out part. The split depends only on the episode lengths.

    Whole episodes are held out, evenly spaced. If they are too few or too long for that, the last rows are.
    """
    lengths, row_count = dataset.episode_lengths, len(dataset.rewards)
    fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT / row_count)
    period = round(1 / fraction)
    is_held_out = np.repeat(np.arange(len(lengths)) % period == period // 2, lengths)
    if not fraction / 2 <= is_held_out.mean() <= 2 * fraction:
        is_held_out = np.arange(row_count) >= row_count - max(1, int(fraction * row_count))
    return _select_rows(dataset, ~is_held_out), _select_rows(dataset, is_held_out)


def _select_rows(dataset: Dataset, is_selected: NDArray[np.bool_]) -> Dataset:
    """Select consecutive rows of each episode. An episode that loses its last row is unfinished."""
    lengths = np.add.reduceat(is_selected, dataset.episode_starts, dtype=np.int64)
    has_end = is_selected[dataset.episode_starts + dataset.episode_lengths - 1]
    return replace(
        dataset,
        observations=dataset.observations[is_selected],
        actions=dataset.actions[is_selected],
        rewards=dataset.rewards[is_selected],
        episode_lengths=lengths[lengths > 0],
        terminated=(dataset.terminated & has_end)[lengths > 0],
        truncated=(dataset.truncated & has_end)[lengths > 0],
    )


def resolve_action_bounds(dataset: Dataset, config: TrainConfig) -> Dataset:
    """Take each action bound from `config`, or else from the action space, or else from the range of `dataset`."""
    actions = dataset.actions
    bounds = np.where(np.isfinite(dataset.action_bounds), dataset.action_bounds, [actions.min(0), actions.max(0)])
    for row, name in zip(bounds, ("action_low", "action_high"), strict=True):
        if (value := getattr(config, name)) is None:
            continue
        if np.size(value) not in (1, len(row)):
            raise DiffplanError(f"{name} must be one number, or one for each of {len(row)} actions, got {value}")
        row[:] = value
    if (bounds[0] > bounds[1]).any():
        raise DiffplanError(
            f"action_low must not exceed action_high, got {bounds[0].tolist()} and {bounds[1].tolist()}"
        )
    return replace(dataset, action_bounds=bounds)


def describe_action_bounds(dataset: Dataset) -> str:
    """Return a note with the action bounds, and the fraction of the actions that lie outside them."""
    low, high = dataset.action_bounds.astype(np.float32)
    fraction = ((dataset.actions < low) | (dataset.actions > high)).any(axis=1).mean()
    ranges = ", ".join(f"[{lower:.4g}, {upper:.4g}]" for lower, upper in zip(low, high, strict=True))
    outside = f", which excludes {fraction:.1%} of the data's" if fraction else ""
    return f"Actions are limited to {ranges}{outside}; --action-low and --action-high set that."


def measure_offline(checkpoint: Checkpoint, held_out: Dataset) -> OfflineReport:
    """Plan from states of `held_out`. Errors are root mean squares, in the training data's standard deviations."""
    spec, lengths = checkpoint.model.spec, held_out.episode_lengths
    offsets = np.arange(0, min(spec.span, int(lengths.max())), spec.stride)
    remaining_steps = np.repeat(np.cumsum(lengths), lengths) - np.arange(lengths.sum())
    unguided = Planner(checkpoint, "none", seed=0, candidates=1)
    guided = Planner(checkpoint, seed=0) if checkpoint.model.has_value else None
    plan_count = max(MIN_PLAN_COUNT, MAX_SAMPLE_COUNT // (guided or unguided).settings.candidates)
    indices = subsample_indices(np.flatnonzero(remaining_steps > offsets[-1]), plan_count)
    states, actions = held_out.observations[indices[:, None] + offsets], held_out.actions[indices]
    goals = spec.extract_goal(states[:, -1]) if spec.has_goal else None
    plans = unguided.plan(states[:, 0], goal=goals)

    normalizer = checkpoint.model.normalizer
    # A constant dimension would dilute every error.
    weights = np.where(np.ptp(normalizer.data_range.numpy(), axis=0) > 0, 1 / normalizer.std.numpy(), 0)

    def compute_rms(errors: NDArray[Any], dimension_weights: NDArray[Any]) -> Any:
        squares = np.square(errors * dimension_weights, dtype=float).sum(axis=-1)
        return np.sqrt(squares.mean(axis=0) / max(1, np.count_nonzero(dimension_weights))).tolist()

    state_weights, action_weights = spec.get_observations(weights), spec.get_actions(weights)
    report = {
        "held_out_episodes": len(lengths),
        "held_out_transitions": int(lengths.sum()),
        "plan_count": len(indices),
        "steps": offsets[1:].tolist(),
        "plan_error": compute_rms((plans.observations[:, : len(offsets)] - states)[:, 1:], state_weights),
        "repeat_state_error": compute_rms(states[:, 1:] - states[:, :1], state_weights),
        "mean_action_distance": compute_rms(spec.get_actions(normalizer.mean.numpy()) - actions, action_weights),
        "unguided_action_distance": compute_rms(plans.actions[:, 0] - actions, action_weights),
    }
    if spec.is_route:  # a route has positions alone, and no time axis
        std, logged = normalizer.std.numpy(), states[:, 1:].swapaxes(0, 1)
        deviations = [spec.measure_route_deviations(plans.observations, step[:, None], std) for step in logged]
        report["plan_error"] = [float(np.sqrt(np.square(step).mean())) for step in deviations]
        position_weights = state_weights * spec.build_goal_selector().sum(axis=1)
        report["repeat_state_error"] = compute_rms(states[:, 1:] - states[:, :1], position_weights)
    if guided:
        guided_actions = guided.act(states[:, 0], goal=goals)
        # Equal seeds and candidate counts give equal noise, so this difference is the effect of the gradient alone.
        baseline_actions = Planner(checkpoint, seed=0, scale=0).act(states[:, 0], goal=goals)
        report |= {
            "guidance": guided.label,
            "scale": guided.settings.scale,
            "guided_action_distance": compute_rms(guided_actions - actions, action_weights),
            "guidance_shift": compute_rms(guided_actions - baseline_actions, action_weights),
        }
    return report


def read_offline_report(run: PathLike) -> OfflineReport | None:
    """Return the content of offline.json in the run directory `run`, or None if its task has a simulator."""
    path = Path(run, REPORT_FILENAME).expanduser()
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError:
        raise DiffplanError(f"{path} is corrupt; remove it") from None


def format_offline_report(report: OfflineReport) -> str:
    """Return the measurements in `report` as lines of text, without its notes."""
    if "plan_count" not in report:
        return f"no offline measurements: {report['error']}"
    lines = [
        f"{report['plan_count']} plans from {report['held_out_episodes']} held-out episodes "
        f"({report['held_out_transitions']:,} transitions). RMS errors, in standard deviations of the data:",
    ]
    if rows := list(zip(report["steps"], report["plan_error"], report["repeat_state_error"], strict=True)):
        lines.append("  step  unguided plan  repeated state")
        for index in np.unique(np.linspace(0, len(rows) - 1, MAX_PRINTED_STEPS).round().astype(int)):
            lines.append("  {:4d}  {:13.3f}  {:14.3f}".format(*rows[index]))
    distances = "Distance from the logged action: mean action {mean_action_distance:.3f}, "
    distances += "unguided {unguided_action_distance:.3f}"
    if "guidance" in report:
        distances += ", guided {guided_action_distance:.3f}\n"
        distances += "{guidance} at scale {scale:g} moves the action by {guidance_shift:.3f}"
    return "\n".join([*lines, distances.format(**report)])
