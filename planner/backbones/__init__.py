"""The networks inside the denoiser: their interface, their registry, and the checks of a user-defined one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...utils.errors import DiffplanError
from ...utils.parts import Part, check_shape, find_part, translate_part_errors
from .diffuser import DiffuserUNet
from .transformer import Transformer
from .unet import TemporalUNet

type BackboneFactory = Callable[[int, int, Sequence[int], int], nn.Module]

BACKBONES: dict[str, BackboneFactory] = {
    "unet": TemporalUNet,
    "transformer": Transformer,
    "diffuser-unet": DiffuserUNet,
}
CHECK_BATCH_SIZE, CHECK_TOLERANCE = 3, 1e-3


class Backbone(nn.Module):
    """The interface of the network inside the denoiser. Any module with these two signatures can be a backbone.

    Args:
        channel_count: The length of the last axis of the input and the output.
        horizon: The length of the time axis.
        hidden_dims: The training config's `denoiser.widths`.
        embedding_dim: The training config's `context`.
    """

    def __init__(self, channel_count: int, horizon: int, hidden_dims: Sequence[int], embedding_dim: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """Return a tensor shaped like `x`.

        Args:
            x: The scaled noisy segments, (batch_size, horizon, channel_count).
            embedding: Of the observation, the goal, the noise level and the advantage, (batch_size, embedding_dim).
        """
        raise NotImplementedError("a backbone must define forward(x, embedding)")


def find_backbone(name: str) -> BackboneFactory:
    """Return the backbone that is registered or loaded as `name`, or raise `DiffplanError`."""
    factory: BackboneFactory = find_part(name, "backbone", BACKBONES)
    return factory


def build_backbone(
    name: str, channel_count: int, horizon: int, hidden_dims: Sequence[int], embedding_dim: int
) -> nn.Module:
    """Build the backbone `name`. A user-defined one is first checked, on separate instances."""
    factory, arguments = find_backbone(name), (channel_count, horizon, hidden_dims, embedding_dim)
    if isinstance(name, Part):
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            with translate_part_errors(
                "backbone", name, "__init__(channel_count, horizon, hidden_dims, embedding_dim)"
            ):
                backbone, reloaded = factory(*arguments), factory(*arguments)
                if not isinstance(backbone, nn.Module):
                    raise DiffplanError(f"expected a torch.nn.Module, got {type(backbone).__name__}")
            x, embedding = (
                torch.randn(CHECK_BATCH_SIZE, horizon, channel_count),
                torch.randn(CHECK_BATCH_SIZE, embedding_dim),
            )
            with translate_part_errors("backbone", name, "forward(x, embedding)"):
                _check_forward(backbone, reloaded, x, embedding)
    return factory(*arguments)


def _check_forward(backbone: nn.Module, reloaded: nn.Module, x: Tensor, embedding: Tensor) -> None:
    output = backbone(x, embedding)
    check_shape(output, x.shape, "(batch_size, horizon, channel_count)")
    if not output.requires_grad:
        raise DiffplanError("the output must depend on a trainable parameter")
    output.sum().backward()
    if not output.isfinite().all():
        raise DiffplanError("the output is not finite")
    reloaded.load_state_dict(backbone.state_dict())
    expected = backbone.eval()(x, embedding)
    if not reloaded.eval()(x, embedding).allclose(expected, CHECK_TOLERANCE, CHECK_TOLERANCE):
        raise DiffplanError(
            "two instances with one state dict differ in eval mode, so a checkpoint could not restore it; "
            "store random tensors as parameters or buffers, and layers in an nn.ModuleList"
        )
    if not backbone(x[:1], embedding[:1]).allclose(expected[:1], CHECK_TOLERANCE, CHECK_TOLERANCE):
        raise DiffplanError("in eval mode, the output for one segment must not depend on the others along axis 0")
