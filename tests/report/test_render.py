import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from diffplan.evaluate.config import RolloutConfig
from diffplan.evaluate.methods import build_methods
from diffplan.evaluate.report.maze_rendering import generate_frames
from diffplan.evaluate.report.recording import RecordedEpisode
from diffplan.planner.checkpoint import read_checkpoint, write_checkpoint


def run_render(planner, out, **environment):
    """Run the command in a subprocess, because MuJoCo fixes its OpenGL backend at import."""
    arguments = ["render", planner, "--out", out, "--size", "64", "--guidance", "none", "dcg"]
    command = [sys.executable, "-m", "diffplan", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def record_episodes(planner, rules, overrides=None, **options):
    config = RolloutConfig(**options)
    methods = build_methods(read_checkpoint(planner), rules, overrides or {}, config, baselines=False)
    return [RecordedEpisode(method, seed=3) for method in methods]


@pytest.mark.parametrize("out", ["video.gif", "video.mp4"])
def test_render_writes_a_video_and_a_plot(tiny_run, out):
    import imageio.v2 as imageio

    result = run_render(tiny_run, out)
    if "needs OpenGL" in result.stderr and not os.environ.get("CI"):
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    frames = imageio.mimread(out)
    assert frames[0].shape[:2] == (64, 128)
    assert not np.array_equal(frames[0], frames[-1])
    with Image.open("video.png") as plot:
        assert plot.width > 500


def test_render_names_the_package_to_install_without_opengl(tiny_run):
    result = run_render(tiny_run, "video.gif", MUJOCO_GL="disable")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "libosmesa6" in result.stderr


def test_denoising_path_ends_in_the_first_executed_plan():
    (recording,) = record_episodes("maze2d-umaze", ["dcg"], replan_every=100)
    assert list(recording.plans) == [0, 100, 200]
    np.testing.assert_allclose(recording.denoising_path[-1], recording.plans[0][:, :4], atol=1e-3)


def test_recording_label_says_when_the_proposal_was_used(tiny_run):
    assert [entry.label for entry in record_episodes(tiny_run, ["dcg", "actor"], {"proposal": 1})] == [
        "dcg + actor",
        "actor",
    ]


@pytest.mark.filterwarnings("error:Glyph")
def test_maze_frames_draw_cjk_labels():
    recordings = record_episodes("maze2d-umaze", {"简体": "dcg", "实验": "dcg"}, replan_every="never")
    first, second = (next(generate_frames([recording], 1, 256)) for recording in recordings)
    assert first.tobytes() != second.tobytes()


@pytest.mark.parametrize(("goal", "message"), [([2, 1], "is in a wall"), ([40, 1], "is outside the maze")])
def test_render_rejects_an_unreachable_goal(cli, goal, message):
    checkpoint = read_checkpoint("maze2d-umaze")
    task = checkpoint.metadata.task.replace(arguments={"goal": goal})
    write_checkpoint(Path("maze.safetensors"), checkpoint.model, checkpoint.metadata.replace(task=task))
    assert message in cli.expect_error("render", "maze.safetensors")
    assert [path.name for path in Path().iterdir()] == ["maze.safetensors"]


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--out", "video.avi", "out must be an .mp4 or .gif file, got video.avi"),
        ("--size", 65, "size must be even, got 65"),
        ("--size", 100_000, "size must be an integer between 32 and 1,024"),
        ("--seconds", "nan", "seconds must be a finite number above 0"),
        ("--out", "existing.gif", "existing.png already exists"),
    ],
)
def test_render_rejects_invalid_options(cli, flag, value, message):
    Path("existing.png").touch()
    assert message in cli.expect_error("render", "maze2d-umaze", flag, value)
