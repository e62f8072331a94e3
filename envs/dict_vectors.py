"""Tasks that observe a dict of vectors, which are concatenated in the order of `Task.observation_keys`."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import WrapperSpec
from gymnasium.spaces import Box, Dict, Space
from numpy.typing import NDArray

from ..utils.dict_observations import ObservationKeys, flatten_keys, format_observation_keys
from ..utils.errors import DiffplanError
from .registry import Env, TaskFamily


def get_observation_keys(space: Space[Any]) -> ObservationKeys:
    """Return the layout of `space` if it is a dict of scalar or one-dimensional boxes, and otherwise ()."""
    parts = flatten_keys(space) if isinstance(space, Dict) else {}
    if not all(isinstance(part, Box) and len(part.shape) <= 1 for part in parts.values()):
        return ()
    return tuple((key, math.prod(part.shape)) for key, part in parts.items())


class FlatObservation(gymnasium.ObservationWrapper[Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Concatenate the vectors of each dict observation."""

    def __init__(self, env: Env, keys: ObservationKeys) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, keys=keys)
        gymnasium.ObservationWrapper.__init__(self, env)
        space: Any = env.observation_space
        if get_observation_keys(space) != keys:
            raise DiffplanError(f"expected observations with the keys {format_observation_keys(keys)}, got {space}")
        parts = flatten_keys(space).values()
        low, high = np.hstack([part.low for part in parts]), np.hstack([part.high for part in parts])
        self._keys, self._dtype = keys, np.promote_types(low.dtype, np.float32)
        self.observation_space = Box(low.astype(self._dtype), high.astype(self._dtype), dtype=self._dtype.type)

    def observation(self, observation: Mapping[str, Any]) -> NDArray[Any]:
        parts = flatten_keys(observation)
        return np.hstack([parts[key] for key, _ in self._keys], dtype=self._dtype)


DICT_VECTOR_FAMILY = TaskFamily(
    "dict-vector",
    make_wrappers=lambda task: (
        WrapperSpec("FlatObservation", f"{__name__}:FlatObservation", {"keys": task.observation_keys}),
    ),
)
