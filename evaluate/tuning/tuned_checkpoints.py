"""Write copies of checkpoints with the presets that tuning found."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...planner.checkpoint import Checkpoint, Preset, read_checkpoint, write_checkpoint
from ...utils.errors import DiffplanError
from ...utils.files import check_writable
from ...utils.progress import logger
from ..method import Method, SamplingMethod


class TunedCheckpointWriter:
    """Writes into `directory`. The constructor checks that every copy can be written, before any episode runs."""

    def __init__(self, directory: Path, method_groups: Sequence[Sequence[Method]]) -> None:
        checkpoints = [methods[0].checkpoint for methods in method_groups]
        self._paths = _choose_paths(checkpoints, directory.expanduser())
        for method in method_groups[0]:
            if isinstance(method, SamplingMethod) and method.planner.rule.preset_key is None:
                raise DiffplanError(
                    f"save_tuned stores settings under a hash of the rule's code, but {method.label} is not hashable: "
                    "it reads a file, or its source is unavailable; omit save_tuned"
                )
        for checkpoint in checkpoints:
            path = check_writable(self._paths[checkpoint.name])
            if path.exists() and _read_copy(path, checkpoint).weights_hash != checkpoint.weights_hash:
                raise DiffplanError(f"{path} holds another planner; choose another directory for save_tuned")

    def write_presets(self, methods: Sequence[Method], tuned: Mapping[Method, Preset]) -> None:
        """Write one planner's copy. A new copy gets the preset of every rule, and an existing one only `tuned`."""
        checkpoint = methods[0].checkpoint
        path = self._paths[checkpoint.name]
        metadata = (_read_copy(path, checkpoint) if path.exists() else checkpoint).metadata
        presets = dict(metadata.presets)
        for method in methods:
            if not isinstance(method, SamplingMethod) or (path.exists() and method not in tuned):
                continue
            key = str(method.planner.rule.preset_key)
            if not method.is_baseline:
                presets[key] = tuned.get(method, method.preset)
            elif method.label == key:
                presets[key] = _drop_inherited_proposal(method, presets.get(key))
        write_checkpoint(path, checkpoint.model, metadata.replace(presets=presets))
        logger.info(f"saved {path}")


def _read_copy(path: Path, original: Checkpoint) -> Checkpoint:
    return read_checkpoint(path, original.model.config.components["denoiser"].network)


def _drop_inherited_proposal(method: SamplingMethod, stored: Preset | None) -> Preset:
    """Return the unguided preset without a `proposal` that it has only because the compared rules store one."""
    if "proposal" in method.fixed_names:
        return method.preset
    stored_config = stored.sampler_config if stored else method.checkpoint.metadata.sampler_config
    return Preset(sampler_config=method.planner.settings.replace(proposal=stored_config.proposal))


def _choose_paths(checkpoints: Sequence[Checkpoint], directory: Path) -> dict[str, Path]:
    def build_stem(checkpoint: Checkpoint, depth: int) -> str:
        parts = Path(checkpoint.name.removesuffix(".safetensors")).parts[-depth:]
        return re.sub(r"[^\w.]+", "-", "-".join(parts)).strip("-.") or "planner"

    depth = 1 if len({build_stem(checkpoint, 1) for checkpoint in checkpoints}) == len(checkpoints) else 2
    paths = {checkpoint.name: directory / f"{build_stem(checkpoint, depth)}.safetensors" for checkpoint in checkpoints}
    if len(set(paths.values())) < len(paths):
        raise DiffplanError("two tuned planners would get the same file name; save them in separate commands")
    return paths
