import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gaussian_problem import CONDITIONAL_MEAN, DATA_STD, GAUSSIAN, SLOPE, denoise_gaussian, make_noise

from diffplan import DiffplanError, Problem, Settings, sample
from diffplan.guidance import RULES, SOLVERS
from diffplan.guidance.sampler import iterate_sampling_steps
from diffplan.guidance.solvers import Solver

EXPECTED_WEIGHTS = {
    "constant": lambda sigma, next_sigma: 1,
    "sigma": lambda sigma, next_sigma: sigma,
    "sigma2": lambda sigma, next_sigma: sigma**2,
    "posterior": lambda sigma, next_sigma: sigma**2 / (1 + sigma**2),
    "state": lambda sigma, next_sigma: sigma / (sigma - next_sigma),
}


@pytest.mark.parametrize("schedule", EXPECTED_WEIGHTS)
@pytest.mark.parametrize("name", ["none", "pdg", "dcg", "diffuser", "dps", "cfg", "mpgd"])
def test_sample_matches_closed_form_on_gaussian(name, schedule):
    """Each step is x' = gain x + offset, so the result is a sum over the steps."""
    config = Settings(scale=0.3, shape=schedule, steps=5, sigma_max=4, sigma_min=0.25, temperature=0.5)
    sigmas, next_sigmas = np.array([4, 2, 1, 0.5, 0.25]), np.array([2, 1, 0.5, 0.25, 0])
    shrinkage, ratios = DATA_STD**2 / (DATA_STD**2 + sigmas**2), next_sigmas / sigmas
    weights = 0.3 * EXPECTED_WEIGHTS[schedule](sigmas, next_sigmas)
    gains = ratios + (1 - ratios) * shrinkage
    offsets = {
        "none": 0 * gains,
        "pdg": (1 - ratios) * weights,
        "dcg": (1 - ratios) * shrinkage * weights,
        "diffuser": gains * weights,
        "dps": (1 - ratios) * shrinkage * weights,
        "cfg": (1 - ratios) * (1 + weights) * (1 - shrinkage) * CONDITIONAL_MEAN,
        "mpgd": np.ones(5) * weights,
    }[name]
    shift = sum(offset * gains[index + 1 :].prod() for index, offset in enumerate(offsets))
    noise = make_noise(1)
    expected = gains.prod() * 2 * noise[0] + shift * (1 if name == "cfg" else SLOPE)
    torch.testing.assert_close(sample(GAUSSIAN, RULES[name], config, noise), expected)


def test_diffuser_rule_matches_guided_ddpm_in_variance_preserving_coordinates():
    """Diffuser's loop: two steps of 0.1 × the posterior variance × the gradient for t ≥ 2, then a DDPM step."""
    parameters = {"pushes": 2, "t_stopgrad": 2}
    config = Settings(scale=0.1, shape="ddpm", steps=6, schedule="cosine", solver="ddpm", temperature=1)
    sigmas = torch.tensor([0, *(sigma for sigma, _ in reversed(config.get_sigma_pairs()))], dtype=torch.float64)
    alpha_bars, noise = 1 / (1 + sigmas**2), make_noise(7)
    z = noise[0]
    for t in reversed(range(6)):
        previous, current = alpha_bars[t : t + 2]
        beta = 1 - current / previous
        variance = beta * (1 - previous) / (1 - current)
        z = z + (t >= 2) * 2 * 0.1 * variance * SLOPE / current.sqrt()
        clean = denoise_gaussian(z / current.sqrt(), sigmas[t + 1])
        mean = (beta * previous.sqrt() * clean + (1 - previous) * (1 - beta).sqrt() * z) / (1 - current)
        z = mean + variance.sqrt() * noise[6 - t]
    torch.testing.assert_close(sample(GAUSSIAN, RULES["diffuser"], config.replace(parameters=parameters), noise), z)


@pytest.mark.parametrize("t_stopgrad", [-1, 0.5])
def test_diffuser_rule_rejects_invalid_t_stopgrad(t_stopgrad):
    with pytest.raises(DiffplanError, match="t_stopgrad must be an integer of at least 0"):
        sample(GAUSSIAN, RULES["diffuser"], Settings(parameters={"t_stopgrad": t_stopgrad}), make_noise(1))


def test_drgd_matches_closed_form_on_gaussian():
    config = Settings(scale=0.3, refinements=4, refine_sigma=0.5)
    shrinkage, noise = DATA_STD**2 / (DATA_STD**2 + 0.25), make_noise(1)
    unguided = sample(GAUSSIAN, RULES["none"], Settings(), noise)
    expected = shrinkage**4 * unguided + 0.3 * shrinkage**2 * (1 - shrinkage**4) / (1 - shrinkage) * SLOPE
    torch.testing.assert_close(sample(GAUSSIAN, RULES["drgd"], config, noise), expected)


@pytest.mark.parametrize("name", ["pdg", "dcg", "diffuser", "mpgd"])
def test_rule_costs_one_denoiser_call_and_one_gradient_per_step(name):
    requires_grad, gradients = [], []

    def record_denoiser_call(x, sigma):
        requires_grad.append(x.requires_grad)
        return denoise_gaussian(x, sigma)

    def record_gradient(x, sigma):
        x.register_hook(gradients.append)
        return x @ SLOPE

    sample(Problem(record_denoiser_call, record_gradient), RULES[name], Settings(scale=1, steps=7), make_noise(1))
    assert (requires_grad, len(gradients)) == ([False] * 7, 7)


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"cfg"}))
def test_rule_equals_unguided_at_scale_zero(name):
    config = Settings(solver="ddpm", refinements=2)
    noise = make_noise(RULES[name].count_noise_draws(config))
    assert torch.equal(sample(GAUSSIAN, RULES[name], config, noise), sample(GAUSSIAN, RULES["none"], config, noise))


@pytest.mark.parametrize("solver", SOLVERS)
def test_classifier_guidance_samples_true_conditional(solver):
    """With x₀ ~ N(0, s²) and y = x₀ + N(0, 1), PDG at η = σ² on log p(y | x) gives p(x₀ | y)."""
    observed = 2.0

    def compute_log_likelihood(x, sigma):
        variance = 1 + DATA_STD**2 * sigma**2 / (DATA_STD**2 + sigma**2)
        return -(observed - denoise_gaussian(x, sigma)).square().sum(1) / (2 * variance)

    config = Settings(scale=1, shape="sigma2", steps=400, sigma_max=300, sigma_min=0.01, temperature=1, solver=solver)
    noise = make_noise(config.solver_noise_draws, (10_000, 1))
    samples = sample(Problem(denoise_gaussian, compute_log_likelihood), RULES["pdg"], config, noise)
    variance = DATA_STD**2 / (DATA_STD**2 + 1)
    assert samples.mean() == pytest.approx(variance * observed, abs=0.03)
    assert samples.var() == pytest.approx(variance, rel=0.06)


def test_clip_bounds_samples_at_large_scale():
    problem = replace(GAUSSIAN, bounds=(-torch.ones(3), torch.ones(3)))
    samples = sample(problem, RULES["pdg"], Settings(scale=1e4, clip=True), make_noise(1))
    assert torch.equal(samples, SLOPE.sign().expand(5, 3))


@pytest.mark.parametrize("name", RULES)
def test_conditioned_elements_keep_their_values(name):
    problem = replace(GAUSSIAN, conditioning=(torch.tensor([True, False, False]), torch.tensor(7.0)))
    config = RULES[name].make_default_config(Settings(scale=1))
    noise = make_noise(RULES[name].count_noise_draws(config))
    assert all((x[:, 0] == 7).all() for x, _ in iterate_sampling_steps(problem, RULES[name], config, noise))


@pytest.mark.parametrize("name", ["none", "cfg", "dcg"])
def test_before_step_applies_to_every_rule_at_scale_zero(name):
    problem = replace(GAUSSIAN, before_step=torch.ones_like)
    samples = sample(problem, RULES[name], Settings(), make_noise(1))
    expected = denoise_gaussian(torch.ones_like(samples), 0.08, CONDITIONAL_MEAN if name == "cfg" else 0)
    torch.testing.assert_close(samples, expected)


def denoise_two_points(x, sigma):
    """Return the exact denoised sample for data at ±1."""
    return torch.tanh(x / sigma**2)


@pytest.mark.parametrize("schedule", ["exponential", "cosine"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_unguided_steps_match_diffusers(solver, schedule):
    import diffusers

    config = Settings(steps=8, sigma_max=5, sigma_min=0.3, temperature=1, solver=solver, schedule=schedule)
    sigma_pairs = config.get_sigma_pairs()
    alphas = np.append(1, 1 / (1 + np.array(sigma_pairs)[::-1, 0] ** 2))
    options = {"num_train_timesteps": 8, "trained_betas": 1 - alphas[1:] / alphas[:-1], "prediction_type": "sample"}
    if solver == "dpmpp2m":
        scheduler = diffusers.DPMSolverMultistepScheduler(**options, solver_order=2, final_sigmas_type="zero")
        scheduler.set_timesteps(timesteps=list(range(7, -1, -1)))
    else:
        scheduler_class = {"ddim": diffusers.DDIMScheduler, "ddpm": diffusers.DDPMScheduler}[solver]
        scheduler = scheduler_class(**options, clip_sample=False)
        scheduler.set_timesteps(8)

    generator, reference_generator = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    noise = [torch.randn(6, 2, generator=generator) for _ in range(config.solver_noise_draws)]
    state = torch.randn(6, 2, generator=reference_generator) * (1 if schedule == "cosine" else 5 / math.hypot(1, 5))
    steps = iterate_sampling_steps(Problem(denoise_two_points), RULES["none"], config, noise)
    for timestep, (sigma, next_sigma), (x, _) in zip(scheduler.timesteps, sigma_pairs, steps, strict=True):
        denoised = denoise_two_points(state * math.hypot(1, sigma), sigma)
        state = scheduler.step(denoised, timestep, state, generator=reference_generator).prev_sample
        torch.testing.assert_close(x, state * math.hypot(1, next_sigma), atol=1e-4, rtol=1e-4)


def test_cosine_schedule_has_evenly_spaced_angles():
    signal = [1 / math.hypot(1, sigma) for sigma, _ in Settings(schedule="cosine", steps=6).get_sigma_pairs()]
    np.testing.assert_allclose(np.diff(np.arccos(signal)), (math.atan(0.08) - math.atan(3)) / 5)


def test_registered_solver_is_selectable_by_name(monkeypatch):
    def step_renoise(x, denoised, step):
        return denoised + step.next_sigma * step.noise

    monkeypatch.setitem(SOLVERS, "renoise", Solver(step_renoise, is_stochastic=True))
    config = Settings(solver="renoise", steps=2, sigma_max=2, sigma_min=1)
    noise = make_noise(config.solver_noise_draws)
    expected = denoise_gaussian(denoise_gaussian(noise[0], 2) + noise[1], 1)
    torch.testing.assert_close(sample(GAUSSIAN, RULES["none"], config, noise), expected)


def test_sample_rejects_too_few_noise_tensors():
    with pytest.raises(DiffplanError, match="noise must hold 3 tensors for this rule and solver, got 1"):
        sample(GAUSSIAN, RULES["none"], Settings(solver="ddpm"), make_noise(1))


@pytest.mark.parametrize("name", RULES)
def test_sample_under_vmap_equals_separate_episodes(name):
    config = RULES[name].make_default_config(Settings(scale=0.3, solver="dpmpp2m"))

    def sample_episode(noise, center):
        problem = replace(GAUSSIAN, objective=lambda x, sigma: -(x - center).square().sum(dim=1))
        return sample(problem, RULES[name], config, noise)

    noise = torch.stack([make_noise(RULES[name].count_noise_draws(config), seed=seed) for seed in range(4)])
    centers = make_noise(4, (3,))
    expected = torch.stack(list(map(sample_episode, noise, centers, strict=True)))
    with torch.no_grad():
        torch.testing.assert_close(torch.vmap(sample_episode)(noise, centers), expected)


@pytest.mark.parametrize("name", [name for name, builtin in RULES.items() if builtin.is_elementwise])
def test_elementwise_rule_does_not_mix_particles(name):
    problem = replace(GAUSSIAN, objective=lambda x, sigma: x.sin().sum(dim=1))
    config = RULES[name].make_default_config(Settings(scale=0.3))
    noise = make_noise(RULES[name].count_noise_draws(config))
    expected = sample(problem, RULES[name], config, noise)[:2]
    torch.testing.assert_close(sample(problem, RULES[name], config, noise[:, :2]), expected)


def test_sampling_imports_neither_sympy_nor_dynamo():
    code = """
import sys
import diffplan.guidance.config
assert "torch" not in sys.modules
import torch
from diffplan import Problem, Settings, sample
from diffplan.guidance import RULES
problem = Problem(lambda x, sigma: x.tanh(), lambda x, sigma: x.square().sum(dim=1))
def sample_episode(noise):
    return sample(problem, RULES["drgd"], Settings(scale=1, refinements=1), [noise])
sample_episode(torch.ones(2, 3))
torch.vmap(sample_episode)(torch.ones(4, 2, 3))
assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
