"""The interface that `load` returns, for a diffusion planner or a baseline."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from numpy.typing import ArrayLike

from ..guidance.config import SamplerConfig
from ..utils.validation import check_integer
from .backend.devices import select_device
from .checkpoint import Checkpoint
from .compiled import EvaluationCount
from .inputs import Observation
from .model_config import ModelConfig
from .policy import ModelPolicy
from .trajectory_spec import Floats, TrajectorySpec


class Agent(ABC):
    """A checkpoint and a method of choosing actions with it. What its graphs depend on is read-only."""

    def __init__(self, checkpoint: Checkpoint, seed: int | None, device: str) -> None:
        self._seed = None if seed is None else check_integer("seed", seed)
        self._checkpoint, self._device = checkpoint, select_device(device)

    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @property
    def architecture(self) -> ModelConfig:
        """The model's config, which includes `horizon` and `stride`."""
        return self._checkpoint.model.config

    @property
    def spec(self) -> TrajectorySpec:
        return self._checkpoint.model.spec

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    @abstractmethod
    def label(self) -> str:
        """The name of the rule or baseline."""

    @property
    @abstractmethod
    def settings(self) -> SamplerConfig:
        """The sampler config."""

    @abstractmethod
    def act(self, observation: Observation, *, goal: ArrayLike | None = None) -> Floats:
        """Return the action for one observation, or the actions for a batch."""

    @abstractmethod
    def make_policy(self, replan_every: int | Literal["never"] | None = None) -> ModelPolicy:
        """Return a picklable `Policy` for rollouts."""

    @abstractmethod
    def count_evaluations(self, settings: SamplerConfig | None = None) -> EvaluationCount:
        """Return the denoiser and value evaluations of one `act` for one observation."""

    @abstractmethod
    def to_onnx(self) -> bytes:
        """Return one ONNX graph with the inputs `observation`, `noise` and possibly `goal`, and the output `action`."""

    @abstractmethod
    def compute_code_hash(self) -> str | None:
        """Return a hash of the code that determines the actions, or None if it cannot be hashed."""
