"""Distributions whose posterior-mean denoiser and projection have closed forms. All compute in float64."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor


class ToyManifold(Protocol):
    """A distribution over points of shape (count, dimension), and its support."""

    def sample_points(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw `count` points."""

    def denoise(self, x: Tensor, sigma: float) -> Tensor:
        """Return E[x₀ | x₀ + σ ε = x]."""

    def project(self, x: Tensor) -> Tensor:
        """Return the nearest points of the support."""


def sample_normal(generator: torch.Generator, *shape: int) -> Tensor:
    """Return a standard normal float64 tensor."""
    return torch.randn(shape, generator=generator, dtype=torch.float64)


class Subspace:
    """A standard Gaussian within a random subspace of half the dimension."""

    def __init__(self, dimension: int) -> None:
        basis = torch.linalg.qr(sample_normal(torch.Generator().manual_seed(0), dimension, dimension // 2)).Q
        self._projector: Tensor = basis @ basis.T

    def sample_points(self, count: int, generator: torch.Generator) -> Tensor:
        return self.project(sample_normal(generator, count, len(self._projector)))

    def denoise(self, x: Tensor, sigma: float) -> Tensor:
        return self.project(x) / (1 + sigma**2)

    def project(self, x: Tensor) -> Tensor:
        return x @ self._projector


class Box:
    """The uniform distribution on [−1, 1] in every coordinate."""

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension

    def sample_points(self, count: int, generator: torch.Generator) -> Tensor:
        return 2 * torch.rand(count, self._dimension, generator=generator, dtype=torch.float64) - 1

    def denoise(self, x: Tensor, sigma: float) -> Tensor:
        # The mean of a truncated normal, mirrored to x ≥ 0 and written with erfcx so that the tails stay finite.
        sign = torch.ones_like(x).copysign(x.detach())
        near_bound, far_bound = ((sign * x + offset) / (sigma * math.sqrt(2)) for offset in (-1, 1))
        near_bound = near_bound.clamp(min=-20)  # further inside, the bounds have no effect in float64
        density_ratio = (near_bound**2 - far_bound**2).exp()
        mass: Tensor = torch.special.erfcx(near_bound) - density_ratio * torch.special.erfcx(far_bound)
        return x - sign * sigma * math.sqrt(2 / math.pi) * ((1 - density_ratio) / mass)

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(-1, 1)


class Sphere:
    """The uniform distribution on the unit sphere."""

    CONTINUED_FRACTION_DEPTH = 30

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension

    def sample_points(self, count: int, generator: torch.Generator) -> Tensor:
        return self.project(sample_normal(generator, count, self._dimension))

    def denoise(self, x: Tensor, sigma: float) -> Tensor:
        # The posterior is von Mises-Fisher. The length of its mean is a ratio of Bessel functions, computed here by
        # Perron's continued fraction.
        kappa, tail = x.norm(dim=-1, keepdim=True) / sigma**2, x.new_zeros(())
        for term in range(self.CONTINUED_FRACTION_DEPTH, 0, -1):
            tail = (self._dimension + 2 * term - 1) * kappa / (self._dimension + term + 2 * kappa - tail)
        return x / (sigma**2 * (self._dimension + kappa - tail))  # type: ignore[no-any-return]

    def project(self, x: Tensor) -> Tensor:
        return x / x.norm(dim=-1, keepdim=True)  # type: ignore[no-any-return]


TOY_MANIFOLDS: dict[str, Callable[[int], ToyManifold]] = {"subspace": Subspace, "box": Box, "sphere": Sphere}
