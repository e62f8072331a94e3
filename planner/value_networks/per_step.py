"""The value of a whole plan as a discounted sum of one-step advantages.

For a dynamically consistent plan, Σ γᵗ A(sₜ, aₜ) = Σ γᵗ rₜ + γᴴ V(s_H) − V(s₀). One MLP scores every step, so each
planned action gets a gradient that is as accurate as the first one's, whatever the horizon.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..model_config import ModelConfig
from ..networks import build_mlp


class PerStepValue(nn.Module):
    """Ignores the noise level and the condition, and has a gradient only with respect to the actions.

    An action's advantage already includes its effect on later states. The gradient with respect to a state would
    instead move the plan to states in which its actions look better.
    """

    def __init__(self, config: ModelConfig, hidden_dims: Sequence[int], condition_dim: int) -> None:
        super().__init__()
        self._spec = config.to_spec()
        self.step_network = build_mlp(config.transition_dim, hidden_dims, len(config.value_heads))
        discounts = [config.discount**step for step in range(config.horizon)]
        self.discount_sum = sum(discounts)
        weights = torch.tensor(discounts, device="cpu").unsqueeze(1) / self.discount_sum
        self.step_weights = nn.Buffer(weights, persistent=False)

    def forward(self, x: Tensor, sigma: Tensor, condition: Tensor) -> Tensor:
        transitions = torch.cat([self._spec.get_observations(x).detach(), self._spec.get_actions(x)], dim=2)
        return (self.step_network(transitions) * self.step_weights).sum(dim=1)  # type: ignore[no-any-return]
