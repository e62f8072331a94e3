import json
import os
import sys
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from conftest import TINY_CONFIG
from recording import GOAL_CART, list_boundaries, record_episodes, steer_to_goal

from diffplan import DiffplanError
from diffplan.data.loading import inspect_dataset, load_dataset
from diffplan.envs.goals import get_goal
from diffplan.envs.tasks import make_env

pytestmark = pytest.mark.filterwarnings("ignore")

DATASET_ID = "mine/random-v0"
THIRD_PARTY_SOURCE = '''
import gymnasium, numpy as np
from gymnasium.spaces import Box, Dict

open("imported", "w").close()

class ReachEnv(gymnasium.Env):
    """Observes (velocity, position), as Gymnasium-Robotics would; with `hidden`, only the velocity."""

    def __init__(self, speed=0.1, hidden=False):
        self.speed, self.size = speed, 2 if hidden else 4
        sizes = {"observation": self.size, "achieved_goal": 2, "desired_goal": 2}
        self.observation_space = Dict({key: Box(-np.inf, np.inf, (n,), np.float64) for key, n in sizes.items()})
        self.action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        return self.get_observation(np.zeros(2)), {}

    def step(self, action):
        self.position = self.position + self.speed * action
        return self.get_observation(action), self.compute_reward(self.position, self.goal, {}), False, False, {}

    def compute_reward(self, achieved, desired, info):
        return float(np.linalg.norm(achieved - desired) <= 0.3)

    def get_observation(self, velocity):
        observation = np.append(velocity, self.position)[: self.size]
        return {"observation": observation, "achieved_goal": self.position, "desired_goal": self.goal}

gymnasium.register("Reach-v0", "third_party:ReachEnv", max_episode_steps=20)
'''


def collect_dataset(env, episode_count=4, data_format="hdf5", policy=None, dataset_id=DATASET_ID, **metadata):
    collector = minari.DataCollector(env, data_format=data_format)
    arrays = record_episodes(collector, episode_count, policy)
    collector.create_dataset(dataset_id, **metadata)
    return arrays


def get_data_path(filename):
    return Path(os.environ["MINARI_DATASETS_PATH"], DATASET_ID, "data", filename)


def edit_metadata(edit):
    metadata = json.loads(get_data_path("metadata.json").read_text())
    edit(metadata)
    get_data_path("metadata.json").write_text(json.dumps(metadata))


def edit_env_spec(**changes):
    edit_metadata(lambda metadata: metadata.update(env_spec=json.dumps(json.loads(metadata["env_spec"]) | changes)))


def remove_last_rows(paths, count=1):
    with h5py.File(get_data_path("main_data.hdf5"), "r+") as file:
        for path in paths:
            values = file[path][:-count]
            del file[path]
            file[path] = values


def remove_observation_key(key):
    def remove_from_space(metadata):
        space = json.loads(metadata["observation_space"])
        del space["subspaces"][key]
        metadata["observation_space"] = json.dumps(space)

    edit_metadata(remove_from_space)
    with h5py.File(get_data_path("main_data.hdf5"), "r+") as file:
        for episode in file.values():
            del episode["observations"][key]


def unload_third_party():
    sys.modules.pop("third_party", None)
    gymnasium.registry.pop("Reach-v0", None)
    Path("imported").unlink(missing_ok=True)


@pytest.fixture
def third_party_task(monkeypatch):
    Path("third_party.py").write_text(THIRD_PARTY_SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield "third_party:Reach-v0"
    unload_third_party()


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("env_id", ["Hopper-v5", "Pendulum-v1"])
def test_minari_dataset_equals_same_episodes_as_arrays(env_id, data_format):
    pytest.importorskip("pyarrow" if data_format == "arrow" else "h5py")
    arrays = collect_dataset(gymnasium.make(env_id, max_episode_steps=25), 6, data_format)
    actual, expected = load_dataset(DATASET_ID), load_dataset(arrays, env_id, time_limit=25)
    assert (list_boundaries(actual), actual.task) == (list_boundaries(expected), expected.task)
    assert actual.summarize().sha256 == expected.summarize().sha256
    assert (actual.validation.is_reproduced, actual.validation.notes) == (True, ())


def test_minari_dataset_trains_and_evaluates_in_stored_environment():
    from diffplan.evaluate import evaluate
    from diffplan.train import train

    collect_dataset(gymnasium.make("Pendulum-v1", max_episode_steps=25))
    result = evaluate(train(DATASET_ID, "run", **TINY_CONFIG), episodes=2, workers=1)
    assert (result.task.name, result.score, result.data.provenance) == ("Pendulum-v1", None, "minari")
    assert max(result.steps) == 25


def test_local_minari_dataset_wins_over_advice_for_benchmark_name():
    collect_dataset(gymnasium.make("Hopper-v5"), dataset_id="hopper-medium-v0")
    assert load_dataset("hopper-medium-v0").provenance == "minari"


def test_dataset_from_gymnasium_0_29_loads():
    def downgrade_metadata(metadata):
        metadata.update(minari_version="0.4.3")
        del metadata["observation_space"], metadata["action_space"]

    collect_dataset(gymnasium.make("Pendulum-v1", g=5.0, max_episode_steps=25))
    edit_env_spec(autoreset=False, apply_api_compatibility=False)
    edit_metadata(downgrade_metadata)
    dataset = load_dataset(DATASET_ID)
    assert (dataset.task.arguments, dataset.validation.is_reproduced) == ({"g": 5.0}, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_format": "arrow"}, "'minari' extra"),
        ({"data_format": "tape"}, "corrupt"),
        ({"total_episodes": 9}, "corrupt"),
        ({"env_spec": "{"}, "corrupt"),
        ({"minari_version": "99.0"}, "Minari 99.0 wrote it"),
    ],
)
def test_unreadable_dataset_gives_one_error(cli, monkeypatch, changes, message):
    collect_dataset(gymnasium.make("Pendulum-v1", max_episode_steps=5))
    edit_metadata(lambda metadata: metadata.update(changes))
    monkeypatch.delitem(sys.modules, "minari.dataset._storages.arrow_storage", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert message in cli.expect_error("data", "info", DATASET_ID)


class Monitor(gymnasium.Wrapper):
    pass


class NegateAction(gymnasium.ActionWrapper):
    def action(self, action):
        return -action


@pytest.mark.parametrize("is_replayable", [True, False])
@pytest.mark.parametrize("wrapper", [Monitor, gymnasium.wrappers.RecordEpisodeStatistics])
def test_passive_wrapper_is_dropped(third_party_task, wrapper, is_replayable):
    collect_dataset(wrapper(gymnasium.make("Pendulum-v1" if is_replayable else third_party_task, max_episode_steps=20)))
    dataset = load_dataset(DATASET_ID)
    assert (dataset.task.wrappers, dataset.episode_lengths.tolist()) == ((), [20] * 4)
    assert dataset.summarize().comparable


@pytest.mark.parametrize(
    "wrapper", [gymnasium.wrappers.NormalizeReward, gymnasium.wrappers.NormalizeObservation, NegateAction]
)
def test_wrapper_that_cannot_be_rebuilt_is_named(wrapper):
    collect_dataset(wrapper(gymnasium.make("Pendulum-v1", max_episode_steps=20)))
    with pytest.raises(DiffplanError, match=f"wrapper {wrapper.__name__}"):
        load_dataset(DATASET_ID, "Pendulum-v1")


def test_stateless_wrapper_is_rebuilt():
    collect_dataset(gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1", max_episode_steps=20), -1, 1))
    dataset = load_dataset(DATASET_ID)
    assert (dataset.action_bounds.tolist(), dataset.validation.is_reproduced) == ([[-1], [1]], True)


@pytest.mark.parametrize("has_spaces", [True, False])
def test_third_party_module_is_imported_only_if_user_names_it(cli, third_party_task, has_spaces):
    collect_dataset(gymnasium.make(third_party_task, speed=0.2), ref_min_score=1.0, ref_max_score=9.0)
    if not has_spaces:
        edit_metadata(lambda metadata: metadata.pop("observation_space"))
    unload_third_party()
    if has_spaces:
        assert "unchecked" in inspect_dataset(DATASET_ID).summarize().notes[0]
    assert f"--task {third_party_task}" in cli.expect_error("train", DATASET_ID, "--out", "run")
    assert not Path("imported").exists()
    task = load_dataset(DATASET_ID, third_party_task).task
    assert (task.name, task.arguments, task.reference_returns) == (third_party_task, {"speed": 0.2}, (1, 9))


@pytest.mark.parametrize("hidden", [False, True])
def test_goal_dict_observations_are_flattened(third_party_task, hidden):
    observations = collect_dataset(gymnasium.make(third_party_task, hidden=hidden))["observations"]
    dataset = load_dataset(DATASET_ID)
    assert (dataset.task.goal_indices, dataset.task.goal_radius) == ((2, 3), 0.3)
    np.testing.assert_array_equal(dataset.observations[:, 2:], [parts["achieved_goal"] for parts in observations])
    env = make_env(dataset.task)
    np.testing.assert_array_equal(env.reset(seed=0)[0], dataset.observations[0])
    np.testing.assert_array_equal(get_goal(env), observations[0]["desired_goal"])


@pytest.mark.parametrize("env_id", ["PointMaze_UMaze-v3", "PointMaze_UMazeDense-v3"])
def test_gymnasium_robotics_point_maze_loads(env_id):
    pytest.importorskip("gymnasium_robotics")
    observations = collect_dataset(gymnasium.make(env_id, max_episode_steps=40, reset_target=True))["observations"]
    dataset = load_dataset(DATASET_ID, f"gymnasium_robotics:{env_id}")
    assert (dataset.task.goal_indices, dataset.task.goal_radius, dataset.observations.shape) == ((0, 1), 0.45, (160, 4))
    env = make_env(dataset.task)
    env.reset(seed=0)
    np.testing.assert_array_equal(get_goal(env), observations[0]["desired_goal"])


def test_evaluation_environment_that_contradicts_data_is_rejected():
    env, eval_env = (gymnasium.make(GOAL_CART, wall=wall) for wall in (1.0, -1.0))
    collect_dataset(env, 20, policy=steer_to_goal, eval_env=eval_env)
    with pytest.raises(DiffplanError, match=r"contradicts.*recorded with wall=1\.0, but is evaluated with wall=-1\.0"):
        load_dataset(DATASET_ID)
    dataset = load_dataset(DATASET_ID, env_arguments={"wall": 1.0})
    assert not any("wall" in note for note in dataset.validation.notes)


def test_evaluation_environment_difference_is_noted_if_dynamics_agree():
    collect_dataset(gymnasium.make(GOAL_CART), eval_env=gymnasium.make(GOAL_CART, wall=50.0))
    assert "is evaluated with wall=50.0" in load_dataset(DATASET_ID).validation.notes[-1]


def test_stored_environment_that_contradicts_data_is_rejected():
    collect_dataset(gymnasium.make(GOAL_CART, wall=0.0), 20, policy=steer_to_goal)
    edit_env_spec(kwargs={})
    with pytest.raises(DiffplanError, match="episodes replayed from their seeds"):
        load_dataset(DATASET_ID)


def test_seed_replay_detects_other_rewards():
    collect_dataset(gymnasium.make(GOAL_CART))
    with h5py.File(get_data_path("main_data.hdf5"), "r+") as file:
        for episode in file.values():
            episode["rewards"][:] -= 1
    assert load_dataset(DATASET_ID).validation.has_reward_mismatch


@pytest.mark.parametrize(("shortened_episodes", "time_limit"), [([], 25), ([1], 40)])
def test_collection_budget_is_not_used_as_time_limit(shortened_episodes, time_limit):
    collect_dataset(gymnasium.make(GOAL_CART, max_episode_steps=25))
    edit_env_spec(max_episode_steps=10**6)
    keys = ["actions", "rewards", "terminations", "truncations"]
    keys += [f"observations/{key}" for key in ("observation", "achieved_goal", "desired_goal")]
    remove_last_rows([f"episode_{index}/{key}" for index in shortened_episodes for key in keys], 5)
    dataset = load_dataset(DATASET_ID)
    assert (dataset.task.time_limit, "--time-limit" in dataset.validation.notes[-1]) == (time_limit, True)
    assert load_dataset(DATASET_ID, time_limit=70).task.time_limit == 70


def test_episodes_without_final_observation_load():
    collect_dataset(gymnasium.make("Pendulum-v1", max_episode_steps=20))
    expected = load_dataset(DATASET_ID).summarize().sha256
    remove_last_rows(["episode_1/observations", "episode_3/observations"])
    summary = load_dataset(DATASET_ID).summarize()
    assert (summary.sha256, "such as 1, 3" in summary.notes[0]) == (expected, True)


@pytest.mark.parametrize(("key", "row_count"), [("observations", 19), ("rewards", 18)])
def test_episode_with_inconsistent_lengths_is_named(key, row_count):
    collect_dataset(gymnasium.make("Pendulum-v1", max_episode_steps=20))
    remove_last_rows([f"episode_2/{key}"], 2)
    with pytest.raises(DiffplanError, match=f"episode 2 has 20 actions, but {row_count} rows in '{key}'"):
        load_dataset(DATASET_ID)


@pytest.mark.parametrize("key", ["achieved_goal", "desired_goal"])
def test_dataset_loads_without_redundant_goal_key(key):
    collect_dataset(gymnasium.make(GOAL_CART))
    expected = load_dataset(DATASET_ID)
    remove_observation_key(key)
    actual = load_dataset(DATASET_ID)
    assert (actual.task, actual.summarize()) == (expected.task, expected.summarize())


@pytest.mark.parametrize("key", ["achieved_goal", "observation"])
def test_missing_required_observation_key_is_named(key):
    collect_dataset(gymnasium.make(GOAL_CART, separate_position=True))
    remove_observation_key(key)
    with pytest.raises(DiffplanError, match=f"lacks the key '{key}'|with '{key}' in columns"):
        load_dataset(DATASET_ID)


@pytest.mark.parametrize(
    ("requirements", "cause"), [(["mujoco==3.2.3"], "requires mujoco==3.2.3, but MuJoCo"), ([], "no MuJoCo version")]
)
@pytest.mark.parametrize("gear_factor", [0.9, -1])
def test_mujoco_version_is_named_if_physics_differ(requirements, cause, gear_factor):
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.actuator_gear[:] *= gear_factor
    collect_dataset(env, 6)
    edit_metadata(lambda metadata: metadata.update(requirements=requirements))
    report = inspect_dataset(DATASET_ID).validation
    assert cause in (report.errors[0] if gear_factor < 0 else report.notes[-1])


def test_mujoco_version_is_not_named_if_physics_match():
    collect_dataset(gymnasium.make("Hopper-v5"), requirements=["mujoco==3.2.3"])
    assert load_dataset(DATASET_ID).validation.notes == ()
