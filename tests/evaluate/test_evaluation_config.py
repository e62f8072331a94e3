import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from diffplan import DiffplanError
from diffplan.evaluate.config import MAX_BEST_OF, ComparisonConfig, EvaluationConfig, MetricLimit
from diffplan.guidance.config import SamplerConfig

INVALID_VALUES = {
    "seed": [1.5, 1.0, True, "1", -1, 2**33, None],
    "episodes": [True, np.True_, 2.5, "4", 0, 100_001],
    "any_goal": ["false", 1, None],
    "tune": ["false", 0, "both"],
    "tuning_episodes": [0, 1001, 1.5, True],
    "margin": [0, -1, float("nan"), float("inf"), "1", True],
    "best_of": [100_000, -1, 2.5, True],
    "replan_every": [0, 1.5, True, "2", "always", np.array([1, 2])],
    "value_weight": [-1, "1", True, float("nan")],
    "physics": ["mars", 1],
    "objective": [3],
    "constraint": [[]],
    "metric": [3, [None], {"name": 1}],
    "focus": [1],
    "limit": [0.5],
    "task": [True],
    "warm_start_steps": [0, 1.5, True],
    "replan_threshold": [0, float("nan"), "1"],
    "budget": [0, float("inf"), True],
    "device": [0],
    "backbone": [3],
}


@pytest.mark.parametrize(("name", "value"), [(name, x) for name, values in INVALID_VALUES.items() for x in values])
def test_config_rejects_invalid_value_by_name(name, value):
    with pytest.raises(DiffplanError, match=f"^{name} = "):
        ComparisonConfig.parse({name: value})


def test_config_accepts_numpy_scalars():
    values = {"seed": np.int64(3), "episodes": np.int32(2), "any_goal": np.True_, "replan_every": np.int8(2)}
    config = ComparisonConfig.parse(values | {"margin": np.float32(2)})
    assert (config.test_seeds, config.any_goal, config.replan_every, config.margin) == (range(3, 5), True, 2, 2)


def test_config_documents_every_field():
    assert INVALID_VALUES.keys() == ComparisonConfig.model_fields.keys()
    assert all(field.description for field in ComparisonConfig.model_fields.values())


def test_config_imports_no_heavy_library():
    script = "import sys, diffplan.evaluate.config; assert not {'torch', 'gymnasium', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_best_of_limit_equals_sampler_limit():
    assert SamplerConfig(candidates=MAX_BEST_OF).candidates == MAX_BEST_OF
    with pytest.raises(DiffplanError, match="candidates"):
        SamplerConfig.parse({"candidates": MAX_BEST_OF + 1})


def test_split_keywords_returns_sampler_overrides():
    config, overrides = EvaluationConfig.split_keywords({"episodes": 3, "scale": 2, "momentum": 0.9})
    assert (config.episodes, overrides) == (3, {"scale": 2, "momentum": 0.9})


def test_value_weight_requires_objective():
    with pytest.raises(DiffplanError, match="without an objective"):
        EvaluationConfig.parse({"value_weight": 1})


def test_load_functions_resolves_files_relative_to_directory():
    Path("nested").mkdir()
    Path("nested/code.py").write_text("def height(episode):\n    return 7\n")
    values = {"objective": "code.py:height", "metric": {"tall": "code.py:height"}, "limit": "tall > 2"}
    config = ComparisonConfig.parse(values).load_functions(Path("nested")).load_functions()
    assert config.get_metrics()["tall"](None) == config.objective(None) == 7
    assert config.describe_objective() == {"objective": "height", "limit": "tall >= 2"}


def test_metrics_require_distinct_names():
    with pytest.raises(DiffplanError, match="same name"):
        EvaluationConfig.parse({"metric": [lambda episode: 0, lambda episode: 1]})


def test_limit_parses_and_measures_violation():
    assert MetricLimit.parse("height<=1.5", ["height"]).compute_violation(2) == 0.5
    assert MetricLimit.parse(" height >= -1e1 ", ["height"]).compute_violation(0) == -10
    for text, names, message in (
        ("height", ["height"], "form"),
        ("hight<1", ["height"], "'height'"),
        ("a<1", [], "needs"),
    ):
        with pytest.raises(DiffplanError, match=message):
            MetricLimit.parse(text, names)
