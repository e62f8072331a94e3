"""The SQLite cache of finished episodes, keyed by a hash of everything that determines their result."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import DiffplanError
from ...utils.files import lock_directory
from ...utils.migrations.study import migrate_episode_cache

CACHE_FILENAME = "episodes.sqlite"


class EpisodeResult(NamedTuple):
    """The measurements of one episode. They are stored by field name, so a new field needs a default."""

    seed: int
    episode_return: float  # undiscounted; -inf if a tuning trial diverged
    step_count: int
    terminated: bool
    latency_seconds: float
    predicted_return: float | None = None
    actual_return: float | None = None
    feasibility_error: float | None = None
    metrics: Mapping[str, float] = {}
    backend: str | None = None
    plan_count: int | None = None
    denoiser_evaluations: float | None = None  # the total of the episode
    value_evaluations: float | None = None
    failure_cause: str | None = None


class EpisodeCache:
    def __init__(self, database: sqlite3.Connection, is_persistent: bool) -> None:
        self._database, self.is_persistent = database, is_persistent
        database.execute(
            "CREATE TABLE IF NOT EXISTS episodes (key TEXT, seed INTEGER, outcome TEXT, PRIMARY KEY (key, seed))"
        )
        migrate_episode_cache(database)

    def add_results(self, results: Sequence[tuple[str, EpisodeResult]]) -> None:
        """Store pairs of a cache key and a result, in one transaction."""
        with self._database:
            rows = [(key, result.seed, json.dumps(result._asdict())) for key, result in results]
            self._database.executemany("INSERT OR IGNORE INTO episodes VALUES (?, ?, ?)", rows)

    def read_results(self, key: str, seeds: range) -> list[EpisodeResult]:
        """Return the stored results for `key` among `seeds`, ordered by seed."""
        query = "SELECT outcome FROM episodes WHERE key = ? AND seed >= ? AND seed < ? ORDER BY seed"
        rows = self._database.execute(query, (key, seeds.start, seeds.stop))
        return [EpisodeResult(**json.loads(row)) for (row,) in rows]


@contextmanager
def open_episode_cache(directory: Path | None) -> Iterator[EpisodeCache]:
    """Lock `directory` and open the cache in it. With no directory, open a temporary cache."""
    with ExitStack() as stack:
        if directory is not None:
            stack.enter_context(lock_directory(directory, CACHE_FILENAME))
        path = "" if directory is None else directory / CACHE_FILENAME
        try:
            yield EpisodeCache(stack.enter_context(closing(sqlite3.connect(path))), directory is not None)
        except sqlite3.Error as error:
            raise DiffplanError(f"cannot use {path or 'a temporary file'}: {error}") from None
