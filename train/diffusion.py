"""The stages that train on noisy segments: the value model and the denoiser."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..planner.model import Model, ValueStatistics
from ..planner.networks import Denoiser
from ..utils.errors import DiffplanError
from .config import SegmentStageConfig, TrainConfig
from .critics.critic import Critic
from .segment_dataset import SegmentDataset
from .stage import Stage

ADVANTAGE_DROPOUT = 0.1
MAX_LABEL = 6.0  # in standard deviations; the advantages of terminations would otherwise dominate the loss
MIN_HEAD_WEIGHT = 0.05
MAX_NOISE_FACTOR = 4.0  # of noise augmentation
GRADIENT_NORM_SIGMA, GRADIENT_NORM_SAMPLE_COUNT, MIN_GRADIENT_NORM = 0.3, 4096, 1e-3


class Labels(NamedTuple):
    """The normalized targets of the value heads, (transition_count, head_count), and their statistics."""

    values: Tensor
    mean: Tensor
    std: Tensor


@torch.no_grad()
def compute_labels(critics: Sequence[Critic], segments: SegmentDataset, discount: float) -> Labels:
    """Label every segment with the trained `critics`, and update the sampling weights of `segments`."""
    values = torch.stack([critic.compute_labels() for critic in critics], dim=1)
    segments.update_sampling_weights(values[:, 0], discount)
    return normalize_labels(values, segments.segment_indices.training)


def normalize_labels(values: Tensor, training_indices: Tensor) -> Labels:
    """Standardize and clip each column of `values` in place, by its statistics at `training_indices`."""
    if not (is_finite := values.isfinite().all(dim=0)).all():
        raise DiffplanError(f"the labels of critics[{is_finite.tolist().index(False)}] are not all finite")
    std, mean = torch.std_mean(values[training_indices], dim=0, correction=0)
    std = torch.where(std > 0, std, 1.0)
    return Labels(values.sub_(mean).div_(std).clamp_(-MAX_LABEL, MAX_LABEL), mean, std)


def measure_gradient_norms(compute_values: Callable[[Tensor], Tensor], x: Tensor, free_mask: Tensor) -> Tensor:
    """Return each head's median gradient norm over the segments `x`, counting the elements in `free_mask`."""
    norms = []
    for head_total in compute_values(x.requires_grad_()).sum(dim=0):
        (gradient,) = torch.autograd.grad(head_total, x, retain_graph=True)
        norms.append((gradient * free_mask).flatten(1).norm(dim=1).median())
    return torch.stack(norms).clamp(min=MIN_GRADIENT_NORM)


def compute_element_weights(model: Model, config: TrainConfig) -> Tensor:
    """Return the loss weight of each element of a segment: 0 where it is conditioned, and 1 on average."""
    weights = (~model.condition_mask).float()
    first_step = int(config.inverse_dynamics)  # the step that determines the first action
    decay = config.first_action_weight_decay ** torch.arange(config.horizon - first_step, device=weights.device)
    weights[first_step:] *= 1 + (config.first_action_weight - 1) * decay.unsqueeze(1)
    return weights / weights.mean()


class _NoisySegmentStage(Stage):
    """`get_labels` is first called in `prepare`, when the critics have finished. It is None without critics."""

    def __init__(
        self,
        network: nn.Module,
        model: Model,
        segments: SegmentDataset,
        get_labels: Callable[[], Labels] | None,
        stage_config: SegmentStageConfig,
        config: TrainConfig,
    ) -> None:
        super().__init__(network, segments.segment_indices, stage_config)
        encoder = model.condition_encoder
        self._segments, self._get_labels, self._beta = segments, get_labels, stage_config.return_weighting_beta
        self._extract_condition, self._encode_condition = encoder.extract_condition, encoder.forward
        self._noise_mask = ~model.condition_mask
        self._log_sigma_range = [math.log(sigma) for sigma in config.noise_range]
        # The dimensions of the first state that the condition hides become noise, so that the networks ignore them.
        hides_dimensions = model.config.condition_on_positions_only
        self._visible_mask = encoder.position_mask.bool() | (not hides_dimensions)
        self._state_noise_std = None
        if stage_config.state_noise or hides_dimensions:
            self._state_noise_std = (stage_config.state_noise * segments.compute_stride_std()).where(
                self._visible_mask, 1
            )
        if get_labels:  # the heads are weighted as in planning, but none is left untrained
            head_weights = model.compute_head_weights(config.sampler_config.blend)
            self._head_weights = head_weights.clamp(MIN_HEAD_WEIGHT, 1 - MIN_HEAD_WEIGHT)

    def prepare(self) -> None:
        self._labels = self._get_labels() if self._get_labels else None
        self.indices = self._segments.resample_by_return(self._beta)

    def _add_noise(
        self, indices: Tensor, generator: torch.Generator, sigma: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return clean segments, noisy segments, their noise levels, and their encoded conditions."""
        clean = self._segments.get_segments(indices)
        if self._state_noise_std is not None:
            first_states = self._segments.spec.get_observations(clean[:, 0])
            state_noise = torch.empty_like(first_states).normal_(generator=generator)
            first_states.mul_(self._visible_mask).addcmul_(self._state_noise_std, state_noise)
        if sigma is None:
            sigma = clean.new_empty(len(indices), 1, 1).uniform_(*self._log_sigma_range, generator=generator).exp()
        noise = torch.empty_like(clean).normal_(generator=generator).mul_(self._noise_mask)
        return clean, clean.addcmul(sigma, noise), sigma, self._encode_condition(self._extract_condition(clean))


class ValueStage(_NoisySegmentStage):
    """Regress each critic's normalized label on the noisy segment."""

    name = "value"

    def __init__(
        self, model: Model, segments: SegmentDataset, get_labels: Callable[[], Labels], config: TrainConfig
    ) -> None:
        super().__init__(model.components["value"], model, segments, get_labels, config.value, config)

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        assert self._labels is not None
        _, noisy, sigma, condition = self._add_noise(indices, generator)
        errors: Tensor = self.network(noisy, sigma, condition) - self._labels.values[indices]
        return (errors.square() * self._head_weights).sum(dim=1).mean().reshape(1)

    def compute_statistics(self, return_scale: float) -> ValueStatistics:
        """Return the statistics of the labels, and the median gradient norm of each head of the trained network."""
        assert self._labels is not None
        indices = self.indices.training[:: max(1, len(self.indices.training) // GRADIENT_NORM_SAMPLE_COUNT)]
        sigma = torch.full((1, 1, 1), GRADIENT_NORM_SIGMA, device=indices.device)
        _, noisy, _, condition = self._add_noise(indices, torch.Generator(indices.device).manual_seed(0), sigma)
        gradient_norms = measure_gradient_norms(lambda x: self.network(x, sigma, condition), noisy, self._noise_mask)
        _, mean, std = self._labels
        return ValueStatistics(mean.new_full((1,), return_scale), mean, std, gradient_norms)


class DenoiserStage(_NoisySegmentStage):
    """Train the denoiser, conditioned on the blended label except for a fraction `ADVANTAGE_DROPOUT` of segments."""

    name = "denoiser"
    network: Denoiser

    def __init__(
        self, model: Model, segments: SegmentDataset, get_labels: Callable[[], Labels] | None, config: TrainConfig
    ) -> None:
        super().__init__(model.components["denoiser"], model, segments, get_labels, config.denoiser, config)
        self._loss_weights, self._compute_moments = compute_element_weights(model, config), model.compute_moments
        self._augmentation_fraction = config.denoiser.noise_augmentation_fraction

    def compute_losses(self, indices: Tensor, generator: torch.Generator) -> Tensor:
        clean, noisy, sigma, condition = self._add_noise(indices, generator)
        if count := round(self._augmentation_fraction * len(indices)):
            factors = clean.new_empty(count, 1, 1).uniform_(0, math.log(MAX_NOISE_FACTOR), generator=generator).exp()
            noisy[:count] = clean[:count].lerp(noisy[:count], factors)
        advantage_condition = None
        if self._labels is not None:
            is_present = clean.new_empty(len(indices), 1).bernoulli_(1 - ADVANTAGE_DROPOUT, generator=generator)
            advantages = (self._labels.values[indices] * self._head_weights).sum(dim=1, keepdim=True)
            advantage_condition = torch.cat([is_present, is_present * advantages], dim=1)
        with torch.no_grad():
            moments = self._compute_moments(self._extract_condition(clean))
        denoised = self.network(noisy, sigma, condition, advantage_condition, moments)
        if moments:  # the loss weight assumes data of unit variance
            denoised, clean, sigma = denoised / moments.std, clean / moments.std, sigma / moments.std
        return self.network.parameterization.compute_loss(denoised, clean, sigma, self._loss_weights).reshape(1)
