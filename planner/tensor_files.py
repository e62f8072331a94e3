"""Safetensors files with a JSON header, and a checksum over the tensors and the header."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from ..utils.errors import DiffplanError
from ..utils.files import write_atomically

HEADER_KEY, CHECKSUM_KEY = "diffplan", "sha256"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any], key: str = HEADER_KEY) -> None:
    """Write `tensors` atomically, with `header` as JSON under the metadata entry `key`."""
    # Safetensors rejects tensors that share memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header_text = json.dumps(header)
    metadata = {key: header_text, CHECKSUM_KEY: _compute_checksum(copies, header_text)}
    write_atomically(path, safetensors.torch.save(copies, metadata))


def read_tensors(path: Path, key: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header under the metadata entry `key`. Verify the checksum, if the file has one."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        header_text = metadata[key]
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a dict
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _compute_checksum(tensors, header_text):
        raise DiffplanError("the file is corrupt: its content does not match its checksum")
    return tensors, json.loads(header_text)


def _compute_checksum(tensors: Mapping[str, Tensor], header_text: str) -> str:
    digest = hashlib.sha256(header_text.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()
