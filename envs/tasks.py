"""Resolve a task name to a `Task`, and a `Task` to a Gymnasium environment.

Only `find_task` and `confirm_task` import a module, and their names come from the user. A `Task` may come from an
untrusted file, so it selects among registered environments and listed wrappers, and never a module or a callable.
"""

import dataclasses
import importlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, get_args

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.provenance import NO_TASK, Physics, Task
from ..utils.user_code import format_exception
from ..utils.validation import check_integer
from .dict_goals import DICT_GOAL_FAMILY, is_goal_space, probe_goal_indices, probe_goal_radius
from .dict_vectors import DICT_VECTOR_FAMILY, get_observation_keys
from .goals import parse_coordinates
from .guard import NoSimulatorError, make_guarded_env
from .maze import Maze
from .registry import TASK_REGISTRY, TaskFamily
from .registry import Env as Env
from .wrappers import make_wrapper_specs

MAX_TIME_LIMIT = 10_000_000
# "package.module:name" or "package.module.name". The first group is the module.
IMPORT_PATH = re.compile(r"([A-Za-z_][\w.]*)(?::.+|\.\w+)")
GYMNASIUM_FAMILY = TaskFamily("gymnasium")


class UnnamedModuleError(DiffplanError):
    """A stored task requires a module that the user has not named."""


def find_task(name: str, physics: Physics | None = None) -> Task:
    """Return the task that the user named.

    Args:
        name: A built-in task, a Gymnasium id, or "none" for data with no simulator. `module:Id` imports the module
            first, as `gymnasium.make` does.
        physics: "d4rl" or "gymnasium". By default, the task's own.
    """
    if name == NO_TASK.name:
        return NO_TASK
    module, env_id = split_task_name(name)
    if module:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            raise DiffplanError(f"cannot import the task {name}: {format_exception(error)}") from None
    for spec in TASK_REGISTRY.values():
        if env_id == spec.env_id or env_id.lower() == spec.task.name:
            return apply_physics(spec.task, physics)
    if not is_registered(env_id):
        if module and "gym" in sys.modules:
            raise DiffplanError(f"{module} does not register {env_id} with Gymnasium; Gym's old API is not supported")
        raise make_unknown_name_error("task", name, [*TASK_REGISTRY, *gymnasium.registry, NO_TASK.name])
    return apply_physics(Task(name=name, time_limit=gymnasium.spec(env_id).max_episode_steps), physics)


def check_simulator(task: Task) -> None:
    """Raise `NoSimulatorError` unless `task` has a simulator."""
    if not task.has_simulator:
        cause = "the data has no task" if task.name == NO_TASK.name else f"{task.name} cannot step"
        raise NoSimulatorError(
            f"a score needs a simulator, as does any rollout, but {cause}; offline.json in the run directory has what "
            "can be measured without one. If there is a simulator, train with --task"
        )


def confirm_task(stored: Task, name: str | None) -> Task:
    """Return a stored task, after importing the module in the `name` that the user passed for it, if any."""
    check_simulator(stored)
    if name is None:
        return stored
    requested = find_task(name)
    if not is_same_environment(requested, stored):
        raise DiffplanError(f"the stored task is {stored.name}, not {name}")
    return stored.replace(name=requested.name)


def canonicalize_task(stored: Task) -> Task:
    """Return a stored built-in task as the registry defines it, with its options. Return any other unchanged."""
    for spec in TASK_REGISTRY.values():
        if split_task_name(stored.name)[1] in (spec.task.name, spec.env_id):
            arguments = {key: value for key, value in stored.arguments.items() if key not in spec.arguments}
            # Minari stores the Gymnasium id, with `physics` among the arguments.
            physics = stored.physics if stored.name == spec.task.name else arguments.pop("physics", None)
            task = apply_options(apply_physics(spec.task, physics), stored.time_limit, arguments)
            return task.replace(wrappers=stored.wrappers)
    return stored


def is_registered(env_id: str) -> bool:
    """Return whether `env_id` is in Gymnasium's registry."""
    return env_id in gymnasium.registry


def split_task_name(name: str) -> tuple[str, str]:
    """Return the module, which may be empty, and the environment id."""
    module, _, env_id = name.rpartition(":")
    return module, env_id


def is_same_environment(first: Task, second: Task) -> bool:
    """Return whether two tasks have the same environment id, regardless of module and options."""
    return split_task_name(first.name)[1] == split_task_name(second.name)[1]


def apply_physics(task: Task, physics: Physics | None) -> Task:
    """Return `task` with `physics`, or unchanged if that is None."""
    if physics is None:
        return task
    if physics not in get_args(Physics):
        raise make_unknown_name_error("physics", physics, get_args(Physics))
    choices = TASK_REGISTRY[task.name].physics_choices if task.name in TASK_REGISTRY else ("gymnasium",)
    if physics not in choices:
        raise DiffplanError(f"{task.name} has only {' and '.join(choices)} physics, not {physics}")
    return task.replace(physics=physics)


def apply_options(task: Task, time_limit: int | None = None, arguments: Mapping[str, Any] | None = None) -> Task:
    """Return `task` with another `time_limit`, in steps, and with more keyword `arguments` for its environment."""
    if time_limit is not None and check_integer("time_limit", time_limit, 1, MAX_TIME_LIMIT) != task.time_limit:
        # Reference returns are valid only for episodes of the task's own length.
        task = task.replace(time_limit=int(time_limit), reference_returns=None)
    try:
        json_arguments = json.loads(json.dumps(dict(arguments or {}), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise DiffplanError(f"a checkpoint stores env_arguments, so they must be plain JSON values: {error}") from None
    if get_maze(task) and json_arguments.get("goal") is not None:
        check_goal(task, json_arguments["goal"])
    return task.replace(arguments=task.arguments | json_arguments)


def parse_arguments(text: str) -> dict[str, Any]:
    """Parse an environment's keyword arguments from a JSON object on the command line."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    raise DiffplanError(f"""env_arguments must be a JSON object such as '{{"g": 9.81}}', got {text!r:.60}""")


def resolve_goals(task: Task) -> Task:
    """Return `task` with the layout of its dict observations: `observation_keys`, or the measured goal fields."""
    if task.name in TASK_REGISTRY:
        return task
    spec = make_env_spec(task.replace(goal_indices=(), observation_keys=()))
    # Gymnasium-Robotics exposes the radius only through its sparse reward.
    with make_env(spec, **({"reward_type": "sparse"} if spec.kwargs.get("reward_type") == "dense" else {})) as env:
        if not is_goal_space(env.observation_space):
            return task.replace(goal_indices=(), observation_keys=get_observation_keys(env.observation_space))
        try:
            goal_indices, goal_radius = task.goal_indices or probe_goal_indices(env), probe_goal_radius(env)
        except NoSimulatorError:
            return task
    return task.replace(goal_indices=goal_indices, goal_radius=goal_radius, observation_keys=())


def can_step(task: Task) -> bool:
    """Return whether the environment of `task` implements `reset` and `step`. Any other failure is raised."""
    if task.name in TASK_REGISTRY:
        return True
    with make_env(task.replace(goal_indices=(), observation_keys=())) as env:
        try:
            env.reset(seed=0)
            env.action_space.seed(0)
            env.step(env.action_space.sample())
        except NoSimulatorError:
            return False
        except DiffplanError as error:
            raise DiffplanError(f"{error}. If it is not a simulator, raise NotImplementedError instead") from None
    return True


def get_family(task: Task) -> TaskFamily:
    """Return the family of `task`."""
    if task.name in TASK_REGISTRY:
        return TASK_REGISTRY[task.name].family
    return DICT_GOAL_FAMILY if task.has_goal else DICT_VECTOR_FAMILY if task.observation_keys else GYMNASIUM_FAMILY


def has_continuous_data(task: Task) -> bool:
    """Return whether a dataset of `task` is one continuous trajectory instead of episodes."""
    return get_family(task).data_layout == "continuous"


def get_maze(task: Task) -> Maze | None:
    """Return the wall geometry of `task`, or None if it is not a built-in maze."""
    return TASK_REGISTRY[task.name].maze if task.name in TASK_REGISTRY else None


def check_goal(task: Task, goal: ArrayLike) -> None:
    """Raise `DiffplanError` unless `goal`, shape (goal_dim,) or (batch_size, goal_dim), is a valid goal of `task`."""
    if not task.has_goal:
        raise DiffplanError(f"the task {task.name} takes no goal")
    goals = parse_coordinates("goal", goal, len(task.goal_indices), allow_batch=True)
    if maze := get_maze(task):
        for position in goals.reshape(-1, 2):
            maze.check_position("goal", position)


def get_spaces(task: Task) -> tuple[Box, Box]:
    """Return the observation space and the action space of `task`."""
    with make_env(task) as env:
        observation_space, action_space = env.observation_space, env.action_space
    if not isinstance(observation_space, Box) or not isinstance(action_space, Box):
        raise DiffplanError(
            f"{task.name} needs Box spaces, or observations that are a Dict of one-dimensional ones, "
            f"but has observation_space={observation_space} and {action_space=!s}"
        )
    return observation_space, action_space


def make_env_spec(task: Task) -> EnvSpec:
    """Return an `EnvSpec` for `task`, which also works in a process where the environment is not registered."""
    check_simulator(task)
    arguments = {key: value for key, value in task.arguments.items() if key != "render_mode"}
    if task_spec := TASK_REGISTRY.get(task.name):
        spec = gymnasium.spec(task_spec.env_id)
        arguments |= task_spec.arguments | ({"physics": task.physics} if task_spec.alternative_physics else {})
    else:
        spec = _get_registered_spec(task.name)
    _reject_import_paths({key: value for key, value in arguments.items() if key in task.arguments}, spec)
    registered_names = {wrapper.name for wrapper in spec.additional_wrappers}
    stored_wrappers = make_wrapper_specs([pair for pair in task.wrappers if pair[0] not in registered_names])
    return dataclasses.replace(
        spec,
        kwargs=spec.kwargs | arguments,
        max_episode_steps=task.time_limit,
        additional_wrappers=spec.additional_wrappers + stored_wrappers + get_family(task).make_wrappers(task),
        disable_env_checker=True,
        order_enforce=False,
    )


def is_built_in(spec: EnvSpec) -> bool:
    """Return whether `spec` describes a built-in environment without additional wrappers."""
    return not spec.additional_wrappers and any(spec.entry_point == item.entry_point for item in TASK_REGISTRY.values())


def make_env(task: Task | EnvSpec, **arguments: Any) -> Env:
    """Make the environment of `task`, with further keyword `arguments`.

    A third-party environment is wrapped in `GuardedEnv`, so it raises only `DiffplanError`.
    """
    spec = task if isinstance(task, EnvSpec) else make_env_spec(task)
    if not is_built_in(spec):
        return make_guarded_env(spec, **arguments)
    try:
        return gymnasium.make(spec, **arguments)
    except (gymnasium.error.Error, ImportError, OSError, TypeError, ValueError, AssertionError) as error:
        raise DiffplanError(f"cannot make the task {spec.id}: {' '.join(str(error).split())}") from None


def _get_registered_spec(name: str) -> EnvSpec:
    module, env_id = split_task_name(name)
    if not is_registered(env_id) or (module and module not in sys.modules):
        raise UnnamedModuleError(
            f"{env_id} comes from a module that is imported only if you name it: "
            f"pass --task {module or 'MODULE'}:{env_id} if you trust that module, or import it in your script"
        )
    return gymnasium.spec(env_id)


def _reject_import_paths(arguments: Mapping[str, Any], spec: EnvSpec) -> None:
    """Reject a stored argument that names a module which is not imported yet. Some environments would import it."""
    for text in set(_iterate_strings(arguments)) - set(_iterate_strings(spec.kwargs)):
        module = match[1] if (match := IMPORT_PATH.fullmatch(text)) else None
        if module and module not in sys.modules:
            package = module.partition(".")[0]
            if package in sys.modules or importlib.util.find_spec(package):
                raise UnnamedModuleError(
                    f"the environment's argument {text!r} names a module that is imported only if you name it: "
                    f"pass --task {module}:{spec.id} if you trust that module, or import it in your script"
                )


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)
