import pickle
import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from diffplan import DiffplanError
from diffplan.envs.registry import TASK_REGISTRY
from diffplan.envs.tasks import (
    apply_options,
    confirm_task,
    find_task,
    get_spaces,
    make_env,
    make_env_spec,
)
from diffplan.utils.provenance import Task


@pytest.fixture
def module(monkeypatch):
    Path("custom_envs.py").write_text(
        "import gymnasium\ngymnasium.register('Custom-v0', gymnasium.spec('Pendulum-v1').entry_point)"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    yield "custom_envs"
    sys.modules.pop("custom_envs", None)
    gymnasium.registry.pop("Custom-v0", None)


def test_stored_module_is_imported_only_if_user_names_it(module):
    stored = Task(name="custom_envs:Custom-v0")
    with pytest.raises(DiffplanError, match="pass --task custom_envs:Custom-v0"):
        make_env(confirm_task(stored, None))
    with pytest.raises(DiffplanError, match="the stored task is"):
        confirm_task(stored, "hopper")
    assert module not in sys.modules
    assert make_env(confirm_task(stored, "custom_envs:Custom-v0")).spec.id == "Custom-v0"


@pytest.mark.parametrize("value", ["custom_envs:Env", "custom_envs.Env", {"nested": ["custom_envs.deep.Env"]}])
def test_stored_argument_cannot_name_a_module(module, value):
    with pytest.raises(DiffplanError, match="imported only if you name it"):
        make_env_spec(Task(name="Pendulum-v1", arguments={"g": value}))
    assert module not in sys.modules
    assert (
        make_env_spec(Task(name="Hopper-v5", arguments={"xml_file": "hopper.xml"})).kwargs["xml_file"] == "hopper.xml"
    )


def test_stored_wrapper_writes_no_file_and_opens_no_window():
    wrappers = (("RecordVideo", {"video_folder": "videos"}), ("ClipAction", {}))
    env = make_env(Task(name="Pendulum-v1", arguments={"render_mode": "human"}, wrappers=wrappers))
    assert ([wrapper.name for wrapper in env.spec.additional_wrappers], env.render_mode) == (["ClipAction"], None)
    assert not list(Path().iterdir())
    for name in ("JaxToNumpy", "importlib", "NormalizeReward"):
        with pytest.raises(DiffplanError, match=f"wrapper {name}"):
            make_env_spec(Task(name="Pendulum-v1", wrappers=((name, {}),)))


@pytest.mark.parametrize("name", TASK_REGISTRY)
def test_task_spec_matches_its_environment(name):
    spec = TASK_REGISTRY[name]
    assert find_task(spec.env_id) == find_task(name) == spec.task
    assert tuple(space.shape[0] for space in get_spaces(spec.task)) == (spec.observation_dim, spec.action_dim)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TASK_REGISTRY)
def test_registered_environment_passes_gymnasium_checks(name):
    env = gymnasium.make(TASK_REGISTRY[name].env_id)
    check_env(env.unwrapped, skip_render_check=True)
    assert env.spec.max_episode_steps


def test_reference_returns_require_default_time_limit():
    assert apply_options(find_task("hopper"), 1000) == find_task("hopper")
    assert apply_options(find_task("hopper"), 500).reference_returns is None
    for time_limit in (0, 1.5, True, "5", 10**9):
        with pytest.raises(DiffplanError, match="time_limit"):
            apply_options(find_task("hopper"), time_limit)
    with pytest.raises(DiffplanError, match="only d4rl physics"):
        find_task("maze2d-large", "gymnasium")


def test_terminates_on_fall_only_for_legged_and_balancing_tasks():
    names = ["hopper", "Walker2d-v5", "InvertedPendulum-v5", "halfcheetah", "MountainCarContinuous-v0", "maze2d-large"]
    assert [Task(name=name).terminates_on_fall for name in names] == [True] * 3 + [False] * 3


def test_vehicle_dataset_keeps_action_bounds_and_validation_when_pickled():
    from diffplan.data.loading import load_dataset
    from diffplan.envs.vehicles import VEHICLES

    vehicle = VEHICLES["unicycle"]
    dataset = pickle.loads(pickle.dumps(load_dataset(vehicle.generate_dataset(20), vehicle.env_id)))
    assert (dataset.action_bounds.tolist(), dataset.validation.is_reproduced) == ([[0, -1.5], [2, 1.5]], True)
