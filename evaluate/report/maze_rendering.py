"""Draw a maze plan as it is denoised, and then its execution. This needs no OpenGL."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from PIL import Image

from ...envs.maze import Maze
from ...envs.rollout import Floats
from ...envs.tasks import get_maze
from ...utils.progress import show_progress
from . import plotting
from .recording import FRAMES_PER_SECOND, RecordedEpisode

DENOISING_SECONDS = 2
PLOTTED_STEP_COUNT = 4  # of the denoising steps
CAPTION_FRACTION = 0.1  # of a panel's width
DPI = 64  # a power of 2 keeps the pixel count exact


class MazeView:
    """The maze of one method. Its rows run down the page, as in the maze's layout."""

    def __init__(self, axes: Axes, recording: RecordedEpisode, font_size: float = 9) -> None:
        self._recording, self._axes, self._font_size = recording, axes, font_size
        maze = _get_recorded_maze(recording)
        self._page_axes = [1 - maze.row_axis, maze.row_axis]  # the horizontal and the vertical coordinate
        (left, right), (top, bottom) = np.reshape(maze.extent, (2, 2))[self._page_axes]
        axes.imshow(maze.walls, "Greys", vmin=0, vmax=3, extent=(left, right, bottom, top), interpolation="nearest")
        axes.set(xlim=(left, right), ylim=(bottom, top))
        axes.set_axis_off()
        goal = maze.get_center(maze.goal_cell) if recording.episode.goal is None else recording.episode.goal
        radius = recording.method.task.goal_radius or maze.cell_size / 2
        axes.add_patch(Circle(tuple(np.asarray(goal)[self._page_axes]), radius, color="#b7e4c7"))
        color, width = plotting.get_color(recording.method.label), font_size / 9
        (self._plan,) = axes.plot([], [], ".-", color=color, linewidth=0.7 * width, markersize=4 * width)
        (self._path,) = axes.plot([], [], "-o", color="black", linewidth=width, markersize=4 * width, markevery=[-1])

    def show_denoising(self, sampling_step: int) -> None:
        path = self._recording.denoising_path
        sampling_step = min(sampling_step, len(path) - 1)
        caption = f"denoising step {sampling_step} of {len(path) - 1}" if sampling_step else "noise"
        self._update_lines(path[sampling_step], 0, caption if self._recording.plans else "no plan")

    def show_execution(self, step: int, use_first_plan: bool = False) -> None:
        episode, plans = self._recording.episode, self._recording.plans
        step = min(step, len(episode.rewards))
        plan_step = 0 if use_first_plan else max((plan_step for plan_step in plans if plan_step <= step), default=0)
        plan = plans.get(plan_step, episode.observations[:0])
        self._update_lines(plan, step, f"step {step}, return {episode.rewards[:step].sum():.0f}")

    def _update_lines(self, plan: Floats, step: int, caption: str) -> None:
        self._plan.set_data(*plan[:, self._page_axes].T)
        self._path.set_data(*self._recording.episode.observations[: step + 1, self._page_axes].T)
        title = plotting.escape_text(f"{self._recording.label}: {caption}")
        self._axes.set_title(title, fontsize=self._font_size, pad=3)


def generate_frames(recordings: Sequence[RecordedEpisode], seconds: float, size: int) -> Iterator[Image.Image]:
    """Yield frames with one panel of `size` pixels for each recording: the first plan's denoising, then the episode."""
    maze = _get_recorded_maze(recordings[0])
    maze_height = size * maze.walls.shape[0] / maze.walls.shape[1]
    height = 2 * math.ceil((maze_height + CAPTION_FRACTION * size) / 2)  # video encoders need an even number
    figure = plotting.ReportFigure(figsize=(len(recordings) * size / DPI, height / DPI), dpi=DPI)
    canvas: Any = FigureCanvasAgg(figure)
    width = 1 / len(recordings)
    views = [
        MazeView(figure.add_axes(((column + 0.01) * width, 0, 0.98 * width, maze_height / height)), entry, size / 20)
        for column, entry in enumerate(recordings)
    ]
    path_length = max(len(recording.denoising_path) for recording in recordings)
    denoising_frame_count = DENOISING_SECONDS * FRAMES_PER_SECOND
    episode_length = max(len(recording.episode.rewards) for recording in recordings)
    last_step = math.ceil(min(seconds * maze.steps_per_second, episode_length))
    steps = [*np.arange(0, last_step, maze.steps_per_second / FRAMES_PER_SECOND).astype(int).tolist(), last_step]
    with show_progress("frames", denoising_frame_count + len(steps)) as advance:
        for index in range(denoising_frame_count + len(steps)):
            for view in views:
                if index < denoising_frame_count:
                    view.show_denoising(index * path_length // denoising_frame_count)
                else:
                    view.show_execution(steps[index - denoising_frame_count])
            canvas.draw()
            yield Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
            advance(1)


def draw_plans(recordings: Sequence[RecordedEpisode]) -> Figure:
    """Draw one row for each recording: its first plan at a few noise levels, and then over the whole episode."""
    row_count, column_count = _get_recorded_maze(recordings[0]).walls.shape
    step_count = min(PLOTTED_STEP_COUNT, max(len(recording.denoising_path) for recording in recordings))
    columns, height = step_count + 1, 2.3 * row_count / column_count + 0.4
    figure, panels = plotting.create_panels(columns * len(recordings), columns, width=2.3, height=height)
    for row, recording in enumerate(recordings):
        *views, last_view = (MazeView(axes, recording) for axes in panels[row * columns : (row + 1) * columns])
        for view, step in zip(views, np.linspace(0, len(recording.denoising_path) - 1, step_count), strict=True):
            view.show_denoising(round(step))
        last_view.show_execution(len(recording.episode.rewards), use_first_plan=True)
    figure.suptitle("The first plan (color) and the executed trajectory (black)", fontsize=plotting.TITLE_SIZE)
    return figure


def _get_recorded_maze(recording: RecordedEpisode) -> Maze:
    maze = get_maze(recording.method.task)
    assert maze is not None
    return maze
