"""The datasets that download by name: D4RL's locomotion, Maze2D and AntMaze files, and OGBench's point mazes."""

import hashlib
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal

BERKELEY_HOST = "rail.eecs.berkeley.edu/datasets"
LOCOMOTION_URLS = (
    f"http://{BERKELEY_HOST}/offline_rl/gym_mujoco_v2",
    "https://huggingface.co/datasets/imone/D4RL/resolve/main",
)


@dataclass(frozen=True)
class CatalogEntry:
    """An official file.

    Attributes:
        base_urls: The directories that serve it. Without a checksum, only the publisher's, over HTTPS.
        size: In bytes. An estimate if `sha256` is None.
        sha256: The published checksum, or None if there is none.
    """

    filename: str
    task_name: str
    benchmark: Literal["D4RL", "OGBench"]
    base_urls: tuple[str, ...]
    size: int
    sha256: str | None = None


# The size in bytes and the SHA-256 that TensorFlow Datasets records.
_LOCOMOTION_FILES = {
    "hopper-expert-v2": (152427435, "01aa219a5f8eea5e639eccdc636ec2bf40e317159a95cf4bf6e985f16909941b"),
    "hopper-full-replay-v2": (187998921, "56baf95963c51c1e964049a974566c50ba80f289390565523e60c0ba83e0982e"),
    "hopper-medium-v2": (152756557, "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0"),
    "hopper-medium-expert-v2": (304537315, "9d51ad87f8c905be3880d84c6140bcdb7fbf39a19e046a237f238ba34fec9e26"),
    "hopper-medium-replay-v2": (75854457, "e121c5f7c9857a307baa9edc6a2c3b48e85fedb9ac316ecddd0f48ca7ef4e39b"),
    "hopper-random-v2": (152525345, "63103ef7059db4c0819bd054f4e83ff339030b50bcdb46bdbe50385f234b5054"),
    "walker2d-expert-v2": (230567195, "2985dc3d436a8baa10e8f43f946fe1d7c6337a4e4fbc65def70618093b18c59a"),
    "walker2d-full-replay-v2": (285115514, "f2720f9d27b2acef6ec9a7d9ad3b80b6c2078ad4467cee668a81e3b3c80bcf2a"),
    "walker2d-medium-v2": (232254996, "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda"),
    "walker2d-medium-expert-v2": (462197079, "6b8d7f868c45bbaedf460be797fb7271b46dee6ebe45fe7a64319f2005b59a04"),
    "walker2d-medium-replay-v2": (86323963, "e75de96a4f77acf7d4e0d6fdf0d7ccb177c26c44bb4388e4fd99f543ccfa18db"),
    "walker2d-random-v2": (216109364, "4e863bb6090cf4a461548bd470564b32f1ae5b32ef3085f816b2ede7f092e7fa"),
    "halfcheetah-expert-v2": (237464597, "d9fe53bb994eb1e20a99b4fa3412cd76a1bb7966a7ff55e0fcbdd6081bd2965f"),
    "halfcheetah-full-replay-v2": (291381762, "27fdf7ea86e5a2cbd24d611ae9e703c86ec2e8e52823abc69dd9af6afb3a36c0"),
    "halfcheetah-medium-v2": (237727262, "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0"),
    "halfcheetah-medium-expert-v2": (474567252, "015db75dae5bbe8e94029b71fa0bafc2073365df0c94744e71031189f3f79c06"),
    "halfcheetah-medium-replay-v2": (59448533, "48d494a4770c11f48260736dec090b78bdca8375647ed4d24bfa5b6610c7f683"),
    "halfcheetah-random-v2": (237338037, "25407aef85b5d16c0f36b4149341edb4acc6a9e88c1db529b2de19e7464874ba"),
}
# The SHA-256 of the float32 weights under metadata/policy, which identifies D4RL's policy in an excerpt of a file.
POLICY_CHECKSUMS = {
    "hopper-medium-v2": "13b93de5f27f1af55a6168a543337c309ce744f9a8978c813badf1b5add51708",
    "walker2d-medium-v2": "35605ea1d17640152f416f88b0979879ed4bf28dab6f8904aaa34159078dd779",
    "halfcheetah-medium-v2": "a87a9df5f3e359e2e2a39d7ce2e9b5300de518d7b0b15da8687da906d59f5606",
}

# Row counts times the uncompressed bytes of a row.
_MAZE2D_SIZES = {"umaze": 54_000_000, "medium": 108_000_000, "large": 216_000_000}
_ANTMAZE_SIZE = 282_000_000
_POINTMAZE_SIZE = 33_000_000
# The maze, and the flags `multistart` and `multigoal`, as the filenames spell them.
_ANTMAZE_VARIANTS = {
    "umaze": ("u-maze", False, False),
    "umaze-diverse": ("u-maze", True, True),
    "medium-play": ("big-maze", True, False),
    "medium-diverse": ("big-maze", True, True),
    "large-play": ("hardest-maze", True, False),
    "large-diverse": ("hardest-maze", True, True),
}


def _build_catalog() -> dict[str, CatalogEntry]:
    catalog = {}
    for name, (size, sha256) in _LOCOMOTION_FILES.items():
        filename = name.removesuffix("-v2").replace("-", "_") + "-v2.hdf5"
        catalog[name] = CatalogEntry(filename, name.partition("-")[0], "D4RL", LOCOMOTION_URLS, size, sha256)
    for maze, size in _MAZE2D_SIZES.items():
        task_name, urls = f"maze2d-{maze}", (f"https://{BERKELEY_HOST}/offline_rl/maze2d",)
        catalog[f"{task_name}-v1"] = CatalogEntry(f"{task_name}-sparse-v1.hdf5", task_name, "D4RL", urls, size)
    for variant, (maze, multistart, multigoal) in _ANTMAZE_VARIANTS.items():
        filename = f"Ant_maze_{maze}_noisy_multistart_{multistart}_multigoal_{multigoal}_sparse_fixed.hdf5"
        task_name, urls = f"antmaze-{variant.partition('-')[0]}", (f"https://{BERKELEY_HOST}/offline_rl/ant_maze_v2",)
        catalog[f"antmaze-{variant}-v2"] = CatalogEntry(filename, task_name, "D4RL", urls, _ANTMAZE_SIZE)
    for maze, variant in product(("medium", "large", "giant"), ("navigate", "stitch")):
        name, urls = f"pointmaze-{maze}-{variant}-v0", (f"https://{BERKELEY_HOST}/ogbench",)
        catalog[name] = CatalogEntry(f"{name}.npz", f"pointmaze-{maze}", "OGBench", urls, _POINTMAZE_SIZE)
    return catalog


CATALOG = _build_catalog()


def find_entry_by_filename(filename: str) -> CatalogEntry | None:
    """Return the entry whose name or official filename is part of `filename`, ignoring case and separators."""

    def normalize_name(name: str) -> str:
        return name.lower().replace("_", "-")

    for name, entry in CATALOG.items():
        if any(normalize_name(known) in normalize_name(filename) for known in (name, Path(entry.filename).stem)):
            return entry
    return None


def compute_file_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_published_checksum(path: Path) -> bool:
    """Return whether `path` is byte for byte one of the files that have a published checksum."""
    size = path.stat().st_size
    checksums = {entry.sha256 for entry in CATALOG.values() if entry.sha256 and entry.size == size}
    return bool(checksums) and compute_file_checksum(path) in checksums
