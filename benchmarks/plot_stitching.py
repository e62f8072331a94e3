"""Draw docs/figures/stitching.png: short episodes of the giant maze's dataset, beside a plan that crosses the maze.

diffplan data regenerate pointmaze-giant-stitch --out giant.hdf5
python benchmarks/plot_stitching.py giant.hdf5 docs/figures/stitching.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import diffplan
from diffplan.data.loading import load_dataset
from diffplan.envs.tasks import get_maze

EPISODE_COUNT = 14
START, GOAL = (52.0, 0.0), (0.0, 36.0)  # OGBench's second task


def plot_stitching(dataset_path: str, figure_path: str) -> None:
    """Write the figure for the dataset at `dataset_path` and the pretrained planner to `figure_path`."""
    dataset = load_dataset(dataset_path)
    maze = get_maze(dataset.task)
    assert maze is not None
    plan = diffplan.load("pointmaze-giant-stitch", seed=0).plan(START, goal=GOAL)
    figure = Figure(figsize=(10, 4), layout="constrained")
    data_axes, plan_axes = figure.subplots(1, 2)
    for axes in (data_axes, plan_axes):
        axes.imshow(maze.walls, "Greys", vmin=0, vmax=3, extent=maze.extent, origin="lower", interpolation="nearest")
        axes.set_axis_off()
    for positions in np.split(dataset.observations, dataset.episode_starts[1:])[:EPISODE_COUNT]:
        data_axes.plot(*positions.T, "-o", linewidth=1.2, markersize=4, markevery=[0])
    data_axes.set_title(f"{EPISODE_COUNT} of the {len(dataset.episode_lengths):,} training episodes")
    plan_axes.plot(*plan.observations.T, ".-", color="tab:blue")
    plan_axes.plot(*START, "o", color="black", markersize=8)
    plan_axes.plot(*GOAL, "*", color="tab:red", markersize=16)
    plan_axes.set_title("One plan of the diffusion model")
    figure.savefig(figure_path, dpi=110)


if __name__ == "__main__":
    plot_stitching(*sys.argv[1:])
