"""Render the frames of a MuJoCo task, which needs OpenGL, and plot its plans over their execution."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from ...envs.rollout import Floats
from ...envs.tasks import make_env
from ...utils.errors import DiffplanError
from ...utils.progress import show_progress
from . import plotting
from .fonts import find_font, replace_missing_glyphs
from .recording import FRAMES_PER_SECOND, RecordedEpisode

PLOTTED_STEP_COUNT = 48


def generate_frames(recordings: Sequence[RecordedEpisode], seconds: float, size: int) -> Iterator[Image.Image]:
    """Yield frames with one square panel of `size` pixels for each recording."""
    task = recordings[0].method.task
    env = make_env(task).unwrapped
    if not isinstance(env, MujocoEnv):
        raise DiffplanError(f"render supports mazes and MuJoCo tasks, and {task.name} is neither")
    trajectories = [_replay_joint_positions(recording) for recording in recordings]
    model, data = env.model, env.data
    model.vis.global_.offwidth = model.vis.global_.offheight = size
    model.vis.quality.offsamples = 0
    # Size 0 makes the floor infinite. The stock floor is drawn for only 20 meters, which a good planner exceeds.
    model.geom_size[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE, :2] = 0
    model.mat_texuniform[:], model.mat_texrepeat[:] = True, 1
    camera = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")

    frame_count = math.ceil(min(seconds, max(map(len, trajectories)) * env.dt) * FRAMES_PER_SECOND)
    with mujoco.Renderer(model, size, size) as renderer, show_progress("frames", frame_count) as advance:
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            renderer.scene.flags[effect] = False  # these take most of a software renderer's time
        for number in range(1, frame_count + 1):
            frame = Image.new("RGB", (size * len(recordings), size))
            for column, (recording, trajectory) in enumerate(zip(recordings, trajectories, strict=True)):
                step = min(round(number / FRAMES_PER_SECOND / env.dt), len(trajectory) - 1)
                data.qpos[:] = trajectory[step]
                mujoco.mj_forward(model, data)
                renderer.update_scene(data, camera)
                caption = f"{recording.label}  {recording.episode.rewards[:step].sum():.0f}"
                if recording.episode.terminated and step == len(trajectory) - 1:
                    caption += "  fell" if task.terminates_on_fall else "  terminated"
                panel = Image.fromarray(renderer.render())
                draw_caption(panel, caption, font_size=size / 15)
                frame.paste(panel, (column * size, 0))
            yield frame
            advance(1)


def draw_caption(image: Image.Image, caption: str, font_size: float) -> None:
    """Draw `caption` at the top left of `image`. Pillow has no font fallback, so each font's run is drawn in turn."""
    draw, x = ImageDraw.Draw(image), 6.0
    for entry, characters in groupby(replace_missing_glyphs(caption), key=find_font):
        if entry is not None:
            run, font = "".join(characters), ImageFont.truetype(entry.fname, font_size)
            draw.text((x, 4 + font_size), run, "white", font, anchor="ls", stroke_width=1, stroke_fill="black")
            x += font.getlength(run)


def _replay_joint_positions(recording: RecordedEpisode) -> list[Floats]:
    """Execute the episode's actions again, because observations omit the global position."""
    with make_env(recording.method.task) as env:
        simulator: Any = env.unwrapped
        env.reset(seed=recording.episode.seed)
        positions = [simulator.data.qpos.copy()]
        for action in recording.episode.actions:
            env.step(action)
            positions.append(simulator.data.qpos.copy())
    return positions


def draw_plans(recordings: Sequence[RecordedEpisode]) -> Figure:
    """Plot three observation dimensions of the plans and of the executed trajectory, with a column for each method."""
    observation_dim = recordings[0].episode.observations.shape[1]
    # In D4RL's locomotion tasks: the height, the forward velocity and the angular velocity of a foot.
    dimensions = sorted({0, observation_dim // 2, observation_dim - 1})
    start = max(0, min(len(recording.episode.rewards) for recording in recordings) // 2 - PLOTTED_STEP_COUNT)
    figure, panels = plotting.create_panels(len(dimensions) * len(recordings), len(recordings), height=2.0)
    for index, axes in enumerate(panels):
        row, column = divmod(index, len(recordings))
        dimension, recording = dimensions[row], recordings[column]
        executed = recording.episode.observations[start : start + PLOTTED_STEP_COUNT, dimension]
        axes.plot(start + np.arange(len(executed)), executed, color="black", linewidth=1)
        plan_steps = [step for step in recording.plans if start <= step < start + len(executed) - 1]
        spec, color = recording.method.checkpoint.model.spec, plotting.get_color(recording.method.label)
        for step in plan_steps[:: max(1, spec.span // recording.method.replan_every)]:
            plan = recording.plans[step][:, dimension]
            axes.plot(step + spec.stride * np.arange(len(plan)), plan, ".-", color=color, markersize=3)
        plotting.label_axes(axes, "" if row else recording.label, "step", f"observation {dimension}")
    figure.suptitle("Plans (color) and the executed trajectory (black)", fontsize=plotting.TITLE_SIZE)
    return figure
