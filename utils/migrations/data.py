"""Migrate the attributes of dataset files. Releases up to 0.3.0 wrote format 1."""

import json
from collections.abc import Mapping
from typing import Any

from .provenance import migrate_task, rename_keys


def migrate_attributes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `diffplan_*` attributes of a file of any format, in the current format."""
    attributes = {key: stored[key] for key in stored if key.startswith("diffplan_")}
    if attributes.get("diffplan_format", 1) >= 2:
        return attributes
    if "diffplan_task" in attributes:
        attributes["diffplan_task"] = json.dumps(migrate_task(json.loads(attributes["diffplan_task"])))
    return rename_keys(attributes, {"diffplan_origin": "diffplan_provenance"})
