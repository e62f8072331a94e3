"""Studies that released versions wrote. The files are never regenerated."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from evaluation_helpers import index_outcomes

from diffplan import DiffplanError
from diffplan.evaluate import Evaluation, Study, compare
from diffplan.evaluate.rollout.cache import open_episode_cache

each_release = pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])


@pytest.fixture
def study(release):
    shutil.copytree(Path(__file__).parents[1] / "stored" / release, ".", dirs_exist_ok=True)
    return Study.model_validate_json(Path("study/results.json").read_bytes())


def query_cache(query):
    with closing(sqlite3.connect("study/episodes.sqlite")) as database:
        return [value for (value,) in database.execute(query)]


def list_numbers(value):
    if isinstance(value, dict | list):
        return [
            number for item in (value.values() if isinstance(value, dict) else value) for number in list_numbers(item)
        ]
    return [value] if isinstance(value, float) else []


@each_release
def test_results_open_without_losing_values(study):
    stored = json.loads(Path("study/results.json").read_text())
    migrated = study.model_dump(mode="json")
    assert migrated["format"] == 3
    assert set(list_numbers(stored)) <= set(list_numbers(migrated))
    for old, new in zip(stored["evaluations"], study.evaluations, strict=True):
        assert (new.returns, new.termination_count, new.latency_ms) == (
            old["returns"],
            old["falls"],
            old["ms_per_decision"],
        )
        assert Evaluation.model_validate(old) == new
    assert study.correction == stored.get("correction", "bonferroni")
    assert Study.model_validate_json(study.model_dump_json()) == study


@each_release
def test_results_render(study):
    assert len(study.frame()) == sum(len(e.seeds) for analysis in study.analyses for e in analysis.evaluations)
    assert "none" in study.markdown()
    assert "tabular" in study.latex()
    assert "<table" in study._repr_html_()
    assert ("tuning" in study.figures()) == any(evaluation.tuning for evaluation in study.evaluations)


@each_release
def test_cache_keeps_its_episodes_and_accepts_more(study, release):
    (episode_count,) = query_cache("SELECT count(*) FROM episodes")
    keys = query_cache("SELECT DISTINCT key FROM episodes WHERE seed < 3")
    added = compare("finished", ["none"], episodes=2, best_of=0, workers=1, out="study")
    assert query_cache("SELECT count(*) FROM episodes") == [episode_count + 2 * len(added.evaluations)]
    with open_episode_cache(Path("study")) as cache:
        cached = [
            [(r.episode_return, r.step_count, r.actual_return) for r in cache.read_results(key, range(3))]
            for key in keys
        ]
    expected = [list(zip(e.returns, e.steps, e.realised, strict=True)) for e in study.evaluations]
    assert all(episodes in cached for episodes in expected)
    assert release != "0.1.0" or sorted(cached) == sorted(expected)


@pytest.mark.parametrize("release", ["0.2.0"])
def test_results_of_format_1_keep_tuning(study):
    assert study.evaluations[1].tuning.episode_count == 44
    assert index_outcomes(study.groups[0]) == {("dcg", "none"): "guidance off"}


@pytest.mark.parametrize("release", ["0.3.0"])
def test_results_of_format_2_report_effective_proposal_and_guidance_off(study):
    assert [evaluation.actor_mixing_weight for evaluation in study.evaluations] == [0, 1, 1, 0, 0]
    assert [evaluation.sampler_config is None for evaluation in study.evaluations] == [False] * 4 + [True]
    assert index_outcomes(study.groups[0])["dcg", "pdg"] == "equivalent"
    assert list(index_outcomes(study.sweeps[0].points[0].groups[0]).values()) == ["guidance off"] * 3 + ["worse"]
    assert (study.get_label("dcg"), study.published["Other"].scores) == ("DCG", {"tiny": 1.5})

    ignored = json.loads(Path("study/results.json").read_text())["evaluations"][0]
    ignored["settings"]["proposal"] = 0.5  # 0.3.0 stored a value for none, and did not apply it
    assert Evaluation.model_validate(ignored).actor_mixing_weight == 0


@pytest.mark.parametrize("release", ["0.3.0"])
def test_newer_formats_are_rejected(study):
    with pytest.raises(DiffplanError, match="newer diffplan"):
        Study.parse(study.model_dump() | {"format": 4})
    query_cache("PRAGMA user_version = 3")
    with pytest.raises(DiffplanError, match="newer diffplan"), open_episode_cache(Path("study")):
        pass


@pytest.mark.parametrize("release", ["0.3.0"])
@pytest.mark.usefixtures("study")
def test_overall_summary_of_format_2_is_dropped_if_it_mixed_scales():
    stored = json.loads(Path("study/results.json").read_text())
    stored["overall"] = stored["groups"][0]
    assert Study.parse(stored).overall is not None
    stored["evaluations"][0]["task"] |= {"reference_returns": None, "time_limit": 200}
    assert Study.parse(stored).overall is None
