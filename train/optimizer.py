"""Muon for the hidden weight matrices, and AdamW for all other parameters.

Muon orthogonalizes each update, and here reaches a given loss in about half of AdamW's time. `torch.optim.Muon` always
computes in bfloat16, which most laptop processors only emulate, and cannot be captured in a CUDA graph.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

MUON_MOMENTUM = 0.95
ADAM_BETAS = (0.9, 0.99)
# The quintic Newton-Schulz iteration of Jordan et al. (2024).
NEWTON_SCHULZ_ITERATIONS, NEWTON_SCHULZ_COEFFICIENTS = 3, (3.4445, -4.7750, 2.0315)
MIN_MUON_DIM = 32  # thinner matrices, which are the first and last layers, use AdamW
MAX_BLOCK_ROWS = 64  # a 256 × 256 matrix in four blocks needs a fifth of the multiplications, and learns nearly as fast


class MuonAdamW(nn.Module):
    """An optimizer that is a module, so that its state is a state dict of plain tensors.

    The state is keyed by parameter order, which resume files therefore depend on.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float, muon_dtype: torch.dtype) -> None:
        super().__init__()
        self._weight_decay, self._muon_dtype = weight_decay, muon_dtype
        matrices_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        self._adam_parameters: list[Tensor] = []
        for parameter in parameters:
            uses_muon = parameter.ndim == 2 and min(parameter.shape) >= MIN_MUON_DIM
            (matrices_by_shape[parameter.shape] if uses_muon else self._adam_parameters).append(parameter)
        self._muon_groups = list(matrices_by_shape.values())
        self._momenta = self._register_zeros("momentum", [torch.stack(group) for group in self._muon_groups])
        self._first_moments = self._register_zeros("mean", self._adam_parameters)
        self._second_moments = self._register_zeros("square", self._adam_parameters)
        self._step_counts = self._register_zeros("count", [parameter.sum() for parameter in self._adam_parameters])

    def _register_zeros(self, prefix: str, templates: list[Tensor]) -> list[Tensor]:
        buffers = [torch.zeros_like(template) for template in templates]
        for index, buffer in enumerate(buffers):
            self.register_buffer(f"{prefix}_{index}", buffer)
        return buffers

    def step(self, loss: Tensor, learning_rate: Tensor) -> None:
        """Differentiate the scalar `loss` and update all parameters."""
        matrices = [matrix for group in self._muon_groups for matrix in group]
        gradients = iter(torch.autograd.grad(loss, [*matrices, *self._adam_parameters], materialize_grads=True))
        with torch.no_grad():
            for group, momentum in zip(self._muon_groups, self._momenta, strict=True):
                gradient = torch.stack([next(gradients) for _ in group])
                momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
                update = _orthogonalize_matrices(gradient.lerp_(momentum, MUON_MOMENTUM).to(self._muon_dtype))
                # This factor matches the RMS of an AdamW update, so that one learning rate serves both.
                update = update.float().mul_(learning_rate * -0.2 * max(update.shape[1:]) ** 0.5)
                torch._foreach_mul_(group, 1 - learning_rate * self._weight_decay)
                torch._foreach_add_(group, update.unbind())
            adamw(
                self._adam_parameters,
                [gradient.contiguous() for gradient in gradients],
                self._first_moments,
                self._second_moments,
                [],
                self._step_counts,
                fused=True,
                amsgrad=False,
                beta1=ADAM_BETAS[0],
                beta2=ADAM_BETAS[1],
                lr=learning_rate,
                weight_decay=self._weight_decay,
                eps=1e-8,
                maximize=False,
            )


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    matrix_count, row_count, column_count = matrices.shape
    if row_count > column_count:
        return _orthogonalize_matrices(matrices.mT.contiguous()).mT
    if row_count > MAX_BLOCK_ROWS and row_count % 2 == 0:
        blocks = matrices.reshape(2 * matrix_count, row_count // 2, column_count)
        return _orthogonalize_matrices(blocks).reshape(matrices.shape)
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
