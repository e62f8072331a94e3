"""Fit the effect of a segment's first action on its later states."""

import torch
from torch import Tensor
from torch.nn import functional

from ..planner.action_response import ActionResponse
from ..planner.model import Model
from .config import TrainConfig
from .segment_dataset import SegmentDataset
from .stage import Stage

HUBER_THRESHOLD = 0.2  # in standard deviations; contacts make the errors heavy-tailed


class ActionResponseStage(Stage):
    """Regress the change of the state on the first action's difference from its conditional mean."""

    name = "response"
    network: ActionResponse

    def __init__(self, model: Model, segments: SegmentDataset, config: TrainConfig) -> None:
        super().__init__(model.components["response"], segments.segment_indices, config.response)
        self._segments, self._compute_moments = segments, model.compute_moments
        self._encode_condition = model.condition_encoder.forward

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        segments, states = self._segments, self._segments.get_conditions(indices)
        with torch.no_grad():
            moments = self._compute_moments(states)
        assert moments is not None
        action_changes = segments.get_actions(indices) - segments.spec.get_actions(moments.mean[:, 0])
        later_states = segments.spec.get_observations(segments.transitions[indices.unsqueeze(1) + self.network.knots])
        offsets, slopes = self.network(self._encode_condition(states))
        predictions = states.unsqueeze(1) + offsets + self.network.apply_slopes(slopes, action_changes)
        return functional.smooth_l1_loss(predictions, later_states, beta=HUBER_THRESHOLD).reshape(1)
