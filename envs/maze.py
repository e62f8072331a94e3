"""The geometry of a grid maze, in the units of its task's observations."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..utils.errors import DiffplanError

type Cell = tuple[int, int]
type Position = Sequence[float] | NDArray[Any]

# D4RL's layouts, which Maze2D, AntMaze and OGBench share.
MEDIUM_LAYOUT = "######## #..##..# #..#...# ##...### #..#...# #.#..#.# #...#.G# ########"
LARGE_LAYOUT = (
    "############ #....#.....# #.##.#.#.#.# #......#...# #.####.###.# "
    "#..#.#.....# ##.#.#.#.### #..#...#.G.# ############"
)


@dataclass(frozen=True)
class Maze:
    """A grid of square cells. The agent's position is `observation[:2]`.

    Attributes:
        layout: The rows, separated by spaces. "#" is a wall, "G" is the fixed goal if there is one, and "." is free.
        cell_size: The side length of a cell.
        origin: Both coordinates of the center of cell (0, 0).
        row_axis: The coordinate that increases with the row index: 0 for x, 1 for y.
        agent_radius: The radius of the agent, or of its torso.
        steps_per_second: The number of environment steps in a second of simulated time.
        directions: The (row, column) offsets of a cell's neighbors. Among shortest paths, an earlier one is preferred.
    """

    layout: str
    cell_size: float
    origin: float
    row_axis: int
    agent_radius: float
    steps_per_second: float
    directions: tuple[Cell, ...] = ((-1, 0), (0, -1), (1, 0), (0, 1))

    @cached_property
    def walls(self) -> NDArray[np.bool_]:
        """True at [row, column] where there is a wall."""
        return np.array([[symbol == "#" for symbol in row] for row in self.layout.split()])

    @cached_property
    def wall_centers(self) -> NDArray[np.float64]:
        """The (x, y) of each wall, shape (wall_count, 2)."""
        centers = [self.get_center((row, column)) for row, column in np.argwhere(self.walls).tolist()]
        return np.array(centers, np.float64)

    @property
    def wall_boxes(self) -> NDArray[np.float64]:
        """The (x_min, y_min, x_max, y_max) of each wall, shape (wall_count, 4)."""
        return np.hstack([self.wall_centers - self.cell_size / 2, self.wall_centers + self.cell_size / 2])

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """The outer edges: x_min, x_max, y_min, y_max."""
        low = self.origin - self.cell_size / 2
        x_count, y_count = self.walls.shape[self.row_axis], self.walls.shape[1 - self.row_axis]
        return low, low + self.cell_size * x_count, low, low + self.cell_size * y_count

    @cached_property
    def free_cells(self) -> list[Cell]:
        """The (row, column) of each cell that is not a wall, in row-major order."""
        return [(row, column) for row, column in np.argwhere(~self.walls).tolist()]

    @property
    def goal_cell(self) -> Cell:
        """The cell that `layout` marks with "G"."""
        return divmod(self.layout.replace(" ", "").index("G"), len(self.walls[0]))

    def get_center(self, cell: Cell) -> tuple[float, float]:
        """Return the (x, y) of the center of `cell`."""
        x_index, y_index = cell[self.row_axis], cell[1 - self.row_axis]
        return self.origin + self.cell_size * x_index, self.origin + self.cell_size * y_index

    def get_cell(self, position: Position) -> Cell:
        """Return the (row, column) of the cell that contains `position`. It may be outside the grid."""
        row, column = position[self.row_axis], position[1 - self.row_axis]
        size = self.cell_size
        return math.floor((row - self.origin) / size + 0.5), math.floor((column - self.origin) / size + 0.5)

    def is_near_wall(self, x: float, y: float, distance: float) -> bool:
        """Return whether a wall is within `distance` of (x, y) on both axes, for up to half of `cell_size`."""
        (top, left), (bottom, right) = (
            self.get_cell((x - distance, y - distance)),
            self.get_cell((x + distance, y + distance)),
        )
        return not self._free_cell_set.issuperset([(top, left), (top, right), (bottom, left), (bottom, right)])

    @cached_property
    def _free_cell_set(self) -> frozenset[Cell]:
        return frozenset(self.free_cells)

    def check_position(self, name: str, position: Position) -> None:
        """Raise `DiffplanError`, naming the parameter `name`, if `position` is outside the maze or in a wall."""
        description = f"{name} ({position[0]:g}, {position[1]:g})"
        x_min, x_max, y_min, y_max = self.extent
        if not (x_min <= position[0] <= x_max and y_min <= position[1] <= y_max):
            raise DiffplanError(
                f"{description} is outside the maze, which spans x from {x_min:g} to {x_max:g} "
                f"and y from {y_min:g} to {y_max:g}"
            )
        if self.get_cell(position) not in self._free_cell_set:
            x, y = min(map(self.get_center, self.free_cells), key=lambda center: math.dist(center, position))
            raise DiffplanError(f"{description} is in a wall; the nearest free cell is centered on ({x:g}, {y:g})")

    def get_next_cell(self, start: Cell, goal: Cell) -> Cell:
        """Return the neighbor of `start` on a shortest path to `goal`, or `goal` if `start` is `goal`."""
        distances = compute_distances(self, goal)
        candidates = [(start[0] + rows, start[1] + columns) for rows, columns in self.directions]
        return min([start, *candidates], key=lambda cell: distances.get(cell, math.inf))

    def find_shortest_path(self, start: Cell, goal: Cell) -> list[Cell]:
        """Return the cells after `start`, up to and including `goal`. If `start` is `goal`, return only that cell."""
        path = [self.get_next_cell(start, goal)]
        while path[-1] != goal:
            path.append(self.get_next_cell(path[-1], goal))
        return path

    def format_walls(self, half_height: float, center_height: float, attributes: str = "") -> str:
        """Return the walls as MJCF box geoms, each with the further `attributes`."""
        size = f"{self.cell_size / 2} {self.cell_size / 2} {half_height}"
        return "".join(
            f'<geom type="box" pos="{x} {y} {center_height}" size="{size}" {attributes}/>' for x, y in self.wall_centers
        )


@cache
def compute_distances(maze: Maze, goal: Cell) -> dict[Cell, int]:
    """Return the number of moves from each free cell to `goal`, by breadth-first search."""
    distances, frontier = {goal: 0}, deque([goal])
    while frontier:
        cell = frontier.popleft()
        for rows, columns in maze.directions:
            neighbor = cell[0] + rows, cell[1] + columns
            if neighbor not in distances and not maze.walls[neighbor]:
                distances[neighbor] = distances[cell] + 1
                frontier.append(neighbor)
    return distances
