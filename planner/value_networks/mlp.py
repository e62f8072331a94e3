"""The default value network: an MLP of the flattened segment, the condition and the noise level."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from ...utils.errors import DiffplanError
from ..model_config import ModelConfig
from ..networks import NOISE_FEATURE_DIM, PARAMETERIZATION, build_mlp, encode_noise_level


class MlpValue(nn.Module):
    def __init__(self, config: ModelConfig, hidden_dims: Sequence[int], condition_dim: int) -> None:
        super().__init__()
        if len(hidden_dims) < 2:
            raise DiffplanError(f"an mlp value network needs at least 2 widths, got {list(hidden_dims)}")
        self.condition_embedding = nn.Linear(condition_dim, hidden_dims[0])
        self.noise_embedding = nn.Linear(NOISE_FEATURE_DIM, hidden_dims[0], bias=False)
        self.segment_embedding = nn.Linear(config.horizon * config.channel_count, hidden_dims[0], bias=False)
        self.layers = build_mlp(hidden_dims[0], hidden_dims[1:], len(config.value_heads))

    def forward(self, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        hidden = self.segment_embedding((x * PARAMETERIZATION.get_input_scale(sigma)).flatten(1))
        hidden = hidden + self.condition_embedding(condition) + self.noise_embedding(encode_noise_level(sigma))
        return self.layers(functional.silu(hidden))  # type: ignore[no-any-return]
