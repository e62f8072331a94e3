import pytest
import torch
from gaussian_problem import make_noise

from diffplan.guidance.parameterization import EDM, FlowMatching
from diffplan.guidance.solvers import SolverStep, step_ddim


@pytest.mark.parametrize("sigma", [0.01, 1.0, 50.0])
def test_edm_has_unit_input_variance_and_unit_loss_for_zero_network(sigma):
    (clean, noise), sigma = make_noise(2, (100_000,)), torch.tensor(sigma)
    noisy, edm = clean + sigma * noise, EDM()
    assert (edm.get_input_scale(sigma) * noisy).var() == pytest.approx(1, rel=0.02)
    assert edm.compute_loss(edm.denoise(torch.zeros_like, noisy, sigma), clean, sigma) == pytest.approx(1, rel=0.02)


def test_edm_matches_diffusers():
    import diffusers

    scheduler, x, sigma = diffusers.EDMEulerScheduler(sigma_data=1.0), make_noise(1)[0], torch.tensor(0.7)
    expected = scheduler.precondition_outputs(x, scheduler.precondition_inputs(x, sigma).sin(), sigma)
    torch.testing.assert_close(EDM().denoise(torch.sin, x, sigma), expected, atol=1e-6, rtol=1e-6)


def compute_gaussian_velocity(x_t, time, mean, std):
    """Return E[noise − clean | x_t] for clean ~ N(mean, std²) and x_t = (1 − t) clean + t noise."""
    variance = ((1 - time) * std) ** 2 + time**2
    return (time - (1 - time) * std**2) / variance * (x_t - (1 - time) * mean) - mean


@pytest.mark.parametrize("time", [0.02, 0.5, 0.97])
def test_flow_matching_gives_gaussian_posterior_mean_for_exact_velocity(time):
    x, sigma, mean, std = make_noise(1)[0].double(), torch.tensor(time / (1 - time), dtype=torch.float64), 0.7, 0.4
    actual = FlowMatching().denoise(lambda x_t: compute_gaussian_velocity(x_t, time, mean, std), x, sigma)
    torch.testing.assert_close(actual, mean + std**2 / (std**2 + sigma**2) * (x - mean))


@pytest.mark.parametrize("time", [0.02, 0.5, 0.97])
def test_flow_matching_loss_equals_squared_velocity_error(time):
    (clean, noise), sigma, flow = make_noise(2, (100,)), torch.tensor(time / (1 - time)), FlowMatching()
    expected = (((1 - time) * clean + time * noise).sin() - (noise - clean)).square().mean()
    actual = flow.compute_loss(flow.denoise(torch.sin, clean + sigma * noise, sigma), clean, sigma)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_ddim_step_equals_euler_step_of_flow():
    x_t, time, next_time = make_noise(1)[0], 0.8, 0.5
    x, step = x_t / (1 - time), SolverStep(time / (1 - time), next_time / (1 - next_time), 1.0, None, {})
    next_x = step_ddim(x, FlowMatching().denoise(torch.sin, x, torch.tensor(step.sigma)), step)
    torch.testing.assert_close((1 - next_time) * next_x, x_t + (next_time - time) * x_t.sin())
