import numpy as np
import pytest
import torch
from conftest import make_columns
from train_helpers import build_tiny, make_maze_columns, train_tiny

import diffplan
from diffplan import DiffplanError
from diffplan.data.loading import load_dataset
from diffplan.planner.trajectory_spec import TrajectorySpec
from diffplan.train.segment_dataset import SegmentDataset


@pytest.mark.parametrize("seed", range(5))
def test_segments_and_n_step_returns_stay_within_their_episode(seed):
    generator = np.random.default_rng(seed)
    lengths, terminated = [*generator.integers(1, 12, 8), 6], generator.random(9) < 0.5
    dataset = load_dataset(make_columns(lengths, terminated), "hopper", trust_rows=True)
    segments = SegmentDataset(dataset, TrajectorySpec(observation_dim=11, action_dim=3, horizon=3), torch.device("cpu"))
    returns, next_indices, weights = segments.compute_n_step_return(torch.arange(sum(lengths)), 4, 0.9)
    expected_starts = []
    for start, length, is_terminated in zip(dataset.episode_starts, lengths, terminated, strict=True):
        expected_starts += range(start, start + length - 2)
        for index in range(start, start + length):
            stop = min(index + 4, start + length - (not is_terminated))
            expected_return = sum(0.9**step * reward for step, reward in enumerate(dataset.rewards[index:stop]))
            assert returns[index] == pytest.approx(expected_return, abs=1e-5)
            if stop == start + length:
                assert weights[index] == 0
            else:
                assert (next_indices[index], weights[index]) == (stop, pytest.approx(0.9 ** (stop - index)))
    assert sorted(torch.cat(segments.segment_indices).tolist()) == expected_starts


def test_resample_by_return_weights_episodes_exponentially():
    columns = make_columns([4000] * 3, [False] * 3) | {"rewards": np.repeat([1.0, 0.9, 0.5], 4000)}
    counts = np.bincount(build_tiny(columns).segments.resample_by_return(5).training // 4000)
    np.testing.assert_allclose(counts / counts[0], np.exp([0, -0.5, -2.5]), rtol=0.05)


def test_hindsight_segment_ends_at_its_goal_and_costs_one_per_step():
    columns = make_maze_columns(3, 1000)
    model, _, segments, _, _ = build_tiny(columns, task="maze2d-umaze")
    indices = segments.segment_indices.training
    conditions = model.condition_encoder.extract_condition(segments.get_segments(indices))
    torch.testing.assert_close(conditions, segments.get_conditions(indices))
    returns, _, bootstrap_weights = segments.compute_n_step_return(indices, model.spec.span, 1.0)
    assert not bootstrap_weights.any()
    goals = model.to_plans(segments.get_segments(indices))[:, -1, :2]
    np.testing.assert_allclose(goals.detach(), columns["observations"][indices - returns.long(), :2], atol=1e-5)


def test_larger_arrival_fraction_ends_hindsight_segments_earlier():
    small, large = (
        build_tiny(make_maze_columns(), task="maze2d-umaze", goals={"arrival_fraction": fraction}).segments
        for fraction in (0.01, 1.0)
    )
    assert (large.remaining_steps <= small.remaining_steps).all()
    assert large.remaining_steps.sum() < small.remaining_steps.sum() / 2


def test_float64_observations_with_large_offset_train_the_same_planner():
    """float32 has a spacing of 0.5 at the offset, and the observations have a standard deviation of 1."""
    columns, offset = make_columns(), np.array([5.4e6, -3e7] + [0.0] * 9)
    shifted = columns | {key: columns[key] + offset for key in ("observations", "next_observations")}
    expected, actual = (build_tiny(source).segments.transitions for source in (columns, shifted))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    expected_actions, actual_actions = (
        diffplan.load(train_tiny(name, source, steps=3), "none", temperature=0).act(source["observations"])
        for name, source in (("centered", columns), ("shifted", shifted))
    )
    np.testing.assert_allclose(actual_actions, expected_actions, atol=0.02)


@pytest.mark.parametrize(
    ("episode_length", "overrides", "advice", "resolving_overrides"),
    [
        (10, {"horizon": 16}, "lower --horizon to 10,", {"horizon": 10}),
        (10, {"horizon": 16, "stride": 4}, "lower --horizon to 3,", {"horizon": 3}),
        (1, {}, "lower --horizon to 1,", {"horizon": 1}),
        (10, {"stride": 10}, "lower the config's stride from 10,", {"stride": 3}),
        (1, {"inverse_dynamics": True}, "; check that the transitions are in time order", None),
    ],
)
def test_short_episodes_give_advice_that_resolves_the_error(episode_length, overrides, advice, resolving_overrides):
    columns = make_columns([episode_length] * 3, [True] * 3)
    with pytest.raises(DiffplanError, match=f"has {episode_length} steps.*{advice}"):
        build_tiny(columns, **overrides)
    if resolving_overrides:
        assert len(build_tiny(columns, **overrides | resolving_overrides).segments.segment_indices.training)


def test_short_episodes_give_no_advice_on_horizon_where_it_cannot_help(tiny_run):
    with pytest.raises(DiffplanError, match="stride from 200") as goal_error:
        build_tiny(make_maze_columns(), task="maze2d-umaze", stride=200)
    with pytest.raises(DiffplanError, match="has 3 steps") as frozen_error:
        train_tiny("run", make_columns([3] * 3, [True] * 3), from_planner=tiny_run)
    assert "horizon" not in f"{goal_error.value} {frozen_error.value}"
