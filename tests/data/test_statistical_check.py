"""Data of tasks that cannot be replayed."""

import gymnasium
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recording import CART, GOAL_CART, drop_keys, list_boundaries, record_episodes, steer_to_goal

from diffplan import DiffplanError
from diffplan.data.loading import load_dataset
from diffplan.envs.tasks import find_task, make_env, resolve_goals

UTM_OFFSET = 4.3e6


def record_cart(episode_count=30, env_id=CART, **arguments):
    """Return flat observations, also for `GOAL_CART`."""
    env = make_env(resolve_goals(find_task(env_id).replace(arguments=arguments)))
    return drop_keys(record_episodes(env, episode_count, steer_to_goal), "next_observations")


def transform_key(arrays, key, function):
    return arrays | {key: function(arrays[key])}


def remove_episode_starts(arrays):
    """Drop the first steps of each episode, so that start states do not identify the columns."""
    return {key: values[np.arange(len(values)) % 40 >= 5] for key, values in arrays.items()}


@pytest.mark.parametrize("drag", [0.0, 1.0])
@pytest.mark.parametrize("order", [[2, 3, 0, 1], [0, 2, 1, 3]])
def test_start_states_name_column_order(order, drag):
    arrays = transform_key(record_cart(drag=drag), "observations", lambda values: values[:, order])
    with pytest.raises(DiffplanError) as error:
        load_dataset(arrays, CART, env_arguments={"drag": drag})
    assert f"observations[:, {np.argsort(order).tolist()}]" in str(error.value)


@pytest.mark.parametrize("select_rows", [dict, remove_episode_starts])
def test_goal_columns_are_named_if_position_comes_first(select_rows):
    arrays = select_rows(record_cart(env_id=GOAL_CART))
    with pytest.raises(DiffplanError, match=r"observations\[:, \[2, 3, 0, 1\]\]"):
        load_dataset(arrays, GOAL_CART, env_arguments={"separate_position": True})
    reordered = transform_key(arrays, "observations", lambda values: values[:, [2, 3, 0, 1]])
    assert load_dataset(reordered, GOAL_CART, env_arguments={"separate_position": True}).task.goal_indices == (2, 3)


def test_d4rl_antmaze_layout_is_named_for_gymnasium_robotics_task(d4rl):
    pytest.importorskip("gymnasium_robotics")
    with pytest.raises(DiffplanError) as error:
        load_dataset(d4rl / "antmaze/umaze-v0-sample.hdf5", "gymnasium_robotics:AntMaze_UMaze-v4")
    assert f"observations[:, {[*range(2, 29), 0, 1]}]" in str(error.value)


@pytest.mark.parametrize(
    ("key", "function", "cause"),
    [
        ("observations", lambda values: values[:, [1, 0, 3, 2]], "do not respond to the actions"),
        ("observations", lambda values: values * [100, 100, 1, 1], r"columns \[0, 1\].*times the task's"),
        ("observations", lambda values: values / 1000, r"columns \[0, 1\].*times the task's"),
        ("observations", lambda values: values + np.array([0, 50, 0, 0]), "column 1 .* far from the task's start"),
        ("actions", lambda values: -values, "do not respond to the actions"),
        ("actions", lambda values: values[:, ::-1], "do not respond to the actions"),
        ("actions", lambda values: np.roll(values, 1, axis=0), "one row late"),
        ("actions", lambda values: np.roll(values, -1, axis=0), "one row early"),
        ("actions", lambda values: values / 5, r"scaled to -1\.\.1"),
        ("actions", lambda values: values * 57.3, "outside the action space"),
    ],
)
def test_statistical_check_names_cause(key, function, cause):
    arrays = transform_key(record_cart(max_force=5.0), key, function)
    with pytest.raises(DiffplanError, match=cause):
        load_dataset(arrays, CART, env_arguments={"max_force": 5.0})


def test_statistical_check_accepts_other_start_states_with_note():
    dataset = load_dataset(remove_episode_starts(record_cart()), CART)
    assert any("start in other states" in note and "[2, 3]" in note for note in dataset.validation.notes)


def test_statistical_check_accepts_unclipped_actions():
    env = gymnasium.make(CART)
    arrays = record_episodes(env, 20, lambda env: 2 * env.action_space.sample())
    assert load_dataset(arrays, CART).summarize().comparable


def test_goal_coverage_is_noted_if_data_misses_goals():
    env = make_env(resolve_goals(find_task(GOAL_CART)), max_episode_steps=80)
    arrays = record_episodes(env, 1, lambda env: 0.1 * env.action_space.sample())
    assert any("goal columns [0, 1]" in note for note in load_dataset(arrays, GOAL_CART).validation.notes)


@settings(derandomize=True, max_examples=15, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.integers(2, 30), st.sampled_from([0.0, 0.3, 2.0]), st.sampled_from([0.0, UTM_OFFSET]), st.integers(0, 60))
def test_statistical_check_accepts_any_valid_data(episode_count, drag, offset, start):
    arrays = {key: values[start:] for key, values in record_cart(episode_count, drag=drag, offset=offset).items()}
    assert not load_dataset(arrays, CART, env_arguments={"drag": drag, "offset": offset}).validation.errors


@pytest.mark.parametrize("env_id", ["Reacher-v5", "Pusher-v5", "Ant-v5", "InvertedDoublePendulum-v5"])
def test_statistical_check_accepts_gymnasium_mujoco_tasks(env_id):
    arrays = record_episodes(gymnasium.make(env_id, max_episode_steps=30), 15)
    assert not load_dataset(arrays, env_id).validation.errors


def test_float64_observations_are_kept_exactly():
    arrays = record_cart(offset=UTM_OFFSET)
    np.savez("offset.npz", **arrays)
    dataset = load_dataset("offset.npz", CART, env_arguments={"offset": UTM_OFFSET})
    np.testing.assert_array_equal(dataset.observations, arrays["observations"], strict=True)


def test_discontinuities_are_found_far_from_origin():
    arrays = record_episodes(gymnasium.make(CART, offset=UTM_OFFSET, max_episode_steps=25), 10)
    positions = {key: arrays[key][:, :2] for key in ("observations", "next_observations")}
    dataset = load_dataset(drop_keys(arrays, "terminals", "timeouts") | positions)
    assert dataset.episode_lengths.tolist() == [25] * 10


def test_offset_observations_rounded_to_float32_are_rejected():
    arrays = transform_key(record_cart(offset=UTM_OFFSET), "observations", np.float32)
    with pytest.raises(DiffplanError, match=r"column 0 .* rounded to float32"):
        load_dataset(arrays, CART, env_arguments={"offset": UTM_OFFSET})


def flag_first_success(arrays):
    is_rewarded = arrays["rewards"].reshape(-1, 40) > 0
    return arrays | {"terminals": (is_rewarded & (is_rewarded.cumsum(axis=1) == 1)).ravel()}


SUCCESS_FLAGS = {
    "every rewarded step": lambda arrays: arrays | {"terminals": arrays["rewards"] > 0},
    "first rewarded step": flag_first_success,
    "without timeouts": lambda arrays: drop_keys(arrays, "timeouts") | {"terminals": arrays["rewards"] > 0},
    "merged with done": lambda arrays: (
        drop_keys(arrays, "timeouts", "terminals") | {"dones": (arrays["rewards"] > 0) | arrays["timeouts"]}
    ),
}


@pytest.mark.parametrize("variant", SUCCESS_FLAGS)
def test_terminals_that_mark_success_do_not_end_episodes(variant):
    arrays = record_cart()
    dataset = load_dataset(SUCCESS_FLAGS[variant](arrays), CART)
    assert list_boundaries(dataset) == ([40] * 30, [False] * 30, [True] * 30)
    assert dataset.summarize().mean_return == pytest.approx(arrays["rewards"].sum() / 30)
    assert "'terminals' flags" in dataset.validation.notes[0]


def test_terminals_followed_by_resets_are_kept():
    arrays = record_cart(terminate_at_goal=True)
    dataset = load_dataset(arrays, CART, env_arguments={"terminate_at_goal": True})
    assert dataset.terminated.sum() == arrays["terminals"].sum() > 20


def test_goal_data_loads_without_rewards_in_ogbench_layout():
    arrays = record_episodes(make_env(resolve_goals(find_task(GOAL_CART)), max_episode_steps=15), 20, steer_to_goal)
    arrays = {"observations": arrays["observations"], "actions": arrays["actions"], "terminals": arrays["timeouts"]}
    dataset = load_dataset(arrays, GOAL_CART)
    assert list_boundaries(dataset) == ([15] * 20, [False] * 20, [True] * 20)
    assert (dataset.has_rewards, dataset.task.time_limit, dataset.summarize().comparable) == (False, 40, False)


def test_rewards_are_required_without_goals_unless_relabeled():
    arrays = drop_keys(record_cart(), "rewards")
    with pytest.raises(DiffplanError, match=r"'rewards' is missing.*--reward"):
        load_dataset(arrays, CART)
    assert not load_dataset(arrays, CART, require_rewards=False).rewards.any()


def test_flattened_goal_dict_is_rejected_with_expected_layout():
    arrays = record_episodes(gymnasium.wrappers.FlattenObservation(gymnasium.make(GOAL_CART)), 3)
    with pytest.raises(DiffplanError, match=r"8 columns.*'achieved_goal' in columns \[0, 1\].*'desired_goal'"):
        load_dataset(arrays, GOAL_CART)
