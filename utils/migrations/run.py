"""Migrate training configs, run manifests and resume states.

They share one format version: 1 in release 0.1.0, 2 in 0.2.0, 3 in 0.3.0, and 4 since.
"""

from collections.abc import Mapping
from typing import Any

from ..validation import merge_dicts
from .checkpoint_keys import migrate_network_key
from .provenance import migrate_task, rename_keys

RUN_FORMAT_VERSION = 4
# Keys of the `critic` and `actor_critic` tables that format 4 renamed.
RENAMED_CONFIG_KEYS = {
    "restraint": "bc_weight",
    "lookahead": "n_step",
    "members": "ensemble_size",
    "twins": "use_double_q",
    "target_rate": "tau",
}
UNUSED_STAGE = {"steps": 1, "batch": 1, "learning_rate": 1.0, "weight_decay": 0.0, "widths": [1, 1]}
# The keys that each format added, with the values that reproduce earlier releases.
ADDED_CONFIG_KEYS: dict[int, dict[str, Any]] = {
    2: {"actor_critic": {"use_double_q": True, "ensemble_size": 1, "tau": 0.03}, "denoiser": {"stray_share": 0.0}},
    3: {
        "time_limit": None,
        "inverse": UNUSED_STAGE,
        "env_arguments": {},
        "stride": 1,
        "octaves": 0,
        "inverse_dynamics": False,
        "critics": ["critic", "actor_critic"],
        "guidance_shift": 0.0,
        "least_headroom": 0.0,
        "planning": {"proposal": 0.0},
        "actor_critic": {"trust_region": 0.0},
        "value": {"network": "mlp", "selectivity": 0.0, "state_noise": 0.0},
        "denoiser": {"backbone": "padded-unet", "selectivity": 0.0, "state_noise": 0.0},
    },
    4: {
        "denoiser": {
            "pad_horizon": False,
            "conditional_moments": False,
            "action_response": False,
            "parameterization": "edm",
        },
        "actor_critic": {"pessimism": 1.0, "relative": False},
        "value": {"normalize_gradient": True},
        "improvement_scale": 0.0,
        "action_low": None,
        "action_high": None,
        "first_action_weight_decay": 0.0,
        "moments": UNUSED_STAGE,
        "response": UNUSED_STAGE,
        "goals": {
            "condition_on_positions_only": True,
            "translation_invariant_inverse_dynamics": True,
            "arrival_fraction": 0.3,
        },
    },
}


def migrate_train_config(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return the current keys of a training config of format `version`. Stored values are kept."""
    config = dict(stored)
    if version >= RUN_FORMAT_VERSION:
        return config
    for table in ("critic", "actor_critic"):
        if isinstance(config.get(table), Mapping):
            config[table] = rename_keys(config[table], RENAMED_CONFIG_KEYS)
    for added_in, added_keys in ADDED_CONFIG_KEYS.items():
        if added_in > version:
            config = merge_dicts(added_keys, config)
    if isinstance(config["denoiser"], Mapping) and config["denoiser"].get("backbone") == "padded-unet":
        config = merge_dicts(config, {"denoiser": {"backbone": "unet", "pad_horizon": True}})
    return config


def migrate_manifest(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json with a current `signature`. Its `format` remains the stored one."""
    if stored["format"] >= RUN_FORMAT_VERSION:
        return dict(stored)
    manifest = rename_keys(stored, {"identity": "signature"})
    signature = rename_keys(manifest["signature"], {"recipe": "config"})
    signature["config"] = migrate_train_config(signature["config"], stored["format"])
    signature["task"] = migrate_task(signature["task"])
    return manifest | {"signature": signature}


def migrate_resume_state[Value](
    tensors: Mapping[str, Value], header: Mapping[str, Any], initial_state: Mapping[str, Value]
) -> tuple[dict[str, Value], list[dict[str, Any]]]:
    """Return the current tensor names and metrics of a resume file.

    Earlier formats also stored the whole model, whose weights the stages repeat and whose statistics are recomputed.
    Before format 3, `bc_weight` was constant and not stored, so it comes from the trainer's `initial_state`.
    """
    if header.get("format", 2) >= RUN_FORMAT_VERSION:
        return dict(tensors), header["metrics"]
    migrated_tensors = {
        migrate_network_key(name).replace("optimisers.", "optimizers.").replace(".behaviour.", ".behavior."): tensor
        for name, tensor in tensors.items()
        if not name.startswith("model.")
    }
    constants = {name: tensor for name, tensor in initial_state.items() if name.endswith(".bc_weight")}
    metrics = [rename_keys(record, {"held_out_loss": "validation_loss"}) for record in header["metrics"]]
    return constants | migrated_tensors, metrics
