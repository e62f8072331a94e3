"""Inverse dynamics, as in Decision Diffuser (Ajay et al. 2022): the action that leads toward a later state."""

import torch
from torch import Tensor

from ..planner.model import Model
from .config import TrainConfig
from .segment_dataset import SegmentDataset
from .stage import Stage


class InverseDynamicsStage(Stage):
    """Regress the dataset's action on its state and the state one stride later."""

    name = "inverse"

    def __init__(self, model: Model, segments: SegmentDataset, config: TrainConfig) -> None:
        super().__init__(model.components["inverse_dynamics"], segments.stride_indices, config.inverse)
        self._segments, self._predict_action = segments, model.predict_action

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        spec, transitions = self._segments.spec, self._segments.transitions
        states, next_states = (spec.get_observations(transitions[indices + offset]) for offset in (0, spec.stride))
        errors = self._predict_action(states, next_states) - self._segments.get_actions(indices)
        return errors.square().mean().reshape(1)
