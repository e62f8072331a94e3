"""The interface between the sampler and a guidance rule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import DiffplanError
from .autodiff import compute_vjp
from .config import SamplerConfig
from .problem import SamplingProblem, SigmaFunction


@dataclass(frozen=True)
class GuidanceContext:
    """What a guidance rule can use in one sampling step. Exported as `diffplan.Step`.

    The first axis of every sample `x` indexes the particles (candidate plans) of one episode.
    """

    problem: SamplingProblem
    config: SamplerConfig
    particle_count: int
    """The length of the first axis of `x`."""
    index: int
    """The index of this step, from 0."""
    sigma: float
    """The noise level of this step."""
    next_sigma: float
    """The noise level after this step; 0 after the last."""
    strength: float | Tensor
    """The guidance weight η of this step. In a planner, a tensor that broadcasts to `x`."""
    memory: dict[str, Any]
    """The rule's own state. It is empty at the first step of each plan."""
    _solver_state: dict[str, Any] = field(repr=False)
    _noise: Iterator[Tensor] = field(repr=False)

    @property
    def is_refining(self) -> bool:
        """Whether this is a refinement iteration, in which `x` is already a fully denoised sample."""
        return self.index >= self.config.steps

    def denoise(self, x: Tensor) -> Tensor:
        """Return the denoised sample D(x, σ), shaped like `x`."""
        return self.problem.denoiser(x, self.sigma)

    def value(self, x: Tensor) -> Tensor:
        """Return the objective J(x, σ) of a noisy sample, of shape (particle_count,)."""
        return self._get_objective()(x, self.sigma)

    def clean_value(self, estimate: Tensor) -> Tensor:
        """Return the objective of the denoised sample `estimate` at `sigma_min`, of shape (particle_count,)."""
        return self._get_objective()(self.problem.apply_conditioning(estimate), self.config.sigma_min)

    def gradient(self, x: Tensor) -> Tensor:
        """Return ∇J(x, σ), shaped like `x` and zero at conditioned elements."""
        return self.pull_back(self.value, x)

    def push(self, x: Tensor) -> Tensor:
        """Return the guidance step g = η ∇J(x, σ), shaped like `x`."""
        return self.strength * self.gradient(x)

    def pull_back(self, function: Callable[[Tensor], Tensor], x: Tensor, direction: Tensor | None = None) -> Tensor:
        """Multiply the transposed Jacobian of `function` at `x` by `direction`.

        Args:
            function: Any differentiable torch function, which may call the denoiser.
            x: The point at which to differentiate.
            direction: Shaped like `function(x)`. By default all ones, which gives the gradient of the sum.

        Returns:
            A tensor shaped like `x` that is zero at conditioned elements.
        """
        product = compute_vjp(function, x, direction)
        return product if self.problem.conditioning is None else torch.where(self.problem.conditioning[0], 0.0, product)

    def draw_noise(self) -> Tensor:
        """Return new standard normal noise shaped like `x`, determined by the episode's seed.

        Raises:
            DiffplanError: If the rule draws more often in one step than its `noise_draws` declares.
        """
        noise = next(self._noise, None)
        if noise is None:
            raise DiffplanError(
                "the rule called step.draw_noise() more often than it declares; "
                "set the number of calls in each step with @diffplan.rule(noise_draws=N)"
            )
        return noise

    def resample(self, indices: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Replace particle i by particle `indices[i]` in `tensors`, in `memory` and in the solver's state.

        In `memory`, this applies to every tensor whose first axis has length `particle_count`, also inside lists,
        tuples and dicts.

        Args:
            indices: An int64 tensor of shape (particle_count,).
            tensors: The rule's local tensors of shape (particle_count, ...), such as `x` and the denoised sample.

        Returns:
            The reordered `tensors`.
        """
        if not isinstance(indices, Tensor) or indices.dtype != torch.int64 or indices.shape != (self.particle_count,):
            actual = (
                f"{indices.dtype} {tuple(indices.shape)}" if isinstance(indices, Tensor) else type(indices).__name__
            )
            raise DiffplanError(f"indices must be an int64 tensor of shape ({self.particle_count},), got {actual}")

        def reorder(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.index_select(0, indices) if value.shape[:1] == indices.shape else value
            if isinstance(value, dict):
                return {key: reorder(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return getattr(value, "_make", type(value))([reorder(item) for item in value])  # or a named tuple
            return value

        for state in (self.memory, self._solver_state):
            state.update(reorder(state))
        return tuple(map(reorder, tensors))

    def _get_objective(self) -> SigmaFunction:
        if self.problem.objective is None:
            raise DiffplanError("this guidance rule needs a value model or an objective, and there is neither")
        return self.problem.objective
