"""Third-party environments: failures, Gym's old API, global generators and dict goals."""

import importlib
import random
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from diffplan import DiffplanError
from diffplan.envs.goals import get_goal
from diffplan.envs.rollout import is_reproducible, run_episodes
from diffplan.envs.tasks import (
    apply_options,
    find_task,
    get_family,
    get_spaces,
    make_env,
    make_env_spec,
    resolve_goals,
)

MODULE = """
import itertools
import random

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

counter = itertools.count()
NOISE_SOURCES = {
    "seeded": lambda env: env.np_random.normal(),
    "numpy": lambda env: np.random.randn(),
    "python": lambda env: random.gauss(0, 1),
    "entropy": lambda env: np.random.default_rng().normal(),
    "shared": lambda env: next(counter),
}


class Walk(gymnasium.Env):
    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(-1, 1, (2,), np.float32)

    def __init__(self, fails_in=None, source="seeded", noisy_calls=("make", "reset", "step"), offset=0.0):
        self.fails_in, self.source, self.noisy_calls = fails_in, source, noisy_calls
        self.offset = offset + (source != "seeded" and self.sample_noise("make"))
        self.sample_noise("make")

    def sample_noise(self, call):
        if call == self.fails_in:
            raise KeyError("broken")
        return NOISE_SOURCES[self.source](self) if call in self.noisy_calls else 0.0

    def reset(self, *, seed=None, options=None):
        self.position = np.zeros(2) + self.offset + self.sample_noise("reset")
        return self.position, {}

    def step(self, action):
        self.position = self.position + action + self.sample_noise("step")
        return self.position, 1, False, False, {}

    def close(self):
        self.sample_noise("close")


class NoSeed(Walk):
    def reset(self):
        return np.zeros(2)


class NoInfo(Walk):
    def reset(self, **keywords):
        return super().reset()[0]


class FourValues(Walk):
    def step(self, action):
        return self.position, 0.0, False, {}


class WrongShape(Walk):
    def step(self, action):
        return np.zeros(3), 0.0, False, False, {}


class NoReward(Walk):
    def step(self, action):
        return self.position, None, False, False, {}


class NanReward(Walk):
    def step(self, action):
        return self.position, float("nan"), False, False, {}


class Goal(Walk):
    observation_space = Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], Walk.observation_space))

    def observe(self):
        return {"observation": self.position[::-1], "achieved_goal": self.position, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset()
        self.goal = np.ones(2) + self.offset
        return self.observe(), {}

    def step(self, action):
        super().step(action)
        self.goal = self.goal + 1
        return self.observe(), 0.0, False, False, {"is_success": self.goal[0] == 3, "radius": 0.3}

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.sample_noise("compute_reward")
        return float(np.linalg.norm(achieved_goal - desired_goal) < 0.3)


class BatchGoal(Goal):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.linalg.norm(achieved_goal - desired_goal, axis=1) < [item["radius"] for item in info]


class InfoGoal(Goal):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.linalg.norm(achieved_goal - desired_goal) < info["radius"]


for env_class in (Walk, NoSeed, NoInfo, FourValues, WrongShape, NoReward, NanReward, Goal, BatchGoal, InfoGoal):
    gymnasium.register(f"walks/{env_class.__name__}-v0", f"walk_envs:{env_class.__name__}", max_episode_steps=5)
"""


class ZeroPolicy:
    def reset(self, seeds=None):
        self.goals = []

    def act(self, observation, goal=None, *, episodes=None):
        self.goals.append(goal)
        return np.zeros((len(observation), 2))


@pytest.fixture(autouse=True)
def _write_module(monkeypatch):
    Path("walk_envs.py").write_text(MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("walk_envs", None)
    for env_id in [env_id for env_id in gymnasium.registry if env_id.startswith("walks/")]:
        del gymnasium.registry[env_id]


def make_task(name, **arguments):
    return resolve_goals(apply_options(find_task(f"walk_envs:walks/{name}-v0"), arguments=arguments))


def collect_observations(task, seeds):
    return np.array([episode.observations for episode in run_episodes(make_env_spec(task), ZeroPolicy(), seeds)])


@pytest.mark.parametrize("call", ["make", "reset", "step", "close", "compute_reward"])
def test_env_exception_names_call_and_file(call):
    with pytest.raises(DiffplanError, match=rf"{call}.*walks/Goal-v0.*KeyError: 'broken'.*walk_envs.py, line \d+"):
        collect_observations(make_task("Goal", fails_in=call), [0])


@pytest.mark.parametrize("source", ["raise KeyError('broken')", "def f(:", "raise SystemExit(1)"])
def test_find_task_reports_failing_module(source):
    Path("failing_envs.py").write_text(source)
    importlib.invalidate_caches()
    with pytest.raises(DiffplanError, match=r"cannot import the task failing_envs:A-v0.*failing_envs\.py"):
        find_task("failing_envs:A-v0")


@pytest.mark.parametrize("name", ["NoSeed", "NoInfo", "FourValues"])
def test_legacy_api_is_named(name):
    with pytest.raises(DiffplanError, match=rf"{name} in walk_envs.py\) implements Gym's old API"):
        collect_observations(make_task(name), [0])


@pytest.mark.parametrize(
    ("name", "message"),
    [("WrongShape", r"step.*shape \(2,\), got shape \(3,\)"), ("NoReward", "step.*None"), ("NanReward", "not finite")],
)
def test_invalid_step_result_is_rejected(name, message):
    with pytest.raises(DiffplanError, match=message):
        collect_observations(make_task(name), [0])


@pytest.mark.parametrize("noisy_calls", [["reset"], ["step"], ["make", "reset", "step"]])
@pytest.mark.parametrize("source", ["seeded", "numpy", "python"])
def test_episode_depends_only_on_its_seed(source, noisy_calls):
    task = make_task("Walk", source=source, noisy_calls=noisy_calls)
    batch = collect_observations(task, [3, 4, 2**48])
    np.testing.assert_array_equal(collect_observations(task, [2**48, 4]), batch[:0:-1])
    assert len(np.unique(batch[:, -1, 0])) == 3
    assert len(np.unique(np.diff(batch[:, :, 0]))) == (15 if "step" in noisy_calls else 1)
    assert is_reproducible(make_env_spec(task))


@pytest.mark.parametrize("source", ["numpy", "python"])
def test_rollout_preserves_global_generator_state(source):
    task = make_task("Walk", source=source)
    numpy_state, python_state = np.random.get_bit_generator().state["state"], random.getstate()
    collect_observations(task, [0, 1])
    np.testing.assert_equal(np.random.get_bit_generator().state["state"], numpy_state)
    assert random.getstate() == python_state


@pytest.mark.parametrize("call", ["make", "reset", "step"])
@pytest.mark.parametrize("source", ["entropy", "shared"])
def test_is_reproducible_detects_unseeded_source(source, call):
    assert not is_reproducible(make_env_spec(make_task("Walk", source=source, noisy_calls=[call])))


@pytest.mark.parametrize("name", ["Goal", "BatchGoal", "InfoGoal"])
def test_resolve_goals_measures_radius(name):
    task = make_task(name)
    assert (task.goal_radius, get_family(task).name) == (0.3, "dict-goal")


@pytest.mark.parametrize("offset", [0.0, 5.4e6])
def test_resolve_goals_finds_indices(offset):
    task = make_task("Goal", offset=offset)
    assert (get_spaces(task)[0].shape, task.goal_indices, task.goal_radius) == ((2,), (1, 0), pytest.approx(0.3))


def test_rollout_passes_current_goal_and_records_success():
    task, policy = make_task("Goal"), ZeroPolicy()
    (episode,) = run_episodes(make_env_spec(task), policy, [0])
    assert np.array(policy.goals)[:, 0, 0].tolist() == [1, 2, 3, 4, 5]
    assert (episode.goal.tolist(), episode.success) == ([1, 1], True)
    assert run_episodes(make_env_spec(apply_options(task, 1)), policy, [0])[0].success is False
    assert get_goal(make_env(make_task("Walk"))) is None


def test_function_in_gymnasium_wrapper_is_reproducible():
    def make_noisy_pendulum():
        return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: random.random())

    assert is_reproducible(gymnasium.envs.registration.EnvSpec("Noisy-v0", make_noisy_pendulum))


def test_rollout_keeps_float64_precision():
    centered, shifted = (collect_observations(make_task("Walk", offset=offset), [0]) for offset in (0.0, 5.4e6))
    np.testing.assert_allclose(shifted - 5.4e6, centered, atol=1e-8)


def test_mujoco_tasks_print_nothing_and_write_no_log():
    code = """if True:
        import gymnasium
        from diffplan.envs.tasks import find_task, make_env
        names = [name for name, spec in gymnasium.registry.items() if "envs.mujoco" in str(spec.entry_point)]
        assert "HalfCheetah-v5" in names
        for name in [name for name in names if name[-1] in "45" and name != "Pusher-v4"]:  # needs MuJoCo 2
            with make_env(find_task(name)) as env:
                env.reset(seed=0)
                env.step(env.action_space.sample())
        gymnasium.make("diffplan.envs:diffplan/HalfCheetah-v0", physics="gymnasium").reset()
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    assert not Path("MUJOCO_LOG.TXT").exists()
