"""Compare plans with their execution: predicted with actual returns, and planned with simulated states."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from ...envs.rollout import Episode, Floats, RolloutStep
from ...envs.tasks import Env, make_env
from ...planner.trajectory_spec import TrajectorySpec

# A plan's span is used if it is longer, so that diagnostics never take more simulator steps than the episode.
DIAGNOSTIC_INTERVAL = 100
ROUTE_SIMULATION_STEPS = 50
# After truncation, the actual return is extrapolated with the mean reward of this many final steps.
TAIL_STEPS = 100
# A route has left the data where its value predicts this many times the steps that its length takes at full speed.
OFF_DATA_COST = 50.0
GOAL_OFF_DATA, ROUTE_OFF_DATA, ROUTE_UNFINISHED = (
    "goal outside the data",
    "no route within the data",
    "route unfinished",
)


@dataclass(frozen=True)
class DiagnosticsSpec:
    """The parts of a planner that diagnostics need. It holds no torch objects."""

    trajectory_spec: TrajectorySpec
    observation_std: Floats
    discount: float
    get_plans: Callable[[Sequence[int]], Floats]  # from episode indices to their current plans
    get_plan_ages: Callable[[Sequence[int]], Sequence[int]]  # the steps since each of those plans was sampled
    compute_actions: Callable[[Floats, Floats, int], Floats]  # from plans, observations and the steps since planning
    predict_return: Callable[[Floats], Floats] | None = None
    has_custom_reward: bool = False  # if so, predicted returns are not comparable with the task's
    goal_radius: float | None = None


class EpisodeDiagnostics(NamedTuple):
    """Means over the sampled planning calls of an episode, and why a route planner did not reach its goal."""

    predicted_return: float | None = None
    actual_return: float | None = None
    feasibility_error: float | None = None
    failure_cause: str | None = None


class _ValuePrediction(NamedTuple):
    step: int
    value: float
    goal: Floats | None


class DiagnosticsCollector:
    """A rollout callback. It executes plans in scratch environments, so the episodes are not affected."""

    def __init__(self, env_spec: EnvSpec, spec: DiagnosticsSpec, replan_every: int) -> None:
        self._env_spec, self._spec = env_spec, spec
        self._interval = replan_every * max(1, max(DIAGNOSTIC_INTERVAL, spec.trajectory_spec.span) // replan_every)
        self._scratch_envs: list[Env] = []
        self._next_steps: dict[int, int] = defaultdict(int)  # by episode, the earliest step of the next sample
        self._predictions: dict[int, list[_ValuePrediction]] = defaultdict(list)
        self._feasibility_errors: dict[int, list[float]] = defaultdict(list)

    def __call__(self, rollout: RolloutStep) -> None:
        spec = self._spec
        episodes = [episode for episode in rollout.episodes if self._next_steps[episode] <= rollout.step]
        # Only a new plan starts at the simulator's state. Under `replan_threshold`, episodes plan at different steps.
        if episodes:
            episodes = [episode for episode, age in zip(episodes, spec.get_plan_ages(episodes), strict=True) if not age]
        if not episodes:
            return
        self._next_steps.update(dict.fromkeys(episodes, rollout.step + self._interval))
        plans, envs = spec.get_plans(episodes), [rollout.envs[episode] for episode in episodes]
        if spec.predict_return is not None:
            for episode, value in zip(episodes, spec.predict_return(plans).tolist(), strict=True):
                goal = None if rollout.goals is None else rollout.goals[rollout.episodes.index(episode)]
                self._predictions[episode].append(_ValuePrediction(rollout.step, value, goal))
        simulator = envs[0].unwrapped
        if spec.trajectory_spec.horizon > 1 and (isinstance(simulator, MujocoEnv) or hasattr(simulator, "restore")):
            # Inverse dynamics is a network call at each step, so its episodes are batched. Others reuse one simulator.
            batch_size = len(plans) if spec.trajectory_spec.uses_inverse_dynamics else 1
            for start in range(0, len(plans), batch_size):
                batch = slice(start, start + batch_size)
                errors = self._compute_feasibility_errors(envs[batch], plans[batch])
                for episode, error in zip(episodes[batch], errors.tolist(), strict=True):
                    self._feasibility_errors[episode].append(error)

    def summarize_episode(self, index: int, episode: Episode) -> EpisodeDiagnostics:
        """Return the diagnostics of the finished `episode`, which had `index` in the rollout."""
        spec, predictions = self._spec, self._predictions[index]
        has_goals = bool(spec.trajectory_spec.goal_indices)
        is_comparable = not spec.has_custom_reward and (spec.goal_radius is not None or not has_goals)
        compute_return = self._compute_goal_return if has_goals else self._compute_discounted_return
        samples = (
            [prediction.value for prediction in predictions],
            [compute_return(episode, prediction) for prediction in predictions if is_comparable],
            self._feasibility_errors[index],
        )
        predicted, actual, error = (float(np.mean(values)) if values else None for values in samples)
        return EpisodeDiagnostics(predicted, actual, error, self._find_failure_cause(index, episode))

    def _find_failure_cause(self, index: int, episode: Episode) -> str | None:
        """Return why `episode` never reached the goal of its last route, or None if it did or that is unknown."""
        spec, route_spec = self._spec, self._spec.trajectory_spec
        if spec.predict_return is None or spec.goal_radius is None or route_spec.route_speed is None:
            return None
        plan = spec.get_plans([index])[0]
        positions, goal = route_spec.extract_goal(episode.observations), route_spec.extract_goal(plan[-1])
        if np.linalg.norm(positions - goal, axis=1).min() <= spec.goal_radius:
            return None
        predict_return, speed = spec.predict_return, route_spec.route_speed

        def is_off_data(steps: Floats) -> NDArray[np.bool_]:
            """The return of a route that takes one step at full speed is minus the cost at its position."""
            probes = np.repeat(steps[:, None], len(plan), axis=1)
            probes[..., route_spec.goal_indices[0]] += np.linspace(-speed / 2, speed / 2, len(plan))
            return -predict_return(probes) > OFF_DATA_COST

        offsets = spec.goal_radius * np.eye(plan.shape[1], dtype=plan.dtype)[list(route_spec.goal_indices)]
        if is_off_data(np.vstack([plan[-1], plan[-1] + offsets, plan[-1] - offsets])).all():
            return GOAL_OFF_DATA
        # The ends are excluded, because a goal or a stuck agent may be at the boundary of the data.
        end_distances = np.linalg.norm(route_spec.extract_goal(plan[:, None] - plan[[0, -1]]), axis=2).min(axis=1)
        is_interior = end_distances > route_spec.stride * speed
        return ROUTE_OFF_DATA if (is_off_data(plan) & is_interior).any() else ROUTE_UNFINISHED

    def _compute_discounted_return(self, episode: Episode, prediction: _ValuePrediction) -> float:
        discount, rewards = self._spec.discount, episode.rewards
        tail_value = 0.0 if episode.terminated or discount == 1 else rewards[-TAIL_STEPS:].mean() / (1 - discount)
        future_rewards = np.append(rewards[prediction.step :], tail_value)
        return float((future_rewards * discount ** np.arange(len(future_rewards))).sum())

    def _compute_goal_return(self, episode: Episode, prediction: _ValuePrediction) -> float:
        """Return the discounted sum of -1 for each step before the goal, which a goal-conditioned value predicts."""
        assert prediction.goal is not None
        positions = episode.observations[prediction.step :, list(self._spec.trajectory_spec.goal_indices)]
        arrivals = np.flatnonzero(np.linalg.norm(positions - prediction.goal, axis=1) <= self._spec.goal_radius)
        step_count, discount = arrivals[0] if len(arrivals) else np.inf, self._spec.discount
        return float((discount**step_count - 1) / (1 - discount))

    def _compute_feasibility_errors(self, envs: Sequence[Env], plans: Floats) -> Floats:
        """Return the RMS distance of each plan's states from the simulated ones, in standard deviations.

        For a route, it is the distance of the simulated positions from their nearest points on it.
        """
        trajectory_spec = self._spec.trajectory_spec
        planned = trajectory_spec.get_observations(plans)
        scratch_envs = [self._copy_state(index, env, planned[index, 0]) for index, env in enumerate(envs)]
        action_shape, path = envs[0].action_space.shape or (), [planned[:, 0]]
        for offset in range(ROUTE_SIMULATION_STEPS if trajectory_spec.is_route else trajectory_spec.span - 1):
            actions = self._spec.compute_actions(plans, path[-1], offset).reshape(len(plans), *action_shape)
            steps = (env.step(action.copy()) for env, action in zip(scratch_envs, actions, strict=True))
            path.append(np.array([np.ravel(observation) for observation, *_ in steps], plans.dtype))
        if trajectory_spec.is_route:
            return trajectory_spec.measure_route_deviations(plans, np.stack(path, axis=1), self._spec.observation_std)
        simulated = np.stack(path[trajectory_spec.stride :: trajectory_spec.stride], axis=1)
        residuals = (planned[:, 1:] - simulated) / self._spec.observation_std
        errors: Floats = np.sqrt(np.square(residuals).mean(axis=(1, 2)))
        return errors

    def _copy_state(self, index: int, env: Env, observation: Floats) -> Env:
        """Return scratch environment `index`, set to the state of `env`."""
        if index == len(self._scratch_envs):
            self._scratch_envs.append(make_env(self._env_spec))
            self._scratch_envs[index].reset(seed=0)
        source: Any = env.unwrapped
        target: Any = self._scratch_envs[index].unwrapped
        if isinstance(source, MujocoEnv):
            target.set_state(source.data.qpos, source.data.qvel)
        else:
            target.restore(observation.astype(float))
        return self._scratch_envs[index]

    def close(self) -> None:
        for env in self._scratch_envs:
            env.close()
