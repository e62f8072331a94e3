import shutil

import gymnasium
import h5py
import numpy as np
import pytest
from recording import drop_keys, list_boundaries, record_episodes

from diffplan import DiffplanError
from diffplan.data.catalog import CATALOG
from diffplan.data.loading import load_dataset
from diffplan.envs.registry import GENERATORS


def load_antmaze_sample(d4rl):
    with h5py.File(d4rl / "antmaze/umaze-v0-sample.hdf5") as file:
        return {key: file[key][:] for key in ("observations", "actions", "rewards", "terminals", "timeouts")}


@pytest.mark.parametrize("maze", ["umaze", "medium"])
def test_maze2d_task_is_inferred_from_transitions(d4rl, maze):
    path = d4rl / f"maze2d/{maze}-sparse.hdf5"
    assert load_dataset(path).task.name == f"maze2d-{maze}"
    assert load_dataset(shutil.copyfile(path, f"maze2d-{maze}-sparse-v1.hdf5")).provenance == "original"
    with pytest.raises(DiffplanError, match="wrong task"):
        load_dataset(path, "maze2d-large")


@pytest.mark.parametrize("maze", ["umaze", "medium", "large"])
def test_official_maze2d_loads_as_one_trajectory(d4rl, maze):
    dataset = load_dataset(d4rl / f"maze2d/official-{maze}-sparse-v1.hdf5")
    assert (dataset.task.name, dataset.episode_lengths.tolist()) == (f"maze2d-{maze}", [20_000])
    assert dataset.validation.is_reproduced


def test_maze2d_episodes_with_resets_are_not_joined():
    arrays = drop_keys(record_episodes(gymnasium.make("diffplan/Maze2D-UMaze-v0"), 5), "next_observations")
    assert list_boundaries(load_dataset(arrays, "maze2d-umaze")) == ([300] * 5, [False] * 5, [True] * 5)


@pytest.mark.parametrize("terminal_indices", [[], [300], [*range(300, 340), *range(690, 701)]])
def test_antmaze_terminals_do_not_end_episodes(d4rl, terminal_indices):
    arrays = load_antmaze_sample(d4rl)
    arrays["terminals"][terminal_indices] = arrays["rewards"][terminal_indices] = 1
    dataset = load_dataset(arrays)
    assert (dataset.task.name, dataset.validation.is_reproduced) == ("antmaze-umaze", True)
    assert list_boundaries(dataset) == ([701, 701], [False, False], [True, True])
    assert not dataset.summarize().comparable


@pytest.mark.parametrize("name", ["umaze-v0-slice.npz", "umaze-diverse-v0-slice.npz"])
def test_antmaze_slices_load_without_rewards_or_flags(d4rl, name):
    dataset = load_dataset(d4rl / "antmaze" / name)
    assert (dataset.task.name, dataset.has_rewards, dataset.validation.dynamics_match) == ("antmaze-umaze", False, True)


def test_antmaze_replay_rejects_shifted_actions(d4rl):
    arrays = load_antmaze_sample(d4rl)
    with pytest.raises(DiffplanError, match="one row late"):
        load_dataset(arrays | {"actions": np.roll(arrays["actions"], 1, axis=0)}, "antmaze-umaze")


def test_every_catalog_maze_has_generator_for_its_task():
    mazes = {name.rpartition("-v")[0]: entry.task_name for name, entry in CATALOG.items() if "maze" in name}
    assert mazes == {name: generator.task_name for name, generator in GENERATORS.items()}


@pytest.mark.parametrize("maze", ["medium", "large", "giant"])
def test_pointmaze_task_is_inferred_in_ogbench_layout(cli, maze):
    info = cli.run_json("data", "regenerate", f"pointmaze-{maze}-stitch", "--steps", 50 * 201, "--out", "stitch.npz")
    assert (info["origin"], info["task"], info["faults"]) == ("regenerated", f"pointmaze-{maze}", [])
    with np.load("stitch.npz") as file:
        arrays = {"observations": file["observations"], "actions": file["actions"], "terminals": file["timeouts"]}
    dataset = load_dataset(arrays)
    assert (dataset.task.name, dataset.task.time_limit) == (f"pointmaze-{maze}", 1000)
    assert list_boundaries(dataset) == ([201] * 50, [False] * 50, [True] * 50)


def test_pointmaze_navigate_episodes_exceed_time_limit(cli):
    info = cli.run_json("data", "regenerate", "pointmaze-giant-navigate-v0", "--steps", 2 * 2001)
    assert (info["episodes"], info["timeouts"], info["faults"]) == (2, 2, [])


def test_regenerated_antmaze_is_stand_in(cli, d4rl):
    policy = d4rl / "antmaze/ant-policy.hdf5"
    command = ("data", "regenerate", "antmaze-large-diverse", "--policy", policy, "--steps", 1001, "--workers", 1)
    info = cli.run_json(*command, "--out", CATALOG["antmaze-large-diverse-v2"].filename)
    assert (info["origin"], info["task"], info["episodes"], info["faults"]) == ("stand-in", "antmaze-large", 1, [])
    assert info["replay_error"]["matches"]


@pytest.mark.parametrize(
    ("source", "policy", "message"),
    [
        ("antmaze-large-diverse", None, "pass --policy FILE"),
        ("antmaze-large-diverse", "samples/hopper_medium-v2.hdf5", "do not map 29 inputs to 8 actions"),
        ("antmaze-large-diverse", "antmaze/umaze-v0-sample.hdf5", "no policy is stored"),
        ("pointmaze-giant-stitch", "antmaze/ant-policy.hdf5", "remove --policy"),
        ("pointmaze-giant", None, "pointmaze-giant-stitch"),
    ],
)
def test_regenerate_rejects_wrong_source_or_policy(cli, d4rl, source, policy, message):
    assert message in cli.expect_error("data", "regenerate", source, *(["--policy", d4rl / policy] if policy else []))
