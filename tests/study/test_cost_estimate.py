from pathlib import Path

import pytest
import tomli_w

from diffplan.study import cost, plan_study


def estimate_study(**values):
    Path("study.toml").write_text(tomli_w.dumps({"data": {"A": "hopper-medium"}, "guidance": ["dcg"]} | values))
    return cost.estimate_cost(plan_study("study.toml", "out"), workers=1)


@pytest.mark.parametrize(("values", "expected_count"), [({}, 0), ({"replan_every": 2}, 192), ({"tune": True}, 192)])
def test_estimate_counts_tuning_only_where_stored_tuning_does_not_apply(values, expected_count):
    assert estimate_study(**values).tuning_episodes == expected_count


def test_estimate_counts_network_passes_of_each_rule(monkeypatch):
    def estimate_seconds(denoiser, value):
        monkeypatch.setattr(cost, "_measure_unit_costs", lambda *arguments: cost.UnitCosts(0, denoiser, value))
        sampling = {"steps": 5, "pushes": 3}
        return estimate_study(guidance=["diffuser"], episodes=1, tune=False, sampling=sampling).episode_seconds

    planned_steps, fixed_seconds = 1000 * 5 * 4, estimate_seconds(0, 0)
    assert estimate_seconds(1, 0) - fixed_seconds == pytest.approx(2 * planned_steps)  # diffuser and none
    assert estimate_seconds(0, 1) - fixed_seconds == pytest.approx(2 * 3 * planned_steps)
