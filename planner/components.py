"""The named networks that a model can have, and how each is built from the model's config."""

from collections.abc import Callable

from torch import nn

from ..guidance.parameterization import find_parameterization
from ..utils.errors import make_unknown_name_error
from .action_response import ActionResponse
from .backbones import build_backbone
from .model_config import ComponentConfig, ModelConfig
from .moments import MomentsNetwork
from .networks import Denoiser, FourierFeatures, build_mlp
from .routes import RouteDenoiser, RouteValue
from .value_networks import find_value_network


def _build_denoiser(config: ModelConfig, component: ComponentConfig, condition_dim: int) -> nn.Module:
    if config.is_route:
        return RouteDenoiser(config, component.hidden_dims)
    features = FourierFeatures(config.channel_count, config.position_indices, config.fourier_frequency_count)
    input_dim = features.output_dim + (config.channel_count if "moments" in config.components else 0)
    backbone = build_backbone(
        component.network,
        input_dim,
        config.padded_horizon or config.horizon,
        component.hidden_dims,
        config.embedding_dim,
    )
    parameterization = find_parameterization(config.parameterization)
    return Denoiser(backbone, condition_dim, config.embedding_dim, features, config.padded_horizon, parameterization)


def _build_value(config: ModelConfig, component: ComponentConfig, condition_dim: int) -> nn.Module:
    if config.is_route:
        return RouteValue(config, component.hidden_dims)
    return find_value_network(component.network)(config, component.hidden_dims, condition_dim)


def _build_state_value(config: ModelConfig, component: ComponentConfig, condition_dim: int) -> nn.Module:
    return build_mlp(condition_dim, component.hidden_dims, 1, layer_norm=True)


def _build_actor(config: ModelConfig, component: ComponentConfig, condition_dim: int) -> nn.Module:
    return build_mlp(condition_dim, component.hidden_dims, config.action_dim)


def _build_inverse_dynamics(config: ModelConfig, component: ComponentConfig, condition_dim: int) -> nn.Module:
    return build_mlp(2 * config.observation_dim, component.hidden_dims, config.action_dim)


def _build_moments(config: ModelConfig, component: ComponentConfig, condition_dim: int) -> nn.Module:
    return MomentsNetwork(condition_dim, component.hidden_dims, config.horizon, config.channel_count)


def _build_response(config: ModelConfig, component: ComponentConfig, condition_dim: int) -> nn.Module:
    return ActionResponse(config.to_spec(), condition_dim, component.hidden_dims)


# Initial weights are drawn in this order, so append new components to keep the results of existing seeds.
COMPONENT_BUILDERS: dict[str, Callable[[ModelConfig, ComponentConfig, int], nn.Module]] = {
    "denoiser": _build_denoiser,
    "value": _build_value,
    "state_value": _build_state_value,
    "actor": _build_actor,
    "inverse_dynamics": _build_inverse_dynamics,
    "moments": _build_moments,
    "response": _build_response,
}


def build_components(config: ModelConfig, condition_dim: int) -> nn.ModuleDict:
    """Build each of `config.components`, for an encoded condition of length `condition_dim`."""
    for name in config.components.keys() - COMPONENT_BUILDERS.keys():
        raise make_unknown_name_error("component", name, COMPONENT_BUILDERS)
    return nn.ModuleDict(
        {
            name: build(config, config.components[name], condition_dim)
            for name, build in COMPONENT_BUILDERS.items()
            if name in config.components
        }
    )
