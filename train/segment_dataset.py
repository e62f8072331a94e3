"""A normalized dataset on the training device. Trajectory segments are gathered by index, never stored."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.dataset import Dataset
from ..planner.normalizer import Normalizer
from ..planner.trajectory_spec import TrajectorySpec
from ..utils.errors import DiffplanError
from .stage import IndexSplit

VALIDATION_FRACTION, MAX_VALIDATION_COUNT = 0.03, 8000
VALIDATION_BLOCK_COUNT = 8  # of consecutive transitions, because a transition's neighbors nearly duplicate it
CHUNK_SIZE = 65_536
INFERENCE_BATCH_SIZE = 2048
BEST_RETURN_QUANTILE = 0.9  # episodes above it have equal sampling weights
MAX_INDEX_COPIES = 4  # the resolution of the sampling weights


class NStepReturn(NamedTuple):
    """The terms of an n-step target, `returns + bootstrap_weights * V(next_indices)`. Each has shape (batch_size,)."""

    returns: Tensor
    next_indices: Tensor
    bootstrap_weights: Tensor


class SegmentDataset:
    """Segments, conditions and n-step returns, each addressed by the index of its first transition.

    Args:
        dataset: The transitions.
        spec: The layout of a segment.
        device: The training device.
        frozen_normalizer: Of a planner whose denoiser is frozen. Its mean and std replace the dataset's.
    """

    def __init__(
        self, dataset: Dataset, spec: TrajectorySpec, device: torch.device, frozen_normalizer: Normalizer | None = None
    ) -> None:
        self.spec, self.device, self.transition_count = spec, device, len(dataset.rewards)
        self._check_episode_lengths(dataset, is_spec_frozen=frozen_normalizer is not None)
        transitions = torch.from_numpy(np.concatenate([spec.center(dataset.observations), dataset.actions], axis=1))
        mean, std = (
            (frozen_normalizer.mean, frozen_normalizer.std) if frozen_normalizer else _compute_moments(transitions)
        )
        transitions = transitions.sub_(mean).div_(std)
        data_range = torch.stack([transitions.amin(0), transitions.amax(0)])
        self.normalizer = Normalizer(mean.clone(), std.clone(), data_range, _compute_limits(dataset)).to(device)
        self.transitions = transitions.to(device)
        self.rewards = torch.tensor(dataset.rewards, device=device)
        self.reward_scale = float(np.abs(dataset.rewards).mean(dtype=np.float64)) or 1.0
        self.return_gaps = torch.from_numpy(compute_return_gaps(dataset)).to(device)

        # The number of transitions from each one to the end of its episode, inclusive.
        episode_ends = np.repeat(dataset.episode_starts + dataset.episode_lengths, dataset.episode_lengths)
        remaining_steps = episode_ends - np.arange(self.transition_count)
        self.remaining_steps = torch.from_numpy(remaining_steps).to(device)
        # The last transition of a truncated episode has no successor in the dataset, so it only serves to bootstrap.
        is_truncated = ~np.repeat(dataset.terminated, dataset.episode_lengths)
        self.remaining_rewards = torch.from_numpy(remaining_steps - is_truncated).to(device)
        self._n_step_tables: dict[tuple[int, float], list[Tensor]] = {}

        starts_segment = remaining_steps >= self.min_episode_length
        is_validation = _select_validation_blocks(self.transition_count)
        if not (starts_segment & ~is_validation).any():
            is_validation[:] = False

        def split_indices(is_usable: NDArray[np.bool_]) -> IndexSplit:
            masks = is_usable & ~is_validation, is_usable & is_validation
            return IndexSplit(*(torch.from_numpy(np.flatnonzero(mask)).to(device) for mask in masks))

        self.segment_indices = split_indices(starts_segment)
        self.transition_indices = split_indices(np.ones(self.transition_count, bool))
        self.stride_indices = split_indices(remaining_steps > spec.stride)

    @property
    def min_episode_length(self) -> int:
        """The length of the shortest episode that contains a segment."""
        return self.spec.span

    def _check_episode_lengths(self, dataset: Dataset, is_spec_frozen: bool) -> None:
        """Raise `DiffplanError` if no episode contains a segment, naming only a setting that would resolve it."""
        spec, max_length = self.spec, int(dataset.episode_lengths.max())
        if max_length >= self.min_episode_length:
            return
        advice = "check that the transitions are in time order"
        if not is_spec_frozen and max_length > spec.stride:
            advice = f"lower --horizon to {(max_length - 1) // spec.stride + 1}, or {advice}"
        elif not is_spec_frozen and max_length > 1:
            advice = f"lower the config's stride from {spec.stride}, or {advice}"
        elif not is_spec_frozen and not (spec.uses_inverse_dynamics or spec.has_goal):
            advice = f"lower --horizon to 1, or {advice}"
        raise DiffplanError(
            f"the longest episode in {dataset.name} has {max_length} steps, but a segment needs "
            f"{self.min_episode_length}; {advice}"
        )

    def update_sampling_weights(self, advantages: Tensor, discount: float) -> None:
        """Update `return_gaps` from the first critic's labels. No-op here, where they depend on episode returns."""

    def split_all_indices(self) -> tuple[Tensor, ...]:
        """Return every index, in batches that keep a network's activations small."""
        return torch.arange(self.transition_count, device=self.device).split(INFERENCE_BATCH_SIZE)  # type: ignore[no-any-return]

    def get_conditions(self, indices: Tensor, next_indices: Tensor | None = None) -> Tensor:
        """Return the conditions, (batch_size, condition_dim), at `indices` or at `next_indices` reached from them."""
        transitions = self.transitions.index_select(0, indices if next_indices is None else next_indices)
        return self.spec.get_observations(transitions)

    def get_actions(self, indices: Tensor) -> Tensor:
        """Return the normalized actions, (batch_size, action_dim)."""
        return self.spec.get_actions(self.transitions.index_select(0, indices))

    def get_segments(self, indices: Tensor) -> Tensor:
        """Return the segments, (batch_size, horizon, channel_count), that start at `indices`."""
        return self._gather_channels(indices.unsqueeze(1) + self._get_step_offsets())

    def _get_step_offsets(self) -> Tensor:
        return torch.arange(0, self.spec.span, self.spec.stride, device=self.device)

    def _gather_channels(self, indices: Tensor) -> Tensor:
        transitions = self.transitions.index_select(0, indices.flatten())
        return transitions[:, : self.spec.channel_count].unflatten(0, indices.shape)  # type: ignore[no-any-return]

    def compute_stride_std(self) -> Tensor:
        """Return the standard deviation, (observation_dim,), of the change of the observation over one stride."""
        indices = self.stride_indices.training[:CHUNK_SIZE]
        changes = self.transitions[indices + self.spec.stride] - self.transitions[indices]
        return self.spec.get_observations(changes).std(dim=0, correction=0)

    def resample_by_return(self, beta: float) -> IndexSplit:
        """Return `segment_indices`, each repeated in proportion to exp(−beta × return gap) with stochastic rounding."""
        if not beta:
            return self.segment_indices
        generator, min_gap = torch.Generator().manual_seed(0), self.return_gaps[self.segment_indices.training].min()

        def repeat_indices(indices: Tensor, max_copies: int) -> Tensor:
            copies = max_copies * (-beta * (self.return_gaps[indices] - min_gap)).exp().clamp(max=1)
            uniform = torch.rand(len(indices), generator=generator).to(self.device)
            return indices.repeat_interleave((copies + uniform).long())

        training, validation = self.segment_indices
        return IndexSplit(repeat_indices(training, MAX_INDEX_COPIES), repeat_indices(validation, 1))

    def compute_n_step_return(self, indices: Tensor, n_step: int, discount: float) -> NStepReturn:
        """Sum up to `n_step` discounted rewards from each of `indices`, without leaving its episode."""
        step_counts = self.remaining_rewards[indices].clamp(max=n_step)
        offsets = torch.arange(n_step, device=self.device)
        rewards = self.rewards[(indices.unsqueeze(1) + offsets).clamp(max=self.transition_count - 1)]
        returns = (rewards * (offsets < step_counts.unsqueeze(1)) * discount**offsets).sum(dim=1)
        continues = step_counts < self.remaining_steps[indices]
        next_indices = torch.where(continues, indices + step_counts, indices)
        return NStepReturn(returns, next_indices, continues * discount**step_counts)

    def tabulate_n_step_returns(self, n_step: int, discount: float) -> Callable[[Tensor], NStepReturn]:
        """Return `compute_n_step_return` as a lookup in a table, which is faster for repeated indices."""
        if (n_step, discount) not in self._n_step_tables:
            batches = [self.compute_n_step_return(indices, n_step, discount) for indices in self.split_all_indices()]
            self._n_step_tables[n_step, discount] = [torch.cat(column) for column in zip(*batches, strict=True)]
        table = self._n_step_tables[n_step, discount]
        return lambda indices: NStepReturn(*(column.index_select(0, indices) for column in table))


def compute_return_gaps(dataset: Dataset) -> NDArray[np.float32]:
    """Return, for each transition, the relative gap between its episode's return and `BEST_RETURN_QUANTILE`.

    The return of a truncated episode is extrapolated to the length of the longest.
    """
    returns, lengths = dataset.episode_returns, dataset.episode_lengths
    returns = np.repeat(np.where(dataset.terminated, returns, returns * lengths.max() / lengths), lengths)
    best_return = np.quantile(returns, BEST_RETURN_QUANTILE)
    gaps = (best_return - returns) / (max(abs(best_return), returns.std()) or 1)
    return gaps.clip(min=0).astype(np.float32)


def _select_validation_blocks(transition_count: int) -> NDArray[np.bool_]:
    is_validation = np.zeros(transition_count, bool)
    block_length = int(min(VALIDATION_FRACTION * transition_count, MAX_VALIDATION_COUNT)) // VALIDATION_BLOCK_COUNT
    for block in range(VALIDATION_BLOCK_COUNT):
        start = (2 * block + 1) * transition_count // (2 * VALIDATION_BLOCK_COUNT)
        is_validation[start : start + block_length] = True
    return is_validation


def _compute_moments(transitions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and std of each column, accumulated in float64 on the CPU. A constant column gets a std of 1."""
    chunks, count = transitions.split(CHUNK_SIZE), len(transitions)
    mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0) / count
    std = (torch.stack([(chunk.double() - mean).square_().sum(0) for chunk in chunks]).sum(0) / count).sqrt()
    is_constant = std <= torch.finfo(torch.float32).eps * mean.abs() + torch.finfo(torch.float32).tiny
    return mean.float(), torch.where(is_constant, 1.0, std).float()


def _compute_limits(dataset: Dataset) -> Tensor:
    """Return `Normalizer.limits`. The action bounds are rounded inward, to stay within a float64 action space."""
    unbounded = np.full(dataset.observations.shape[1], np.inf)
    limits = np.hstack([[-unbounded, unbounded], dataset.action_bounds])
    low, high = rounded = limits.astype(np.float32)
    is_outside = np.array([low < limits[0], high > limits[1]])
    return torch.from_numpy(np.where(is_outside, np.nextafter(rounded, rounded[::-1]), rounded))
