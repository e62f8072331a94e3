"""Render one episode of several methods side by side, as a video and as a plot of their plans."""

import importlib.util
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from ...envs.tasks import get_maze
from ...planner.checkpoint import read_checkpoint
from ...utils.errors import DiffplanError, make_missing_extra_error
from ...utils.files import PathLike, check_new_file, replace_atomically
from ...utils.validation import check_integer
from ..config import RolloutConfig
from ..methods import Rules, build_methods
from . import maze_rendering, mujoco_rendering
from .plotting import save_figure
from .recording import FRAMES_PER_SECOND, RecordedEpisode

GIF_COLOR_COUNT = 64
MIN_SIZE, MAX_SIZE = 32, 1024  # pixels


def render(
    planner: PathLike,
    out: PathLike,
    guidance: Rules | None = None,
    *,
    seconds: float = 8.0,
    size: int = 256,
    **options: Any,
) -> tuple[Path, Path]:
    """Write a video of one episode of each rule from the same start, and a PNG plot of the plans beside it.

    Args:
        planner: A pretrained planner's name, a run directory or a checkpoint file.
        out: A new .mp4 or .gif file.
        guidance: The rules, as in `compare`. By default none, pdg and dcg, and in a maze pdg and dcg.
        seconds: The maximum simulated time to show.
        size: The width of each rule's panel in pixels, an even number.
        **options: The fields of `RolloutConfig`, sampler settings, and rule parameters.

    Returns:
        The paths of the video and of the plot.
    """
    suffix = Path(out).suffix.lower()
    if suffix not in (".mp4", ".gif"):
        raise DiffplanError(f"out must be an .mp4 or .gif file, got {out}")
    if check_integer("size", size, MIN_SIZE, MAX_SIZE) % 2:
        raise DiffplanError(f"size must be even, got {size}")
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise DiffplanError(f"seconds must be a finite number above 0, got {seconds!r}")
    if suffix == ".mp4" and importlib.util.find_spec("imageio_ffmpeg") is None:
        raise make_missing_extra_error("MP4 (unlike GIF)", "video")
    config, overrides = RolloutConfig.split_keywords(options)
    checkpoint = read_checkpoint(planner, config.backbone)
    is_maze = get_maze(checkpoint.metadata.task) is not None
    renderer, default_rules = (
        (maze_rendering, ("pdg", "dcg")) if is_maze else (mujoco_rendering, ("none", "pdg", "dcg"))
    )
    methods = build_methods(checkpoint, guidance or default_rules, overrides, config.load_functions(), baselines=False)
    video_path, plot_path = check_new_file(out), check_new_file(Path(out).with_suffix(".png"))
    recordings = [RecordedEpisode(method, config.seed) for method in methods]
    write_video = _write_gif if suffix == ".gif" else _write_mp4
    with replace_atomically(video_path) as temporary_path:
        write_video(renderer.generate_frames(recordings, seconds, size), temporary_path)
    save_figure(renderer.draw_plans(recordings), plot_path)
    return video_path, plot_path


def _write_gif(frames: Iterator[Image.Image], path: Path) -> None:
    """Use one palette for all frames, so that the file stores only the differences between them."""
    first = next(frames)
    palette = first.quantize(GIF_COLOR_COUNT, dither=Image.Dither.NONE)
    indexed = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in chain([first], frames))
    next(indexed).save(path, "GIF", save_all=True, append_images=indexed, duration=1000 / FRAMES_PER_SECOND, loop=0)


def _write_mp4(frames: Iterator[Image.Image], path: Path) -> None:
    import imageio_ffmpeg

    first = next(frames)
    writer = imageio_ffmpeg.write_frames(
        path, first.size, fps=FRAMES_PER_SECOND, macro_block_size=2, output_params=["-f", "mp4"]
    )
    writer.send(None)
    for frame in chain([first], frames):
        writer.send(frame.tobytes())
    writer.close()
