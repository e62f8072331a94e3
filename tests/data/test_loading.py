import io
import pickle
import zipfile
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from conftest import TINY_CONFIG, make_columns
from recording import GOAL_CART, drop_keys, list_boundaries, record_episodes, write_hdf5

from diffplan import DiffplanError
from diffplan.data.loading import load_dataset


def load_unvalidated(sources):
    """Load the output of `make_columns`, which is noise and fails validation."""
    return load_dataset(sources, "hopper", trust_rows=True)


@pytest.mark.parametrize(
    ("name", "transition_count", "episode_count", "termination_count"),
    [
        ("samples/hopper_medium-v2.hdf5", 911, 2, 2),
        ("samples/walker2d_medium-v2.hdf5", 2000, 2, 0),
        ("samples/hopper_medium_replay-v1.hdf5", 49, 2, 2),
        ("samples/halfcheetah_medium_replay-v1.hdf5", 2000, 2, 0),
        ("slices/hopper-medium-v2.npz", 9013, 21, 21),
        ("slices/walker2d-medium-v2.npz", 8761, 11, 3),
        ("slices/halfcheetah-medium-v2.npz", 8991, 18, 0),
    ],
)
def test_info_counts_real_files(cli, d4rl, name, transition_count, episode_count, termination_count):
    info = cli.run_json("data", "info", d4rl / name)
    assert (info["steps"], info["episodes"], info["terminated"]) == (transition_count, episode_count, termination_count)
    assert info["replay_error"]["median"] < 1e-5
    assert not cli.run_json("data", "info", d4rl / name, "--physics", "gymnasium")["replay_error"]["matches"]


def test_task_is_inferred_from_transitions(d4rl):
    arrays = dict(np.load(d4rl / "slices/walker2d-medium-v2.npz"))
    assert load_dataset(arrays).task.name == "walker2d"
    with pytest.raises(DiffplanError, match=r"wrong task.*walker2d, not halfcheetah"):
        load_dataset(arrays, "halfcheetah")


@pytest.mark.parametrize("task", ["hopper", "walker2d", "halfcheetah"])
def test_locomotion_resets_are_found_without_flags(d4rl, task):
    with h5py.File(d4rl / f"samples/{task}_medium-v2.hdf5") as file:
        arrays = {key: file[key][100:] for key in ("observations", "actions", "rewards")}
    first, second = load_dataset(d4rl / f"samples/{task}_medium-v2.hdf5").episode_lengths
    assert load_dataset(arrays | {"terminals": 0 * arrays["rewards"]}).episode_lengths.tolist() == [first - 100, second]


LENGTHS, TERMINATED = [1000, 30, 7, 1000], [False, True, True, False]


def get_dones(arrays):
    return arrays["terminals"] | arrays["timeouts"]


def replace_flags(arrays, **boundaries):
    return drop_keys(arrays, "terminals", "timeouts", "next_observations") | boundaries


def insert_final_observations(arrays):
    stops = np.cumsum(LENGTHS)
    observations = np.insert(arrays["observations"], stops, arrays["next_observations"][stops - 1], axis=0)
    return drop_keys(arrays, "next_observations") | {"observations": observations}


LAYOUTS = {
    "column flags": lambda a: a | {key: a[key][:, None].astype(float) for key in ("rewards", "terminals", "timeouts")},
    "integer flags": lambda a: a | {"terminals": a["terminals"].astype(np.uint8)},
    "big-endian doubles": lambda a: {key: values.astype(">f8") for key, values in a.items()},
    "fortran order": lambda a: {key: np.asfortranarray(values) for key, values in a.items()},
    "one vector environment": lambda a: {key: values[:, None] for key, values in a.items()},
    "no timeouts": lambda a: drop_keys(a, "timeouts"),
    "empty timeouts": lambda a: a | {"timeouts": np.zeros_like(a["timeouts"])},
    "no next observations": lambda a: drop_keys(a, "next_observations"),
    "terminals alone": lambda a: drop_keys(a, "timeouts", "next_observations"),
    "float16 next observations": lambda a: a | {"next_observations": a["next_observations"].astype(np.float16)},
    "gymnasium names": lambda a: replace_flags(a, terminations=a["terminals"], truncations=a["timeouts"]),
    "d3rlpy names": lambda a: drop_keys(a, "timeouts") | {"episode_terminals": get_dones(a)},
    "dones and timeouts": lambda a: drop_keys(a, "terminals") | {"dones": get_dones(a)},
    "terminals and dones": lambda a: drop_keys(a, "timeouts") | {"dones": get_dones(a)},
    "done in both keys": lambda a: a | {"terminals": get_dones(a), "timeouts": get_dones(a)},
    "short names": lambda a: drop_keys(a, "observations", "actions") | {"obs": a["observations"], "act": a["actions"]},
    "done as terminal": lambda a: a | {"terminals": get_dones(a)},
    "done alone": lambda a: drop_keys(a, "timeouts") | {"terminals": get_dones(a)},
    "not done": lambda a: replace_flags(a, not_done=1.0 - a["terminals"]),
    "episode starts": lambda a: replace_flags(a, episode_starts=np.roll(get_dones(a), 1)),
    "is first and is terminal": lambda a: replace_flags(a, is_first=np.roll(get_dones(a), 1), terminal=a["terminals"]),
    "episode ids": lambda a: replace_flags(a, episode_index=np.repeat([2**40 + 3, 2**40 + 2, 9, 0], LENGTHS)),
    "episode ends": lambda a: replace_flags(a, episode_ends=np.cumsum(LENGTHS)),
    "episode lengths": lambda a: replace_flags(a, traj_lengths=np.array(LENGTHS)),
    "final observations": insert_final_observations,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_dataset_reads_other_layouts_identically(layout):
    arrays = make_columns(LENGTHS, TERMINATED)
    expected, converted = load_unvalidated(arrays), LAYOUTS[layout](arrays)
    np.savez_compressed("data.npz", **converted, notes=np.array([{"ignored": "pickle"}]))
    for source in (converted, "data.npz", write_hdf5("data.h5", converted)):
        actual = load_unvalidated(source)
        assert list_boundaries(actual) == list_boundaries(expected) == (LENGTHS, TERMINATED, [True, False, False, True])
        assert actual.summarize().sha256 == expected.summarize().sha256


@pytest.mark.parametrize("separate_position", [False, True])
def test_goal_dict_group_is_flattened(separate_position):
    arrays = record_episodes(gymnasium.make(GOAL_CART, separate_position=separate_position), 10)
    observations = arrays["observations"]
    groups = {f"observations/{key}": np.array([row[key] for row in observations]) for key in observations[0]}
    path = write_hdf5("dict.h5", drop_keys(arrays, "observations", "next_observations") | groups)
    dataset = load_dataset(path, GOAL_CART, env_arguments={"separate_position": separate_position})
    achieved_goals = dataset.observations[:, dataset.task.goal_indices]
    np.testing.assert_array_equal(achieved_goals, groups["observations/achieved_goal"])


def test_unflagged_transitions_are_split_at_time_limit():
    dataset = load_unvalidated(drop_keys(make_columns((2500,), (False,)), "timeouts"))
    assert list_boundaries(dataset) == ([1000, 1000, 500], [False] * 3, [True, True, False])


def test_early_timeout_and_last_step_termination_are_kept():
    arrays = make_columns((20, 1000, 1000), (False, True, False))
    arrays["timeouts"][1019] = True
    assert list_boundaries(load_unvalidated(arrays)) == ([20, 1000, 1000], [False, True, False], [True, False, True])


def test_concatenated_sources_keep_their_boundaries():
    first = drop_keys(make_columns((30,), (False,)), "timeouts")
    dataset = load_unvalidated([write_hdf5("a.h5", first), make_columns((20,), (True,))])
    assert list_boundaries(dataset) == ([30, 20], [False, True], [False, False])


def set_value(key, index, value):
    arrays = make_columns()
    arrays[key] = arrays[key].astype(float)
    arrays[key][index] = value
    return arrays


INVALID_ARRAYS = {
    "'observations' holds NaN at row 17": set_value("observations", 17, np.nan),
    "'next_observations' holds NaN at row 4": set_value("next_observations", 4, np.nan),
    "'rewards' holds -inf at row 5": set_value("rewards", 5, -np.inf),
    "'terminals' holds 0.5 at row 9": set_value("terminals", 9, 0.5),
    "'actions' has 149 rows": make_columns() | {"actions": np.zeros((149, 3))},
    "one more for each of the 3 episodes": make_columns() | {"observations": np.zeros((151, 11))},
    "'rewards' must have one value in each row": make_columns() | {"rewards": np.zeros((150, 2))},
    "'rewards' is not a complete array of numbers": make_columns() | {"rewards": np.array([b"x"] * 150)},
    "'rewards' is missing": drop_keys(make_columns(), "rewards"),
    "'observations' has 17 columns, but hopper has 11": make_columns(dims=(17, 6)),
    "empty": {key: values[:0] for key, values in make_columns().items()},
    "no key marks the ends of episodes": replace_flags(make_columns()),
    "must split 150 rows": replace_flags(make_columns(), episode_lengths=np.array([100, 100])),
    "parallel environments have an axis": {
        key: values.reshape(3, 50, *values.shape[1:]) for key, values in make_columns().items()
    },
    "one for each episode are not read": {f"data/demo_0/{key}": values for key, values in make_columns().items()},
    "dict of achieved_goal and lacks the key 'observation'": drop_keys(make_columns(), "observations")
    | {"obs/achieved_goal": np.zeros((150, 11))},
}


@pytest.mark.parametrize("message", INVALID_ARRAYS)
def test_train_names_invalid_arrays_before_creating_run(cli, message):
    path = write_hdf5("bad.h5", INVALID_ARRAYS[message])
    assert message in cli.expect_error("train", path, "--task", "hopper", "--out", "run")
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["data.npz", "data.h5"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.6])
def test_truncated_file_is_rejected(cli, name, fraction):
    np.savez("data.npz", **make_columns())
    write_hdf5("data.h5", make_columns())
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    assert "truncated" in cli.expect_error("data", "info", name)


def test_huge_declared_shape_is_rejected_without_reading(cli):
    with h5py.File("huge.h5", "w") as file, zipfile.ZipFile("huge.npz", "w") as archive:
        for key in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(key, (10**12,), "f4", chunks=(100,))
            header = io.BytesIO()
            np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})
            archive.writestr(f"{key}.npy", header.getvalue())
    assert all("the limit is" in cli.expect_error("data", "info", name) for name in ("huge.h5", "huge.npz"))


def test_pickles_are_named_and_never_loaded(cli):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    np.savez("objects.npz", **make_columns() | {"rewards": np.array([TouchOnUnpickle()] * 150)})
    Path("trajectories.pkl").write_bytes(pickle.dumps([TouchOnUnpickle()]))
    assert "'rewards' holds pickled objects" in cli.expect_error("data", "info", "objects.npz")
    assert "it is a pickle" in cli.expect_error("data", "info", "trajectories.pkl")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("source", [None, 3, np.zeros((5, 3)), [[1, 2]]])
def test_load_dataset_rejects_other_types(source):
    with pytest.raises(DiffplanError, match="a name, a path or a dict of arrays"):
        load_dataset(source)


def test_collected_dataset_trains_with_its_provenance(cli, tiny_run):
    from diffplan.evaluate import evaluate
    from diffplan.train import train

    info = cli.run_json("data", "collect", tiny_run, "--out", "collected.h5", "--steps", 300, "--workers", 1)
    assert (info["origin"], info["task"], info["steps"]) == ("collected", "hopper", 300)
    assert info["replay_error"]["matches"]
    assert evaluate(train("collected.h5", "run", **TINY_CONFIG), episodes=1, workers=1).data.provenance == "collected"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.hdf5"], "no such file"),
        (["hopper-medum-v2"], "did you mean 'hopper-medium-v2'"),
        (["hopper-medium-v0"], "diffplan downloads is hopper-medium-v2"),
        (["hopper-medium"], "diffplan downloads is hopper-medium-v2"),
        (["antmaze-umaze-v0"], "diffplan downloads is antmaze-umaze-v2"),
        (["maze2d-large-sparse-v1"], "diffplan downloads is maze2d-large-v1"),
        (["maze2d-large"], "diffplan data regenerate maze2d-large --out"),
        (["antmaze-large-diverse"], "regenerate antmaze-large-diverse --policy FILE"),
        (["antmaze-large-navigate-v0"], "not built in"),
        (["ant-medium-v2"], "not built in"),
        (["pen-human-v1"], "D4RL/pen/"),
        (["mine/absent-v0"], "minari download"),
        (["."], "directory"),
        (["absent.hdf5", "--task", "hoper"], "did you mean 'hopper'"),
    ],
)
def test_unknown_source_gets_matching_advice(cli, arguments, message):
    assert message in cli.expect_error("data", "info", *arguments)
