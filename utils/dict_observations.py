"""The layout of a dict observation, which datasets, environments and planners flatten identically."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt

ObservationKeys = tuple[tuple[str, PositiveInt], ...]
MAX_DEPTH = 8  # also ends a cycle of HDF5 links


def flatten_keys(parts: Mapping[str, Any], max_depth: int = MAX_DEPTH) -> dict[str, Any]:
    """Return the leaves of nested mappings under keys such as "arm/position", sorted by key."""
    leaves: dict[str, Any] = {}
    for key, part in parts.items():
        if isinstance(part, Mapping) and max_depth:
            leaves |= {f"{key}/{name}": leaf for name, leaf in flatten_keys(part, max_depth - 1).items()}
        else:
            leaves[str(key)] = part
    return {key: leaves[key] for key in sorted(leaves)}


def format_observation_keys(keys: ObservationKeys) -> str:
    """Return text such as "position (2), speed (1)"."""
    return ", ".join(f"{key} ({size})" for key, size in keys)
