"""diffplan: a diffusion planner for offline reinforcement learning."""

from typing import TYPE_CHECKING

from .utils.errors import DiffplanError
from .utils.lazy import make_lazy_exports

if TYPE_CHECKING:
    from .evaluate.user_policy import policy
    from .guidance.config import SamplerConfig as Settings
    from .guidance.context import GuidanceContext as Step
    from .guidance.rule import Rule, rule
    from .guidance.sampler import SamplingProblem as Problem
    from .guidance.sampler import sample
    from .guidance.solvers import Solver, SolverStep, solver
    from .planner.backbones import Backbone
    from .planner.objectives import Trajectories
    from .planner.planner import Plan, Planner, load
    from .utils.policy import Policy

__all__ = [
    "Backbone",
    "DiffplanError",
    "Plan",
    "Planner",
    "Policy",
    "Problem",
    "Rule",
    "Settings",
    "Solver",
    "SolverStep",
    "Step",
    "Trajectories",
    "load",
    "policy",
    "rule",
    "sample",
    "solver",
]
__getattr__ = make_lazy_exports(
    __name__,
    {
        "evaluate.user_policy": ["policy"],
        "guidance.config": ["SamplerConfig as Settings"],
        "guidance.context": ["GuidanceContext as Step"],
        "guidance.rule": ["Rule", "rule"],
        "guidance.sampler": ["SamplingProblem as Problem", "sample"],
        "guidance.solvers": ["Solver", "SolverStep", "solver"],
        "planner.backbones": ["Backbone"],
        "planner.objectives": ["Trajectories"],
        "planner.planner": ["Plan", "Planner", "load"],
        "utils.policy": ["Policy"],
    },
    subpackages=["envs", "evaluate", "guidance", "study", "train"],
)
