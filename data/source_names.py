"""Distinguish Minari ids from file paths and benchmark names, and advise on names that cannot be loaded."""

import os
import re
from pathlib import Path

from ..envs.registry import GENERATORS
from ..utils.errors import DiffplanError, make_unknown_name_error
from .catalog import CATALOG

VERSIONED_NAME = re.compile(r"(\w[-\w/]*)-v(\d+)")
BENCHMARK_FAMILIES = ("hopper-", "walker", "halfcheetah-", "maze2d-", "antmaze-", "pointmaze-")
# D4RL families that Minari republishes under `D4RL/FAMILY/`.
MINARI_FAMILIES = ("door", "hammer", "kitchen", "pen", "relocate")
# Families and variants of D4RL and OGBench that have no built-in task.
UNSUPPORTED_NAME = re.compile(
    r"(ant|antsoccer|humanoidmaze|cube|scene|puzzle|powderworld|visual|bullet)-.*"
    r"|.*-(dense|open|teleport|explore|singletask)-.*|antmaze-.*-(navigate|stitch)-.*"
)


def is_minari_id(source: str) -> bool:
    """Return whether to read `source` with Minari. Raises `DiffplanError` for an unavailable benchmark name."""
    if source in CATALOG or Path(source).is_file() or not VERSIONED_NAME.fullmatch(source):
        return False
    minari_root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    is_benchmark_name = source.startswith(BENCHMARK_FAMILIES) or UNSUPPORTED_NAME.fullmatch(source)
    if "/" in source or (minari_root / source).is_dir():
        return True
    if is_benchmark_name or source.partition("-")[0] in MINARI_FAMILIES:
        raise make_unknown_dataset_error(source)
    return True


def make_unknown_dataset_error(name: str) -> DiffplanError:
    """Return an error for a dataset `name` that is not in the catalog, with the closest way to get the data."""
    stem = match[1] if (match := VERSIONED_NAME.fullmatch(name)) else name
    available = [known for known in CATALOG if known.rpartition("-v")[0] == stem.removesuffix("-sparse")]
    if name in GENERATORS:
        policy_option = " --policy FILE" if GENERATORS[name].policy_dims else ""
        download_advice = f"pass {available[0]} to download the official file, or " if available else ""
        return DiffplanError(
            f"{name} is not a file; {download_advice}make the data with: "
            f"diffplan data regenerate {name}{policy_option} --out FILE"
        )
    if available:
        return DiffplanError(
            f"{name} cannot be downloaded; the version of that dataset that diffplan downloads is {available[0]}. "
            "A file of another version loads by its path"
        )
    if (family := name.partition("-")[0]) in MINARI_FAMILIES:
        return DiffplanError(
            f"{name} is a D4RL dataset without a built-in task; Minari republishes that family under D4RL/{family}/, "
            "and `minari list remote` shows the ids"
        )
    if UNSUPPORTED_NAME.fullmatch(name):
        return DiffplanError(
            f"{name} cannot be downloaded, because its environment is not built in; pass the path of its file, "
            "and a Gymnasium environment as --task"
        )
    return make_unknown_name_error("dataset", name, CATALOG)
