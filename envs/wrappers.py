"""The Gymnasium wrappers that a stored task may name."""

from collections.abc import Sequence
from typing import Any

from gymnasium.envs.registration import WrapperSpec

from ..utils.errors import DiffplanError

# These take plain values, access no file, and keep no state between episodes.
REBUILDABLE_WRAPPERS = {
    "ClipAction",
    "ClipReward",
    "DelayObservation",
    "DtypeObservation",
    "FilterObservation",
    "FlattenObservation",
    "FrameStackObservation",
    "MaxAndSkipObservation",
    "RescaleAction",
    "RescaleObservation",
    "ReshapeObservation",
    "StickyAction",
    "TimeAwareObservation",
    "TimeLimit",
}
# These do not change transitions, and some write files or open windows, so they are omitted.
PASSIVE_WRAPPERS = {
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
}
NORMALIZING_WRAPPERS = {"NormalizeObservation", "NormalizeReward"}


def make_wrapper_specs(wrappers: Sequence[tuple[str, dict[str, Any]]]) -> tuple[WrapperSpec, ...]:
    """Return the specs of stored (class name, arguments) pairs, or raise `DiffplanError` for an unlisted class."""
    for name, _ in wrappers:
        if name in NORMALIZING_WRAPPERS:
            raise DiffplanError(
                f"the data was recorded through the wrapper {name}, whose running statistics are not stored, so the "
                "true values are lost; record it again without that wrapper"
            )
        if name not in REBUILDABLE_WRAPPERS | PASSIVE_WRAPPERS:
            raise DiffplanError(f"the wrapper {name} cannot be rebuilt from a file; register an environment with it")
    return tuple(
        WrapperSpec(name, f"gymnasium.wrappers:{name}", options)
        for name, options in wrappers
        if name in REBUILDABLE_WRAPPERS
    )
