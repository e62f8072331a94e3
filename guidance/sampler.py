"""The sampling loop, shared by every task, guidance rule and solver."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ..utils.errors import DiffplanError
from .config import SamplerConfig
from .context import GuidanceContext
from .problem import SamplingProblem, SigmaFunction
from .rule import Rule, RuleFunction
from .schedules import get_initial_std
from .solvers import SolverStep, find_solver

__all__ = ["SamplingProblem", "SigmaFunction", "get_initial_sample", "iterate_sampling_steps", "sample"]


def sample(
    problem: SamplingProblem,
    rule: RuleFunction,
    settings: SamplerConfig,
    noise: Sequence[Tensor],
    guidance_weights: Sequence[Tensor] | None = None,
) -> Tensor:
    """Draw guided samples.

    Args:
        problem: The denoiser and the objective.
        rule: A `Rule`, or a function of `(x, step)`.
        settings: The sampler config, which includes the values of the rule's parameters.
        noise: `rule.count_noise_draws(settings)` standard normal tensors of shape (particle_count, ...): one for
            the initial sample, one for each later step of a stochastic solver, then the rule's.
        guidance_weights: Replaces the guidance weight of each step, so that one traced graph serves every scale.

    Returns:
        The samples, of shape (particle_count, ...).
    """
    for x, _ in iterate_sampling_steps(problem, rule, settings, noise, guidance_weights):  # noqa: B007
        pass
    return x


def get_initial_sample(problem: SamplingProblem, config: SamplerConfig, noise: Tensor) -> Tensor:
    """Scale standard normal `noise` to the first noise level, and apply the conditioning."""
    if problem.warm_start is not None:
        return problem.apply_conditioning(problem.warm_start + noise * (config.temperature * config.sigma_max))
    x = noise * (config.temperature * get_initial_std(config.schedule, config.sigma_max))
    return problem.apply_conditioning(x if problem.mean is None else x + problem.mean)


def iterate_sampling_steps(
    problem: SamplingProblem,
    rule: RuleFunction,
    config: SamplerConfig,
    noise: Sequence[Tensor],
    guidance_weights: Sequence[Tensor] | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the sample and the denoised sample after each step. The arguments are those of `sample`."""
    solver, sigma_pairs = find_solver(config.solver), config.get_sigma_pairs()
    weights: Sequence[float | Tensor] = config.get_guidance_weights() if guidance_weights is None else guidance_weights
    draws_per_step = rule.count_step_noise_draws(config) if isinstance(rule, Rule) else 0
    if len(noise) < (draw_count := config.solver_noise_draws + draws_per_step * len(sigma_pairs)):
        raise DiffplanError(f"noise must hold {draw_count} tensors for this rule and solver, got {len(noise)}")
    memory: dict[str, Any] = {}
    solver_state: dict[str, Any] = {}
    x = get_initial_sample(problem, config, noise[0])
    for index, (sigma, next_sigma) in enumerate(sigma_pairs):
        first_draw = config.solver_noise_draws + index * draws_per_step
        rule_noise = iter(noise[first_draw : first_draw + draws_per_step])
        context = GuidanceContext(
            problem, config, x.shape[0], index, sigma, next_sigma, weights[index], memory, solver_state, rule_noise
        )
        if problem.before_step is not None and not context.is_refining:
            x = problem.apply_conditioning(problem.before_step(x))
        x, denoised = _validate_rule_output(rule(x, context, **config.parameters), x)
        if config.clip and problem.bounds is not None:
            denoised = denoised.maximum(problem.bounds[0]).minimum(problem.bounds[1])
        if problem.project is not None:
            denoised = problem.project(problem.apply_conditioning(denoised))
        if next_sigma == 0:
            x = denoised
        else:
            solver_noise = noise[index + 1] if solver.is_stochastic else None
            step = SolverStep(sigma, next_sigma, config.temperature, solver_noise, solver_state)
            x = solver.function(x, denoised, step)
        x = problem.apply_conditioning(x)
        yield x, denoised


def _validate_rule_output(output: Any, rule_input: Tensor) -> tuple[Tensor, Tensor]:
    match output:
        case (Tensor() as x, Tensor() as denoised) if x.shape == denoised.shape == rule_input.shape:
            return x, denoised
    raise DiffplanError(
        f"a guidance rule must return two tensors shaped like x, {tuple(rule_input.shape)}: "
        "the sample to step from, and the denoised sample"
    )
