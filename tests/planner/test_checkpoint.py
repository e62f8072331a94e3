import json
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from planner_helpers import GOAL_FIELDS, make_checkpoint, make_model_config

from diffplan import DiffplanError
from diffplan.planner.checkpoint import (
    FORMAT_VERSION,
    PRETRAINED_CHECKPOINTS,
    PRETRAINED_DIRECTORY,
    read_checkpoint,
    write_checkpoint,
)
from diffplan.planner.model import Model

PATH = Path("planner.safetensors")


def read_header(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["diffplan"])


@pytest.fixture
def checkpoint(_isolate_directories):
    checkpoint = make_checkpoint(**GOAL_FIELDS, replan_every=4)
    write_checkpoint(PATH, checkpoint.model, checkpoint.metadata)
    return checkpoint


def test_checkpoint_round_trip_stores_components_by_name(checkpoint):
    loaded = read_checkpoint(".")
    assert (loaded.model.config, loaded.metadata) == (checkpoint.model.config, checkpoint.metadata)
    assert loaded.weights_hash == checkpoint.weights_hash
    names = {name.split(".")[1] for name in safetensors.torch.load_file(PATH) if name.startswith("components.")}
    assert (
        names == read_header(PATH)["model"]["components"].keys() == {"denoiser", "value", "actor", "inverse_dynamics"}
    )


def test_initial_weights_do_not_depend_on_order_of_components(checkpoint):
    config = checkpoint.model.config
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Model(config.replace(components=dict(reversed(config.components.items()))))
    torch.testing.assert_close(model.components.state_dict(), checkpoint.model.components.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda tensors, header: header.update(format=99), "newer diffplan"),
        (lambda tensors, header: header.update(format="3"), "not a diffplan checkpoint"),
        (lambda tensors, header: tensors.pop("normalizer.mean"), "Missing key"),
        (lambda tensors, header: tensors.update(extra=torch.zeros(1)), "Unexpected key"),
        (
            lambda tensors, header: header["model"]["components"]["value"].update(hidden_dims=[9000] * 2),
            "size mismatch",
        ),
        (lambda tensors, header: header["model"]["components"]["value"].update(network="os:system"), "unknown value"),
        (lambda tensors, header: header["model"]["components"]["denoiser"].update(network="vit"), "unknown backbone"),
        (lambda tensors, header: header["model"]["components"].update(other={"hidden_dims": [1]}), "unknown component"),
    ],
)
def test_inconsistent_checkpoint_is_rejected_in_one_line(checkpoint, modify, message):
    tensors, header = safetensors.torch.load_file(PATH), read_header(PATH)
    modify(tensors, header)
    safetensors.torch.save_file(tensors, "invalid.safetensors", {"diffplan": json.dumps(header)})
    with pytest.raises(DiffplanError, match=rf"\A.*{message}.*\Z"):
        read_checkpoint("invalid.safetensors")


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda content: content[:-10], "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "does not match its checksum"),
        (lambda content: safetensors.torch.save({"weight": torch.zeros(1)}), "not a diffplan checkpoint"),
    ],
)
def test_corrupt_file_is_rejected(checkpoint, modify, message):
    PATH.write_bytes(modify(PATH.read_bytes()))
    with pytest.raises(DiffplanError, match=message):
        read_checkpoint(PATH)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hoper-medium", "did you mean 'hopper-medium'"),
        ("runs/missing", "no such checkpoint"),
        (".", "has no planner.safetensors"),
        ("maze2d-large", r"write \./maze2d-large for the path"),
    ],
)
def test_missing_or_ambiguous_name_is_rejected(name, message):
    Path("maze2d-large").touch()
    with pytest.raises(DiffplanError, match=message):
        read_checkpoint(name)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"horizon": 1, "stride": 2}, "horizon of 2 or more"),
        ({"goal_indices": (4,)}, "goal_indices must be below 4"),
        ({"position_indices": (4,)}, "position_indices must be below 4"),
        ({"observation_offset": (1,)}, "have length 4"),
        ({"value_heads": ()}, "must not contain 'value'"),
        ({"components": {}}, "must contain 'denoiser'"),
        ({"condition_on_positions_only": True}, "needs observation dimensions that are positions"),
        ({"padded_horizon": 3}, "at least horizon"),
    ],
)
def test_inconsistent_model_config_is_rejected(fields, message):
    with pytest.raises(DiffplanError, match=message):
        make_model_config(**fields)


@pytest.mark.parametrize("name", PRETRAINED_CHECKPOINTS)
def test_pretrained_checkpoint_is_small_labeled_and_tuned_equally(name):
    metadata = read_checkpoint(name).metadata
    assert (PRETRAINED_DIRECTORY / f"{name}.safetensors").stat().st_size < 3e6
    assert (metadata.data.provenance, metadata.task.physics, metadata.train_config["seed"]) == (
        "stand-in" if name.startswith("antmaze") else "regenerated",
        "gymnasium" if name.startswith("pointmaze") else "d4rl",
        0,
    )
    if metadata.task.goal_indices:  # tuning gains nothing on routes, so they keep the defaults
        assert {preset.tuning for preset in metadata.presets.values()} == {None}
        return
    tuned_rules = ["pdg", "dcg", "mpgd"]
    if metadata.train_config["horizon"] == 4:
        tuned_rules += ["diffuser", "dps", "cfg", "drgd"]
    assert {preset.sampler_config.proposal for preset in metadata.presets.values()} == {0}
    assert len({metadata.presets[rule].tuning.episode_count for rule in tuned_rules}) == 1


@pytest.mark.parametrize("name", ["unicycle", "double-integrator"])
def test_vehicle_checkpoint_has_current_format(name):
    path = PRETRAINED_DIRECTORY / f"{name}.safetensors"
    assert read_header(path)["format"] == FORMAT_VERSION
    assert list(read_checkpoint(path).model.components) == ["denoiser"]
