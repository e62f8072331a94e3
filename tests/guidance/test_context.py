import pytest
import torch
from gaussian_problem import GAUSSIAN, make_noise

from diffplan import DiffplanError, Problem, Settings, rule, sample
from diffplan.guidance import RULES


def test_context_describes_each_step():
    steps = []

    def record_step(x, step):
        steps.append((step.index, step.sigma, step.next_sigma, step.is_refining, step.particle_count))
        return x, x

    config = Settings(steps=2, sigma_max=2, sigma_min=1, scale=1, refinements=1, refine_sigma=0.5)
    sample(GAUSSIAN, record_step, config, make_noise(1))
    assert steps == [(0, 2, 1, False, 5), (1, 1, 0, False, 5), (2, 0.5, 0, True, 5)]


def test_memory_persists_across_steps_but_not_across_samples():
    def apply_momentum(x, step, beta=0.5):
        step.memory["velocity"] = beta * step.memory.get("velocity", 0) + step.push(x)
        return x, step.denoise(x) + step.memory["velocity"]

    problem = Problem(lambda x, sigma: x / 2, objective=lambda x, sigma: 3 * x.sum(dim=1))
    config = Settings(scale=1, steps=2, sigma_max=2, sigma_min=1, parameters={"beta": 0.25})
    first_sample = 3 / 2  # from x = 0, halfway to a denoised sample of 3
    for _ in range(2):
        assert sample(problem, apply_momentum, config, [torch.zeros(1, 1)]).item() == first_sample / 2 + 3 * 1.25


@pytest.mark.parametrize(("solver", "solver_draws"), [("ddim", 1), ("ddpm", 3)])
def test_draw_noise_returns_each_input_once_after_those_of_solver(solver, solver_draws):
    drawn = []

    @rule(noise_draws=lambda config: config.parameters["count"])
    def record_noise(x, step, count=2):
        drawn.extend(step.draw_noise() for _ in range(count))
        return x, x

    config = Settings(steps=3, solver=solver)
    noise = make_noise(record_noise.count_noise_draws(config))
    sample(GAUSSIAN, record_noise, config, noise)
    assert len(drawn) == 6
    assert torch.equal(torch.stack(drawn), noise[solver_draws:])


@pytest.mark.parametrize("declared_draws", [0, 1])
def test_draw_noise_rejects_undeclared_draws(declared_draws):
    noisy = rule(lambda x, step: (x + step.draw_noise(), x + step.draw_noise()), noise_draws=declared_draws)
    with pytest.raises(DiffplanError, match=r"noise_draws=N"):
        sample(GAUSSIAN, noisy, Settings(), make_noise(20))


def test_resample_reorders_memory_and_solver_state():
    """Resampling in the middle must equal resampling the initial noise, for a deterministic solver and rule."""
    indices = torch.tensor([3, 3, 0, 4, 1])

    def apply_history(x, step, resample_at=-1):
        if step.index == 0:
            step.memory.update(history=[], nested={"first": (x,)}, shared=torch.arange(3.0), count=1)
        if step.index == resample_at:
            (x,) = step.resample(indices, x)
        memory = step.memory
        memory["history"].append(x)
        return x, step.denoise(x + sum(memory["history"]) + memory["nested"]["first"][0] + memory["shared"])

    config, noise = Settings(steps=5, solver="dpmpp2m"), make_noise(1)
    actual = sample(GAUSSIAN, apply_history, config.replace(parameters={"resample_at": 2}), noise)
    torch.testing.assert_close(actual, sample(GAUSSIAN, apply_history, config, noise[:, indices]))


@pytest.mark.parametrize("indices", [[0] * 5, torch.zeros(5), torch.zeros(4, dtype=torch.int64)])
def test_resample_rejects_invalid_indices(indices):
    with pytest.raises(DiffplanError, match=r"indices must be an int64 tensor of shape \(5,\)"):
        sample(GAUSSIAN, lambda x, step: step.resample(indices, x, x), Settings(), make_noise(1))


def test_gradient_requires_objective():
    with pytest.raises(DiffplanError, match="needs a value model or an objective"):
        sample(Problem(GAUSSIAN.denoiser), RULES["dcg"], Settings(), make_noise(1))


@pytest.mark.parametrize("function", [lambda x, step: x, lambda x, step: (x, x[0]), lambda x, step: None])
def test_sample_rejects_rule_output_other_than_two_tensors(function):
    with pytest.raises(DiffplanError, match=r"two tensors shaped like x, \(2, 3\)"):
        sample(GAUSSIAN, function, Settings(), [torch.zeros(2, 3)])
