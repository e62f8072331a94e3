"""Stitch a dataset's transitions into routes between any two of its positions. Only training uses the graph."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree, distance

from ..planner.routes import MAX_COST
from ..utils.errors import DiffplanError

type Array = NDArray[np.float64]
type Indices = NDArray[np.int64]

# Lengths are in voxels, unless stated otherwise.
MAX_NODE_COUNT, MIN_TRANSITIONS_PER_NODE = 3000, 20
VOXEL_GROWTH, VOXEL_SAMPLE_COUNT = 1.1, 100_000
MAX_STEP_RATIO = 3.0  # to the 99th percentile of the step lengths; a longer step is a reset that the data does not mark
FULL_OCCUPANCY_FRACTION = 0.1  # of the median number of visits to a voxel
KERNEL_STD, KERNEL_NEIGHBOR_COUNT, FULL_DENSITY_QUANTILE = 1.0, 24, 0.9
CLEARANCE_STD, CLEARANCE_RADIUS, CLEARANCE_EXPONENT = 2.0, 3.0, 8
SMOOTHING_STD = 1.0
SOURCE_COUNT, TARGET_COUNT = 8, 32  # for each set of blocked regions
BLOCK_NODE_FRACTION, MAX_BLOCK_COUNT, BLOCK_COST = 0.02, 12, 100.0


class PositionGraph:
    """The voxels that the data visits, joined wherever one of its transitions goes from one to another.

    Args:
        positions: The goal dimensions of each observation in the environment's units, (transition_count, goal_dim).
        has_successor: Whether the next row belongs to the same episode, (transition_count,).

    Attributes:
        voxel_size: The side length of a voxel.
        nodes: The mean position in each voxel, (node_count, goal_dim).
    """

    def __init__(self, positions: Array, has_successor: NDArray[np.bool_]) -> None:
        step_lengths = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        is_move = has_successor[:-1] & (step_lengths > 0)
        if not is_move.any():
            raise DiffplanError("the goal dimensions never change within an episode, so the data contains no route")
        is_move &= step_lengths <= MAX_STEP_RATIO * np.quantile(step_lengths[is_move], 0.99)
        self.voxel_size = _find_voxel_size(positions)
        labels = _label_voxels(positions, self.voxel_size)
        counts = np.bincount(labels)
        self.nodes = np.stack([np.bincount(labels, column) / counts for column in positions.T], axis=1)
        is_move &= labels[:-1] != labels[1:]
        if not is_move.any():
            raise DiffplanError(
                f"no episode leaves its voxel of size {self.voxel_size:.3g} in the goal dimensions, so the data "
                "contains no route; set goals.stitch = false"
            )
        pairs = labels[:-1][is_move], labels[1:][is_move]
        moves = sparse.csr_array((np.ones(len(pairs[0])), pairs), shape=(len(counts),) * 2)
        self._edges = (moves + moves.T).tocoo()  # the controller does not see its position, so a move is reversible
        visits = self._edges.sum(axis=0)
        self._occupancy = np.minimum(1, visits / (FULL_OCCUPANCY_FRACTION * np.median(visits[visits > 0])))
        self._tree = KDTree(self.nodes)
        # Voxels at the boundary of the data count less, so that routes keep to the middle of a corridor.
        squared_distances = distance.cdist(self.nodes, self.nodes, "sqeuclidean") / self.voxel_size**2
        clearance = np.exp(-0.5 * squared_distances / CLEARANCE_STD**2) @ self._occupancy
        local_maxima = np.where(squared_distances < CLEARANCE_RADIUS**2, clearance, 0).max(axis=1)
        self._weights = (
            self._occupancy * (clearance / local_maxima.clip(min=np.finfo(float).tiny)) ** CLEARANCE_EXPONENT
        )
        self._full_density = np.quantile(self._compute_density(self.nodes), FULL_DENSITY_QUANTILE)

    def compute_costs(self, positions: Array) -> Array:
        """Return the cost of a unit length at `positions`: from 1 well inside the data, to `MAX_COST` far from it."""
        return (self._compute_density(positions) / self._full_density).clip(MAX_COST**-0.5, 1) ** -2

    def sample_positions(self, count: int, std: Array | float, generator: np.random.Generator) -> Array:
        """Return `count` positions around random nodes, with a standard deviation of `std` voxels."""
        nodes = self.nodes[generator.integers(len(self.nodes), size=count)]
        positions: Array = nodes + std * self.voxel_size * generator.standard_normal(nodes.shape)
        return positions

    def sample_routes(self, count: int, horizon: int, generator: np.random.Generator) -> tuple[Array, Array]:
        """Return `count` routes between random connected nodes, each of `horizon` equally spaced positions.

        Each is the cheapest route around some randomly blocked regions, so that the routes include detours. The second
        array has the log ratio of each route's length to that of the shortest path.
        """
        edges, node_count = self._edges, len(self.nodes)
        lengths = np.linalg.norm(self.nodes[edges.row] - self.nodes[edges.col], axis=1)
        node_costs, routes, detours = self.compute_costs(self.nodes), list[Array](), []
        min_lengths = csgraph.dijkstra(sparse.csr_array((lengths, edges.coords), edges.shape))
        block_size = max(1, round(BLOCK_NODE_FRACTION * node_count))
        while len(routes) * SOURCE_COUNT * TARGET_COUNT < count:
            costs, block_count = node_costs.copy(), int(generator.integers(MAX_BLOCK_COUNT))
            centers = self.sample_positions(block_count, 0, generator)
            costs[self._tree.query(centers, block_size)[1]] *= BLOCK_COST
            weights = lengths * (costs[edges.row] + costs[edges.col])
            sources = generator.choice(node_count, SOURCE_COUNT, p=self._occupancy / self._occupancy.sum())
            graph = sparse.csr_array((weights, edges.coords), edges.shape)
            distances, predecessors = csgraph.dijkstra(graph, indices=sources, return_predecessors=True)
            probabilities = np.isfinite(distances) * self._occupancy
            targets = np.array([generator.choice(node_count, TARGET_COUNT, p=row / row.sum()) for row in probabilities])
            routes.append(self._smooth_paths(_trace_paths(predecessors, targets), horizon, generator))
            route_lengths = np.linalg.norm(np.diff(routes[-1], axis=1), axis=2).sum(axis=1)
            shortest = min_lengths[sources[:, None], targets].ravel()
            detours.append(np.log((route_lengths + self.voxel_size) / (shortest + self.voxel_size)))
        return np.concatenate(routes)[:count], np.concatenate(detours)[:count]

    def _compute_density(self, positions: Array) -> Array:
        neighbor_ranks = range(1, min(KERNEL_NEIGHBOR_COUNT, len(self.nodes)) + 1)
        distances, indices = self._tree.query(positions, neighbor_ranks)
        weights = np.exp(-0.5 * np.square(distances / (KERNEL_STD * self.voxel_size)))
        return (weights * self._weights[indices]).sum(axis=1)  # type: ignore[no-any-return]

    def _smooth_paths(self, paths: Indices, horizon: int, generator: np.random.Generator) -> Array:
        points = ndimage.gaussian_filter1d(self.nodes[paths], SMOOTHING_STD, axis=1, mode="nearest")
        ends = self.nodes[paths[:, [0, -1]]]
        ends += self.voxel_size * generator.uniform(-0.5, 0.5, ends.shape)
        points = np.concatenate([ends[:, :1], points, ends[:, 1:]], axis=1)
        # All paths form one polyline, so that one call interpolates them.
        points = points.reshape(-1, points.shape[2])
        arcs = np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())
        path_arcs = arcs.reshape(len(paths), -1)
        queries = np.linspace(path_arcs[:, 0], path_arcs[:, -1], horizon, axis=1)
        return np.stack([np.interp(queries, arcs, column) for column in points.T], axis=2)


def _label_voxels(positions: Array, voxel_size: float) -> Indices:
    """Return the index of each position's voxel among the occupied voxels."""
    labels = np.zeros(len(positions), np.int64)
    for column in ((positions - positions.min(axis=0)) // voxel_size).astype(np.int64).T:
        labels = np.unique(labels * (column.max() + 1) + column, return_inverse=True)[1]
    return labels


def _find_voxel_size(positions: Array) -> float:
    """Return about the smallest size at which the number of occupied voxels is within its limits."""
    sample = positions[:: max(1, len(positions) // VOXEL_SAMPLE_COUNT)]
    max_count = np.clip(len(positions) // MIN_TRANSITIONS_PER_NODE, 2 ** positions.shape[1], MAX_NODE_COUNT)
    size = extent = float(np.ptp(sample, axis=0).max())
    while size > extent / MAX_NODE_COUNT and _label_voxels(sample, size / VOXEL_GROWTH).max() < max_count:
        size /= VOXEL_GROWTH
    return size


def _trace_paths(predecessors: Indices, targets: Indices) -> Indices:
    """Return the nodes from each of `targets` to the source of its row, padded with that source."""
    steps = [targets]
    while (previous := np.take_along_axis(predecessors, steps[-1], axis=1)).max() >= 0:
        steps.append(np.where(previous < 0, steps[-1], previous))
    return np.stack(steps, axis=2).reshape(targets.size, -1)
