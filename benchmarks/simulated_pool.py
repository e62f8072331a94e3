"""A pool of many simulated cores, for measuring how busy a study would keep them."""

import heapq
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from timing import select_size

from diffplan.evaluate.rollout.worker import JobOutput, RolloutJob, run_job

TIMED_EPISODE_COUNT, TIMED_STEP_COUNT = select_size((32, 150), (2, 5))


class SimulatedPool:
    """Schedules jobs on a virtual clock, which the main process advances by its own CPU time.

    Tracing jobs run in this process. The duration of a rollout job is extrapolated from a short rollout of the same
    task and size of graph, for episodes that reach the time limit.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.clock = self.rollout_seconds = self.tracing_seconds = self.last_job_time = 0.0
        self._cpu_time = time.process_time()
        self._rollout_costs: dict[Any, Any] = {}
        self._generator = np.random.default_rng(0)

    def advance_clock(self) -> float:
        """Add the CPU time that the main process has used since the last call, and return the clock."""
        self.clock += time.process_time() - self._cpu_time
        self._cpu_time = time.process_time()
        return self.clock

    def map(self, function: Callable[[Any], Any], jobs: Iterable[Any]) -> Iterator[Any]:
        free_times, finished = [self.advance_clock()] * self.workers, []
        for index, job in enumerate(jobs):
            job = pickle.loads(pickle.dumps(job))
            start_time = max(self.advance_clock(), free_times[0])
            if function is run_job:
                result = self._simulate_rollout(*job)
                seconds = result.seconds
                self.rollout_seconds += seconds
            else:
                result, seconds = function(job), time.process_time() - self._cpu_time
                self.tracing_seconds += seconds
            self._cpu_time = time.process_time()
            heapq.heapreplace(free_times, start_time + seconds)
            finished.append((start_time + seconds, index, result))
        for finish_time, _, result in sorted(finished):
            self.clock = self.last_job_time = max(self.advance_clock(), finish_time)
            yield result

    def _simulate_rollout(self, job_index: int, job: RolloutJob) -> JobOutput:
        key = repr(job.env_spec.kwargs), len(pickle.dumps(getattr(job.policy, "planner", job.policy))) // 20_000
        episode_count = min(len(job.seeds), TIMED_EPISODE_COUNT)
        if key not in self._rollout_costs:
            durations = []
            for step_count in (1, 2, TIMED_STEP_COUNT):  # the first also creates the session
                env_spec, start_time = replace(job.env_spec, max_episode_steps=step_count), time.process_time()
                output = run_job((0, replace(job, env_spec=env_spec, seeds=job.seeds[:episode_count])))
                durations.append(time.process_time() - start_time)
            step_seconds = (durations[2] - durations[1]) / (TIMED_STEP_COUNT - 2)
            episode_seconds = (durations[1] + step_seconds * job.env_spec.max_episode_steps) / episode_count
            self._rollout_costs[key] = output.results[0], max(0, durations[0] - durations[1]), episode_seconds
        result, session_seconds, episode_seconds = self._rollout_costs[key]
        results = {
            index: result._replace(seed=seed, episode_return=self._generator.normal(3000, 300))
            for index, seed in enumerate(job.seeds)
        }
        return JobOutput(job_index, results, None, session_seconds + episode_seconds * len(job.seeds))
