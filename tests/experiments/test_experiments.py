from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

from diffplan.envs.vehicles import HORIZON, VEHICLES, make_circle_reference
from diffplan.experiments import tracking
from diffplan.experiments.geometry import find_min_cost
from diffplan.experiments.optimal_control import compute_optimal_states, compute_tracking_cost
from diffplan.experiments.priors import train_point_denoiser, train_vehicle_prior
from diffplan.experiments.toy_manifolds import TOY_MANIFOLDS, Box, Sphere, Subspace, sample_normal
from diffplan.planner.checkpoint import PRETRAINED_DIRECTORY, read_checkpoint


@pytest.mark.parametrize("sigma", [0.4, 2.0])
@pytest.mark.parametrize("name", TOY_MANIFOLDS)
def test_exact_denoiser_matches_monte_carlo(name, sigma):
    manifold, generator = TOY_MANIFOLDS[name](4), torch.Generator().manual_seed(0)
    clean = manifold.sample_points(400_000, generator)
    noisy = manifold.sample_points(5, generator) + sigma * sample_normal(generator, 5, 4)
    weights = (-torch.cdist(noisy, clean).square() / (2 * sigma**2)).softmax(1)
    torch.testing.assert_close(manifold.denoise(noisy, sigma), weights @ clean, atol=0.02, rtol=0)


@pytest.mark.filterwarnings("ignore:invalid value")  # in the skewness that scipy also computes
@pytest.mark.parametrize("sigma", [1e-3, 0.05, 3.0])
def test_exact_denoiser_matches_scipy_in_the_tails(sigma):
    x = torch.tensor([[-3, -1.001, -0.5, 0, 0.999, 1, 1.2, 2]], dtype=torch.float64)
    expected_means = stats.truncnorm.mean((-1 - x) / sigma, (1 - x) / sigma, x, sigma)
    np.testing.assert_allclose(Box(8).denoise(x, sigma), expected_means, atol=1e-8)
    kappa = x.norm().item() / sigma**2
    expected_length = special.ive(4, kappa) / special.ive(3, kappa)
    assert Sphere(8).denoise(x, sigma).norm().item() == pytest.approx(expected_length, abs=1e-9)


def test_find_min_cost_matches_closed_form():
    generator = torch.Generator().manual_seed(0)
    center = 2 * sample_normal(generator, 6)
    for manifold in (Subspace(6), Box(6), Sphere(6)):
        min_cost = find_min_cost(manifold, lambda x: (x - center).square().sum(-1) / 2, generator)
        assert min_cost == pytest.approx((manifold.project(center) - center).square().sum().item() / 2)


def test_geometry_keeps_dcg_on_each_manifold_and_pdg_off_it(cli):
    traces = cli.run_json("geometry", "--out", "out")["traces"]
    assert len(traces) == 3 * 2 * 6
    for trace in traces:
        assert len(trace["distances"]) == 50
        if trace["rule"] == "dcg":
            assert trace["distances"][-1] < 2e-5
            assert trace["objective"] == "nonconvex" or abs(trace["gaps"][-1]) < 0.1
        if trace["rule"] == "pdg":
            assert trace["distances"][-1] > 0.3
    assert Path("out/geometry.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["geometry", "--dimension", 1], "dimension must be an integer between 2 and 200, got 1"),
        (["geometry", "--steps", 1], "steps must be an integer of at least 2, got 1"),
        (["track", "--vehicle", "unicycle", "--references", 0], "references must be an integer between 1 and 1,000"),
    ],
)
def test_experiment_rejects_argument_out_of_range(cli, arguments, message):
    assert message in cli.expect_error(*arguments)
    assert not Path("figures").exists()


def test_point_denoiser_approaches_exact_denoiser():
    manifold, generator = Sphere(3), torch.Generator().manual_seed(0)
    denoiser = train_point_denoiser(manifold.sample_points(5000, generator), gradient_steps=800)
    x = manifold.sample_points(200, generator) + 0.4 * sample_normal(generator, 200, 3)
    expected = manifold.denoise(x, 0.4)
    assert (denoiser(x, 0.4) - expected).norm(dim=1).mean() < (x - expected).norm(dim=1).mean() / 5


def test_unicycle_moves_along_its_heading():
    states = VEHICLES["unicycle"].simulate(np.array([[0, 0, 1.0, 0]]), np.tile([2.0, 1.5], (1, 30, 1)))[0]
    headings = 0.15 * np.arange(29)
    expected = 0.2 * np.column_stack([np.cos(headings), np.sin(headings)]).cumsum(0)
    np.testing.assert_allclose(states[1:, :2], expected, atol=1e-12)


def test_optimal_states_match_bounded_least_squares_for_double_integrator():
    start, positions = make_circle_reference()
    steps = np.arange(HORIZON)
    response_matrix = 0.01 * np.maximum(steps[:, None] - 1 - steps, 0)
    residuals = positions - start[:2] - 0.1 * steps[:, None] * start[2:]
    expected = sum(2 * optimize.lsq_linear(response_matrix, column, (-3, 3), "bvls").cost for column in residuals.T)
    states = compute_optimal_states(VEHICLES["double-integrator"], start[None], positions[None])
    assert compute_tracking_cost(states, positions)[0] == pytest.approx(expected / HORIZON, abs=2e-5)


@pytest.mark.parametrize("name", VEHICLES)
def test_pretrained_prior_tracks_references(name):
    path = PRETRAINED_DIRECTORY / f"{name}.safetensors"
    assert path.stat().st_size < 2e6
    model, references = read_checkpoint(path).model, tracking.sample_references(VEHICLES[name], 8, seed=5)
    unguided, guided = (
        tracking.plan_and_execute(model, VEHICLES[name], rule, [tracking.SAMPLER_CONFIG.replace(scale=5)], references)
        for rule in ("none", "dcg")
    )
    assert unguided.feasibility_error.mean() < 0.5
    assert guided.executed_cost.mean() < unguided.executed_cost.mean() / 5


def test_tracking_experiment_writes_figure_with_newly_trained_prior(monkeypatch):
    monkeypatch.setattr(tracking, "SAMPLER_CONFIG", tracking.SAMPLER_CONFIG.replace(steps=2))
    prior = train_vehicle_prior("double-integrator", Path("prior"), gradient_steps=2)
    result = tracking.run_tracking_experiment(["double-integrator"], 2, priors={"double-integrator": prior})
    for kind in ("circle", "random"):
        costs = {key[2]: rollouts.executed_cost.mean() for key, rollouts in result.rollouts.items() if key[1] == kind}
        assert list(costs) == ["none", "pdg", "dcg", "drgd", "optimum"]
        assert min(costs, key=costs.get) == "optimum"
    assert result.write_files(Path("out")).stat().st_size > 10_000
    assert len(result.build_tables()[1].rows) == 10
