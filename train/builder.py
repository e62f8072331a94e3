"""Build the model, the critics and the stages that a `TrainConfig` describes."""

from functools import cache, partial
from typing import NamedTuple

import torch

from ..data.dataset import Dataset
from ..planner.model import ComponentConfig, Model, ModelConfig
from ..planner.trajectory_spec import compute_observation_offset
from ..planner.value_networks.per_step import PerStepValue
from ..utils.errors import DiffplanError
from .action_response import ActionResponseStage
from .config import TrainConfig
from .critics import build_critic, find_critic
from .critics.critic import Critic
from .diffusion import DenoiserStage, ValueStage, compute_labels
from .hindsight import GoalConditionedDataset
from .inverse_dynamics import InverseDynamicsStage
from .moments import MomentsStage
from .per_step_value import PerStepValueStage
from .routes import RouteDataset, RouteDenoiserStage, RouteValueStage, compute_route_speed
from .segment_dataset import SegmentDataset
from .stage import Stage
from .trainer import Trainer, seed_initialization

FROZEN_COMPONENTS = ("denoiser", "inverse_dynamics", "moments", "response")  # by `--from`


class TrainingSetup(NamedTuple):
    """An untrained model, and the objects that train it."""

    model: Model
    trainer: Trainer
    segments: SegmentDataset
    critics: list[Critic]
    value_stage: ValueStage | PerStepValueStage | RouteValueStage | None


def get_component_configs(config: TrainConfig) -> dict[str, ComponentConfig]:
    """Return the networks that the checkpoint of `config` stores, by name."""
    components = {
        "denoiser": ComponentConfig(network=config.denoiser.backbone, hidden_dims=config.denoiser.hidden_dims)
    }
    if config.denoiser.conditional_moments:
        components["moments"] = ComponentConfig(hidden_dims=config.moments.hidden_dims)
    if config.has_action_response:
        components["response"] = ComponentConfig(hidden_dims=config.response.hidden_dims)
    if config.inverse_dynamics or config.stride > 1:
        components["inverse_dynamics"] = ComponentConfig(hidden_dims=config.inverse.hidden_dims)
    if not config.prior_only:
        components["value"] = ComponentConfig(network=config.value.network, hidden_dims=config.value.hidden_dims)
        for name in config.critic_names:
            components |= find_critic(name).get_component_configs(config)
    return components


def trains_actor(config: TrainConfig) -> bool:
    """Return whether the checkpoint of `config` stores an actor."""
    return "actor" in get_component_configs(config)


def build_model_config(dataset: Dataset, config: TrainConfig, base: Model | None = None) -> ModelConfig:
    """Describe the model that `config` trains on `dataset`. `base` is a model whose denoiser is frozen."""
    goal_indices = dataset.task.goal_indices
    has_goal, goals = bool(goal_indices), config.goals
    speed = None
    if goals.stitch and not has_goal:
        raise DiffplanError(f"goals.stitch = true needs a task with goals, got {dataset.task.name!r}")
    if goals.stitch:
        speed = base.spec.route_speed if base else compute_route_speed(dataset, config.stride)
    return ModelConfig.parse(
        {
            "observation_dim": dataset.observations.shape[1],
            "action_dim": dataset.actions.shape[1],
            "observation_offset": (
                base.spec.observation_offset if base else compute_observation_offset(dataset.observations)
            ),
            "observation_keys": dataset.task.observation_keys,
            "horizon": config.horizon,
            "padded_horizon": 1 << (config.horizon - 1).bit_length() if config.denoiser.pad_horizon else None,
            "parameterization": config.denoiser.parameterization,
            "stride": config.stride,
            "inverse_dynamics": config.inverse_dynamics,
            "route_speed": speed,
            "route_lookahead": speed and speed * goals.lookahead_steps,
            "components": get_component_configs(config),
            "embedding_dim": config.embedding_dim,
            "discount": config.critic.discount,
            "value_heads": () if config.prior_only else config.critics,
            "has_advantage_condition": base is None,  # a frozen denoiser was conditioned on other critics' labels
            "goal_indices": goal_indices,
            "position_indices": goal_indices,
            "fourier_frequency_count": config.fourier_frequency_count,
            "condition_on_positions_only": has_goal and goals.condition_on_positions_only,
            "translation_invariant_inverse_dynamics": has_goal and goals.translation_invariant_inverse_dynamics,
        }
    )


def build_training(
    dataset: Dataset, config: TrainConfig, device: torch.device, base: Model | None = None
) -> TrainingSetup:
    """Build everything that a run trains, on `device`. The normalization and `FROZEN_COMPONENTS` of `base` are kept."""
    if base:
        _check_base(dataset, config, base)
    model_config, frozen_normalizer = build_model_config(dataset, config, base), base.normalizer if base else None
    spec = model_config.to_spec()
    if spec.is_route:
        routes = RouteDataset(dataset, spec, device, frozen_normalizer, config)
        return _build_route_training(model_config, routes, config, base)
    segments = (
        GoalConditionedDataset(dataset, spec, device, frozen_normalizer, config.goals.arrival_fraction)
        if spec.goal_indices
        else SegmentDataset(dataset, spec, device, frozen_normalizer)
    )
    with seed_initialization(config.seed):
        model = Model(model_config, segments.normalizer).to(device)
        critics = [build_critic(name, model, segments, config) for name in config.critics if not config.prior_only]

    get_labels = cache(partial(compute_labels, critics, segments, config.critic.discount)) if critics else None
    value_stage: ValueStage | PerStepValueStage | None = None
    if get_labels and isinstance(model.components["value"], PerStepValue):
        value_stage = PerStepValueStage(model, segments, critics, config)
    elif get_labels:
        value_stage = ValueStage(model, segments, get_labels, config)
    first_stages = [stage for critic in critics for stage in critic.stages]
    planner_stages: list[Stage] = [value_stage] if value_stage else []
    if base:
        _copy_frozen_components(base, model)
    else:
        planner_stages.append(DenoiserStage(model, segments, get_labels, config))
        if config.denoiser.conditional_moments:
            first_stages.append(MomentsStage(model, segments, config))
        if spec.uses_inverse_dynamics:
            planner_stages.append(InverseDynamicsStage(model, segments, config))
        if config.has_action_response:
            planner_stages.append(ActionResponseStage(model, segments, config))
    trainer = Trainer([phase for phase in (first_stages, planner_stages) if phase], config.seed)
    return TrainingSetup(model, trainer, segments, critics, value_stage)


def _build_route_training(
    model_config: ModelConfig, routes: RouteDataset, config: TrainConfig, base: Model | None
) -> TrainingSetup:
    with seed_initialization(config.seed):
        model = Model(model_config, routes.normalizer).to(routes.device)
    value_stage = RouteValueStage(model, routes, config) if model.has_value else None
    stages: list[Stage] = [value_stage] if value_stage else []
    if base:
        _copy_frozen_components(base, model)
    else:
        stages += [RouteDenoiserStage(model, routes, config), InverseDynamicsStage(model, routes, config)]
    return TrainingSetup(model, Trainer([stages], config.seed), routes, [], value_stage)


def _copy_frozen_components(base: Model, model: Model) -> None:
    for name in model.components.keys() & FROZEN_COMPONENTS:
        model.components[name].eval().load_state_dict(base.components[name].state_dict())


def _check_base(dataset: Dataset, config: TrainConfig, base: Model) -> None:
    if config.prior_only:
        raise DiffplanError("--from and prior_only = true are mutually exclusive: nothing would be left to train")
    expected = base.spec.observation_dim, base.spec.action_dim, base.spec.goal_indices
    actual = dataset.observations.shape[1], dataset.actions.shape[1], dataset.task.goal_indices
    if actual != expected:
        raise DiffplanError(
            f"the planner of --from has (observation_dim, action_dim, goal_indices) = {expected}, but the dataset "
            f"has {actual}"
        )
