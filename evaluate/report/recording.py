"""Run one episode of a method, and record its plans for rendering."""

from functools import cached_property

import numpy as np

from ...envs.rollout import Floats, RolloutStep, run_episodes
from ...planner.policy import NOISE_STREAM, DiffusionPolicy
from ..method import Method, SamplingMethod
from ..user_policy import restore_global_generators

FRAMES_PER_SECOND = 20


class RecordedEpisode:
    """The episode of `method` with `seed`, and its plans by the step at which each was sampled."""

    def __init__(self, method: Method, seed: int) -> None:
        self.method, self._policy = method, method.make_policy()
        self.plans: dict[int, Floats] = {}
        with restore_global_generators():
            (self.episode,) = run_episodes(method.environment.spec, self._policy, [seed], callback=self._record_plan)

    @property
    def label(self) -> str:
        """The method's label, marked if the actor's proposal was used."""
        uses_actor = isinstance(self.method, SamplingMethod) and self.method.planner.settings.proposal > 0
        return self.method.label + (" + actor" if uses_actor else "")

    @cached_property
    def denoising_path(self) -> Floats:
        """The first plan as noise and after each denoising step: (step_count + 1, horizon, observation_dim)."""
        if not isinstance(self.method, SamplingMethod):
            return self.episode.observations[None, :0]
        planner, episode = self.method.planner, self.episode
        generator = np.random.default_rng([episode.seed, NOISE_STREAM])
        noise = generator.standard_normal(planner.policy.noise_shape, np.float32)
        goal = episode.goal if planner.spec.goal_indices else None
        path = planner.plan(episode.observations[0], goal=goal, explain=True, noise=noise).path
        assert path is not None
        return path.observations

    def _record_plan(self, step: RolloutStep) -> None:
        if isinstance(self._policy, DiffusionPolicy) and self._policy.get_plan_ages(step.episodes) == [0]:
            self.plans[step.step] = self._policy.get_plans(step.episodes)[0].copy()
