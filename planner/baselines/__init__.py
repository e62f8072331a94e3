"""Policies that use a checkpoint's networks without sampling a plan. Their names are accepted wherever a rule's are."""

from .actor import ActorBaseline
from .baseline import Baseline

__all__ = ["BASELINES", "Baseline"]

BASELINES: dict[str, type[Baseline]] = {baseline.name: baseline for baseline in (ActorBaseline,)}
