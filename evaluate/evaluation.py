"""The score of one planner under one guidance rule."""

import sys
from typing import TYPE_CHECKING, Any

from ..envs.tasks import is_built_in
from ..utils.errors import DiffplanError
from ..utils.files import PathLike
from ..utils.parts import Part
from ..utils.pools import open_pool
from .config import EvaluationConfig
from .graph_cache import CachedMethod, find_cache_entry, read_cache_entry, write_cache_entry
from .results import Evaluation, StudyResult
from .user_policy import UserPolicy

if TYPE_CHECKING:  # these import torch, which an evaluation from the graph cache does not need
    from ..guidance.rules import Guidance
    from ..planner.agent import Agent
    from .method import Method


def evaluate(
    planner: PathLike | Agent,
    guidance: Guidance | None = None,
    *,
    out: PathLike | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    wandb: bool = False,
    **options: Any,
) -> Evaluation:
    """Run one method on the seeds `seed`, `seed + 1`, and so on.

    Args:
        planner: A pretrained planner's name, a run directory, a checkpoint, or a loaded planner.
        guidance: A rule's name, file.py:function, a function, a `diffplan.policy`, or "actor". By default dcg.
        out: A directory for the report and the episode cache. Repeating the call resumes from it.
        workers: The number of local processes. By default, one for each core.
        ray_address: HOST:PORT of a running Ray cluster to use in place of local processes.
        wandb: Also log to Weights & Biases.
        **options: Fields of `EvaluationConfig`, such as `episodes`; sampler settings; and the rule's parameters.

    Raises:
        DiffplanError: If an argument is invalid, or a loaded planner is combined with other guidance or settings.
    """
    config, overrides = EvaluationConfig.split_keywords(options)
    # A process that has imported torch gains little from the cache, and may have modified the built-in rules.
    can_use_cache = "torch" not in sys.modules and out is None and wandb is False
    entry = find_cache_entry(planner, guidance, options) if can_use_cache else None
    if entry and (cached := read_cache_entry(entry)):
        with open_pool(workers, ray_address) as pool:
            return cached.evaluate_seeds(pool, config.test_seeds)

    from .analysis import analyze_pairs
    from .protocol import evaluate_methods
    from .resources import open_resources

    method = _build_method(planner, guidance, config.load_functions(), overrides)
    settings = method.preset.sampler_config.model_dump() if method.preset else {}
    description = {"planner": method.checkpoint.name, "guidance": method.label, **settings}
    with open_resources(
        "evaluate", description, out, workers, ray_address, wandb, method.environment.device
    ) as resources:
        ((evaluation,),) = evaluate_methods(resources.pool, resources.cache, [[method]], config.test_seeds, tune=False)
        resources.log_to_wandb(evaluation.get_summary_metrics())
        if resources.output_directory is not None:
            analysis = analyze_pairs([evaluation], {evaluation.planner: [evaluation.planner]}, [], margin=None)
            resources.write_report(StudyResult(**dict(analysis)))
    # The checkpoint may have been replaced before it was read.
    if entry and _is_cacheable(method, config) and entry == find_cache_entry(planner, guidance, options):
        (template,) = method.templates.values()  # type: ignore[attr-defined]
        if template.is_traced:
            write_cache_entry(entry, CachedMethod(template, evaluation))
    return evaluation


def _build_method(
    planner: PathLike | Agent, guidance: Guidance | None, config: EvaluationConfig, overrides: dict[str, Any]
) -> Method:
    from ..planner.agent import Agent
    from ..planner.checkpoint import read_checkpoint
    from ..planner.planner import create_agent
    from .methods import build_methods, resolve_rule, wrap_agent

    if isinstance(planner, Agent):
        if guidance is not None or overrides or config.describe_objective():
            raise DiffplanError("a loaded planner has its own guidance, settings and objective; pass them to load")
        return wrap_agent(planner, config)
    rule = resolve_rule("dcg" if guidance is None else guidance)
    if isinstance(rule, UserPolicy):
        for name in (*overrides, *config.describe_objective()):
            raise DiffplanError(f"{name} has no effect with the policy {rule.label}")
        return build_methods(read_checkpoint(planner, config.backbone), rule, {}, config, baselines=False)[0]
    checkpoint, settings = read_checkpoint(planner, config.backbone), config.get_planner_arguments() | overrides
    return wrap_agent(create_agent(checkpoint, rule, None, config.device or "cpu", **settings), config)


def _is_cacheable(method: Method, config: EvaluationConfig) -> bool:
    """Return whether no user code runs in `method`, since the key of an entry covers only diffplan's source."""
    planner = method.planner
    return (
        planner is not None
        and planner.rule.is_builtin
        and not isinstance(planner.settings.solver, Part)
        and not (config.objective or config.constraint or config.backbone or config.metric or config.task)
        and config.device in (None, "cpu")
        and is_built_in(method.environment.spec)
    )
