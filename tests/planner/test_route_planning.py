"""The geometry of routes, and the behavior of the pretrained route planners."""

import gymnasium
import numpy as np
import pytest
import torch

import diffplan
from diffplan.envs.rollout import run_episodes
from diffplan.envs.tasks import find_task, get_maze
from diffplan.planner.routes import RemainingRoutes, SineBasis, measure_violations
from diffplan.planner.trajectory_spec import TrajectorySpec

CORNER = torch.tensor([[[0.0, 0], [4, 0], [4, 3]]])
SPEC = TrajectorySpec(
    observation_dim=2, action_dim=1, horizon=3, goal_indices=(0, 1), inverse_dynamics=True, route_speed=1
)


def project_outside_circle(positions, center, radius):
    offsets = positions - torch.tensor(center)
    return positions + offsets * ((radius / offsets.square().sum(dim=2, keepdim=True).sqrt()).clamp(min=1) - 1)


def test_remaining_route_starts_at_nearest_point_and_stops_at_goal():
    remaining = RemainingRoutes(CORNER, torch.tensor([[3.0, -2]]))
    assert remaining.lengths.item() == pytest.approx(4)
    points = remaining.interpolate_points(torch.tensor([[0, 0.5, 2, 9]]))
    np.testing.assert_allclose(points[0], [[3, 0], [3.5, 0], [4, 1], [4, 3]], atol=1e-5)


def test_route_of_zero_length_has_finite_points():
    remaining = RemainingRoutes(torch.ones(1, 5, 2), torch.zeros(1, 2))
    assert remaining.interpolate_points(torch.tensor([[0, 1.0]])).tolist() == [[[1, 1], [1, 1]]]


def test_route_deviation_is_rms_distance_to_polyline():
    positions = np.array([[[2.0, 1], [7, 7]]])
    deviations = SPEC.measure_route_deviations(CORNER.numpy(), positions, np.ones(2))
    assert deviations == pytest.approx([np.sqrt((1 + 25) / 4)])


def test_violation_is_measured_between_steps():
    violations = measure_violations(lambda x: project_outside_circle(x, (2, 0.25), 1), CORNER, SPEC)
    assert violations.item() == pytest.approx(0.75)


def test_sine_basis_is_invertible():
    basis, routes = SineBasis(9), torch.randn(3, 9, 2, generator=torch.Generator().manual_seed(0))
    decoded = basis.get_line(routes) + basis.decode_deviations(basis.encode_routes(routes))
    np.testing.assert_allclose(decoded, routes, atol=1e-5)


def test_giant_maze_routes_cross_no_wall():
    maze = get_maze(find_task("pointmaze-giant"))
    starts, goals = [[0, 0], [52, 0], [52, 28]], [[52, 36], [0, 36], [0, 0]]
    routes = diffplan.load("pointmaze-giant-stitch", seed=0).plan(starts, goal=goals).observations
    points = np.linspace(routes[:, :-1], routes[:, 1:], 5).reshape(-1, 2)
    assert not any(maze.walls[maze.get_cell(point)] for point in points)


def test_policy_takes_detour_around_closed_corridor():
    def constraint(plan):
        plan.observations[..., :2] = project_outside_circle(plan.observations[..., :2], (3.8, 5.8), 0.75)
        return plan

    policy = diffplan.load("maze2d-large", "none", constraint=constraint).make_policy()
    episodes = run_episodes(gymnasium.spec("diffplan/Maze2D-Large-v0"), policy, range(500, 508))
    assert any(episode.observations[0, 1] < 5 for episode in episodes)  # whose shortest route is closed
    for episode in episodes:
        assert episode.rewards[-1] == 1
        assert np.linalg.norm(episode.observations[:, :2] - (3.8, 5.8), axis=1).min() > 0.6


def test_policy_keeps_route_until_better_one_or_new_goal():
    planner, observation = diffplan.load("maze2d-large", "none", seed=0, candidates=2), [1, 1, 0, 0]
    policy, values = planner.make_policy(replan_every=1), []
    for _ in range(12):
        policy.act(observation, (7, 9))
        values.append(planner.predict_return(policy.get_plans([0])).item())
    assert np.diff(values).min() > -2  # resampling a route changes its value a little
    assert policy.backend == "onnxruntime"

    policy = planner.make_policy(replan_threshold=0.3)
    for position, goal, expected_age in [(1, (7, 9), 0), (1.1, (7, 9), 1), (1.1, (1, 4), 0), (7, (1, 4), 0)]:
        policy.act([position, 1, 0, 0], goal)
        assert policy.get_plan_ages([0]) == [expected_age]
