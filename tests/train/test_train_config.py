"""Validation of arguments and config files, their precedence, and the data-dependent defaults."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from conftest import make_columns
from train_helpers import make_maze_columns, read_metrics, read_weights_hash, train_tiny, write_command_inputs

import diffplan
from diffplan import DiffplanError
from diffplan.planner.checkpoint import read_checkpoint
from diffplan.train import train
from diffplan.train.defaults import TRAIN_PRESETS
from diffplan.train.overrides import validate_overrides
from diffplan.train.training import load_dataset_and_config

RENAMED_KEYS = [
    ("critic", "lookahead", 5, "n_step"),
    ("actor_critic", "lookahead", 5, "n_step"),
    ("actor_critic", "restraint", 0.3, "bc_weight"),
    ("actor_critic", "members", 2, "ensemble_size"),
    ("actor_critic", "twins", False, "use_double_q"),
    ("actor_critic", "target_rate", 0.01, "tau"),
]


def resolve_defaults(columns, task, **keywords):
    return load_dataset_and_config(columns, None, {"task": task, "trust_rows": True} | keywords)[1]


def read_final_steps(run):
    return {record["stage"]: record["step"] for record in read_metrics(run)}


def test_flags_override_config_saved_on_windows(cli):
    command = write_command_inputs(seed=3, horizon=2)
    Path("tiny.toml").write_text(Path("tiny.toml").read_text(), encoding="utf-8-sig", newline="\r\n")
    cli(*command, "--out", "run", "--seed", 4)
    config = read_checkpoint("run").metadata.train_config
    assert (config["seed"], config["horizon"]) == (4, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"horizn = 4", "did you mean 'horizon'"),
        (b"[critic]\ndiscont = 0.9", "did you mean 'discount'"),
        (b"[critic]\nbatch_size = 8", "did you mean 'batch'"),
        (b"discount = 0.9", "did you mean 'critic.discount'"),
        (b"[critic]\ndiscount = 1.5", "critic.discount = 1.5"),
        (b"[critic]\nlookahead = 5", "critic.lookahead is now n_step"),
        (b"critic = 3\nsteps = 1", "critic = 3"),
        (b"[value]\nnetwork = 'mpl'", "did you mean 'mlp'"),
        (b"critics = ['progress']", "'progress' requires 'critic'"),
        (b"recipe = 'difuser'", "did you mean 'diffuser'"),
        (b"format = 99", "format = 99"),
        (b"format = true", "format = True"),
        (b"format = 3\ndenoiser = 1", "denoiser = 1"),
        (b"horizon = 0", "horizon"),
        (b"horizon = 100", "longest episode"),
        (b"horizon = ", "not valid TOML"),
        ("horizon = 4".encode("utf-16"), "UTF-8"),
        pytest.param(b"critics = " + b"[" * 5000 + b"]" * 5000, "nests", id="nested arrays"),
        pytest.param(b"env_arguments" + b".a" * 500 + b" = 1", "nests", id="nested tables"),
    ],
)
def test_train_rejects_invalid_config_file(cli, text, message):
    command = write_command_inputs()
    Path("tiny.toml").write_bytes(text)
    assert message in cli.expect_error(*command, "--out", "run")
    assert not Path("run").exists()


@pytest.mark.parametrize(("table", "old_key", "value", "new_key"), RENAMED_KEYS)
def test_renamed_key_gives_error_that_names_new_key(table, old_key, value, new_key):
    with pytest.raises(DiffplanError, match=f"{table}.{old_key} is now {new_key}"):
        train_tiny("run", **{table: {old_key: value}})
    assert validate_overrides({table: {new_key: value}}).model_dump()[table][new_key] == value


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"trust_rows": "false"}, "trust_rows must be true or false, got 'false'"),
        ({"trust_rows": 1}, "trust_rows must be true or false"),
        ({"wandb": "false"}, "wandb must be true or false"),
        ({"prior_only": "false"}, "prior_only = 'false': must be true or false"),
        ({"actor_critic": {"use_double_q": 0}}, "use_double_q = 0: must be true or false"),
        ({"planning": {"clip": "no"}}, "clip = 'no'"),
        ({"seed": 1.5}, "seed = 1.5"),
        ({"seed": True}, "seed = True"),
        ({"seed": -1}, "seed = -1"),
        ({"steps": 2.5}, "steps = 2.5"),
        ({"horizon": True}, "horizon = True"),
        ({"critic": {"batch": 1.5}}, "critic.batch = 1.5"),
        ({"save_every": 1.5}, "save_every must be an integer"),
        ({"save_every": 0}, "save_every must be an integer of at least 1"),
        ({"seeds": [1.5]}, "seeds must be an integer .* got 1.5"),
        ({"seeds": [True]}, "seeds must be an integer .* got True"),
        ({"seeds": "01"}, "seeds must be a list of integers, got '01'"),
        ({"seeds": 3}, "seeds must be a list of integers, got 3"),
        ({"seeds": []}, r"unique integers, got \[\]"),
        ({"seeds": [0, 0]}, r"unique integers, got \[0, 0\]"),
        ({"seeds": range(10**12)}, "seeds must be 1 to 1,000"),
        ({"seeds": [0, 1], "seed": 1}, r"mutually exclusive, got seed=1 and seeds=\[0, 1\]"),
        ({"seeds": [0, 1], "workers": 1.5}, "workers must be an integer"),
        ({"device": 0}, "device"),
        ({"config": 1}, "config must be a path"),
        ({"reward": 1}, "reward"),
    ],
    ids=str,
)
def test_train_rejects_argument_of_wrong_type(keywords, message):
    with pytest.raises(DiffplanError, match=message):
        train_tiny("run", **keywords)
    assert not Path("run").exists()


@pytest.mark.parametrize("flags", [("--workers", 2), ("--workers", 0), ("--ray-address", "127.0.0.1:1")])
def test_pool_flag_without_seeds_names_seeds(cli, flags):
    assert f"{flags[0]} {flags[1]} needs --seeds" in cli.expect_error(*write_command_inputs(), "--out", "run", *flags)


def test_steps_cap_yields_to_explicit_stage_steps(capsys):
    run = train_tiny("run", steps=3, denoiser={"steps": 7}, value={"steps": 2})
    assert read_final_steps(run) == {"critic": 3, "actor-critic": 3, "value": 2, "denoiser": 7}
    assert "steps = 3 does not cap the denoiser stage, whose table sets steps = 7" in capsys.readouterr().err
    repeated_run = train(make_columns(), "repeated", config=run / "config.toml", trust_rows=True)
    assert read_weights_hash(repeated_run) == read_weights_hash(run)


def test_steps_cap_applies_to_preset_steps():
    config = validate_overrides({"recipe": "diffuser", "steps": 5000})
    assert (config.denoiser.gradient_steps, config.value.gradient_steps) == (5000, 4000)


def test_steps_keyword_overrides_stage_steps_in_config_file_with_a_message(tiny_run, capsys):
    config_path = tiny_run / "config.toml"
    run = train(make_columns(), "run", config=config_path, trust_rows=True, steps=2, value={"steps": 5})
    assert read_final_steps(run) == {"critic": 2, "actor-critic": 2, "value": 5, "denoiser": 2}
    assert "steps=2 overrides denoiser.steps = 20" in capsys.readouterr().err


def test_config_file_keeps_every_key_of_release_030(tiny_run):
    old, new = (
        tomllib.loads((run / "config.toml").read_text())
        for run in (Path(__file__).parents[1] / "stored/0.3.0/finished", tiny_run)
    )
    tables = [key for key, value in old.items() if isinstance(value, dict)]
    assert old.keys() <= new.keys()
    removed_keys = {(table, key) for table in tables for key in old[table].keys() - new[table].keys()}
    assert removed_keys == {(table, old_key) for table, old_key, _, _ in RENAMED_KEYS}


@pytest.mark.parametrize("preset", TRAIN_PRESETS)
@pytest.mark.parametrize(
    ("task", "columns"),
    [
        ("hopper", make_columns()),
        ("hopper", make_columns(terminated=[False] * 3)),
        ("hopper", make_columns([250] * 100, [True] * 100)),
        ("hopper", make_columns([250] * 100, [False] * 100)),
        ("maze2d-umaze", make_maze_columns()),
    ],
    ids=["small", "small nonterminating", "large", "large nonterminating", "goals"],
)
def test_defaults_clip_and_mix_in_no_actor(preset, task, columns):
    sampler_config = resolve_defaults(columns, task, recipe=preset).sampler_config
    assert (sampler_config.proposal, sampler_config.clip) == (0, preset != "diffuser")


def test_explicit_proposal_reaches_every_preset():
    presets = read_checkpoint(train_tiny("run", steps=2, planning={"proposal": 0.25})).metadata.presets
    assert {preset.sampler_config.proposal for preset in presets.values()} == {0.25}


def test_explicit_proposal_is_dropped_with_a_message_without_an_actor(capsys):
    run = train_tiny("run", steps=2, critics=["critic"], planning={"proposal": 0.25})
    assert "planning.proposal = 0.25 is ignored" in capsys.readouterr().err
    assert diffplan.load(run).settings.proposal == 0


def test_defaults_depend_on_dataset_size_and_not_on_task_name():
    def resolve_for(episode_count, task, terminated=True):
        columns = make_columns([500] * episode_count, [terminated] * episode_count, dims=(17, 6))
        return resolve_defaults(columns, task).replace(task=None)

    small, large = resolve_for(2, "walker2d"), resolve_for(400, "walker2d")
    assert small.critic.gradient_steps < large.critic.gradient_steps
    assert small.critic.weight_decay > large.critic.weight_decay
    assert small.sampler_config.blend < large.sampler_config.blend
    assert (small, large) == (resolve_for(2, "halfcheetah"), resolve_for(400, "halfcheetah"))


@pytest.mark.parametrize(
    ("episode_rewards", "expected"),
    [
        ([1.0] * 50 + [0.75] * 50, 30),
        ([-1.0] * 50 + [-1.5] * 50, 30),
        ([1.0] * 100, 30),
        ([1.0] * 16 + [0.4] * 84, 30),
        ([1.0] * 12 + [0.4] * 88, 5.5),  # 0.12 + 0.88 exp(−0.6 β) = 0.15 at β = 5.6
    ],
)
@pytest.mark.parametrize("terminated", [True, False])
def test_return_weighting_keeps_15_percent_of_a_large_dataset(episode_rewards, expected, terminated):
    columns = make_columns([1000] * 300, [terminated] * 300) | {"rewards": np.repeat(episode_rewards, 3000)}
    assert resolve_defaults(columns, "hopper").denoiser.return_weighting_beta == expected


def test_defaults_change_gradually_with_dataset_size_and_terminations():
    def list_values(episode_count, terminated_count):
        columns = make_columns([100] * episode_count, np.arange(episode_count) < terminated_count)
        config = resolve_defaults(columns, "hopper")
        table = config.actor_critic
        return [table.trust_region, table.gradient_steps, config.critic.weight_decay, config.target_action_deviation]

    by_size = [list_values(round(60 * 1.25**power), 0) for power in range(11)]
    by_terminations = [list_values(600, count) for count in (0, 1, 4, 16, 64, 200, 600)]
    for values in map(np.log, (by_size, by_terminations)):
        assert np.abs(np.diff(values, axis=0)).max() < np.log(1.7)
        assert np.ptp(values[:, 0]) > np.log(2)


@pytest.mark.parametrize(
    ("episode_length", "time_limit", "expected_stride"), [(1000, None, 8), (1000, 600, 15), (60, 10_000, 2)]
)
def test_hindsight_plan_spans_the_shorter_of_time_limit_and_longest_episode(
    episode_length, time_limit, expected_stride
):
    columns = make_maze_columns(2, episode_length)
    config = resolve_defaults(columns, "maze2d-umaze", time_limit=time_limit, goals={"stitch": False})
    assert config.stride == expected_stride
