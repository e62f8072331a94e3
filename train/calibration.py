"""Calibrate each rule's default guidance scale from the dataset alone.

The critics are accurate only within the spread of the dataset's actions. So every gradient rule gets the scale at
which the RMS change of the first action is the same multiple of the dataset's action noise. The less improvement the
critics estimate over the imitated episodes, the more of their gradient is error, and the smaller that multiple is.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..guidance.config import SamplerConfig
from ..guidance.rule import Rule
from ..guidance.rules import RULES
from ..guidance.sampler import sample
from ..planner.metadata import Preset
from ..utils.progress import logger
from .builder import TrainingSetup
from .config import TrainConfig
from .critics.critic import TemporalDifferenceStage

IMPROVEMENT_SAMPLE_COUNT, DEVIATION_SAMPLE_COUNT = 8192, 256
MIN_DEVIATION = 0.05  # a smaller one gains nothing, and would center the tuning on scales that have no effect
SCALE_RANGE, BISECTION_COUNT = (1e-3, 30.0), 9  # finds a scale to within 2%


@torch.no_grad()
def calibrate_presets(setup: TrainingSetup, config: TrainConfig, has_reward_signal: bool) -> dict[str, Preset]:
    """Return the untuned preset of every built-in rule for a trained `setup`, by label."""
    sampler_configs = {rule: rule.make_default_config(config.sampler_config) for rule in RULES.values()}
    if setup.critics and not has_reward_signal:
        # The value is noise, so it must not select among candidates or condition cfg either.
        base_config = config.sampler_config.replace(candidates=1)
        sampler_configs = {
            rule: rule.make_default_config(base_config).replace(scale=0, target=0) for rule in RULES.values()
        }
    elif setup.critics and config.target_action_deviation:
        imitated_indices = setup.segments.resample_by_return(config.denoiser.return_weighting_beta).training
        deviation = _compute_target_deviation(
            setup, config, _subsample_indices(imitated_indices, IMPROVEMENT_SAMPLE_COUNT)
        )
        indices = _subsample_indices(imitated_indices, DEVIATION_SAMPLE_COUNT)
        for rule, sampler_config in sampler_configs.items():
            if rule.follows_gradient and not deviation:
                sampler_configs[rule] = sampler_config.replace(scale=0)
            elif rule.follows_gradient and rule.is_elementwise:  # a particle rule has no effect without noise
                scale = _calibrate_scale(setup, indices, rule, sampler_config, deviation)
                sampler_configs[rule] = sampler_config.replace(scale=scale)
    return {rule.label: Preset(sampler_config=sampler_config) for rule, sampler_config in sampler_configs.items()}


def _compute_target_deviation(setup: TrainingSetup, config: TrainConfig, indices: Tensor) -> float:
    """Return `guidance_shift`, reduced where the guiding critics estimate little improvement or have not converged."""
    critics = setup.critics if config.sampler_config.blend else setup.critics[:1]
    improvement = sum(critic.estimate_improvement(indices) for critic in critics)
    deviation = config.target_action_deviation if improvement >= config.min_estimated_improvement else 0.0
    if config.improvement_scale:
        stages = [stage for critic in critics for stage in critic.stages if isinstance(stage, TemporalDifferenceStage)]
        convergence = min((stage.estimate_convergence() for stage in stages), default=1.0)
        deviation *= convergence**2 * (1 - 1 / (1 + (improvement / config.improvement_scale) ** 4))
        if deviation < MIN_DEVIATION:
            deviation = 0.0
    if math.isfinite(improvement):
        logger.info(
            f"estimated policy improvement over the best episodes: {improvement:.0%}; "
            f"the default scales move actions by {deviation:.2g} times the dataset's action noise"
        )
    return deviation


def _calibrate_scale(
    setup: TrainingSetup, indices: Tensor, rule: Rule, sampler_config: SamplerConfig, target_deviation: float
) -> float:
    """Measure the effect of the value gradient alone, with no actor mixing and no sampling noise."""
    model, segments = setup.model, setup.segments
    problem = model.build_sampling_problem(
        segments.get_conditions(indices), sampler_config.target, sampler_config.blend
    )
    zeros = segments.transitions.new_zeros(len(indices), *model.condition_mask.shape)
    noise = [zeros] * rule.count_noise_draws(sampler_config.replace(scale=1))

    def plan_first_actions(scale: float) -> Tensor:
        plans = model.to_plans(sample(problem, rule, sampler_config.replace(scale=scale), noise))
        return model.spec.get_actions(model.normalizer.clip(plans[:, 0]))

    unguided_actions = plan_first_actions(0)
    dataset_actions = model.spec.get_actions(model.normalizer.unnormalize(segments.transitions[indices]))
    max_deviation = target_deviation * (dataset_actions - unguided_actions).norm()
    return _bisect_scale(lambda scale: bool((plan_first_actions(scale) - unguided_actions).norm() <= max_deviation))


def _subsample_indices(indices: Tensor, max_count: int) -> Tensor:
    return indices[:: math.ceil(len(indices) / max_count)]


def _bisect_scale(is_acceptable: Callable[[float], bool]) -> float:
    """Return the largest acceptable scale in `SCALE_RANGE`, to three significant digits."""
    low, high = SCALE_RANGE
    for _ in range(BISECTION_COUNT):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if is_acceptable(middle) else (low, middle)
    return float(f"{low:.3g}")
