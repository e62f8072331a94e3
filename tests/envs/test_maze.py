"""Behavior that all maze families share."""

import itertools

import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path

from diffplan import DiffplanError
from diffplan.envs.goals import get_goal
from diffplan.envs.registry import TASK_REGISTRY
from diffplan.envs.tasks import apply_options, check_goal, find_task, get_maze, make_env

MAZE_TASKS = [name for name, spec in TASK_REGISTRY.items() if spec.maze]


@pytest.mark.parametrize("name", ["maze2d-large", "pointmaze-giant"])
def test_shortest_path_matches_scipy(name):
    maze = get_maze(find_task(name))
    cells = np.array(maze.free_cells)
    distances = shortest_path(np.abs(cells[:, None] - cells).sum(axis=2) == 1)
    for (i, start), (j, goal) in itertools.permutations(enumerate(maze.free_cells), 2):
        assert len(maze.find_shortest_path(start, goal)) == distances[i, j]


@pytest.mark.parametrize("name", MAZE_TASKS)
def test_wall_boxes_match_simulator_geoms(name):
    env = make_env(find_task(name)).unwrapped
    is_box = env.model.geom_type == mujoco.mjtGeom.mjGEOM_BOX
    centers, half_sizes = env.model.geom_pos[is_box, :2], env.model.geom_size[is_box, :2]
    boxes = env.maze.wall_boxes
    np.testing.assert_allclose(boxes, np.hstack([centers - half_sizes, centers + half_sizes]))
    assert env.maze.extent == pytest.approx(
        (boxes[:, 0].min(), boxes[:, 2].max(), boxes[:, 1].min(), boxes[:, 3].max())
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(MAZE_TASKS), st.floats(-0.2, 1.2), st.floats(-0.2, 1.2))
def test_check_goal_agrees_with_wall_boxes(name, x_fraction, y_fraction):
    task = find_task(name)
    x_min, x_max, y_min, y_max = get_maze(task).extent
    # The offset keeps round fractions off the faces of the walls.
    goal = np.array([x_min + x_fraction * (x_max - x_min), y_min + y_fraction * (y_max - y_min)]) + 1e-3 / 3
    boxes = get_maze(task).wall_boxes
    is_in_wall = ((boxes[:, :2] < goal) & (goal < boxes[:, 2:])).all(axis=1).any()
    if is_in_wall or not (x_min < goal[0] < x_max and y_min < goal[1] < y_max):
        with pytest.raises(DiffplanError, match="is in a wall" if is_in_wall else "is outside the maze"):
            check_goal(task, goal)
    else:
        assert get_maze(task).get_cell(goal) in get_maze(task).free_cells
        check_goal(task, [goal, goal])


@pytest.mark.parametrize("name", ["maze2d-umaze", "pointmaze-giant", "antmaze-large"])
@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ((100, 1), r"goal \(100, 1\) is outside the maze"),
        ((1e308, -1e308), "outside the maze"),
        ("wall", "is in a wall; the nearest free cell"),
        ((1, 2, 3), "2 finite numbers"),
        ("1,1", "2 finite numbers"),
        ({"x": 1}, "2 finite numbers"),
    ],
)
def test_invalid_goal_is_rejected_at_every_entry_point(name, goal, message):
    task = find_task(name)
    goal = get_maze(task).get_center((0, 1)) if goal == "wall" else goal
    for pass_goal in (
        lambda: check_goal(task, goal),
        lambda: apply_options(task, arguments={"goal": goal}),
        lambda: make_env(task.replace(arguments={"goal": goal})),
        lambda: make_env(task).reset(options={"goal": goal}),
    ):
        with pytest.raises(DiffplanError, match=message):
            pass_goal()


def test_invalid_options_are_rejected():
    task = find_task("maze2d-umaze")
    for message, call in {
        "2 finite numbers": lambda: check_goal(task, (np.nan, 1)),
        "takes no goal": lambda: check_goal(find_task("hopper"), (1, 1)),
        "any_goal must be true or false": lambda: make_env(task, any_goal="false"),
        "mutually exclusive": lambda: make_env(task, any_goal=True, goal=(1, 1)),
        r"start \(2, 1\) is in a wall": lambda: make_env(task).reset(options={"start": (2, 1)}),
        "did you mean 'goal'": lambda: make_env(task).reset(options={"gaol": (1, 1)}),
        "task_id must be": lambda: make_env(find_task("pointmaze-giant")).reset(options={"task_id": 0}),
    }.items():
        with pytest.raises(DiffplanError, match=message):
            call()


@pytest.mark.parametrize("name", MAZE_TASKS)
def test_goal_argument_and_reset_options_set_the_rewarded_position(name):
    maze = get_maze(find_task(name))
    first, last = (list(maze.get_center(maze.free_cells[index])) for index in (1, -1))
    env = make_env(apply_options(find_task(name), arguments={"goal": last}))
    action = np.zeros(env.action_space.shape)
    assert env.reset(seed=0, options={"start": last, "goal": first})[1]["goal"].tolist() == first
    assert env.step(action)[1:] == (0, False, False, {"success": False})
    assert env.reset(seed=0, options={"start": last})[1]["goal"].tolist() == last
    assert env.step(action)[1:] == (1, not name.startswith("maze2d"), False, {"success": True})


@pytest.mark.parametrize("name", MAZE_TASKS)
def test_any_goal_samples_valid_goals(name):
    task, goals = find_task(name), []
    env = make_env(task, any_goal=True)
    for seed in range(50):
        env.reset(seed=seed)
        goals.append(get_goal(env))
    check_goal(task, goals)
    assert len({get_maze(task).get_cell(goal) for goal in goals}) > 5
