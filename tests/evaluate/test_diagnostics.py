from dataclasses import dataclass

import numpy as np
import pytest
from conftest import TINY_CONFIG

import diffplan
from diffplan.data.regenerate import regenerate_dataset
from diffplan.envs.goals import get_goal
from diffplan.envs.rollout import run_episodes
from diffplan.envs.tasks import apply_options, find_task, make_env, make_env_spec
from diffplan.evaluate import evaluate
from diffplan.evaluate.rollout.diagnostics import DiagnosticsSpec
from diffplan.evaluate.rollout.worker import RolloutJob, run_job
from diffplan.planner.trajectory_spec import TrajectorySpec
from diffplan.train import train

MAZE = find_task("maze2d-umaze")


@dataclass
class ConstantPolicy:
    action: tuple[float, ...]
    backend, planning_seconds, planning_count = "python", 0.0, 1

    def get_evaluation_count(self, episode):
        return 0, 0

    def reset(self, seeds=None):
        pass

    def act(self, observation, goal=None, *, episodes=None):
        return np.tile(np.array(self.action, np.float32), (len(observation), 1))


def diagnose_plans(task, policy, plans, trajectory_spec, replan_every, **options):
    """Return the results of a constant policy that claims to follow `plans`, which has one plan for each seed."""
    diagnostics = DiagnosticsSpec(
        trajectory_spec,
        observation_std=np.full(trajectory_spec.observation_dim, 2.0),
        discount=0.99,
        get_plans=lambda episodes: plans[episodes],
        get_plan_ages=lambda episodes: [0] * len(episodes),
        compute_actions=lambda plans, observations, offset: policy.act(observations),
        **options,
    )
    output = run_job((0, RolloutJob(make_env_spec(task), policy, range(len(plans)), replan_every, {}, diagnostics)))
    assert output.error is None
    return list(output.results.values())


@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_feasibility_error_equals_distance_from_simulated_path(shift):
    task, policy = find_task("hopper"), ConstantPolicy((0.3, 0.3, 0.3))
    (episode,) = run_episodes(make_env_spec(task), policy, [0])
    plans = np.hstack([episode.observations[:4] + shift, episode.actions[:4]])[None]
    (result,) = diagnose_plans(task, policy, plans, TrajectorySpec(observation_dim=11, action_dim=3, horizon=4), 1)
    assert result.feasibility_error == pytest.approx(shift / 2, abs=1e-5)
    assert result.episode_return == episode.rewards.sum()


@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_feasibility_error_equals_distance_for_strided_plan(shift):
    spec = TrajectorySpec(observation_dim=4, action_dim=2, horizon=3, stride=5, inverse_dynamics=True)
    policy, plans = ConstantPolicy((0.2, 0.2)), np.zeros((2, 3, 6), np.float32)
    plans[..., :4] = [episode.observations[:11:5] for episode in run_episodes(make_env_spec(MAZE), policy, [0, 1])]
    plans[:, 1:, :4] += shift
    errors = [result.feasibility_error for result in diagnose_plans(MAZE, policy, plans, spec, 300)]
    assert errors == pytest.approx([shift / 2] * 2, abs=1e-5)


def test_actual_return_counts_steps_to_goal():
    """The ball moves along its row, so it reaches the goal only if it starts in the goal's row."""
    spec = TrajectorySpec(observation_dim=4, action_dim=2, horizon=2, goal_indices=(0, 1))
    policy, expected_returns = ConstantPolicy((0, -0.3)), []
    for episode in run_episodes(make_env_spec(MAZE), policy, range(8)):
        at_goal = [np.linalg.norm(episode.observations[0, :2] - episode.goal) <= 0.5, *episode.rewards]
        expected_returns.append(-sum(0.99**step for step in range(at_goal.index(1))) if any(at_goal) else -100)
    options = {"predict_return": lambda plans: np.zeros(len(plans)), "goal_radius": MAZE.goal_radius}
    results = diagnose_plans(MAZE, policy, np.ones((8, 2, 6), np.float32), spec, 300, **options)
    assert [result.actual_return for result in results] == pytest.approx(expected_returns)
    assert -100 in expected_returns
    assert any(-99 < value < 0 for value in expected_returns)


@pytest.fixture(scope="module")
def maze_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("maze")
    regenerate_dataset("maze2d-umaze", directory / "maze.hdf5", transition_count=2000, workers=1)
    return train(directory / "maze.hdf5", directory / "run", **TINY_CONFIG, horizon=4, stride=5, inverse_dynamics=True)


@pytest.mark.parametrize(("replan_every", "expected_plan_count"), [(1, 300), (7, 43), ("never", 1)])
def test_evaluate_matches_plain_loop_with_inverse_dynamics(maze_run, replan_every, expected_plan_count):
    planner = diffplan.load(maze_run, steps=1)
    metrics = {"x": lambda episode: episode.observations[-1, 0], "goal": lambda episode: episode.goal[0]}
    result = evaluate(planner, episodes=2, seed=3, workers=1, replan_every=replan_every, any_goal=True, metric=metrics)

    env, compiled = make_env(apply_options(MAZE, arguments={"any_goal": True})), planner.make_policy().planner
    observation, generator, plan_count = env.reset(seed=4)[0], np.random.default_rng([4, 1]), 0
    for step in range(300):
        observations, offset = observation[None].astype(np.float32), step % result.replan_every
        if offset == 0:
            noise = generator.standard_normal((1, *compiled.noise_shape), np.float32)
            plans = compiled(observations, noise, goals=get_goal(env)[None].astype(np.float32))
            plan_count += 1
            np.testing.assert_allclose(plans[0, -1, :2], get_goal(env), atol=1e-4)
        observation = env.step(compiled.actions(plans, observations, offset)[0])[0]
    assert plan_count == expected_plan_count
    assert (result.metrics["x"][1], result.metrics["goal"][1]) == pytest.approx((observation[0], get_goal(env)[0]))
    assert result.metrics["goal"][0] != result.metrics["goal"][1]
    assert all(error > 0 for error in result.feasibility_error)
