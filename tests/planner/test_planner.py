import pickle
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from planner_helpers import OBSERVATIONS, make_checkpoint, make_noise
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import diffplan
from diffplan import DiffplanError, Planner
from diffplan.envs.tasks import find_task, make_env
from diffplan.guidance.rules import RULES
from diffplan.planner import agent, episode_map
from diffplan.planner.backend.runtime import OnnxFunction


@pytest.fixture(scope="module")
def observations():
    env = make_env(find_task("hopper"))
    return np.array([env.reset(seed=seed)[0] for seed in range(7)], np.float32)


@pytest.mark.parametrize("rule", RULES)
def test_traced_planner_matches_eager_sampler(rule, observations):
    planner = diffplan.load("hopper-medium", rule, seed=0)
    plan = planner.plan(observations)
    assert (plan.observations.shape, plan.actions.shape, plan.value.shape) == ((7, 4, 11), (7, 4, 3), (7,))
    assert np.array_equal(plan.observations[:, 0], observations)
    assert np.abs(plan.actions).max() <= 1
    assert planner.make_policy().backend == "onnxruntime"
    assert isinstance(planner.predict_return.function, OnnxFunction)

    eager = diffplan.load("hopper-medium", rule, seed=0).plan(observations, explain=True)
    single = diffplan.load("hopper-medium", rule, seed=0).act(observations[0].tolist())
    assert single.shape == (3,)
    np.testing.assert_allclose(single, eager.actions[0, 0], atol=1e-3)
    np.testing.assert_allclose(plan.actions, eager.actions, atol=1e-3)
    np.testing.assert_allclose(plan.observations, eager.observations, atol=1e-3)

    compiled, noise = planner.make_policy().planner, make_noise(planner, 7)
    assert np.array_equal(compiled(observations, noise)[2:3], compiled(observations[2:3], noise[2:3]))


@pytest.mark.parametrize(
    "rule", [name for name, rule in RULES.items() if rule.follows_gradient and rule.is_elementwise]
)
def test_scale_zero_equals_unguided_bitwise(rule):
    checkpoint = make_checkpoint()
    planner = Planner(checkpoint, rule)
    noise = make_noise(planner, 3)
    plans = planner.make_policy(settings=planner.settings.replace(scale=0)).planner(OBSERVATIONS, noise)
    np.testing.assert_array_equal(plans, Planner(checkpoint, "none").policy(OBSERVATIONS, noise))
    assert not np.allclose(plans, planner.policy(OBSERVATIONS, noise))


@pytest.mark.parametrize("rule", ["dcg", "cfg", "drgd"])
def test_traced_planner_matches_eager_sampler_across_chunks(rule):
    settings = {"solver": "ddpm", "schedule": "cosine", "clip": True, "candidates": 3, "steps": 2, "scale": 0.2}
    traced, eager = (Planner(make_checkpoint(), rule, seed=1, **settings) for _ in range(2))
    assert traced.make_policy().backend == "onnxruntime"
    batch = np.tile(OBSERVATIONS, (50, 1))
    assert len(batch) > traced.policy.chunk_size
    np.testing.assert_allclose(traced.act(batch), eager.plan(batch, explain=True).actions[:, 0], atol=1e-4)


def test_candidates_are_ranked_by_value_of_finished_plan(observations):
    best, single = (diffplan.load("hopper-medium", "none", candidates=count, temperature=1) for count in (5, 1))
    for model in (best.checkpoint.model, single.checkpoint.model):
        model.normalizer.limits[0], model.normalizer.limits[1] = -np.inf, np.inf  # ranking precedes clipping
    noise = make_noise(best, 7, seed=0)
    plans = np.stack([single.policy(observations, noise[:, :, [index]]) for index in range(5)])
    problem = model.build_sampling_problem(model.build_condition(torch.tensor(observations)), 0, best.settings.blend)
    values = [problem.objective(model.to_segments(torch.tensor(plan)), best.settings.sigma_min) for plan in plans]
    best_indices = torch.stack(values).argmax(0)
    assert len(set(best_indices.tolist())) > 1
    np.testing.assert_allclose(best.policy(observations, noise), plans[best_indices, range(7)], atol=1e-5)


def test_seed_determines_actions_without_global_random_state(tiny_run, observations):
    initial_state = torch.get_rng_state()
    first, repeated, other = (diffplan.load(tiny_run, seed=seed).act(observations) for seed in (1, np.int64(1), 2))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert torch.equal(initial_state, torch.get_rng_state())


@pytest.mark.parametrize("guidance", ["dcg", "actor"])
@pytest.mark.parametrize("seed", [1.5, 1.0, -1, True, "1", [1]])
def test_load_rejects_seed_that_is_no_natural_number(guidance, seed):
    with pytest.raises(DiffplanError, match="seed must be an integer"):
        diffplan.load("hopper-medium", guidance, seed=seed)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_guidance_is_unchanged_inside_no_grad_block(tiny_run, observations, mode):
    def compute_actions():
        planner = diffplan.load(tiny_run, seed=0)
        return planner.act(observations), planner.act(observations, lambda plan: plan.actions.sum((1, 2)))

    with mode():
        actions = compute_actions()
    np.testing.assert_array_equal(actions, compute_actions())


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.double(), list])
def test_plan_accepts_tensors_that_require_grad(convert):
    planner = Planner(make_checkpoint(goal_indices=(2, 3)))
    arrays = {"observation": OBSERVATIONS, "goal": OBSERVATIONS[:, :2], "noise": make_noise(planner, 3)}
    tensors = {name: convert(torch.tensor(array, requires_grad=True)) for name, array in arrays.items()}
    actual = planner.plan(**tensors, pins={(1, 0): torch.tensor(0.5, requires_grad=True)})
    np.testing.assert_array_equal(actual.actions, planner.plan(**arrays, pins={(1, 0): 0.5}).actions)
    assert planner.act(tensors["observation"], goal=tensors["goal"]).shape == (3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": np.zeros(10)}, r"shape \(4,\)"),
        ({"observation": np.zeros((2, 2, 4))}, "shape"),
        ({"observation": np.zeros((0, 4))}, "shape"),
        ({"observation": np.full(4, np.nan)}, "NaN"),
        ({"observation": "up"}, "numbers"),
        ({"observation": {"state": np.zeros(4)}}, "needs the key 'observation'"),
        ({"noise": np.zeros(3)}, r"noise must have shape \(3, 1, 1, 4, 6\)"),
        ({"explain": "false"}, "explain must be true or false"),
        ({"value_weight": -1}, "at least 0"),
        ({"value_weight": True}, "at least 0"),
        ({"objective": 3}, "objective must be a function"),
    ],
)
def test_plan_rejects_invalid_argument(arguments, message):
    with pytest.raises(DiffplanError, match=message):
        Planner(make_checkpoint()).plan(**{"observation": OBSERVATIONS} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--guidance", "dcgg"], "did you mean 'dcg'? Choose from none, pdg"),
        (["--guidance", "none", "--scale", "2"], "scale has no effect"),
        (["--target", "2"], "target has no effect"),
        (["--scale", "nan"], "Input should be a finite number"),
        (["--sigma-min", "9"], "error: sigma_min (9.0) must be below sigma_max"),
        (["--guidance", "pdg", "--scale", "1e38", "--shape", "sigma2", "--no-clip"], "not finite"),
        (["--replan-every", "5"], "horizon"),
        (["--episodes", "0"], "episodes"),
        (["--seed", "-1"], "seed"),
        (["--epsodes", "3"], "--episodes"),
    ],
)
def test_cli_rejects_invalid_setting(cli, tiny_run, arguments, message):
    assert message in cli.expect_error("evaluate", tiny_run, "--workers", 1, *arguments)


def test_exported_file_matches_planner_without_torch(cli, observations):
    cli("export", "hopper-medium", "--out", "hopper.onnx")
    planner = diffplan.load("hopper-medium")
    noise = make_noise(planner, 7)
    np.savez("inputs.npz", observation=observations, noise=noise)
    code = (
        "import sys; sys.modules['torch'] = None; import numpy, onnx, onnxruntime;"
        "onnx.checker.check_model('hopper.onnx', full_check=True);"
        "session = onnxruntime.InferenceSession('hopper.onnx');"
        "numpy.save('actions', session.run(['action'], dict(numpy.load('inputs.npz')))[0])"
    )
    subprocess.run([sys.executable, "-c", code], check=True)  # inherits ORT_DISABLE_TELEMETRY from the planner's import
    np.testing.assert_allclose(np.load("actions.npy"), planner.policy(observations, noise)[:, 0, 11:], atol=1e-5)


def test_help_imports_neither_torch_nor_numpy():
    code = "import sys; from diffplan.cli.main import main; main(['--help']);"
    code += "assert not {'torch', 'numpy'} & set(sys.modules)"
    assert b"compare" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout


def test_guided_planning_does_not_import_sympy():
    code = (
        "import sys, diffplan; diffplan.load('hopper-medium', 'drgd').act([0] * 11);"
        "diffplan.load('hopper-medium', lambda x, step: (x, x + step.push(x)), steps=1).make_policy();"
        "assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_assigned_settings_apply_to_every_method():
    checkpoint, changes = make_checkpoint(), {"scale": 2, "steps": 2, "sigma_min": 0.5}
    planner, expected = Planner(checkpoint, temperature=0), Planner(checkpoint, temperature=0, **changes)
    previous_action = planner.plan(OBSERVATIONS[0]).actions[0]
    planner.make_policy()
    planner.settings = planner.settings.replace(**changes)
    assert not np.allclose(planner.act(OBSERVATIONS[0]), previous_action)
    assert np.array_equal(planner.act(OBSERVATIONS[0]), expected.act(OBSERVATIONS[0]))
    assert np.array_equal(planner.plan(OBSERVATIONS).value, expected.plan(OBSERVATIONS).value)
    assert np.array_equal(planner.make_policy().act(OBSERVATIONS), expected.make_policy().act(OBSERVATIONS))
    assert planner.to_onnx() == expected.to_onnx()
    with pytest.raises(AttributeError):
        planner.rule = RULES["pdg"]
    with pytest.raises(DiffplanError, match="settings must be like"):
        planner.settings = {"scale": 1}


def test_settings_that_exceed_memory_are_rejected_before_allocation(tiny_run, monkeypatch):
    with pytest.raises(DiffplanError, match="918 MB of noise"):
        diffplan.load(tiny_run, steps=1000, solver="ddpm", candidates=4096)
    with pytest.raises(DiffplanError, match="smaller batch"):
        diffplan.load(tiny_run, steps=50, solver="ddpm", candidates=4096).act(np.zeros((500_000, 11), np.float32))

    memory = psutil.virtual_memory()._replace(total=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    planner, batch = diffplan.load(tiny_run, candidates=4096), np.zeros((100, 11))
    for arguments in ({"explain": True}, {"objective": lambda plan: plan.actions.sum((1, 2))}):  # these use one chunk
        with pytest.raises(DiffplanError, match=r"machine has 1\.0 GB"):
            planner.plan(batch, **arguments)


def test_explanation_contains_path_estimates_and_ranked_candidates():
    checkpoint = make_checkpoint()
    expected, plan = (
        Planner(checkpoint, seed=0, candidates=4, steps=3).plan(OBSERVATIONS[0], explain=explain)
        for explain in (False, True)
    )
    np.testing.assert_allclose(plan.actions, expected.actions, atol=1e-5)
    assert (plan.path.actions.shape, plan.estimates.value.shape) == ((4, 4, 2), (3,))
    assert np.isnan(plan.path.value).all()
    np.testing.assert_allclose(plan.path.observations[-1], plan.observations, atol=1e-6)
    np.testing.assert_allclose(plan.estimates.actions[-1], plan.actions, atol=1e-6)
    values = [plan.value, *plan.rejected.value]  # with one head, the objective ranks as the predicted return does
    assert (values, len(set(values))) == (sorted(values, reverse=True), 4)


class SingleDeviceMode(TorchDispatchMode):
    """Assert what a GPU requires: only a scalar tensor may come from the CPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert len({x.device for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.ndim}) <= 1, func
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("guidance", ["dcg", "cfg", "drgd"])
def test_planning_function_stays_on_its_device(tiny_run, monkeypatch, guidance):
    """Uses the meta device, because torch without CUDA cannot index or differentiate fake CUDA tensors."""
    monkeypatch.setattr(agent, "select_device", torch.device)
    monkeypatch.setattr(episode_map, "_get_random_state", lambda device: b"")  # the meta device has no generator
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device_type: False)
    monkeypatch.setattr("diffplan.planner.compilation.PlannerCompiler.count_evaluations", lambda *_: None)  # nor data
    user_code = {"objective": lambda plan: plan.actions.sum((1, 2)), "value_weight": 1, "constraint": lambda plan: plan}
    settings = {"candidates": 2, "solver": "ddpm", "clip": True, "proposal": 0.5}
    planner = diffplan.load(tiny_run, guidance, device="meta", **settings, **user_code)
    compiled = pickle.loads(pickle.dumps(planner.make_policy())).planner
    inputs = np.zeros((3, 11), np.float32), make_noise(planner, 3), compiled.runtime_parameters.repeat(3, 0)
    with torch.inference_mode(), SingleDeviceMode():  # the first copy of the weights must still allow gradients
        plans = compiled.plan_function.function.compute_tensors(*inputs)
    assert (plans.device.type, plans.dtype, plans.shape) == ("meta", torch.float32, (3, 4, 14))
    assert planner.checkpoint.model.normalizer.mean.device.type == "cpu"
