"""Data-dependent defaults and named presets, written with the keys of config.toml.

A default depends on the content of a dataset, never on its name.
"""

from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..utils.validation import merge_dicts
from .config import TrainConfig
from .goal_defaults import compute_goal_defaults
from .segment_dataset import compute_return_gaps

FULL_TRANSITION_COUNT = 1_000_000
# At this many transitions times transition_dim², the data-dependent defaults are halfway to those of scarce data.
SCARCITY_MIDPOINT = 100
MAX_RETURN_WEIGHTING_BETA = 30.0

DIFFUSER_HIDDEN_DIMS = (32, 64, 128, 256)
TRAIN_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    # Sampling starts near the conditional mean, so low noise levels suffice, and guidance steps accumulate.
    "long": {
        "horizon": 32,
        "noise_range": (0.04, 1.0),
        "first_action_weight_decay": 0.8,
        "value": {"network": "per-step"},
        "denoiser": {
            "conditional_moments": True,
            "action_response": True,
            "widths": (48, 48, 64),
            "steps": 2000,
            "batch": 192,
        },
        "planning": {"sigma_max": 0.3, "sigma_min": 0.05},
    },
    # The networks and sampler settings that Janner et al. (2022) released for locomotion, with far fewer steps.
    "diffuser": {
        "horizon": 32,
        "context": 32,
        "critics": ("return",),
        "noise_range": (0.08, 30.0),
        "guidance_shift": 0.0,
        "value": {
            "network": "diffuser",
            "normalize_gradient": False,
            "widths": DIFFUSER_HIDDEN_DIMS,
            "steps": 4000,
            "batch": 64,
            "selectivity": 0,
        },
        "denoiser": {
            "backbone": "diffuser-unet",
            "widths": DIFFUSER_HIDDEN_DIMS,
            "steps": 8000,
            "batch": 64,
            "learning_rate": 2e-3,
            "selectivity": 0,
            "stray_share": 0,
        },
        "planning": {
            "steps": 20,
            "candidates": 64,
            "schedule": "cosine",
            "solver": "ddpm",
            "temperature": 1.0,
            "sigma_max": 406.0,
            "sigma_min": 0.0897,
            "shape": "ddpm",
            "clip": False,
            "scale": 0.1,
            "blend": 0,
            "parameters": {"pushes": 2, "t_stopgrad": 2},
        },
    },
}


def compute_defaults(dataset: Dataset) -> dict[str, Any]:
    """Return every key of `TrainConfig`, with its default for `dataset`."""
    defaults = TrainConfig().model_dump()
    adapted = compute_goal_defaults(dataset) if dataset.task.goal_indices else _compute_reward_defaults(dataset)
    defaults = merge_dicts(defaults, adapted)
    # On less data, longer training only increases the critics' errors. The denoiser keeps improving.
    step_fraction = min(1.0, len(dataset.rewards) / FULL_TRANSITION_COUNT) ** 0.25
    for stage_name in ("critic", "actor_critic", "value"):
        defaults[stage_name]["steps"] = round(step_fraction * defaults[stage_name]["steps"])
    return defaults


def _compute_reward_defaults(dataset: Dataset) -> dict[str, Any]:
    """Interpolate the defaults along two continuous properties of `dataset`, each between 0 and 1.

    With the *scarcity* of data, weight decay must keep the critics smooth, and the denoiser needs more episodes.
    *Safety* is high if data is plentiful and few episodes terminate. Q can then be less conservative.
    """
    transition_dim = dataset.observations.shape[1] + dataset.actions.shape[1]
    scarcity = 1 / (1 + (len(dataset.rewards) / (SCARCITY_MIDPOINT * transition_dim**2)) ** 2)
    safety = (1 - float(dataset.terminated.mean()) ** 0.25) * (1 - scarcity)
    pessimism = round(1 - safety, 1)
    return {
        "guidance_shift": _interpolate(_interpolate(0.8, 1.2, safety), 0.6, scarcity),
        "planning": {"blend": _interpolate(_interpolate(0.6, 2.4, safety), 0.25, scarcity)},
        "critic": {"weight_decay": _interpolate(0.01, 0.5, scarcity)},
        "actor_critic": {
            "steps": round(_interpolate(8000, 20_000, safety)),
            "weight_decay": _interpolate(0.01, 0.1, scarcity),
            "widths": (64 * round(3 + safety),) * 3,
            "n_step": round(3 - 2 * safety),
            "trust_region": _interpolate(1.0, 2.5, safety),
            "pessimism": pessimism,
            "use_double_q": pessimism > 0,
        },
        "value": {"weight_decay": _interpolate(0.1, 1.0, scarcity)},
        "denoiser": {"selectivity": _find_return_weighting_beta(dataset, _interpolate(0.15, 0.75, scarcity))},
    }


def _interpolate(start: float, end: float, fraction: float) -> float:
    """Interpolate geometrically, to two significant digits."""
    return float(f"{start * (end / start) ** fraction:.2g}")


def _find_return_weighting_beta(dataset: Dataset, mean_weight: float) -> float:
    """Return the largest β, in steps of 0.5, whose mean sampling weight is at least `mean_weight`."""
    gaps, counts = np.unique(compute_return_gaps(dataset), return_counts=True)
    betas = np.arange(0, MAX_RETURN_WEIGHTING_BETA + 0.5, 0.5)
    return max(float(beta) for beta in betas if np.average(np.exp(-beta * gaps), weights=counts) >= mean_weight)
