"""Migrate checkpoints of format 1 (releases 0.1.0 and 0.2.0) and format 2 (release 0.3.0)."""

from collections.abc import Mapping
from typing import Any

from ..errors import DiffplanError
from .checkpoint_keys import migrate_tensor_name
from .provenance import migrate_data_summary, migrate_task, rename_keys
from .run import migrate_train_config

FORMAT_VERSION = 3
# The run format of the training config in each checkpoint format. Keys that 0.2.0 added override the defaults of 1.
RUN_FORMAT_VERSIONS = {1: 1, 2: 3}
# Replaces the code hash in the preset key of a user-defined rule, if the stored hash cannot be recomputed.
UNVERIFIED_CODE_HASH = "unverified"


def migrate_checkpoint[Tensor](
    tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header of a checkpoint in the current format, without the key "format"."""
    header = dict(header)
    version = header.pop("format")
    if version > FORMAT_VERSION:
        raise DiffplanError(f"a newer diffplan wrote it, in format {version}; upgrade to open it")
    if version == FORMAT_VERSION:
        return dict(tensors), header

    model_config = _migrate_model_config(header["architecture"], version)
    can_mix_actor = "actor" in model_config["components"] and not model_config["inverse_dynamics"]
    # Without clipping, long goal-conditioned plans diverge. The stored False was the default, so it marks no choice.
    overrides = {"clip": True} if model_config["goal_indices"] else {}

    def migrate_sampler_config(stored: Mapping[str, Any], follows_gradient: bool) -> dict[str, Any]:
        has_proposal = can_mix_actor and follows_gradient and stored["scale"] > 0
        return {**stored, **overrides, "proposal": stored.get("proposal", 0.0) if has_proposal else 0.0}

    presets = {}
    for key, preset in header["presets"].items():
        label, separator, _ = key.rpartition("@")  # the hash of a user-defined rule was of its bytecode
        follows_gradient = key != "cfg" and not (separator and preset["settings"]["target"])
        tuning = preset.get("tuning") and migrate_tuning(preset["tuning"])
        if tuning and tuning.get("initial_config"):
            tuning["initial_config"] = migrate_sampler_config(tuning["initial_config"], follows_gradient)
        if tuning and separator:
            tuning["context_hash"] = None
        presets[f"{label}@{UNVERIFIED_CODE_HASH}" if separator else key] = {
            "sampler_config": migrate_sampler_config(preset["settings"], follows_gradient),
            "tuning": tuning,
        }
    migrated_header = {
        "model": model_config,
        "task": migrate_task(header["task"]),
        "data": migrate_data_summary(header["data"]),
        "train_config": migrate_train_config(header["recipe"], RUN_FORMAT_VERSIONS[version]),
        "validation_losses": header["held_out_losses"],
        "sampler_config": migrate_sampler_config(header["recipe"]["planning"], follows_gradient=False),
        "presets": presets,
        "has_custom_reward": header.get("own_reward", False),
    }
    return {migrate_tensor_name(name): tensor for name, tensor in tensors.items()}, migrated_header


def migrate_tuning(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the current fields of a stored `TuningRecord`. A current record is returned unchanged."""
    count_key = {"episodes": "episode_count"}
    other_keys = {"tried": "trials", "start": "initial_config", "best_so_far": "progress", "context": "context_hash"}
    tuning = rename_keys(stored, count_key | other_keys)
    return tuning | {"trials": [rename_keys(trial, count_key) for trial in tuning["trials"]]}


def _migrate_model_config(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    if version == 1:
        stored = {
            "backbone": "padded-unet",
            "heads": ["critic", "actor_critic"] if stored["value_widths"] else [],
            **stored,
        }
    goal_indices, is_padded = stored.get("goal_entries", []), stored["backbone"] == "padded-unet"
    stride, inverse_dynamics = stored.get("stride", 1), stored.get("inverse_dynamics", False)
    networks_and_dims = {
        "denoiser": ("unet" if is_padded else stored["backbone"], stored["widths"]),
        "value": (stored.get("value_network", "mlp"), stored["heads"] and stored["value_widths"]),
        "state_value": ("mlp", stored["critic_widths"]),
        "actor": ("mlp", stored.get("actor_widths")),
        "inverse_dynamics": ("mlp", (inverse_dynamics or stride > 1) and stored["inverse_widths"]),
    }
    return {
        "observation_dim": stored["observation_size"],
        "action_dim": stored["action_size"],
        "horizon": stored["horizon"],
        "stride": stride,
        "inverse_dynamics": inverse_dynamics,
        "goal_indices": goal_indices,
        "components": {
            name: {"network": network, "hidden_dims": hidden_dims}
            for name, (network, hidden_dims) in networks_and_dims.items()
            if hidden_dims
        },
        "embedding_dim": stored["context"],
        "discount": stored["discount"],
        "value_heads": stored["heads"],
        "has_advantage_condition": stored.get("conditioned", True),
        "padded_horizon": 1 << (stored["horizon"] - 1).bit_length() if is_padded else None,
        "position_indices": goal_indices,
        "fourier_frequency_count": stored.get("octaves", 0),
        "condition_on_positions_only": bool(goal_indices),
        "translation_invariant_inverse_dynamics": bool(goal_indices),
    }
