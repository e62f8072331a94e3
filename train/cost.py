"""Estimate the training time of a config, to schedule runs and for `study --dry-run`."""

import torch

from ..planner.backend.devices import has_fast_bfloat16
from .config import StageConfig, TrainConfig

# The time of a gradient step on one core with bfloat16 instructions: a fixed part, and one per sample and weight.
SECONDS_PER_STEP, SECONDS_PER_SAMPLE_AND_WEIGHT = 1e-3, 5e-11
FLOAT32_FACTOR = 3  # on a processor without those instructions
CONVOLUTION_FACTOR = 10  # on the fixed part, for the many small layers of Diffuser's networks


def estimate_training_seconds(config: TrainConfig) -> float:
    """Return the approximate time that `config` takes to train on one core."""
    actor_critic = config.actor_critic
    # Each stage, with its cost per sample relative to an MLP of the same hidden_dims.
    relative_costs: list[tuple[StageConfig, int]] = [
        (config.denoiser, config.horizon * (10 if config.denoiser.backbone == "diffuser-unet" else 3))
    ]
    if config.goals.stitch:
        relative_costs = [(config.denoiser, 4), (config.inverse, 1)]
    if config.denoiser.conditional_moments:
        relative_costs.append((config.moments, 1 + config.horizon // 8))
    if config.has_action_response:
        relative_costs.append((config.response, 4))
    if not config.prior_only:
        value_costs = {
            "diffuser": 3 * config.horizon,
            "diffuser-unet": 5 * config.horizon,
            "per-step": len(config.critics),
        }
        relative_costs.append((config.value, value_costs.get(config.value.network, 1)))
        if "critic" in config.critics:
            relative_costs.append((config.critic, 1))
        if "actor_critic" in config.critics:
            relative_costs += [(actor_critic, 2)] * actor_critic.ensemble_size
    is_convolutional = "diffuser-unet" in (config.denoiser.backbone, config.value.network)
    fixed_seconds, seconds = SECONDS_PER_STEP * (CONVOLUTION_FACTOR if is_convolutional else 1), 0.0
    for stage, relative_cost in relative_costs:
        weight_count = relative_cost * sum(dim**2 for dim in stage.hidden_dims[1:])
        seconds += stage.gradient_steps * (
            fixed_seconds + SECONDS_PER_SAMPLE_AND_WEIGHT * stage.batch_size * weight_count
        )
    return seconds * (1 if has_fast_bfloat16(torch.device("cpu")) else FLOAT32_FACTOR)
