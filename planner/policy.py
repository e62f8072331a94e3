"""The built-in implementations of `Policy`. They can be pickled, and import no torch once they are traced."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..utils.errors import DiffplanError
from ..utils.validation import check_integer
from .backend.runtime import ArrayFunction, OnnxFunction
from .compiled import CompiledPlanner, EvaluationCount, convert_runtime_parameters
from .inputs import Observation, parse_observations
from .trajectory_spec import Floats, TrajectorySpec

# The second word of an episode's noise seed separates it from the stream that draws the initial state.
NOISE_STREAM = 1


class ModelPolicy(ABC):
    """The argument handling and timing that the policies of a checkpoint share.

    Attributes:
        backend: "onnxruntime" if the policy is a traced graph, otherwise "torch".
        planning_seconds: The wall time spent on plans since the last reset.
        planning_count: The number of plans since the last reset, summed over episodes.
    """

    def __init__(self, spec: TrajectorySpec, function: ArrayFunction) -> None:
        self.spec, self.backend = spec, "onnxruntime" if isinstance(function, OnnxFunction) else "torch"
        self.planning_seconds, self.planning_count = 0.0, 0
        self._seeds: list[int] | None = None

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Discard the state of all episodes.

        Args:
            seeds: One seed for each of the next episodes. By default, they derive from the planner's seed.
        """
        if seeds is not None and not isinstance(seeds, Iterable):
            raise DiffplanError(f"seeds must be a sequence with one integer for each episode, got {seeds!r:.40}")
        self._seeds = None if seeds is None else [check_integer("each seed", seed) for seed in seeds]
        self.planning_seconds, self.planning_count = 0.0, 0

    def act(
        self, observation: Observation, goal: ArrayLike | None = None, *, episodes: Sequence[int] | None = None
    ) -> Floats:
        """Return the actions for one environment step.

        Args:
            observation: Shape (observation_dim,) or (batch_size, observation_dim), or a dict observation.
            goal: Shape (goal_dim,) or (batch_size, goal_dim). A planner that was trained without goals ignores it.
            episodes: The episode index of each batch element. By default, element i belongs to episode i.

        Returns:
            Shape (action_dim,) or (batch_size, action_dim). All arrays are in the environment's units.
        """
        _, condition, is_single = parse_observations(self.spec, observation, goal if self.spec.goal_indices else None)
        if episodes is None:
            episodes = range(len(condition))
        elif not isinstance(episodes, Iterable) or not len(episodes) == len(set(episodes)) == len(condition):
            raise DiffplanError(f"episodes must be {len(condition)} distinct indices, got {episodes!r:.60}")
        actions = self._compute_actions(condition, episodes)
        return actions[0] if is_single else actions

    def get_evaluation_count(self, episode: int) -> EvaluationCount:
        """Return the denoiser and value evaluations of all plans of `episode` since the last reset."""
        return EvaluationCount()

    @abstractmethod
    def _compute_actions(self, condition: Floats, episodes: Sequence[int]) -> Floats:
        """Return the actions, (batch_size, action_dim), for centered conditions."""

    def _record_planning(self, start_time: float, plan_count: int) -> None:
        self.planning_seconds += time.perf_counter() - start_time
        self.planning_count += plan_count


class ReactivePolicy(ModelPolicy):
    """A stateless, deterministic `function` from centered conditions to actions."""

    def __init__(self, spec: TrajectorySpec, function: ArrayFunction) -> None:
        super().__init__(spec, function)
        self._function = function

    def _compute_actions(self, condition: Floats, episodes: Sequence[int]) -> Floats:
        start_time = time.perf_counter()
        actions = self._function(condition)
        self._record_planning(start_time, len(actions))
        return actions


class PlanSource(NamedTuple):
    """A compiled planner, and the cost of each of its plans."""

    planner: CompiledPlanner
    cost: EvaluationCount


class Replanning(NamedTuple):
    """When and how a policy replaces its plans. `Planner.make_policy` describes the options."""

    interval: int
    threshold: float | None
    observation_std: Floats
    warm_source: PlanSource | None


@dataclass(slots=True)
class _EpisodeState:
    episode: int
    generator: np.random.Generator
    plan: Floats  # centered
    goal: bytes = b""  # for which the plan was made
    age: int = 0  # the environment steps from the plan's first step to the latest observation
    plan_count: int = 0
    denoiser_count: int = 0
    value_count: int = 0


class DiffusionPolicy(ModelPolicy):
    """Sample a plan for each episode, and execute it until `replanning` replaces it.

    Args:
        source: Samples plans from noise.
        replanning: When to replan, and whether to start from the previous plan.
        seed: The source of the episodes' noise, where `reset` gets no seeds.
        runtime_parameters: Shape (episode_count, parameter_count), in place of those of `source`.
    """

    def __init__(
        self, source: PlanSource, replanning: Replanning, seed: int | None, runtime_parameters: Floats | None = None
    ) -> None:
        super().__init__(source.planner.spec, source.planner.plan_function)
        self.planner, self.replan_every = source.planner, replanning.interval
        self._source, self._replanning, self._runtime_parameters = source, replanning, runtime_parameters
        self._entropy, self._reset_count = np.random.SeedSequence().entropy if seed is None else seed, 0
        self._states: dict[int, _EpisodeState] = {}

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        super().reset(seeds)
        self._states = {}
        self._reset_count += 1

    def with_runtime_parameters(self, runtime_parameters: ArrayLike) -> Self:
        """Return a new policy on the same graph, with `SamplerConfig.get_runtime_parameters` for each episode."""
        values = convert_runtime_parameters(runtime_parameters)
        if values.shape[1:] != (expected := self.planner.runtime_parameters.shape[1:]):
            raise DiffplanError(
                f"runtime_parameters must have shape (episode_count, {expected[0]}), got {values.shape}"
            )
        return type(self)(self._source, self._replanning, self._entropy, values)  # type: ignore[arg-type]

    def get_plans(self, episodes: Sequence[int]) -> Floats:
        """Return the plans that `episodes` are executing, with shape (len(episodes), horizon, transition_dim)."""
        return self.spec.uncenter(np.array([self._get_state(episode).plan for episode in episodes]))

    def get_plan_ages(self, episodes: Sequence[int]) -> list[int]:
        """Return the environment steps from each current plan to the latest `act`: 0 if that call made the plan."""
        return [self._get_state(episode).age for episode in episodes]

    def get_plan_count(self, episode: int) -> int:
        """Return the number of plans of `episode` since the last reset."""
        return self._get_state(episode).plan_count

    def get_evaluation_count(self, episode: int) -> EvaluationCount:
        state = self._get_state(episode)
        return EvaluationCount(state.denoiser_count, state.value_count)

    def _get_state(self, episode: int) -> _EpisodeState:
        if episode not in self._states or not self._states[episode].plan_count:
            raise DiffplanError(f"episode {episode} has no plan; call act first")
        return self._states[episode]

    def _compute_actions(self, condition: Floats, episodes: Sequence[int]) -> Floats:
        states = [self._states.get(episode) or self._start_episode(episode) for episode in episodes]
        schedule = [self._schedule_step(state, condition[index]) for index, state in enumerate(states)]
        chunk_size = self.planner.chunk_size
        if len(states) <= chunk_size and len(set(schedule)) == 1:
            return self._step_episodes(states, condition, *schedule[0])
        actions = np.empty((len(states), self.spec.action_dim), np.float32)
        for entry in set(schedule):
            indices = (index for index, other in enumerate(schedule) if other == entry)
            for chunk in map(list, batched(indices, chunk_size, strict=False)):  # this also bounds the noise's size
                actions[chunk] = self._step_episodes([states[index] for index in chunk], condition[chunk], *entry)
        return actions

    def _step_episodes(self, states: list[_EpisodeState], condition: Floats, age: int, is_warm_start: bool) -> Floats:
        plans = np.array([state.plan for state in states]) if age else self._replan(states, condition, is_warm_start)
        for state in states:
            state.age = age
        return self.planner.execute(plans, self.spec.get_observations(condition), age)

    def _schedule_step(self, state: _EpisodeState, condition: Floats) -> tuple[int, bool]:
        """Return the age of the plan to execute, which is 0 for a new plan, and whether that is a warm start."""
        interval, threshold, observation_std, warm_source = self._replanning
        spec, age = self.spec, state.age + 1
        if not state.plan_count:
            return 0, False
        if threshold is None and warm_source is None and not spec.is_route:
            return age % interval, False
        has_same_goal = condition[spec.observation_dim :].tobytes() == state.goal
        if spec.is_route:
            is_off_route = threshold is not None and threshold < spec.measure_route_deviations(
                state.plan[None], condition[None, None], observation_std
            )
            if is_off_route or not has_same_goal:
                return 0, False
            return age % interval, warm_source is not None
        if threshold is not None:
            # A waypoint lies one stride ahead.
            planned_observation = spec.get_waypoints(state.plan[None], age - spec.stride)[0]
            deviation = (spec.get_observations(condition) - planned_observation) / observation_std
            if not has_same_goal or deviation @ deviation > threshold**2 * len(deviation):
                return 0, False
        return age % interval, warm_source is not None and has_same_goal and interval == age < spec.span

    def _replan(self, states: list[_EpisodeState], condition: Floats, is_warm_start: bool) -> Floats:
        planner, cost = (is_warm_start and self._replanning.warm_source) or self._source
        noise = np.empty((len(states), *planner.noise_shape), np.float32)
        for index, state in enumerate(states):
            state.generator.standard_normal(out=noise[index], dtype=np.float32)
        parameters, previous_plans = self._runtime_parameters, []
        if parameters is not None:  # a warm start omits the guidance weights of the first steps
            parameters = parameters[[state.episode for state in states], -planner.runtime_parameters.shape[1] :]
        if is_warm_start:
            elapsed_steps = np.full((len(states), 1), self.replan_every, np.float32)
            previous_plans = [np.array([state.plan for state in states]), elapsed_steps]
        start_time = time.perf_counter()
        plans = planner.sample(condition, noise, *previous_plans, runtime_parameters=parameters)
        self._record_planning(start_time, len(plans))
        for index, state in enumerate(states):
            state.plan, state.goal = plans[index], condition[index, self.spec.observation_dim :].tobytes()
            state.plan_count += 1
            state.denoiser_count += cost.denoiser
            state.value_count += cost.value
        return plans

    def _start_episode(self, episode: int) -> _EpisodeState:
        episode = check_integer("each episode index", episode)
        for name, values in (("seeds", self._seeds), ("settings", self._runtime_parameters)):
            if values is not None and episode >= len(values):
                raise DiffplanError(f"got episode {episode}, but {name} for only {len(values)} episodes")
        if self._seeds is None:
            seed_sequence = np.random.SeedSequence(self._entropy, spawn_key=(self._reset_count, episode))
        else:
            seed_sequence = np.random.SeedSequence([self._seeds[episode], NOISE_STREAM])
        self._states[episode] = _EpisodeState(episode, np.random.default_rng(seed_sequence), np.empty(0))
        return self._states[episode]
