"""Untrained checkpoints of any trajectory spec, and inputs for them."""

import numpy as np
import torch

from diffplan.guidance.config import SamplerConfig
from diffplan.planner.checkpoint import Checkpoint, Metadata
from diffplan.planner.model import Model, ModelConfig
from diffplan.planner.normalizer import Normalizer
from diffplan.utils.provenance import DataSummary, Task

OBSERVATIONS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
GOALS = np.array([[1, 2], [3, 4], [-1, 0]], np.float32)
GOAL_FIELDS = {"goal_indices": (2, 3), "position_indices": (2, 3), "stride": 3, "inverse_dynamics": True}
LONG_FIELDS = {  # the networks of the long preset
    "horizon": 8,
    "components": {
        "denoiser": {"hidden_dims": (8, 8), "network": "unet"},
        "value": {"hidden_dims": (8,), "network": "per-step"},
        "moments": {"hidden_dims": (8,), "network": "mlp"},
    },
}


def make_model_config(has_actor=True, **fields):
    names = ["denoiser", "value", *(["actor"] if has_actor else [])]
    if fields.get("inverse_dynamics") or fields.get("stride", 1) > 1:
        names.append("inverse_dynamics")
    components = {name: {"hidden_dims": (8, 8), "network": "unet" if name == "denoiser" else "mlp"} for name in names}
    defaults = {"observation_dim": 4, "action_dim": 2, "horizon": 4, "embedding_dim": 4, "discount": 0.9}
    return ModelConfig.parse(defaults | {"components": components, "value_heads": ("critic",)} | fields)


def make_checkpoint(action_limit=100.0, replan_every=1, **fields):
    """Return a checkpoint with fixed random weights, 4 observation dimensions and 2 action dimensions."""
    bounds = torch.tensor([[-1.0], [1.0]]).repeat(1, 6)
    limits = bounds * torch.tensor([*[torch.inf] * 4, action_limit, action_limit])
    normalizer = Normalizer(torch.arange(6) / 6, torch.arange(6) / 6 + 0.5, bounds, limits)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Model(make_model_config(**fields), normalizer).requires_grad_(False)
    data = DataSummary(
        name="none", provenance="external", sha256="", transition_count=0, episode_count=0, mean_return=0
    )
    metadata = Metadata(
        task=Task(name="none"),
        data=data,
        train_config={},
        validation_losses={},
        sampler_config=SamplerConfig(scale=0.4),
        replan_every=replan_every,
        presets={},
    )
    return Checkpoint("untrained", model, metadata)


def make_noise(planner, batch_size, seed=1):
    return np.random.default_rng(seed).standard_normal((batch_size, *planner.policy.noise_shape), np.float32)
