"""Migrate the tensor names of releases up to 0.3.0, which checkpoints and the resume files of runs share."""

import re

# The first part of each key of the model's state dict.
MODEL_ATTRIBUTES = {
    **{name: f"normalizer.{name}" for name in ("mean", "std", "data_range", "limits")},
    **{name: f"components.{name}" for name in ("denoiser", "value", "actor")},
    "critic": "components.state_value",
    "inverse": "components.inverse_dynamics",
    "return_unit": "value_statistics.return_scale",
    "advantage_mean": "value_statistics.label_mean",
    "advantage_std": "value_statistics.label_std",
    "gradient_unit": "value_statistics.gradient_norm",
}
# The submodules of a denoiser or value network. A training stage holds that network as `network`.
NETWORK_ATTRIBUTES = {
    "unet": "backbone",
    "state": "condition_embedding",
    "noise": "noise_embedding",
    "condition": "advantage_embedding",
    "window": "segment_embedding",
}
NETWORK_ATTRIBUTE_PATTERN = re.compile(rf"\b(denoiser|value|network)\.({'|'.join(NETWORK_ATTRIBUTES)})\.")


def migrate_network_key(name: str) -> str:
    """Rename the submodules of the denoiser and the value network in any state dict key. Idempotent."""
    return NETWORK_ATTRIBUTE_PATTERN.sub(lambda match: f"{match[1]}.{NETWORK_ATTRIBUTES[match[2]]}.", name)


def migrate_tensor_name(name: str) -> str:
    """Return the current key for a key of a stored model's state dict."""
    attribute, separator, remainder = migrate_network_key(name).partition(".")
    return MODEL_ATTRIBUTES.get(attribute, attribute) + separator + remainder
