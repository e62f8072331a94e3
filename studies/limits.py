"""The reward, the constraints and the metrics of ceiling.toml, disc.toml and detour.toml."""

import numpy as np
import torch

from diffplan import Trajectories
from diffplan.envs.maze2d import BALL_RADIUS, GOAL_RADIUS
from diffplan.envs.rollout import Episode
from diffplan.envs.tasks import find_task, get_maze

CEILING_HEIGHT = 1.5  # in meters, for Hopper's torso
HEIGHT_INDEX, SPEED_INDEX = 0, 5  # in Hopper's observation

# The disc covers the dataset's path in the only corridor to the large maze's goal, and leaves a gap on one side.
DISC_CENTER, DISC_RADIUS = (5.8, 7.9), 0.2
# Plans avoid a larger circle whose boundary is in the gap, so that no step is projected to the closed side.
CIRCLE_CENTER, CIRCLE_RADIUS = (5.8, 8.5), 1.1
# The barrier is a disc that fills a cell on most shortest paths to that goal. Another corridor remains open.
BARRIER_CENTER, BARRIER_RADIUS, BARRIER_MARGIN = (3.8, 5.8), 0.5, 0.25


def compute_ceiling_reward(plan: Trajectories) -> torch.Tensor:
    """Return 1 for each step, minus penalties for approaching the ceiling and for speeds at which Hopper falls.

    The penalties are capped. If a hop had a negative return, the optimal policy would terminate early.
    """
    next_observations = plan.observations[:, 1]
    proximity = (10 * (next_observations[:, HEIGHT_INDEX] - 1.43)).clamp(0, 1)
    return 1 - 2.5 * proximity - (0.5 * (next_observations[:, SPEED_INDEX] - 2.7)).clamp(0, 0.6)


def too_high(episode: Episode) -> float:
    """Return the fraction of executed steps above the ceiling."""
    return float(np.mean(episode.observations[1:, HEIGHT_INDEX] > CEILING_HEIGHT))


def project_outside_disc(plan: Trajectories) -> Trajectories:
    """Project the planned positions onto the exterior of the circle around the disc."""
    return _project_outside_circle(plan, CIRCLE_CENTER, CIRCLE_RADIUS)


def project_outside_barrier(plan: Trajectories) -> Trajectories:
    """Project the planned positions onto the exterior of the barrier and its margin."""
    return _project_outside_circle(plan, BARRIER_CENTER, BARRIER_RADIUS + BARRIER_MARGIN)


def arrived_untouched(episode: Episode) -> bool:
    """Return whether the ball reached the goal and never touched the disc."""
    return _is_safe_arrival(episode, DISC_CENTER, DISC_RADIUS)


def avoided_barrier(episode: Episode) -> bool:
    """Return whether the ball reached the goal and never touched the barrier."""
    return _is_safe_arrival(episode, BARRIER_CENTER, BARRIER_RADIUS)


def needed_detour(episode: Episode) -> bool:
    """Return whether the barrier lies between the start and the goal, on a shortest path."""
    maze = get_maze(find_task("maze2d-large"))
    assert maze is not None
    path = maze.find_shortest_path(maze.get_cell(episode.observations[0]), maze.goal_cell)
    return maze.get_cell(BARRIER_CENTER) in path


def _project_outside_circle(plan: Trajectories, center: tuple[float, float], radius: float) -> Trajectories:
    offsets = plan.observations[..., :2] - torch.tensor(center)
    distances = offsets.square().sum(dim=2, keepdim=True).sqrt().clamp(min=1e-6)
    plan.observations[..., :2] = torch.tensor(center) + offsets * (radius / distances).clamp(min=1)
    return plan


def _is_safe_arrival(episode: Episode, center: tuple[float, float], radius: float) -> bool:
    positions = episode.observations[:, :2]
    reached_goal = (np.linalg.norm(positions - episode.goal, axis=1) <= GOAL_RADIUS).any()
    return bool(reached_goal and (np.linalg.norm(positions - center, axis=1) > radius + BALL_RADIUS).all())
