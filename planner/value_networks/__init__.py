"""The networks for J(x, σ): the normalized label that each critic is expected to give a noisy segment.

A value network is built from (model config, hidden_dims, condition_dim). It maps a noisy segment,
its noise level and the encoded condition to a tensor of shape (batch_size, head_count).
"""

from collections.abc import Callable, Sequence

from torch import nn

from ...utils.errors import make_unknown_name_error
from ..model_config import ModelConfig
from .diffuser import DiffuserValue, ReleasedDiffuserValue
from .mlp import MlpValue
from .per_step import PerStepValue

type ValueNetworkFactory = Callable[[ModelConfig, Sequence[int], int], nn.Module]

VALUE_NETWORKS: dict[str, ValueNetworkFactory] = {
    "mlp": MlpValue,
    "diffuser": ReleasedDiffuserValue,
    "diffuser-unet": DiffuserValue,
    "per-step": PerStepValue,
}


def find_value_network(name: str) -> ValueNetworkFactory:
    """Return the value network that is registered as `name`, or raise `DiffplanError`."""
    if name not in VALUE_NETWORKS:
        raise make_unknown_name_error("value network", name, VALUE_NETWORKS)
    return VALUE_NETWORKS[name]
