"""The graph cache of `evaluate`, and tracing in the workers."""

import json
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from evaluation_helpers import RULE_SOURCE, no_op_rule

from diffplan.evaluate import evaluate, evaluation, graph_cache
from diffplan.evaluate.config import BASELINE_POLICY_NAMES, EvaluationConfig
from diffplan.evaluate.methods import build_methods
from diffplan.evaluate.rollout import parallel_tracing
from diffplan.planner.baselines import BASELINES
from diffplan.planner.checkpoint import CHECKPOINT_FILENAME, read_checkpoint

OPTIONS = {"episodes": 2, "workers": 1, "steps": 2}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Enable the cache, as in a process that has not imported torch."""
    monkeypatch.setenv("DIFFPLAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(evaluation, "sys", SimpleNamespace(modules={}))
    return tmp_path / "cache" / "graphs"


def drop_latency(result):
    return result.model_dump(mode="json", exclude={"latency_ms"})


def test_cached_command_imports_no_torch_and_matches_uncached_result(tiny_run, cache_directory):
    evaluate(str(tiny_run), "dcg", episodes=1, workers=1, steps=2, replan_every=2, warm_start_steps=1)
    flags = "--episodes 3 --seed 5 --workers 1 --steps 2 --replan-every 2 --warm-start-steps 1 --json"
    script = "import sys; from diffplan.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "evaluate", tiny_run, *flags.split()]
    actual = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    shutil.rmtree(cache_directory)
    expected = evaluate(str(tiny_run), episodes=3, seed=5, workers=1, steps=2, replan_every=2, warm_start_steps=1)
    assert {name: value for name, value in actual.items() if name != "latency_ms"} == drop_latency(expected)


def test_cache_key_changes_with_weights_settings_and_source(tiny_runs, tmp_path, monkeypatch):
    run = shutil.copytree(tiny_runs[0], tmp_path / "run")
    entries = [graph_cache.find_cache_entry(run, "dcg", options) for options in ({}, {"scale": 1})]
    entries.append(graph_cache.find_cache_entry(run, "pdg", {}))
    shutil.copy(tiny_runs[1] / CHECKPOINT_FILENAME, run)
    entries.append(graph_cache.find_cache_entry(run, "dcg", {}))
    monkeypatch.setattr(graph_cache, "compute_package_hash", lambda name: "edited")
    entries.append(graph_cache.find_cache_entry(run, "dcg", {}))
    assert len(set(entries)) == 5


@pytest.mark.parametrize(
    "options",
    [{"guidance": "code.py:custom"}, {"guidance": no_op_rule}, {"objective": "code.py:top"}, {"metric": "code.py:one"}],
)
def test_user_code_is_not_cached(tiny_run, cache_directory, tmp_path, options):
    functions = "top = lambda plan: plan.observations[:, -1, 0]\none = lambda episode: 1\n"
    (tmp_path / "code.py").write_text(RULE_SOURCE + functions)
    evaluate(tiny_run, **OPTIONS, **options)
    assert not cache_directory.exists()


def test_corrupt_entry_is_replaced(tiny_run, cache_directory):
    expected = drop_latency(evaluate(tiny_run, **OPTIONS))
    (entry,) = cache_directory.iterdir()
    content = bytearray(entry.read_bytes())
    content[len(content) // 3] ^= 1
    entry.write_bytes(content)
    assert graph_cache.read_cache_entry(entry) is None
    assert drop_latency(evaluate(tiny_run, **OPTIONS)) == expected
    assert graph_cache.read_cache_entry(entry) is not None


def test_cache_removes_only_its_oldest_entries_beyond_limit(tiny_run, cache_directory, monkeypatch):
    evaluate(tiny_run, **OPTIONS)
    (first,) = cache_directory.iterdir()
    (cache_directory / "other.zip").write_bytes(first.read_bytes())
    monkeypatch.setattr(graph_cache, "MAX_CACHE_BYTES", 1.5 * first.stat().st_size)
    evaluate(tiny_run, scale=2, **OPTIONS)
    assert (first.exists(), (cache_directory / "other.zip").exists(), len([*cache_directory.iterdir()])) == (0, 1, 2)


def test_evaluate_succeeds_with_unwritable_cache(tiny_run, cache_directory):
    cache_directory.parent.write_text("a file, not a directory")
    assert len(evaluate(tiny_run, **OPTIONS).returns) == 2


def test_baseline_policy_names_match_registry():
    assert tuple(BASELINES) == BASELINE_POLICY_NAMES


def branch_on_value(x, step):
    return x, step.denoise(x if x.sum() > 0 else -x)


def test_workers_trace_graphs_and_leave_untraceable_rules_to_main_process(tiny_run, monkeypatch, capsys):
    monkeypatch.setattr(parallel_tracing, "TRACES_PER_TORCH_IMPORT", 1)
    pool = SimpleNamespace(workers=8, map=lambda run, jobs: (pickle.loads(pickle.dumps(run(job))) for job in jobs))
    rules, checkpoint = ["dcg", no_op_rule, branch_on_value], read_checkpoint(tiny_run)
    methods = build_methods(checkpoint, rules, {"steps": 1}, EvaluationConfig(), baselines=False)
    parallel_tracing.trace_in_workers(pool, [(method, method.planner.settings) for method in methods])
    assert [len(method.templates) for method in methods] == [1, 1, 0]
    assert capsys.readouterr().err == ""
    for method in methods[:2]:
        policies = method.make_policy(), method.planner.make_policy()
        for policy in policies:
            policy.reset([3])
        assert policies[0].act([0.1] * 11).tolist() == policies[1].act([0.1] * 11).tolist()
