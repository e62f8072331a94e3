"""The defaults of goal-conditioned tasks, written with the keys of config.toml."""

import math
from collections.abc import Mapping
from typing import Any

from ..data.dataset import Dataset
from ..envs.rollout import DEFAULT_TIME_LIMIT
from ..planner.trajectory_spec import MAX_ROUTE_DIM
from ..utils.validation import flatten_dict, merge_dicts, unflatten_dict
from .config import ROUTE_SETTINGS, TrainConfig

ROUTE_DEFAULTS: dict[str, Any] = {
    "horizon": 48,
    "stride": 8,
    "noise_range": (0.05, 10.0),
    "goals": {"stitch": True},
    "critic": {"discount": 0.998},
    "value": {"steps": 2000, "batch": 512, "learning_rate": 1e-2, "weight_decay": 0.01, "widths": (48, 32)},
    "denoiser": {"steps": 2500, "batch": 256, "learning_rate": 5e-3, "weight_decay": 0.01, "widths": (256,) * 4},
    "inverse": {"steps": 2000, "learning_rate": 4e-3, "widths": (64, 64)},
    "planning": {
        "steps": 8,
        "candidates": 16,
        "sigma_max": 10.0,
        "sigma_min": 0.1,
        "temperature": 1.0,
        "scale": 0.2,
        "blend": 0.0,
    },
}
# An agent with more observation dimensions than this is articulated, and its controller needs a larger network.
MAX_SIMPLE_OBSERVATION_DIM = 8
ARTICULATED_DEFAULTS: dict[str, Any] = {"inverse": {"steps": 6000, "widths": (256, 256)}}
ROUTE_REPLAN_INTERVAL = 100
# Only hindsight relabeling reads these keys, so setting one selects it.
HINDSIGHT_KEYS = (
    "context",
    "critic",
    "actor_critic",
    "moments",
    "first_action_weight",
    "first_action_weight_decay",
    "goals.arrival_fraction",
    "value.state_noise",
    "value.selectivity",
    "denoiser.state_noise",
    "denoiser.selectivity",
    "denoiser.stray_share",
)

# Under hindsight relabeling, goal-conditioned tasks get long state-only plans that span this fraction of an episode.
GOAL_SPAN_FRACTION = 0.8
GOAL_DEFAULTS: dict[str, Any] = {
    "horizon": 32,
    "inverse_dynamics": True,
    "critics": ("critic", "progress"),
    "context": 128,
    "octaves": 4,
    "noise_range": (0.02, 20.0),
    "first_action_weight": 4.0,
    "guidance_shift": 0.5,
    "improvement_scale": 0.0,
    "critic": {
        "steps": 6000,
        "widths": (256, 256),
        "batch": 1024,
        "learning_rate": 2e-3,
        "expectile": 0.9,
        "discount": 0.998,
    },
    "value": {"steps": 3000, "state_noise": 0.3},
    "denoiser": {"steps": 6000, "batch": 192, "widths": (48, 48, 64, 96), "weight_decay": 0.01, "state_noise": 0.3},
    "inverse": {"widths": (64, 64)},
    "planning": {"steps": 4, "sigma_max": 15.0, "sigma_min": 0.05, "blend": 20.0},
}


def compute_goal_defaults(dataset: Dataset) -> dict[str, Any]:
    """Return the keys of `TrainConfig` whose defaults differ for the goal-conditioned `dataset`."""
    # No hindsight goal lies further ahead than the longest episode, whatever the time limit.
    episode_length = min(dataset.task.time_limit or DEFAULT_TIME_LIMIT, int(dataset.episode_lengths.max()))
    return GOAL_DEFAULTS | {"stride": math.ceil(GOAL_SPAN_FRACTION * episode_length / GOAL_DEFAULTS["horizon"])}


def should_stitch(goal_dim: int, overrides: Mapping[str, Any]) -> bool:
    """Return `goals.stitch` from `overrides`, or else whether routes suit a goal of `goal_dim` and `overrides`."""
    values = {**overrides, **dict(flatten_dict(overrides))}  # HINDSIGHT_KEYS also names whole tables
    if "goals.stitch" in values:
        return values["goals.stitch"] is True
    needs_hindsight = (
        values.get("recipe", "default") != "default"
        or values.get("horizon") == 2
        or any(key in values for key in HINDSIGHT_KEYS)
        or any(values.get(key, expected) != expected for key, expected in ROUTE_SETTINGS.items())
    )
    return 0 < goal_dim <= MAX_ROUTE_DIM and not needs_hindsight


def build_route_defaults(observation_dim: int = 0) -> dict[str, Any]:
    """Return every key of `TrainConfig`, with its default for a route planner."""
    defaults = merge_dicts(TrainConfig().model_dump(), ROUTE_DEFAULTS)
    if observation_dim > MAX_SIMPLE_OBSERVATION_DIM:
        defaults = merge_dicts(defaults, ARTICULATED_DEFAULTS)
    return merge_dicts(defaults, unflatten_dict(ROUTE_SETTINGS))
