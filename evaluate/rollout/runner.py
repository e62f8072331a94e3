"""Batch the requested episodes that are not cached into jobs, and run them on a pool."""

import math
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from ...guidance.config import SamplerConfig
from ...planner.compiled import NonFinitePlanError
from ...utils.errors import DiffplanError
from ...utils.pools import Pool
from ...utils.progress import AdvanceFunction, show_progress
from .cache import EpisodeCache, EpisodeResult
from .cache_key import compute_digest
from .parallel_tracing import trace_in_workers
from .worker import RolloutJob, run_job

MAX_BATCH_SIZE = 50
DEFAULT_STEP_COUNT: int = SamplerConfig.model_fields["steps"].default


class JobFactory(Protocol):
    """What the runner needs from a method."""

    @property
    def description(self) -> str:
        """The name of the method in error messages."""

    def get_hash(self, is_tuning: bool) -> str | None:
        """Return a hash of all that determines an episode except its seed and sampler config, or None if unknown."""

    def make_job(self, seeds: Sequence[int], configs: Sequence[SamplerConfig | None], is_tuning: bool) -> RolloutJob:
        """Return a job with one episode for each entry of `seeds` and `configs`."""


@dataclass(frozen=True)
class EvaluationRequest:
    method: JobFactory
    sampler_config: SamplerConfig | None  # None for a policy that does not sample
    seeds: range
    is_tuning: bool = False


class _EpisodeSpec(NamedTuple):
    request: EvaluationRequest
    cache_key: str
    seed: int


type _Batch = list[_EpisodeSpec]


@dataclass
class EpisodeRunner:
    pool: Pool
    cache: EpisodeCache
    executed_count: int = 0
    reused_count: int = 0
    _episode_seconds: WeakKeyDictionary[JobFactory, float] = field(default_factory=WeakKeyDictionary)  # in its last job

    def run_requests(self, label: str, requests: Sequence[EvaluationRequest]) -> Iterator[list[EpisodeResult]]:
        """Return the results of each request, ordered by seed. `label` names the progress bar.

        If a method fails and the cache is persistent, the other methods finish before the error is raised.
        """
        nonces: dict[JobFactory, str] = defaultdict(lambda: uuid.uuid4().hex)
        keys = [self._compute_cache_key(request, nonces[request.method]) for request in requests]
        batches = _split_batches(self._find_missing_episodes(requests, keys), self.pool.workers)
        batches.sort(key=self._estimate_cost, reverse=True)  # so that the workers finish together
        total, missing_count = sum(len(request.seeds) for request in requests), sum(map(len, batches))
        errors: dict[JobFactory, Exception] = {}
        with show_progress(label, total, total - missing_count) as advance:
            requests_to_run = (batch[0].request for batch in batches)
            trace_in_workers(self.pool, ((request.method, request.sampler_config) for request in requests_to_run))
            while batches:
                batches = self._run_batches(batches, errors, advance)
        if errors:
            raise next(iter(errors.values()))
        self.executed_count += missing_count
        return (self.cache.read_results(key, request.seeds) for request, key in zip(requests, keys, strict=True))

    def _estimate_cost(self, batch: _Batch) -> float:
        """Return the expected seconds of `batch`. A method that has not run is taken to be like the average one."""
        method, config = batch[0].request.method, batch[0].request.sampler_config
        if method in self._episode_seconds:
            return len(batch) * self._episode_seconds[method]
        relative_cost = config.steps * config.candidates / DEFAULT_STEP_COUNT if config else 1 / DEFAULT_STEP_COUNT
        return len(batch) * relative_cost * fmean(list(self._episode_seconds.values()) or [1])

    def _compute_cache_key(self, request: EvaluationRequest, nonce: str) -> str:
        """Return a key that is never reused if the cache is temporary or the method is not hashable."""
        method_hash = self.cache.is_persistent and request.method.get_hash(request.is_tuning)
        config = request.sampler_config.model_dump(mode="json") if request.sampler_config else {}
        return str(compute_digest(method_hash or nonce, config))

    def _find_missing_episodes(self, requests: Sequence[EvaluationRequest], keys: Sequence[str]) -> list[_Batch]:
        """Group the uncached episodes by method and traced graph, so that small tuning trials share a batch."""
        groups: dict[Any, _Batch] = defaultdict(list)
        scheduled_seeds: dict[str, set[int]] = defaultdict(set)
        for request, key in zip(requests, keys, strict=True):
            cached_seeds = {result.seed for result in self.cache.read_results(key, request.seeds)}
            self.reused_count += len(cached_seeds)
            if seeds := sorted(set(request.seeds) - cached_seeds - scheduled_seeds[key]):
                scheduled_seeds[key].update(seeds)
                structure = request.sampler_config and request.sampler_config.get_structure()
                groups[request.method, request.is_tuning, structure] += [_EpisodeSpec(request, key, s) for s in seeds]
        return list(groups.values())

    def _run_batches(
        self, batches: Sequence[_Batch], errors: dict[JobFactory, Exception], advance: AdvanceFunction
    ) -> list[_Batch]:
        """Run `batches`, add failed methods to `errors`, and return the batches that must be run again."""

        def record_error(method: JobFactory, error: Exception) -> None:
            if isinstance(error, DiffplanError):
                error = DiffplanError(f"{method.description}: {error}")
            if not self.cache.is_persistent:
                raise error from None
            errors.setdefault(method, error)

        jobs, retries = [], []
        for index, batch in enumerate(batches):
            try:
                jobs.append((index, _make_job(batch)))
            except DiffplanError as failure:  # making a policy runs the user's rule once
                record_error(batch[0].request.method, failure)
        pending = ((index, job) for index, job in jobs if batches[index][0].request.method not in errors)
        for job_index, results, error, seconds in self.pool.map(run_job, pending):
            batch = batches[job_index]
            self._episode_seconds[batch[0].request.method] = seconds / len(batch)
            if isinstance(error, NonFinitePlanError) and batch[0].request.is_tuning:
                # A diverging trial scores -inf. The trials that shared its batch are run again separately.
                if len(keys := dict.fromkeys(episode.cache_key for episode in batch)) > 1:
                    retries += [[episode for episode in batch if episode.cache_key == key] for key in keys]
                else:
                    results = {i: EpisodeResult(spec.seed, -math.inf, 0, True, 0.0) for i, spec in enumerate(batch)}
            elif error is not None:
                record_error(batch[0].request.method, error)
            self.cache.add_results([(batch[index].cache_key, result) for index, result in results.items()])
            advance(len(results))
        return retries


def _make_job(batch: _Batch) -> RolloutJob:
    request, configs = batch[0].request, [episode.request.sampler_config for episode in batch]
    return request.method.make_job([episode.seed for episode in batch], configs, request.is_tuning)


def _split_batches(groups: Sequence[_Batch], worker_count: int) -> list[_Batch]:
    """Split `groups` into the largest batches of which every worker gets the same number."""
    if not (episode_count := sum(map(len, groups))):
        return []
    batches_per_worker = math.ceil(episode_count / (worker_count * MAX_BATCH_SIZE))
    batch_size = math.ceil(episode_count / (worker_count * batches_per_worker))
    return [
        group[index::batch_count]
        for group in groups
        for batch_count in [math.ceil(len(group) / batch_size)]
        for index in range(batch_count)
    ]
