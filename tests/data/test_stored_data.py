import json
from pathlib import Path

import h5py
import pytest
from conftest import make_columns
from recording import write_hdf5

from diffplan import DiffplanError
from diffplan.data.loading import load_dataset
from diffplan.data.raw_dataset import FORMAT_VERSION, read_dataset_file

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_info_is_unchanged_for_file_of_earlier_release(cli, release):
    actual = cli.run_json("data", "info", STORED_DIRECTORY / release / "regenerated.h5")
    expected = json.loads((STORED_DIRECTORY / release / "regenerated.json").read_text())
    keys = ("origin", "sha256", "task", "physics", "steps", "episodes", "mean_return", "terminated", "unfinished")
    assert {key: actual[key] for key in keys} == {key: expected[key] for key in keys}
    assert actual.keys() >= expected.keys()
    assert actual["replay_error"]["matches"]
    assert not actual["faults"]


def test_migration_keeps_goal_indices():
    path = STORED_DIRECTORY / "0.3.0/regenerated.h5"
    with h5py.File(path) as file:
        assert json.loads(file.attrs["diffplan_task"])["goal_entries"] == [0, 1]
    assert read_dataset_file(path).task.goal_indices == (0, 1)


@pytest.mark.parametrize(
    ("name", "sha256"),
    [
        ("maze2d/umaze-sparse.hdf5", "74f965c95f2ac745"),
        ("samples/hopper_medium_replay-v1.hdf5", "862ecd81bbe4d2e0"),
        ("slices/walker2d-medium-v2.npz", "856ff6520c9b1875"),
    ],
)
def test_sha256_equals_that_of_release_0_3(d4rl, name, sha256):
    assert load_dataset(d4rl / name).summarize().sha256.startswith(sha256)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"diffplan_format": FORMAT_VERSION + 1}, "a newer diffplan"),
        ({"diffplan_format": "one"}, "attributes are corrupt"),
        ({"diffplan_task": "{"}, "attributes are corrupt"),
        ({"diffplan_task": "[]"}, "attributes are corrupt"),
    ],
)
def test_unreadable_attributes_are_rejected(attributes, message):
    with pytest.raises(DiffplanError, match=message):
        load_dataset(write_hdf5("data.h5", make_columns(), **attributes))
