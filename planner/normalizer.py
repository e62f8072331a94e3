"""The conversion between the environment's units and the networks' units."""

import torch
from torch import Tensor, nn


class Normalizer(nn.Module):
    """Statistics of each dimension of a transition: the observation, followed by the action.

    All values in the environment's units are centered first, by `TrajectorySpec.center`.

    Args:
        mean: Shape (transition_dim,).
        std: Shape (transition_dim,).
        data_range: The minimum and maximum of the normalized data, with shape (2, transition_dim).
        limits: The lowest and highest allowed values in the environment's units, with shape (2, transition_dim).
    """

    def __init__(self, mean: Tensor, std: Tensor, data_range: Tensor, limits: Tensor) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(mean), nn.Buffer(std)
        self.data_range, self.limits = nn.Buffer(data_range), nn.Buffer(limits)

    def normalize(self, values: Tensor) -> Tensor:
        """Normalize transitions, or observations alone."""
        length = values.shape[-1]
        return (values - self.mean[:length]) / self.std[:length]

    def unnormalize(self, values: Tensor) -> Tensor:
        """Invert `normalize`. The result may lie outside `limits`."""
        length = values.shape[-1]
        return values * self.std[:length] + self.mean[:length]

    def unnormalize_actions(self, actions: Tensor) -> Tensor:
        """Convert normalized actions to the environment's units, within `limits`."""
        start = len(self.mean) - actions.shape[-1]
        return self.clip(actions * self.std[start:] + self.mean[start:])

    def clip(self, values: Tensor) -> Tensor:
        """Clip transitions, or actions alone, to `limits`."""
        low, high = self.limits[:, len(self.mean) - values.shape[-1] :]
        return values.maximum(low).minimum(high)


def create_identity_normalizer(transition_dim: int) -> Normalizer:
    """Return the normalizer of unbounded data with a mean of 0 and a standard deviation of 1."""
    rows = torch.tensor([0, 1, -1, 1, -torch.inf, torch.inf], device="cpu").unsqueeze(1).repeat(1, transition_dim)
    return Normalizer(*(part.clone() for part in (rows[0], rows[1], rows[2:4], rows[4:])))
