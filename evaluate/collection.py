"""Write a dataset of a planner's own rollouts."""

from typing import Any

from ..data.writer import write_rollouts
from ..guidance.rules import Guidance
from ..planner.planner import load
from ..utils.files import PathLike, check_new_file
from ..utils.provenance import Physics
from .config import RolloutConfig
from .environment import apply_config


def collect(
    planner: PathLike,
    out: PathLike,
    guidance: Guidance = "none",
    *,
    steps: int = 100_000,
    seed: int = 0,
    physics: Physics | None = None,
    task: str | None = None,
    workers: int | None = None,
    temperature: float = 1.0,
    **settings: Any,
) -> None:
    """Write `steps` transitions to the new file `out`, with the provenance "collected".

    The defaults sample the full diversity of the planner's dataset, because a critic learns little from one behavior.
    The other arguments are those of `evaluate`.
    """
    output_path = check_new_file(out)
    agent = load(planner, guidance, temperature=temperature, **settings)
    rollout_task = apply_config(agent.checkpoint.metadata.task, RolloutConfig.parse({"physics": physics, "task": task}))
    write_rollouts(rollout_task, agent.make_policy(), output_path, "collected", steps, seed, workers)
