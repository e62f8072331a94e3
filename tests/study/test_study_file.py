# ruff: noqa: F811 - test arguments shadow the imported fixtures
from pathlib import Path

import numpy as np
import pytest
from study_files import TRAIN_CONFIG, write_study  # noqa: F401

from diffplan.data.catalog import CATALOG
from diffplan.evaluate.config import ComparisonConfig
from diffplan.study import plan_study
from diffplan.study.loading import read_study

ROOT = Path(__file__).parents[2]


def test_dry_run_of_d4rl_study_neither_downloads_nor_writes(cli):
    path = ROOT / "studies/d4rl.toml"
    output, config = cli("study", path, "--out", "out", "--dry-run", "--workers", 1), read_study(path)
    size = sum(CATALOG[entry.sources[0]].size for entry in config.data.values())
    assert all(text in output for text in ("dcg against pdg", f"9 files, {size / 1e6:,.0f} MB", "Estimated time"))
    assert len(cli.run_json("study", path, "--out", "out", "--dry-run")["runs"]) == 27
    assert not list(Path().iterdir())
    means = {name: round(np.mean(list(column.scores.values())), 1) for name, column in config.published.items()}
    assert (means["Diffuser"], means["DiffuserLite-D"], means["EDAC"]) == (75.3, 86.0, 92.9)  # as published


@pytest.mark.parametrize("path", sorted((ROOT / "studies").glob("*.toml")), ids=lambda path: path.name)
def test_bundled_study_file_is_valid(path):
    assert read_study(path).select_pairs()[0] in {("dcg", "pdg"), ("dcg", "none")}


def test_study_options_default_to_those_of_compare_except_best_of(write_study):
    config = read_study(write_study(first_test_seed=7)).build_comparison_config("Row A")
    assert config == ComparisonConfig(episodes=2, tune=False, task="Pendulum-v1", seed=7, best_of=0)


def test_sweep_of_stage_steps_overrides_cap(write_study):
    schedule = plan_study(write_study(sweep={"train.denoiser.steps": [10, 40]}), "out")
    configs = [point.planners["Row A"][0].train_config for point in schedule.points]
    assert [(config["denoiser"]["steps"], config["value"]["steps"]) for config in configs] == [
        (20, 20),
        (10, 20),
        (40, 20),
    ]


RENAMED_KEYS = {
    "restraint": "bc_weight",
    "lookahead": "n_step",
    "members": "ensemble_size",
    "twins": "use_double_q",
    "target_rate": "tau",
}


@pytest.mark.parametrize(("old_key", "new_key"), RENAMED_KEYS.items())
def test_renamed_training_key_error_names_new_key(cli, write_study, old_key, new_key):
    stage = {"actor_critic": {old_key: 1}}
    for changes in (
        {"train": TRAIN_CONFIG | stage},
        {"data": {"A": {"sources": "a.npz", "train": stage}}},
        {"sweep": {f"train.actor_critic.{old_key}": [1]}},
    ):
        error = cli.expect_error("study", write_study(**changes), "--out", "out", "--dry-run")
        assert old_key in error
        assert new_key in error


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "did you mean 'seeds'"),
        ({"seeds": [1, 1]}, "seeds has 1 twice"),
        ({"data": {}}, "data"),
        ({"data": {"A": "missing.npz"}}, "no such file"),
        ({"data": {"A": "a.npz", "B": "./a.npz"}}, "have the same planners"),
        ({"data": {"A b": "a.npz", "a-B": "b.npz"}}, "is taken"),
        ({"data": {"A": ["a.npz", "hopper-medium"]}}, "mixes datasets with trained planners"),
        ({"data": {"A": ["hopper-medium", "walker2d-medium"]}, "train": {}}, "task"),
        ({"data": {"A": "hopper-medium"}, "train": {}, "sweep": {"train.horizon": [2]}}, "already trained"),
        ({"guidance": ["rules.py:cutsom"]}, "did you mean 'custom'"),
        ({"guidance": ["dcg", "dcg"]}, "guidance has 'dcg' twice"),
        ({"focus": "pdg"}, "unknown method 'pdg'"),
        ({"focus": "DCG", "guidance": ["pdg", "dcg"]}, "did you mean 'dcg'"),
        ({"labels": {"dcg": "none"}}, "labels has 'none' twice"),
        ({"episodes": 0}, "episodes = 0"),
        ({"best_of": 100_000}, "best_of = 100000"),
        ({"sampling": {"candidates": 100_000}}, "candidates = 100000"),
        ({"train": {"seed": 3}}, "seeds = "),
        ({"sweep": {"steps": [2, 0]}}, "steps = 0"),
        ({"sweep": {"steps": 2}}, "sweep.steps"),
        ({"sweep": {"horizon": [2]}}, "did you mean 'train.horizon'"),
        ({"sweep": {"target": [1]}}, "target has no effect"),
        ({"sweep": {"replan_every": [1, 9]}}, "replan_every"),
        ({"sweep": {"train.horizn": [2]}}, "did you mean 'horizon'"),
        ({"sweep": {"train.steps": [10**6, 10**7]}}, "train.steps has no effect between 1000000 and 10000000"),
        ({"sweep": {"train.trust_rows": [True, False]}}, "train.trust_rows has no effect"),
        ({"sweep": {"tuning_episodes": [1, 2]}}, "tuning_episodes has no effect"),
        ({"sweep": {"train" + ".a" * 5000: [1]}}, "levels deep"),
        ({"any_goal": True}, "has no goal"),
        ({"sampling": {"scale": 1}, "tune": True}, "tuning searches scale"),
        ({"guidance": ["actor", "dcg"], "train": TRAIN_CONFIG | {"critics": ["critic"]}}, "have no actor"),
        ({"sampling": {"proposal": 0.5}, "train": TRAIN_CONFIG | {"critics": ["critic"]}}, "have no actor"),
        ({"train": TRAIN_CONFIG | {"prior_only": True}}, "dcg has no value"),
        ({"guidance": ["cfg"], "objective": "rules.py:compute_height"}, "cfg ignores an objective"),
        ({"limit": "effort<=1"}, "needs its metric"),
        ({"published": {"P": {"source": "", "scores": {"Row B": 1}}}}, "did you mean 'Row A'"),
    ],
)
def test_invalid_study_is_rejected_before_any_work(cli, write_study, changes, message, flags):
    assert message in cli.expect_error("study", write_study(**changes), "--out", "out", *flags)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"seeds": [1.5]}, "seeds"),
        ({"seeds": [True]}, "seeds"),
        ({"first_test_seed": 1.5}, "first_test_seed"),
        ({"episodes": True}, "episodes"),
        ({"episodes": "2"}, "episodes"),
        ({"tune": "false"}, "tune"),
        ({"tune": 1}, "tune"),
        ({"any_goal": "false"}, "any_goal"),
        ({"margin": True}, "margin"),
        ({"replan_every": 1.5}, "replan_every"),
        ({"train": TRAIN_CONFIG | {"trust_rows": "false"}}, "trust_rows"),
        ({"train": TRAIN_CONFIG | {"horizon": True}}, "horizon"),
        ({"train": TRAIN_CONFIG | {"prior_only": "false"}}, "prior_only"),
        ({"train": TRAIN_CONFIG | {"from_planner": False}}, "from_planner"),
        ({"data": {"A": {"sources": "hopper-medium-v2", "train": {"trust_rows": "false"}}}}, "trust_rows"),
        ({"sampling": {"clip": "false"}}, "clip"),
        ({"sampling": {"steps": 1.5}}, "steps"),
        ({"guidance": ["none"], "sampling": {"steps": True}}, "steps"),
        ({"sweep": {"train.trust_rows": ["false"]}}, "trust_rows"),
        ({"sweep": {"any_goal": [0]}}, "any_goal"),
        ({"sweep": {"scale": [True]}}, "scale"),
        ({"published": {"P": {"source": "", "scores": {"Row A": True}}}}, "published"),
    ],
)
def test_value_of_wrong_type_is_rejected(cli, write_study, changes, key):
    assert key in cli.expect_error("study", write_study(**changes), "--out", "out", "--dry-run")


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    "text", ["x = " + "[" * 5000 + "]" * 5000, "[sweep" + ".a" * 900 + "]"], ids=["array", "table"]
)
def test_deeply_nested_toml_is_rejected(cli, text, flags):
    Path("study.toml").write_text(text)
    assert "levels deep" in cli.expect_error("study", "study.toml", "--out", "out", *flags)


def test_read_study_accepts_bom_and_crlf(write_study):
    path = Path(write_study())
    expected = read_study(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_study(path) == expected
