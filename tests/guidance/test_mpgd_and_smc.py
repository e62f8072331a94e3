from dataclasses import replace

import numpy as np
import pytest
import torch
from gaussian_problem import DATA_STD, GAUSSIAN, SLOPE, denoise_gaussian, make_noise

from diffplan import DiffplanError, Settings, load, sample
from diffplan.guidance import RULES
from diffplan.guidance.sampler import iterate_sampling_steps


def test_mpgd_uses_gradient_at_denoised_sample_and_unguided_noise_estimate():
    problem = replace(GAUSSIAN, objective=lambda x, sigma: -(x - 1).square().sum(dim=1) / 2)
    config, noise = Settings(scale=0.3, steps=2, sigma_max=2, sigma_min=0.5, temperature=1), make_noise(1)
    denoised = denoise_gaussian(2 * noise[0], 2)
    expected = denoised + 0.3 * (1 - denoised) + 0.5 * (2 * noise[0] - denoised) / 2
    x, _ = next(iterate_sampling_steps(problem, RULES["mpgd"], config, noise))
    torch.testing.assert_close(x, expected)


def compute_unguided_variance(config):
    """Return the variance of the DDPM chain on the Gaussian prior, in which each step is linear."""
    variance = config.sigma_max**2
    for sigma, next_sigma in config.get_sigma_pairs():
        shrinkage, ratio = DATA_STD**2 / (DATA_STD**2 + sigma**2), (next_sigma / sigma) ** 2
        variance = (shrinkage + ratio * (1 - shrinkage)) ** 2 * variance + next_sigma**2 * (1 - ratio)
    return variance


def test_smc_samples_exponentially_tilted_gaussian():
    """N(0, v) exp(λ a·x) is proportional to N(λ v a, v)."""
    config = Settings(scale=0.4, steps=12, sigma_max=10, sigma_min=0.05, temperature=1, solver="ddpm")
    noise = make_noise(40, (RULES["smc"].count_noise_draws(config), 400, 3))
    samples = torch.vmap(lambda draws: sample(GAUSSIAN, RULES["smc"], config, draws))(noise).flatten(0, 1)
    variance = compute_unguided_variance(config)
    np.testing.assert_allclose(samples.mean(dim=0), 0.4 * variance * SLOPE, atol=0.06)
    np.testing.assert_allclose(samples.var(dim=0), variance, rtol=0.06)


def test_smc_copies_each_particle_in_proportion_to_its_weight():
    problem = replace(GAUSSIAN, denoiser=lambda x, sigma: x, objective=lambda x, sigma: x[:, 0].log())
    config = Settings(scale=1, steps=1, sigma_max=1, temperature=1, solver="ddpm")
    particles = torch.tensor([[2.0], [1e-12], [1.0], [1.0]], dtype=torch.float64)
    for rule_noise in make_noise(10, (4, 1)):
        assert sample(problem, RULES["smc"], config, [particles, rule_noise]).flatten().tolist() == [2, 2, 1, 1]


def test_smc_defaults_to_stochastic_solver_and_several_particles():
    config = RULES["smc"].make_default_config(Settings(scale=2, shape="sigma"))
    assert (config.solver, config.candidates, config.shape, config.scale) == ("ddpm", 16, "constant", 10)
    assert RULES["smc"].make_default_config(Settings(candidates=4)).candidates == 4


@pytest.mark.parametrize(
    ("solver", "particle_count", "message"), [("ddim", 4, "stochastic"), ("ddpm", 1, "at least 2")]
)
def test_smc_rejects_config_in_which_resampling_cannot_work(solver, particle_count, message):
    with pytest.raises(DiffplanError, match=message):
        sample(GAUSSIAN, RULES["smc"], Settings(solver=solver), make_noise(6, (particle_count, 3)))


@pytest.mark.parametrize(("name", "scale"), [("mpgd", 0.1), ("smc", 50.0)])
def test_traced_planner_raises_value_and_isolates_episodes(name, scale):
    planner = load("hopper-medium", name, scale=scale, proposal=0, blend=0)
    unguided, generator = load("hopper-medium", name, scale=0, proposal=0, blend=0), np.random.default_rng(0)
    observations = np.eye(1, 11) * 1.25 + generator.normal(scale=0.01, size=(32, 11))
    noise = generator.standard_normal((32, *planner.policy.noise_shape), np.float32)
    plans = planner.plan(observations, noise=noise)
    assert planner.make_policy().backend == "onnxruntime"
    assert plans.value.mean() > unguided.plan(observations, noise=noise).value.mean()
    eager_plan = planner.plan(observations[3], noise=noise[3], explain=True)
    np.testing.assert_allclose(plans.actions[3], eager_plan.actions, atol=1e-3)
