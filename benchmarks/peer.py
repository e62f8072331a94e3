"""Published planners at their published sizes. Their weights are random, which does not affect their latency."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet1DModel
from diffusers.experimental import ValueGuidedRLPipeline
from torch import Tensor, nn

type ActFunction = Callable[[np.ndarray], Any]

# Diffuser (Janner et al. 2022), from its released configs. Its HalfCheetah denoiser also has attention, which the
# `diffusers` networks lack, so that one is a little faster here than in its authors' code.
CANDIDATE_COUNT, GRADIENTS_PER_STEP = 64, 2
FOUR_LEVEL_DIMS, THREE_LEVEL_DIMS = (32, 64, 128, 256), (32, 128, 256)
LOCOMOTION_SIZES = {  # horizon and hidden dimensions
    "hopper": (32, FOUR_LEVEL_DIMS),
    "walker2d": (32, FOUR_LEVEL_DIMS),
    "halfcheetah": (4, THREE_LEVEL_DIMS),
}
MAZE_SIZES = {"maze2d-umaze": (128, 64), "maze2d-medium": (256, 256), "maze2d-large": (384, 256)}  # horizon, steps
MAZE_CHANNELS = 6

# DiffuserLite (Dong et al. 2024), at the sizes of CleanDiffuser's config for locomotion.
LITE_HORIZONS, LITE_HIDDEN_DIM, LITE_HEAD_COUNT, LITE_DEPTH = (5, 5, 9), 256, 8, 2


class MockD4RLEnv:
    """The pipeline requires an environment, but reads only its dimensions and its dataset's mean and deviation."""

    def __init__(self, observation_dim: int, action_dim: int) -> None:
        self.observation_space, self.action_space = np.ones(observation_dim), np.ones(action_dim)

    def get_dataset(self) -> dict[str, np.ndarray]:
        return {
            "observations": np.outer([-1, 1], self.observation_space),
            "actions": np.outer([-1, 1], self.action_space),
        }


def build_diffuser(task: str, observation_dim: int, action_dim: int, sampling_steps: int = 20) -> ActFunction:
    """Build Diffuser for a locomotion `task` from the networks and sampling loop of the `diffusers` package."""
    (horizon, hidden_dims), channels = LOCOMOTION_SIZES[task], observation_dim + action_dim
    value_network = UNet1DModel(
        **_get_encoder_options(channels, hidden_dims),
        mid_block_type="ValueFunctionMidBlock1D",
        up_block_types=(),
        out_block_type="ValueFunction",
        downsample_each_block=True,
    )
    env = MockD4RLEnv(observation_dim, action_dim)
    pipeline = ValueGuidedRLPipeline(
        value_network.eval(), _build_unet(channels, hidden_dims), _build_scheduler(sampling_steps), env
    )
    return lambda observation: pipeline(observation.astype(np.float32), CANDIDATE_COUNT, horizon, GRADIENTS_PER_STEP)


def build_maze_diffuser(task: str) -> ActFunction:
    """Build Diffuser for a maze `task`: one unguided plan, with its first and last states inpainted."""
    horizon, sampling_steps = MAZE_SIZES[task]
    unet, scheduler = _build_unet(MAZE_CHANNELS, THREE_LEVEL_DIMS), _build_scheduler(sampling_steps)

    @torch.no_grad()
    def sample_plan(observation: np.ndarray) -> Tensor:
        x, endpoints = torch.randn(1, MAZE_CHANNELS, horizon), torch.tensor(observation).float().unsqueeze(1)
        for timestep in scheduler.timesteps:
            x[0, : len(endpoints), :: horizon - 1] = endpoints
            x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
        return x

    return sample_plan


def _get_encoder_options(channels: int, hidden_dims: tuple[int, ...]) -> dict[str, Any]:
    return {
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": hidden_dims,
        "down_block_types": ("DownResnetBlock1D",) * len(hidden_dims),
        "use_timestep_embedding": True,
        "time_embedding_type": "positional",
        "flip_sin_to_cos": False,
        "freq_shift": 1,
        "act_fn": "mish",
    }


def _build_unet(channels: int, hidden_dims: tuple[int, ...]) -> UNet1DModel:
    unet = UNet1DModel(
        **_get_encoder_options(channels, hidden_dims),
        mid_block_type="MidResTemporalBlock1D",
        up_block_types=("UpResnetBlock1D",) * (len(hidden_dims) - 1),
        out_block_type="OutConv1DBlock",
    )
    return unet.eval().requires_grad_(False)


def _build_scheduler(sampling_steps: int) -> DDPMScheduler:
    scheduler = DDPMScheduler(
        sampling_steps, beta_schedule="squaredcos_cap_v2", variance_type="fixed_small_log", prediction_type="sample"
    )
    scheduler.set_timesteps(sampling_steps)
    return scheduler


def build_diffuserlite_r2(observation_dim: int, action_dim: int) -> ActFunction:
    """Build DiffuserLite-R2 from its paper: three levels refine a plan's first segment by one flow step each."""
    levels = [DiffusionTransformer(observation_dim, horizon).eval() for horizon in LITE_HORIZONS]
    inverse_dynamics = nn.Sequential(
        _build_mlp(2 * observation_dim, LITE_HIDDEN_DIM, LITE_HIDDEN_DIM),
        nn.GELU(),
        nn.Linear(LITE_HIDDEN_DIM, action_dim),
        nn.Tanh(),
    )
    guidance_weight, temperature = 1.5, 0.5  # any values take the same time

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        fixed_states = {0: torch.tensor(observation).float()}
        for level in levels:
            x = temperature * torch.randn(level.positions.shape[0], observation_dim)
            for step, state in fixed_states.items():
                x[step] = state
            conditional, unconditional = level(x.expand(2, -1, -1))
            fixed_states[-1] = (x + unconditional + guidance_weight * (conditional - unconditional))[1]
        return inverse_dynamics(torch.cat([fixed_states[0], fixed_states[-1]])).numpy()

    return act


class DiffusionTransformer(nn.Module):
    """DiT with adaptive layer norm (Peebles and Xie 2023), on one plan with the return condition and one without."""

    def __init__(self, channels: int, horizon: int) -> None:
        super().__init__()
        hidden_dim = LITE_HIDDEN_DIM
        self.input, self.output = nn.Linear(channels, hidden_dim), nn.Linear(hidden_dim, channels)
        self.positions = nn.Parameter(torch.randn(horizon, hidden_dim))
        self.time, self.condition = (
            _build_mlp(hidden_dim, hidden_dim, hidden_dim),
            _build_mlp(1, hidden_dim, hidden_dim),
        )
        self.blocks = nn.ModuleList(AdaptiveBlock(hidden_dim) for _ in range(LITE_DEPTH))
        self.final_modulation = nn.Linear(hidden_dim, 2 * hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        time = self.time(torch.arange(LITE_HIDDEN_DIM).sin())
        embedding = nn.functional.silu(torch.stack([time + self.condition(torch.ones(1)), time])).unsqueeze(1)
        x = self.input(x) + self.positions
        for block in self.blocks:
            x = block(x, embedding)
        return self.output(_modulate_features(x, *self.final_modulation(embedding).chunk(2, dim=2)))


class AdaptiveBlock(nn.Module):
    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(hidden_dim, LITE_HEAD_COUNT, batch_first=True)
        self.feed_forward = _build_mlp(hidden_dim, 4 * hidden_dim, hidden_dim)
        self.modulation = nn.Linear(hidden_dim, 6 * hidden_dim)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        shift, scale, gate, second_shift, second_scale, second_gate = self.modulation(embedding).chunk(6, dim=2)
        normalized = _modulate_features(x, shift, scale)
        x = x + gate * self.attention(normalized, normalized, normalized, need_weights=False)[0]
        return x + second_gate * self.feed_forward(_modulate_features(x, second_shift, second_scale))


def _modulate_features(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def _build_mlp(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_dim, hidden_dim), nn.GELU(), nn.Linear(hidden_dim, output_dim))
