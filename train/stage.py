"""The interface between the training loop and a network that it trains."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .config import StageConfig


class IndexSplit(NamedTuple):
    """The dataset indices to train on, and those for the validation loss. An index may be repeated."""

    training: Tensor
    validation: Tensor


class Stage(nn.Module, ABC):
    """A network with its loss. Its state dict is saved for resuming.

    Args:
        network: The module whose parameters are optimized.
        indices: The dataset indices that batches are drawn from, such as `SegmentDataset.transition_indices`.
        config: The gradient steps, the batch size and the optimizer's settings.
    """

    name: str
    """The name in logs and metrics. It must be unique in a run."""

    def __init__(self, network: nn.Module, indices: IndexSplit, config: StageConfig) -> None:
        super().__init__()
        self.network, self.indices, self.config = network, indices, config

    @abstractmethod
    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        """Return the loss terms, shape (term_count,). Their sum is minimized, and the first is logged.

        Args:
            indices: The batch, as dataset indices of shape (batch_size,).
            generator: The source of all random numbers.
        """

    def get_trainable_parameters(self) -> list[Tensor]:
        """Return the parameters of `network` that are not frozen."""
        return [parameter for parameter in self.network.parameters() if parameter.requires_grad]

    def prepare(self) -> None:
        """Run before the first gradient step, and again on resuming. Earlier phases have finished."""

    def update_targets(self) -> None:
        """Run after each gradient step."""
