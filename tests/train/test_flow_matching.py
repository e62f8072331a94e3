import numpy as np
import pytest
import torch
from train_helpers import build_tiny, train_tiny

import diffplan
from diffplan.guidance import RULES


@pytest.mark.parametrize(
    "overrides", [{}, {"recipe": "long", "horizon": 6, "moments": {"batch": 8, "widths": (8, 8)}}], ids=["mlp", "long"]
)
def test_flow_matching_checkpoint_plans_with_every_rule(overrides):
    run = train_tiny("run", steps=2, guidance_shift=0, denoiser={"parameterization": "flow-matching"}, **overrides)
    for rule in RULES:
        planner = diffplan.load(run, rule, seed=0, steps=2)
        assert planner.checkpoint.model.config.parameterization == "flow-matching"
        assert np.isfinite(planner.act(np.zeros(11))).all()


def test_flow_matching_denoiser_returns_interpolant_for_zero_velocity():
    model = build_tiny(denoiser={"parameterization": "flow-matching"}, value={"network": "diffuser-unet"}).model
    denoiser, x = model.components["denoiser"], torch.ones(1, 4, 14)
    for parameter in denoiser.backbone.output.parameters():
        torch.nn.init.zeros_(parameter)
    problem = model.build_sampling_problem(torch.zeros(1, 11), 0.0, 0.0)
    torch.testing.assert_close(problem.denoiser(x, 3.0), x / 4)
    assert problem.objective(x, 3.0).shape == (1,)


def test_train_rejects_unknown_parameterization():
    with pytest.raises(diffplan.DiffplanError, match=r"parameterization.*flow-matching"):
        train_tiny("run", denoiser={"parameterization": "flow_matching"})
