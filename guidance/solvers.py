"""Solvers, each a function that advances the sample by one step, and their registry. Imports no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from ..utils.parts import Part, check_shape, find_part, load_part, translate_part_errors
from ..utils.validation import check_boolean

if TYPE_CHECKING:
    from torch import Tensor


class SolverStep(NamedTuple):
    """The inputs of a solver, beside the sample and the denoised sample."""

    sigma: float
    next_sigma: float
    """Positive: the sampler takes the last step, to σ = 0, itself."""
    temperature: float
    noise: Tensor | None
    """Standard normal noise shaped like the sample, if the solver is stochastic."""
    state: dict[str, Any]
    """Persists across the steps of one sample. Resampling reorders its tensors along with the particles."""


type SolverFunction = Callable[[Tensor, Tensor, SolverStep], Tensor]


@dataclass(frozen=True)
class Solver:
    """A function from `(x, denoised, step)` to the sample at `step.next_sigma`."""

    function: SolverFunction
    is_stochastic: bool = False

    def __call__(self, x: Tensor, denoised: Tensor, step: SolverStep) -> Tensor:
        return self.function(x, denoised, step)


def step_ddim(x: Tensor, denoised: Tensor, step: SolverStep) -> Tensor:
    """Take a deterministic DDIM step (Song et al., 2021), which is an Euler step in σ."""
    return denoised + step.next_sigma / step.sigma * (x - denoised)


def step_ddpm(x: Tensor, denoised: Tensor, step: SolverStep) -> Tensor:
    """Take an ancestral DDPM step (Ho et al., 2020)."""
    assert step.noise is not None
    variance_ratio = (step.next_sigma / step.sigma) ** 2
    noise_std = step.temperature * step.next_sigma * math.sqrt(1 - variance_ratio)
    return denoised + variance_ratio * (x - denoised) + noise_std * step.noise


def step_dpmpp_2m(x: Tensor, denoised: Tensor, step: SolverStep) -> Tensor:
    """Take a DPM-Solver++(2M) step (Lu et al., 2022): extrapolate `denoised` to the step's midpoint in log σ."""
    midpoint = denoised
    if step.state:
        extrapolation = math.log(step.next_sigma / step.sigma) / (2 * math.log(step.sigma / step.state["sigma"]))
        midpoint = denoised + extrapolation * (denoised - step.state["denoised"])
    step.state.update(sigma=step.sigma, denoised=denoised)
    return step_ddim(x, midpoint, step)


SOLVERS: dict[str, Solver] = {
    "ddim": Solver(step_ddim),
    "ddpm": Solver(step_ddpm, is_stochastic=True),
    "dpmpp2m": Solver(step_dpmpp_2m),
}


@overload
def solver(function: SolverFunction, /, *, stochastic: bool = False) -> Solver: ...
@overload
def solver(*, stochastic: bool = False) -> Callable[[SolverFunction], Solver]: ...
def solver(
    function: SolverFunction | None = None, /, *, stochastic: bool = False
) -> Solver | Callable[[SolverFunction], Solver]:
    """Declare a solver, as a decorator or a call. A deterministic solver may also be a plain function.

    Args:
        function: Maps `(x, denoised, step)` to the sample at `step.next_sigma`, shaped like `x`.
        stochastic: Whether the function reads `step.noise`.
    """
    if function is None:
        return partial(solver, stochastic=stochastic)
    return Solver(function, check_boolean("stochastic", stochastic))


def find_solver(name: str) -> Solver:
    """Return the solver that is registered or loaded as `name`, or raise `DiffplanError`."""
    value = find_part(name, "solver", SOLVERS)
    return value if isinstance(value, Solver) else Solver(value)


def load_solver(source: Any, directory: Path | None = None) -> Any:
    """Like `load_part`, and check a user-defined solver on two steps of a small sample."""
    part = load_part(source, "solver", directory)
    if isinstance(part, Part) and part is not source:
        import torch

        declared, state, x = find_solver(part), dict[str, Any](), torch.linspace(-1, 1, 30).reshape(2, 3, 5)
        hint = "" if declared.is_stochastic else ", where step.noise is None without @diffplan.solver(stochastic=True)"
        with translate_part_errors("solver", part, f"a call with (x, denoised, step){hint}"):
            for sigma in (2.0, 1.0):
                step = SolverStep(sigma, sigma / 2, 1.0, x.cos() if declared.is_stochastic else None, state)
                check_shape(declared(x.clone(), x.sin(), step), x.shape, "x.shape")
    return part
