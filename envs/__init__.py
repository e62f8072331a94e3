"""Tasks and their simulators. Importing this package registers `diffplan/Hopper-v0` and the other environments."""

from . import antmaze, locomotion_specs, maze2d, pointmaze, vehicles  # noqa: F401 - each module registers one task family
