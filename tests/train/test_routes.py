"""Stitching, the choice between stitching and hindsight relabeling, and training runs of route planners."""

import numpy as np
import pytest
from train_helpers import interrupt_after_first_save, make_maze_columns, read_weights_hash

import diffplan
from diffplan import DiffplanError
from diffplan.evaluate import evaluate
from diffplan.evaluate.report.text import describe_conditions
from diffplan.planner.backend.runtime import onnxruntime
from diffplan.planner.routes import MAX_COST
from diffplan.train import train
from diffplan.train.offline import read_offline_report
from diffplan.train.stitching import PositionGraph
from diffplan.train.training import load_dataset_and_config
from diffplan.utils.validation import merge_dicts

TINY_ROUTE_CONFIG = {"steps": 10, "horizon": 12, "denoiser": {"batch": 32, "widths": (32, 32)}}
MAZE_KEYWORDS = {"task": "maze2d-umaze", "trust_rows": True}
OBSERVATIONS = np.array([[1, 1, 0, 0], [1, 1.2, 0.3, 0]], np.float32)


def train_routes(out, columns=None, **overrides):
    keywords = merge_dicts(TINY_ROUTE_CONFIG | MAZE_KEYWORDS, overrides)
    return train(make_maze_columns() if columns is None else columns, out, **keywords)


def make_ring_graph(is_connected_at=lambda angles: np.ones_like(angles, bool), marks_resets=True):
    """Return the graph of episodes that each cover a twentieth of a ring with radii from 9 to 11."""
    generator = np.random.default_rng(0)
    angles = generator.uniform(0, 2 * np.pi, (200, 1)) + np.linspace(0, np.pi / 10, 120)
    angles = angles[is_connected_at(angles).all(axis=1)]
    radii = 10 + np.sin(generator.uniform(0, 2 * np.pi, (len(angles), 1)) + np.linspace(0, 4, 120))
    positions = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=2).reshape(-1, 2)
    return PositionGraph(positions, (np.arange(len(positions)) % 120 < 119) | (not marks_resets))


@pytest.mark.parametrize("marks_resets", [True, False])
def test_routes_join_short_episodes_within_the_data(marks_resets):
    graph = make_ring_graph(marks_resets=marks_resets)
    routes, log_ratios = graph.sample_routes(2000, 32, np.random.default_rng(0))
    assert routes.shape == (2000, 32, 2)
    assert np.abs(np.linalg.norm(routes, axis=2) - 10).max() < 1.3
    steps = np.linalg.norm(np.diff(routes, axis=1), axis=2)
    is_long = steps.sum(axis=1) > 10  # an episode covers about 3
    assert is_long.mean() > 0.5
    assert np.median(steps[is_long].std(axis=1) / steps[is_long].mean(axis=1)) < 0.1  # chords are shorter than arcs
    # A detour takes the longer way around the ring.
    turns = np.abs(np.diff(np.unwrap(np.arctan2(routes[..., 1], routes[..., 0]))[:, [0, -1]]))[:, 0]
    is_detour = turns > 1.2 * np.pi
    assert 0.03 < is_detour.mean() < 0.5
    np.testing.assert_allclose(log_ratios[is_detour], np.log(turns / (2 * np.pi - turns))[is_detour], atol=0.4)
    assert graph.compute_costs(np.array([[0.0, 0], [14, 0]])) == pytest.approx(MAX_COST)
    assert np.median(graph.compute_costs(routes.reshape(-1, 2))) < 2


def test_routes_never_join_disconnected_regions():
    graph = make_ring_graph(lambda angles: np.abs(np.sin(angles)) > 0.2)
    routes, _ = graph.sample_routes(500, 16, np.random.default_rng(0))
    assert set(np.sign(routes[..., 1]).mean(axis=1)) == {-1, 1}


def test_graph_rejects_episodes_that_stay_in_their_voxel():
    positions = np.array([[0, 0], [1e-6, 0], [5, 5], [5, 5 + 1e-6]])
    with pytest.raises(DiffplanError, match="no episode leaves its voxel"):
        PositionGraph(positions, np.array([True, False, True, False]))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"horizon": 20, "steps": 5, "denoiser": {"widths": (8, 8)}, "prior_only": True}, True),
        ({"goals": {"stitch": True}, "context": 8}, True),
        ({"goals": {"stitch": False}}, False),
        ({"goals": {"arrival_fraction": 0.5}}, False),
        ({"goals": {"condition_on_positions_only": False}}, False),
        ({"backbone": "transformer"}, False),
        ({"critics": ["critic"]}, False),
        ({"inverse_dynamics": False}, False),
        ({"horizon": 2}, False),
    ],
)
def test_goal_task_stitches_unless_an_override_needs_hindsight(overrides, expected):
    config = load_dataset_and_config(make_maze_columns(), None, MAZE_KEYWORDS | overrides)[1]
    assert config.goals.stitch == expected
    assert load_dataset_and_config(make_maze_columns(), None, MAZE_KEYWORDS | config.model_dump())[1] == config


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone": "unet"}, "needs denoiser.backbone = 'route', got 'unet'"),
        ({"horizon": 2}, "a horizon of 3 or more"),
        ({"stride": 120}, "over stride = 120 steps"),
        ({"task": "none"}, "needs a task with goals"),
    ],
)
def test_stitching_rejects_incompatible_config(overrides, message):
    with pytest.raises(DiffplanError, match=message):
        train_routes("run", goals={"stitch": True}, **overrides)


@pytest.fixture(scope="module")
def route_run(tmp_path_factory):
    return train_routes(tmp_path_factory.mktemp("routes") / "run")


def test_resumed_run_equals_uninterrupted_run(route_run):
    with interrupt_after_first_save():
        train_routes("resumed", save_every=4)
    assert read_weights_hash(train_routes("resumed", save_every=4)) == read_weights_hash(route_run)


@pytest.mark.parametrize("guidance", ["none", "pdg", "dcg", "diffuser", "dps", "mpgd", "smc", "drgd", "cfg"])
def test_every_rule_plans_a_route_to_the_goal(route_run, guidance):
    plans = diffplan.load(route_run, guidance, steps=2, candidates=4).plan(OBSERVATIONS, goal=(1, 3), explain=True)
    np.testing.assert_allclose(plans.observations[:, -1, :2], [[1, 3]] * 2, atol=1e-5)
    assert np.isfinite(plans.actions).all()
    assert (plans.value < 0).all()


def test_exported_planner_and_tracking_give_the_first_action_of_the_plan(route_run):
    planner = diffplan.load(route_run, steps=2, candidates=2)
    noise = np.random.default_rng(0).standard_normal((2, *planner.policy.noise_shape), np.float32)
    goals = np.array([[1, 3], [1, 2]], np.float32)
    plans = planner.policy(OBSERVATIONS, noise, goals)
    inputs = {"observation": OBSERVATIONS, "noise": noise, "goal": goals}
    (exported,) = onnxruntime.InferenceSession(planner.to_onnx()).run(None, inputs)
    for actions in (exported, planner.policy.actions(plans, OBSERVATIONS, 37)):
        np.testing.assert_allclose(actions, plans[:, 0, 4:], atol=1e-4)


def test_prior_only_and_refitted_planners_act(route_run):
    prior = diffplan.load(train_routes("prior", prior_only=True), "none")
    refitted = diffplan.load(train_routes("refitted", from_planner=route_run, seed=1), "none", candidates=1)
    noise = np.ones((2, *prior.policy.noise_shape))
    planners = prior, refitted, diffplan.load(route_run, "none", candidates=1)
    *routes, expected = (planner.plan(OBSERVATIONS, goal=(1, 3), noise=noise).observations for planner in planners)
    assert np.isfinite(routes).all()
    np.testing.assert_array_equal(routes[1], expected)


def test_log_with_scalar_goal_trains_route_planner():
    columns = make_maze_columns()
    states = columns.pop("observations")
    columns["observations"] = {"observation": states[:, 2:], "achieved_goal": states[:, :1].astype(float) + 1e7}
    run = train_routes("run", columns, task="none")
    plan = diffplan.load(run, steps=2).plan([0, 0, 1e7 + 1], goal=[1e7 + 1.125])
    assert plan.observations[-1, 2] == pytest.approx(1e7 + 1.125, abs=1e-4)
    assert np.isfinite(read_offline_report(run)["plan_error"]).all()


@pytest.mark.parametrize(
    ("goal", "expected"), [((1, 3), "no route within the data"), ((3, 2), "goal outside the data")]
)
def test_evaluation_explains_unreachable_goal(goal, expected):
    """The data covers only the surroundings of (1, 1) and (1, 3), which are not connected."""
    run = train_routes("run", value={"steps": 300}, env_arguments={"goal": goal}, time_limit=20)
    result = evaluate(run, "none", episodes=3, workers=1, steps=2)
    causes = [
        cause for cause, episode_return in zip(result.failure_cause, result.returns, strict=True) if not episode_return
    ]
    assert set(causes) == {expected}
    assert f"{expected} ({len(causes)})" in " ".join(describe_conditions([result]))
