"""Hopper, Walker2d and HalfCheetah under the rules of Gymnasium's v4, which are D4RL's."""

import copy
import math
from functools import cache
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces, utils
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv, expand_model_path
from numpy.typing import NDArray

from .locomotion_specs import LOCOMOTION_SPECS, LocomotionSpec
from .physics import apply_legacy_capsule_inertia, compile_model

DENSITY = 1000.0


@cache
def build_model(spec: LocomotionSpec, physics: str) -> mujoco.MjModel:
    """Return the compiled model. It is shared, so copy it before modifying it."""
    model = compile_model(Path(expand_model_path(spec.xml)).read_text())
    if physics == "d4rl":
        apply_legacy_capsule_inertia(model, DENSITY)
        if spec.floor_margin is not None:
            model.geom("floor").margin = spec.floor_margin
    if spec.total_mass is not None:
        mujoco.mj_setTotalmass(model, spec.total_mass)
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


class LocomotionEnv(MujocoEnv, utils.EzPickle):
    """The task `robot` of `LOCOMOTION_SPECS`, with "d4rl" or "gymnasium" `physics`."""

    def __init__(self, robot: str, physics: str = "d4rl", **rendering: Any) -> None:
        utils.EzPickle.__init__(self, robot, physics, **rendering)
        self.parameters, self.physics = LOCOMOTION_SPECS[robot], physics
        self.metadata = {"render_modes": ["human", "rgb_array", "depth_array"]}
        observation_space = spaces.Box(-np.inf, np.inf, (self.parameters.observation_dim,), np.float64)
        MujocoEnv.__init__(self, self.parameters.xml, self.parameters.frame_skip, observation_space, **rendering)
        self.metadata["render_fps"] = round(1 / self.dt)
        # Each attribute access on MjData builds a new array view, which is a measurable part of a step.
        self._positions, self._velocities, self._controls = self.data.qpos, self.data.qvel, self.data.ctrl
        self._step_seconds = self.dt

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = copy.copy(build_model(self.parameters, self.physics))
        model.vis.global_.offwidth = max(model.vis.global_.offwidth, self.width)
        model.vis.global_.offheight = max(model.vis.global_.offheight, self.height)
        return model, mujoco.MjData(model)

    def step(self, action: NDArray[Any]) -> tuple[NDArray[np.float64], np.float64, bool, bool, dict[str, Any]]:
        # Use Python floats: for so few numbers, the overhead of a numpy call exceeds its arithmetic.
        parameters, start_x = self.parameters, self._positions.item(0)
        self._controls[:] = action
        mujoco.mj_step(self.model, self.data, self.frame_skip)
        positions, velocities = self._positions.tolist(), self._velocities.tolist()
        speed = (positions[0] - start_x) / self._step_seconds
        reward = speed + parameters.healthy_reward - parameters.control_cost * self._controls.dot(self._controls)

        min_height, max_height = parameters.healthy_height
        is_healthy = (
            min_height < positions[1] < max_height
            and abs(positions[2]) < parameters.healthy_pitch
            and (
                parameters.healthy_state == math.inf
                or max(map(abs, positions[2:] + velocities)) < parameters.healthy_state
            )
        )
        if self.render_mode == "human":
            self.render()  # type: ignore[no-untyped-call]
        observation = self._make_observation(positions, velocities)
        return observation, reward, not is_healthy, False, {"x_position": positions[0], "x_velocity": speed}

    def reset_model(self) -> NDArray[np.float64]:
        noise, velocity_std = self.parameters.reset_noise, self.parameters.reset_velocity_std
        positions = self.init_qpos + self.np_random.uniform(-noise, noise, self.model.nq)
        if velocity_std is None:
            velocities = self.np_random.uniform(-noise, noise, self.model.nv)
        else:
            velocities = velocity_std * self.np_random.standard_normal(self.model.nv)
        self.set_state(positions, velocities)  # type: ignore[no-untyped-call]
        return self._make_observation(self._positions.tolist(), self._velocities.tolist())

    def restore(self, observation: NDArray[np.float64]) -> None:
        """Set the simulator to the state of `observation`. The unobserved x position does not affect a step."""
        position_dim = self.model.nq - 1
        self._positions[0], self._positions[1:] = 0.0, observation[:position_dim]
        self._velocities[:] = observation[position_dim:]

    def _make_observation(self, positions: list[float], velocities: list[float]) -> NDArray[np.float64]:
        if (limit := self.parameters.velocity_clip) < math.inf:
            velocities = [limit if speed > limit else -limit if speed < -limit else speed for speed in velocities]
        return np.array(positions[1:] + velocities)
