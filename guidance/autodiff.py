"""Vector-Jacobian products that also work under `torch.vmap`, and import neither sympy nor `torch._dynamo`.

Those imports take longer than a thousand planning calls. They are triggered by `torch.func.grad`, by the pullback
that `torch.func.vjp` returns, and by passing `grad_outputs` to `torch.autograd.grad`.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def compute_vjp(function: Callable[[Tensor], Tensor], x: Tensor, direction: Tensor | None = None) -> Tensor:
    """Multiply the transposed Jacobian of `function` at `x` by `direction`.

    Args:
        function: A differentiable function of one tensor.
        x: The point at which to differentiate.
        direction: Shaped like `function(x)`. By default all ones, which gives the gradient of the sum.

    Returns:
        A tensor shaped like `x` that does not require grad.
    """

    def differentiate(point: Tensor) -> tuple[Tensor, Tensor]:
        output = function(point)
        total = (output if direction is None else output * direction.detach()).sum()
        return total, torch.autograd.grad(total, point)[0]

    if torch._C._are_functorch_transforms_active():
        # vmap forbids `requires_grad_`, so `vjp` creates the differentiable input. Its pullback is never called.
        return torch.func.vjp(differentiate, x.detach(), has_aux=True)[-1]  # type: ignore[return-value]
    with torch.enable_grad():  # plain autograd is faster, and allows numpy and in-place writes in `function`
        return differentiate(x.detach().requires_grad_())[1]
