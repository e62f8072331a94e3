"""The policies that generate datasets: D4RL's stored SAC actors, and uniform random actions."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr

from ..utils.errors import DiffplanError
from .array_io import open_array_file, read_floats
from .transitions import Floats

LAYER_NAMES = ("fc0", "fc1", "last_fc", "last_fc_log_std")
LOG_STD_RANGE = (-20, 2)  # as in SAC


@dataclass(frozen=True)
class TanhGaussianActor:
    """The SAC actor that D4RL stores under `metadata/policy`. `layers` maps each name to its weight and bias."""

    layers: dict[str, tuple[Floats, Floats]]

    @property
    def sha256(self) -> str:
        arrays = (array for name in LAYER_NAMES for array in self.layers[name])
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    def __call__(self, inputs: Floats, noise: Floats) -> Floats:
        """Map `inputs` (batch_size, input_dim) and standard normal `noise` (batch_size, action_dim) to actions."""

        def apply_layer(name: str, values: Floats) -> Floats:
            weight, bias = self.layers[name]
            return values @ weight.T + bias  # type: ignore[no-any-return]

        hidden = apply_layer("fc1", apply_layer("fc0", inputs).clip(min=0)).clip(min=0)
        std = np.exp(apply_layer("last_fc_log_std", hidden).clip(*LOG_STD_RANGE))
        return np.tanh(apply_layer("last_fc", hidden) + std * noise)

    def check_dimensions(self, path: Path, input_dim: int, action_dim: int) -> None:
        """Raise `DiffplanError` unless the actor from `path` maps `input_dim` values to `action_dim` values."""
        try:
            is_valid = self(np.zeros((1, input_dim)), np.zeros((1, action_dim))).shape == (1, action_dim)
        except ValueError:
            is_valid = False
        if not is_valid or self.layers["last_fc"][1].shape != (action_dim,):
            shapes = ", ".join(f"{name} {weight.shape}" for name, (weight, _) in self.layers.items())
            raise DiffplanError(
                f"{path}: the layers under metadata/policy do not map {input_dim} inputs to {action_dim} actions; "
                f"their weights are {shapes}"
            )


def read_actor(path: Path) -> TanhGaussianActor:
    """Read the actor under `metadata/policy` of the file at `path`."""
    keys = {name: (f"metadata/policy/{name}/weight", f"metadata/policy/{name}/bias") for name in LAYER_NAMES}
    with open_array_file(path) as (arrays, _):
        if not all(key in arrays for pair in keys.values() for key in pair):
            raise DiffplanError("no policy is stored under metadata/policy; D4RL's medium and expert files have one")
        return TanhGaussianActor(
            {name: (read_floats(arrays, weight), read_floats(arrays, bias)) for name, (weight, bias) in keys.items()}
        )


@dataclass(frozen=True)
class UniformActor:
    """Actions that are uniform between `low` and `high`."""

    low: Floats
    high: Floats

    def __call__(self, inputs: Floats, noise: Floats) -> Floats:
        # The normal distribution function maps normal noise to uniform noise.
        return self.low + (self.high - self.low) * ndtr(noise)  # type: ignore[no-any-return]


class StochasticPolicy:
    """A `Policy` for batches that feeds `actor` with standard normal noise from each episode's own seed."""

    def __init__(self, actor: Callable[[Floats, Floats], Floats], action_dim: int) -> None:
        self._actor, self._action_dim = actor, action_dim
        self._generators: list[np.random.Generator] = []

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        # The second word separates this stream from the one that draws the start state.
        self._generators = [np.random.default_rng([seed, 1]) for seed in seeds or ()]

    def act(
        self, observation: ArrayLike, goal: ArrayLike | None = None, *, episodes: Sequence[int] | None = None
    ) -> NDArray[Any]:
        observations = np.asarray(observation, np.float32)
        noise = np.empty((len(observations), self._action_dim), np.float32)
        for row, episode in zip(noise, episodes or range(len(noise)), strict=True):
            self._generators[episode].standard_normal(out=row, dtype=np.float32)
        return self._actor(observations, noise)
