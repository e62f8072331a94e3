"""A checkpoint: one safetensors file with the model's components by name, versioned JSON metadata and a checksum."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from .. import checkpoints
from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.files import PathLike
from ..utils.migrations.checkpoint import FORMAT_VERSION, migrate_checkpoint
from ..utils.parts import LABEL_PATTERN, Part, PartSource, get_part_name, load_part, translate_part_errors
from ..utils.progress import logger
from .metadata import Metadata, Preset, TuningRecord, TuningTrial
from .model import Model
from .model_config import ModelConfig
from .tensor_files import HEADER_KEY, read_tensors, write_tensors

__all__ = [
    "CHECKPOINT_FILENAME",
    "FORMAT_VERSION",
    "PRETRAINED_CHECKPOINTS",
    "PRETRAINED_DIRECTORY",
    "Backbones",
    "Checkpoint",
    "Metadata",
    "Preset",
    "TuningRecord",
    "TuningTrial",
    "read_checkpoint",
    "write_checkpoint",
]

type Backbones = PartSource | Sequence[PartSource]

CHECKPOINT_FILENAME = "planner.safetensors"
PRETRAINED_DIRECTORY = Path(checkpoints.__file__).parent
PRETRAINED_CHECKPOINTS = (
    "hopper-medium",
    "walker2d-medium",
    "halfcheetah-medium",
    "hopper-medium-long",
    "walker2d-medium-long",
    "halfcheetah-medium-long",
    "maze2d-umaze",
    "maze2d-medium",
    "maze2d-large",
    "pointmaze-giant-stitch",
    "antmaze-large-diverse",
)


@dataclass(frozen=True)
class Checkpoint:
    """A model on the CPU with its metadata. `name` is the name or path from which it was read."""

    name: str
    model: Model
    metadata: Metadata

    @cached_property
    def weights_hash(self) -> str:
        return hashlib.sha256(safetensors.torch.save(self.model.state_dict())).hexdigest()


class _SkipInitialization(TorchFunctionMode):
    """Random initialization on the meta device has no effect, except that it imports sympy, which takes a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return (torch.empty if func is torch.randn else func)(*args, **kwargs or {})


def write_checkpoint(path: Path, model: Model, metadata: Metadata) -> None:
    """Write `model` and `metadata` to `path` atomically."""
    header = {"format": FORMAT_VERSION, "model": model.config.model_dump(mode="json")}
    write_tensors(path, model.state_dict(), header | metadata.model_dump(mode="json"))


def read_checkpoint(planner: PathLike, backbone: Backbones = ()) -> Checkpoint:
    """Read a checkpoint of any release.

    Args:
        planner: The name of a pretrained planner, a run directory, or a checkpoint file.
        backbone: User-defined backbones, of which the one with the stored name is used. Not needed if this process
            has loaded the same source before.

    Raises:
        DiffplanError: If the file is missing, corrupt, or from a newer release, or its backbone was not passed.
    """
    path = _find_checkpoint_file(planner)
    sources = backbone if isinstance(backbone, list | tuple) else [backbone]
    backbones = [part for source in sources if isinstance(part := load_part(source, "backbone"), Part)]
    try:
        with torch.inference_mode(False):
            tensors, header = migrate_checkpoint(*read_tensors(path, HEADER_KEY))
            config = _select_backbone(ModelConfig.parse(header.pop("model")), backbones, planner)
            metadata = Metadata.parse(header)
            model = _restore_model(config, tensors)
    except KeyError:
        raise DiffplanError(f"{path} is not a diffplan checkpoint") from None
    except DiffplanError as error:
        raise DiffplanError(f"cannot open {path}: {error}") from None
    except (safetensors.SafetensorError, ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise DiffplanError(f"{path} is truncated, corrupt, or not a diffplan checkpoint ({cause})") from None
    return Checkpoint(str(planner), model.requires_grad_(False).eval(), metadata)


def _select_backbone(config: ModelConfig, backbones: Sequence[Part], planner: PathLike) -> ModelConfig:
    """Return `config` with the one of `backbones` that has the stored source, or else the stored name."""
    denoiser = config.components["denoiser"]
    if not LABEL_PATTERN.fullmatch(label := denoiser.network):
        return config
    name, code_hash = label.split("@")
    matches = [part for part in backbones if part.endswith(code_hash)][:1] or [
        part for part in backbones if get_part_name(part) == name
    ]
    if backbones and len(matches) != 1:
        sources = ", ".join(part.source for part in backbones)
        raise DiffplanError(f"backbone must have exactly one class named {name}, got {sources}")
    if not matches:
        return config
    if not matches[0].endswith(code_hash):
        logger.info(f"the backbone {matches[0].source} differs from the source that {planner} was trained with")
    return config.replace(components=config.components | {"denoiser": denoiser.replace(network=matches[0])})


def _restore_model(config: ModelConfig, tensors: dict[str, torch.Tensor]) -> Model:
    if isinstance(backbone := config.components["denoiser"].network, Part):
        with torch.random.fork_rng(devices=[]):  # it may compute tensors that its state dict omits
            model = Model(config)
        with translate_part_errors("backbone", backbone, "loading the stored weights"):
            model.load_state_dict(tensors)
        return model
    # On the meta device, a config with wrong sizes allocates nothing, and no random numbers are drawn.
    with torch.device("meta"), _SkipInitialization():
        model = Model(config)
    model.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
    return model


def _find_checkpoint_file(planner: PathLike) -> Path:
    path = Path(planner).expanduser()
    local_file = path / CHECKPOINT_FILENAME if path.is_dir() else path
    if isinstance(planner, str) and planner in PRETRAINED_CHECKPOINTS:
        if local_file.is_file():
            raise DiffplanError(f"{planner} is both a pretrained planner and a path; write ./{planner} for the path")
        return PRETRAINED_DIRECTORY / f"{planner}.safetensors"
    if local_file.is_file():
        return local_file
    if path.is_dir():
        raise DiffplanError(f"{planner} has no {CHECKPOINT_FILENAME}; if training was interrupted, repeat the command")
    if path.suffix or len(path.parts) > 1:
        raise DiffplanError(f"no such checkpoint or run directory: {planner}")
    raise make_unknown_name_error("planner", str(planner), PRETRAINED_CHECKPOINTS)
