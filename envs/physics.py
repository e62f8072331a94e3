"""Compile MuJoCo models, and convert them to the physics that produced D4RL's data."""

from xml.etree import ElementTree

import mujoco
import numpy as np

# MuJoCo's default gives each simulator megabytes of scratch space, of which these models need a few dozen KB.
# A long study makes thousands of simulators, and the memory of its workers would grow as that space is reused.
SCRATCH_MEMORY = "512K"


def compile_model(xml: str) -> mujoco.MjModel:
    """Compile MJCF text with `SCRATCH_MEMORY`. The deprecated `settotalmass` is ignored, so the caller applies it."""
    root = ElementTree.fromstring(xml)
    for compiler in root.iter("compiler"):
        compiler.attrib.pop("settotalmass", None)  # would print a warning and write a log file
    for size in root.iter("size"):
        size.attrib.pop("nstack", None)
    ElementTree.SubElement(root, "size", memory=SCRATCH_MEMORY)
    return mujoco.MjModel.from_xml_string(ElementTree.tostring(root, encoding="unicode"))


def apply_legacy_capsule_inertia(model: mujoco.MjModel, density: float) -> None:
    """Recompute the mass and inertia of all bodies as D4RL's MuJoCo did. Call `mujoco.mj_setConst` afterwards.

    It treated a capsule of radius r and half-length h as a cylinder of length 2h + r.
    """
    for body in range(1, model.nbody):
        geoms = np.flatnonzero(model.geom_bodyid == body)
        if (model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_CAPSULE).all():
            _apply_cylinder_inertia(model, body, geoms, density)


def _apply_cylinder_inertia(model: mujoco.MjModel, body: int, geoms: np.ndarray, density: float) -> None:
    radii = model.geom_size[geoms, 0]
    lengths = 2 * model.geom_size[geoms, 1] + radii
    masses = density * np.pi * radii**2 * lengths
    center = masses @ model.geom_pos[geoms] / masses.sum()

    inertia = np.zeros((3, 3))
    for geom, mass, radius, length in zip(geoms, masses, radii, lengths, strict=True):
        axis = np.zeros(3)
        mujoco.mju_rotVecQuat(axis, np.array([0.0, 0.0, 1.0]), model.geom_quat[geom])
        transverse, axial = mass * (3 * radius**2 + length**2) / 12, mass * radius**2 / 2
        offset = model.geom_pos[geom] - center
        inertia += transverse * np.eye(3) + (axial - transverse) * np.outer(axis, axis)
        inertia += mass * (offset @ offset * np.eye(3) - np.outer(offset, offset))

    model.body_mass[body] = masses.sum()
    if len(geoms) == 1:
        # Keep the inertial frame, which the compiler may have marked as equal to the geom's.
        model.body_inertia[body] = transverse, transverse, axial
        return
    moments, axes = np.linalg.eigh(inertia)
    axes[:, 2] *= np.sign(np.linalg.det(axes))
    model.body_ipos[body] = center
    model.body_inertia[body] = moments
    mujoco.mju_mat2Quat(model.body_iquat[body], axes.ravel())


class LegacyRungeKutta:
    """The RK4 integrator of D4RL's MuJoCo, for a model without actuator dynamics.

    It advances a quaternion by the weighted mean of the stages' angular velocities. Today's `mj_step` gives another
    rotation, which in 2% of the ant's steps changes a contact, and with it a velocity by 0.01 to 0.5.
    """

    STAGE_TIMES = (0.5, 0.5, 1.0)  # of stages 2 to 4, as fractions of a step
    WEIGHTS = np.array([1, 2, 2, 1]) / 6

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._model, self._data, self._timestep = model, data, model.opt.timestep
        self._views = data.qpos, data.qvel, data.qacc, data.qacc_warmstart
        self._stage_velocities, self._stage_accelerations = np.empty((2, 4, model.nv))

    def step(self, substep_count: int) -> None:
        """Advance the simulation by `substep_count` time steps."""
        model, data, timestep = self._model, self._data, self._timestep
        positions, velocities, accelerations, warm_start = self._views
        for _ in range(substep_count):
            start_positions, start_velocities = positions.copy(), velocities.copy()
            for stage in range(4):
                mujoco.mj_forward(model, data)
                self._stage_velocities[stage] = velocities
                self._stage_accelerations[stage] = warm_start[:] = accelerations
                if stage < 3:
                    duration, velocity, acceleration = timestep * self.STAGE_TIMES[stage], velocities, accelerations
                else:
                    duration, velocity = timestep, self.WEIGHTS @ self._stage_velocities
                    acceleration = self.WEIGHTS @ self._stage_accelerations
                positions[:] = start_positions
                mujoco.mj_integratePos(model, positions, velocity, duration)
                np.add(start_velocities, duration * acceleration, out=velocities)
