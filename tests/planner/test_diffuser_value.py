import pytest
import torch

from diffplan.planner.checkpoint import read_checkpoint
from diffplan.planner.value_networks.diffuser import ReleasedDiffuserValue


def build_value_network(horizon, hidden_dims):
    config = read_checkpoint("hopper-medium").model.config.replace(horizon=horizon, value_heads=("return",))
    return ReleasedDiffuserValue(config, hidden_dims, condition_dim=11)


def test_value_network_has_released_layer_sizes():
    network = build_value_network(32, (32, 64, 128, 256))
    assert [layer.out_channels for layer in network.downsample] == [32, 64, 128, 256, 128, 64]
    assert [network.output[0].weight.shape, network.output[2].weight.shape] == [(32, 64 + 32), (1, 32)]


@pytest.mark.parametrize("horizon", [1, 5, 40])
@pytest.mark.parametrize("sigma_count", [1, 3])
def test_value_network_has_gradient_for_every_step(horizon, sigma_count):
    torch.manual_seed(0)
    x = torch.randn(3, horizon, 14, requires_grad=True)
    values = build_value_network(horizon, (32, 128))(x, torch.ones(sigma_count, 1, 1), None)
    assert values.shape == (3, 1)
    assert torch.autograd.grad(values.sum(), x)[0].abs().sum(dim=2).all()
