"""The parameters of D4RL's three locomotion tasks."""

import math
from dataclasses import dataclass

from ..utils.provenance import Task
from .registry import TaskFamily, TaskSpec, register_task

TIME_LIMIT = 1000
LOCOMOTION_FAMILY = TaskFamily("locomotion")


@dataclass(frozen=True)
class LocomotionSpec:
    """The model, reward and termination conditions of Gymnasium's v4 environment, and D4RL's reference returns."""

    title: str
    xml: str
    observation_dim: int
    action_dim: int
    frame_skip: int
    control_cost: float
    reset_noise: float
    reference_returns: tuple[float, float]  # the returns that score 0 and 100
    healthy_reward: float = 0.0
    healthy_height: tuple[float, float] = (-math.inf, math.inf)
    healthy_pitch: float = math.inf
    healthy_state: float = math.inf
    velocity_clip: float = math.inf
    reset_velocity_std: float | None = None  # None: uniform, like the positions
    total_mass: float | None = None
    floor_margin: float | None = None


LOCOMOTION_SPECS = {
    "hopper": LocomotionSpec(
        title="Hopper",
        xml="hopper.xml",
        observation_dim=11,
        action_dim=3,
        frame_skip=4,
        control_cost=1e-3,
        reset_noise=5e-3,
        reference_returns=(-20.272305, 3234.3),
        healthy_reward=1.0,
        healthy_height=(0.7, math.inf),
        healthy_pitch=0.2,
        healthy_state=100.0,
        velocity_clip=10.0,
        # MuJoCo now adds the margins of two geoms in contact; the data fits their maximum.
        floor_margin=0.0,
    ),
    "walker2d": LocomotionSpec(
        title="Walker2d",
        xml="walker2d.xml",
        observation_dim=17,
        action_dim=6,
        frame_skip=4,
        control_cost=1e-3,
        reset_noise=5e-3,
        reference_returns=(1.629008, 4592.3),
        healthy_reward=1.0,
        healthy_height=(0.8, 2.0),
        healthy_pitch=1.0,
        velocity_clip=10.0,
    ),
    "halfcheetah": LocomotionSpec(
        title="HalfCheetah",
        xml="half_cheetah.xml",
        observation_dim=17,
        action_dim=6,
        frame_skip=5,
        control_cost=0.1,
        reset_noise=0.1,
        reference_returns=(-280.178953, 12135.0),
        reset_velocity_std=0.1,
        total_mass=14.0,
    ),
}

for _name, _spec in LOCOMOTION_SPECS.items():
    register_task(
        TaskSpec(
            Task(name=_name, physics="d4rl", time_limit=TIME_LIMIT, reference_returns=_spec.reference_returns),
            LOCOMOTION_FAMILY,
            env_id=f"diffplan/{_spec.title}-v0",
            entry_point="diffplan.envs.locomotion:LocomotionEnv",
            arguments={"robot": _name},
            observation_dim=_spec.observation_dim,
            action_dim=_spec.action_dim,
            alternative_physics=("gymnasium",),
        )
    )
