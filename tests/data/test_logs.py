"""Logs of systems that have no simulator, and dict observations."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from recording import drop_keys, list_boundaries, record_episodes, write_hdf5

from diffplan import DiffplanError
from diffplan.data.loading import load_dataset
from diffplan.envs.guard import NoSimulatorError
from diffplan.envs.tasks import make_env

LENGTHS = [60, 40, 60, 50, 60]
KEYS = (("arm/position", 2), ("speed", 1))


def make_log(**extra):
    generator, count = np.random.default_rng(0), sum(LENGTHS)
    actions = generator.uniform(-1, 1, (count, 3))
    paths = [generator.normal(0, 5, 3) + 0.1 * part.cumsum(0) for part in np.split(actions, np.cumsum(LENGTHS)[:-1])]
    return {"observations": np.concatenate(paths), "actions": actions[:, 0], "rewards": actions[:, 1]} | extra


def make_dones():
    return np.isin(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS) - 1)


def split_observations(arrays):
    values = arrays["observations"]
    return arrays | {"observations": {"speed": values[:, 2], "arm": {"position": values[:, :2]}}}


class Plant(gymnasium.Env):
    observation_space = Dict(speed=Box(-50, 50, ()), arm=Dict(position=Box(-50, 50, (2,))))
    action_space = Box(-2, 3, (1,))


class DisconnectedPlant(Plant):
    def reset(self, *, seed=None, options=None):
        return {"speed": self.np_random.normal(), "arm": {"position": self.np_random.normal(size=2)}}, {}

    def step(self, action):
        raise NotImplementedError


class BrokenPlant(DisconnectedPlant):
    def step(self, action):
        raise KeyError("broken")


class SimulatedPlant(Plant):
    def reset(self, *, seed=None, options=None):
        self.state = self.np_random.normal(size=3)
        return self.step(np.zeros(1))[0], {}

    def step(self, action):
        self.state = self.state + 0.1 * action * [1, 2, 3]
        return {"speed": self.state[2], "arm": {"position": self.state[:2]}}, 1.0, False, False, {}


@pytest.fixture(autouse=True)
def _register_plants(monkeypatch):
    for env_class in (Plant, DisconnectedPlant, BrokenPlant, SimulatedPlant):
        spec = gymnasium.envs.registration.EnvSpec(f"{env_class.__name__}-v0", env_class, max_episode_steps=60)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"terminals": np.zeros(sum(LENGTHS))},
        {"episode": np.repeat([7, 3, 4, 9, 1], LENGTHS)},
        {"episode_id": np.repeat(list("abcde"), LENGTHS)},
        {"episode_lengths": np.array(LENGTHS)},
    ],
)
def test_log_without_terminal_flags_has_episodes_that_never_terminate(extra):
    np.savez("log.npz", **make_log(**extra))
    dataset = load_dataset("log.npz")
    assert list_boundaries(dataset)[:2] == (LENGTHS, [False] * 5)
    assert "no simulator" in dataset.summarize().notes[0]
    assert not dataset.summarize().comparable


def test_done_flags_of_longest_episodes_are_truncations():
    dataset = load_dataset(make_log(dones=make_dones()))
    assert dataset.terminated.tolist() == [False, True, False, True, False]
    assert "2 episodes are read as terminations" in dataset.validation.notes[-1]


def test_quantized_log_is_not_split_at_its_rare_changes():
    arrays = make_log() | {"observations": np.repeat(np.arange(27.0), 10)}
    assert load_dataset(arrays).episode_lengths.tolist() == [270]


@pytest.mark.parametrize(("columns", "flags"), [(np.ones((270, 5)), 0), (np.arange(270) % 24, 1)])
def test_constant_or_periodic_columns_pass_validation(columns, flags):
    arrays = make_log(timeouts=flags * make_dones())
    arrays["observations"] = np.column_stack([arrays["observations"], columns])
    assert load_dataset(arrays).episode_lengths.tolist() == LENGTHS


def test_integer_actions_get_a_note():
    assert "round them" in load_dataset(make_log(actions=np.arange(270) % 3)).validation.notes[-1]


def test_nan_rows_are_removed_and_end_their_episodes():
    arrays = make_log(timeouts=make_dones())
    arrays["observations"][10:12, 1] = arrays["actions"][99] = np.nan
    dataset = load_dataset(arrays)
    assert list_boundaries(dataset) == ([10, 48, 39, 60, 50, 60], [False] * 6, [False] + [True] * 5)
    np.testing.assert_array_equal(dataset.observations, np.delete(arrays["observations"], [10, 11, 99], axis=0))
    assert any("Removed 3 rows with NaN" in note for note in dataset.validation.notes)
    arrays["observations"][:, 2] = np.nan
    with pytest.raises(DiffplanError, match=r"'observations' holds NaN.*column 2"):
        load_dataset(arrays)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (np.random.default_rng(0).permutation, "not consecutive"),
        (lambda values: values.reshape(5, 54, 3).swapaxes(0, 1).reshape(270, 3), "not consecutive"),
        (lambda values: (values + 5e6).astype(np.float32), "rounded to float32"),
        (lambda values: np.roll(values, 20, axis=0), "jump from the row before"),
    ],
)
def test_checks_that_need_no_simulator_reject_corrupt_log(corrupt, message):
    arrays = make_log(timeouts=make_dones())
    with pytest.raises(DiffplanError, match=rf"arrays: .*{message}.*--trust-rows"):
        load_dataset(arrays | {"observations": corrupt(arrays["observations"])})


@pytest.mark.parametrize(
    ("filename", "task", "message"),
    [
        ("log.npz", "hoper", "did you mean 'hopper'"),
        ("log.npz", "None", "did you mean 'none'"),
        ("hopper_log.npz", None, "hopper has 11.*--task none"),
        ("pendulum_log.npz", None, "--task Pendulum-v1, or --task none"),
        ("log.npz", "BrokenPlant-v0", "KeyError.*NotImplementedError"),
    ],
)
def test_known_or_misspelled_task_is_not_read_as_log(filename, task, message):
    np.savez(filename, **make_log())
    with pytest.raises(DiffplanError, match=message):
        load_dataset(filename, task)
    assert not load_dataset(filename, "none").task.has_simulator


def test_unnamed_data_of_built_in_task_is_recognized_or_noted():
    arrays = record_episodes(gymnasium.make("diffplan/Hopper-v0"), 5)
    assert load_dataset(arrays).task.name == "hopper"
    scaled = drop_keys(arrays, "next_observations") | {"observations": 2 * arrays["observations"]}
    for dataset in (load_dataset(arrays, "none"), load_dataset(scaled)):
        assert "The dimensions are those of hopper" in dataset.validation.notes[0]
    with pytest.raises(DiffplanError, match="need a task"):
        load_dataset(scaled, physics="d4rl")


def test_dict_observations_are_flattened_in_sorted_order_in_every_format():
    arrays = make_log(timeouts=make_dones())
    values, others = arrays["observations"], drop_keys(arrays, "observations")
    flat_keys = others | {"obs/speed": values[:, 2], "obs/arm/position": values[:, :2]}
    np.savez("log.npz", **flat_keys)
    for source in (split_observations(arrays), "log.npz", write_hdf5("log.h5", flat_keys)):
        dataset = load_dataset(source)
        np.testing.assert_array_equal(dataset.observations, values)
        assert dataset.task.observation_keys == KEYS
    with pytest.raises(DiffplanError, match="observation_keys"):
        load_dataset(["log.npz", arrays])
    with pytest.raises(DiffplanError, match=r"one number or vector.*'camera': \(270, 8, 8\)"):
        load_dataset(flat_keys | {"obs/camera": np.zeros((270, 8, 8))})


@pytest.mark.parametrize("task", ["Plant-v0", "DisconnectedPlant-v0"])
def test_environment_that_cannot_step_provides_spaces(task):
    arrays = make_log(timeouts=make_dones())
    dataset = load_dataset(split_observations(arrays), task)
    assert (dataset.task.name, dataset.task.observation_keys) == (task, KEYS)
    assert dataset.action_bounds.tolist() == [[-2], [3]]
    with pytest.raises(NoSimulatorError, match=f"a score needs a simulator.*{task} cannot step"):
        make_env(dataset.task)
    with pytest.raises(DiffplanError, match="outside the observation space"):
        load_dataset(arrays | {"observations": 100 * arrays["observations"]}, task)
    with pytest.raises(DiffplanError, match=r"keys state \(3\), but .* arm/position \(2\), speed \(1\)"):
        load_dataset(arrays | {"observations": {"state": arrays["observations"]}}, task)


def test_environment_with_dict_space_is_flattened_like_its_data():
    arrays = drop_keys(
        record_episodes(gymnasium.make("SimulatedPlant-v0", disable_env_checker=True), 10), "next_observations"
    )
    rows = [[*row["arm"]["position"], row["speed"]] for row in arrays["observations"]]
    dataset = load_dataset(split_observations(arrays | {"observations": np.array(rows)}), "SimulatedPlant-v0")
    assert (dataset.task.has_simulator, dataset.task.observation_keys) == (True, KEYS)
    with make_env(dataset.task) as env:
        np.testing.assert_allclose(env.reset(seed=0)[0], env.unwrapped.state, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_dataset_without_environment_has_keys_and_action_bounds():
    minari = pytest.importorskip("minari")
    observations = split_observations(make_log())["observations"]
    episode = minari.data_collector.EpisodeBuffer(
        observations={"speed": observations["speed"][:31, None], "arm": observations["arm"]["position"][:31]},
        actions=np.full((30, 1), 0.5),
        rewards=[1.0] * 30,
        terminations=[False] * 30,
        truncations=[False] * 29 + [True],
    )
    space = Dict(speed=Box(-50, 50, (1,)), arm=Box(-50, 50, (2,)))
    minari.create_dataset_from_buffers("log-v0", [episode], observation_space=space, action_space=Plant.action_space)
    dataset = load_dataset("log-v0")
    assert (dataset.task.has_simulator, dataset.task.observation_keys) == (False, (("arm", 2), ("speed", 1)))
    assert dataset.action_bounds.tolist() == [[-2], [3]]
