"""The advantage under V of a segment's first stride, which is the part of a long plan that is executed."""

from torch import Tensor

from .critic import Critic
from .state_value import compute_advantages


class FirstStrideAdvantageCritic(Critic):
    """Reads the V of `StateValueCritic`, and trains nothing."""

    required_critics = ("critic",)

    def compute_labels(self) -> Tensor:
        return compute_advantages(self, self.segments.spec.stride)
