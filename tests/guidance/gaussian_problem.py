"""A Gaussian prior with a linear objective, for which the samplers have closed forms."""

import torch

from diffplan import Problem

SLOPE = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)
DATA_STD, CONDITIONAL_MEAN = 1.5, 0.7


def denoise_gaussian(x, sigma, mean=0.0):
    return mean + DATA_STD**2 / (DATA_STD**2 + sigma**2) * (x - mean)


GAUSSIAN = Problem(
    denoise_gaussian,
    objective=lambda x, sigma: x @ SLOPE,
    paired_denoiser=lambda x, sigma: (denoise_gaussian(x, sigma, CONDITIONAL_MEAN), denoise_gaussian(x, sigma)),
)


def make_noise(draw_count, shape=(5, 3), seed=0):
    return torch.randn(draw_count, *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
