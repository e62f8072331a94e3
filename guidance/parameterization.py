"""How a network's output becomes a denoised sample, and the loss that trains it."""

from collections.abc import Callable

from torch import Tensor

from ..utils.errors import make_unknown_name_error


class EDM:
    """The preconditioning and loss of Karras et al. (2022), for data of unit variance and x = clean + σ · noise.

    `sigma` is always a tensor that broadcasts to `x`. Another parameterization overrides the three `get_` methods;
    the sampler and the rules see only the denoised sample.
    """

    def get_input_scale(self, sigma: Tensor) -> Tensor:
        """Return c_in, which scales a noisy sample to unit variance."""
        return (sigma**2 + 1).rsqrt()

    def get_output_scales(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """Return c_skip and c_out."""
        c_in = self.get_input_scale(sigma)
        return c_in**2, sigma * c_in

    def get_loss_weight(self, sigma: Tensor) -> Tensor:
        """Return 1 / c_out², with which a network that outputs zero has a loss of 1 at every noise level."""
        return 1 + sigma**-2

    def denoise(self, network: Callable[[Tensor], Tensor], x: Tensor, sigma: Tensor) -> Tensor:
        """Return D(x, σ) = c_skip x + c_out network(c_in x). `network` must preserve the shape of `x`."""
        c_skip, c_out = self.get_output_scales(sigma)
        output = network(self.get_input_scale(sigma) * x)
        return c_skip * x + c_out * output

    def compute_loss(self, denoised: Tensor, clean: Tensor, sigma: Tensor, weights: Tensor | float = 1.0) -> Tensor:
        """Return the scalar weighted mean squared error of `denoised`. `weights` broadcasts to `clean`."""
        return ((denoised - clean).square() * weights * self.get_loss_weight(sigma)).mean()


class FlowMatching(EDM):
    """Flow matching on straight paths (Lipman et al., 2023; Liu et al., 2023).

    The network reads x_t = (1 − t) clean + t noise, which is x / (1 + σ) at t = σ / (1 + σ), and predicts the velocity
    noise − clean. A DDIM step in σ is then an Euler step of the flow in t.
    """

    def get_input_scale(self, sigma: Tensor) -> Tensor:
        """Return 1 − t."""
        return 1 / (1 + sigma)

    def get_output_scales(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """Return c_skip and c_out, for which D = x_t − t · velocity."""
        c_in = self.get_input_scale(sigma)
        return c_in, -sigma * c_in

    def get_loss_weight(self, sigma: Tensor) -> Tensor:
        """Return 1 / t², which makes the loss the squared error of the velocity."""
        return (1 + 1 / sigma) ** 2


PARAMETERIZATIONS: dict[str, EDM] = {"edm": EDM(), "flow-matching": FlowMatching()}


def find_parameterization(name: str) -> EDM:
    """Return the parameterization that is registered as `name`, or raise `DiffplanError`."""
    if name not in PARAMETERIZATIONS:
        raise make_unknown_name_error("parameterization", name, PARAMETERIZATIONS)
    return PARAMETERIZATIONS[name]
