"""Trace the graphs of many methods in the workers, which would otherwise wait for the main process."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Protocol, runtime_checkable

from ...guidance.config import SamplerConfig
from ...utils.pools import Pool
from ...utils.progress import console
from ...utils.user_code import PickleByValue
from .template import PolicyTemplate

TRACES_PER_TORCH_IMPORT = 6  # the ratio of their durations


@runtime_checkable
class TracedMethod(Protocol):
    """A method that keeps its graphs by the structure of their sampler config."""

    @property
    def templates(self) -> dict[SamplerConfig, PolicyTemplate]: ...

    def make_compile_task(self, config: SamplerConfig) -> Callable[[], PolicyTemplate]: ...


def trace_in_workers(pool: Pool, requests: Iterable[tuple[object, SamplerConfig | None]]) -> None:
    """Add the missing templates for pairs of a method and a config, if that outweighs importing torch in `pool`.

    Whatever fails here is left to the main process, which reports the error or the reason for running eagerly.
    """
    missing = list(
        {
            (method, structure): (method, config)
            for method, config in requests
            if isinstance(method, TracedMethod) and config
            if (structure := config.get_structure()) not in method.templates
        }.values()
    )
    if len(missing) * (1 - 1 / pool.workers) <= TRACES_PER_TORCH_IMPORT:
        return

    def pickle_tasks() -> Iterator[tuple[int, bytes]]:
        for index, (method, config) in enumerate(missing):
            with suppress(Exception):
                yield index, pickle.dumps(PickleByValue(method.make_compile_task(config)))

    for index, template in pool.map(_run_compile_task, pickle_tasks()):
        if template is not None and template.is_traced:
            method, config = missing[index]
            method.templates[config.get_structure()] = template


def _run_compile_task(indexed_task: tuple[int, bytes]) -> tuple[int, PolicyTemplate | None]:
    index, pickled_task = indexed_task
    with suppress(Exception), console.capture():
        return index, pickle.loads(pickled_task)()
    return index, None
