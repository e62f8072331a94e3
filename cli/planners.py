"""The commands that evaluate, compare, render and export planners."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from ..evaluate.config import ComparisonConfig, EvaluationConfig, ObjectiveConfig, RolloutConfig
from . import options
from .options import collect_keywords, make_option_group, parse_rule_parameters

if TYPE_CHECKING:
    type ObjectiveOptions = dict[str, Any] | None
    type RolloutOptions = dict[str, Any] | None
    type EvaluationOptions = dict[str, Any] | None
    type ComparisonOptions = dict[str, Any] | None
else:
    ObjectiveOptions = make_option_group("Objective", ObjectiveConfig.model_fields)
    RolloutOptions = make_option_group("Episode", RolloutConfig.model_fields)
    EvaluationOptions = make_option_group("Evaluation", EvaluationConfig.model_fields)
    ComparisonOptions = make_option_group("Comparison", ComparisonConfig.model_fields)

ReportDirectory = Annotated[
    Path | None, Parameter(help="A directory for the report. Repeating the command resumes from it.")
]


def run_evaluate(
    planner: options.PlannerName,
    /,
    *,
    guidance: options.Guidance = "dcg",
    out: ReportDirectory = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    wandb: options.Wandb = False,
    details: options.Details = False,
    json: options.Json = False,
    evaluation: EvaluationOptions = None,
    sampler: options.SamplerOptions = None,
    **parameters: options.RuleParameter,
) -> None:
    """Run `diffplan evaluate`."""
    with _preload_workers(workers, ray_address):
        from ..evaluate.evaluation import evaluate
        from ..evaluate.report.terminal import build_evaluation_summary
        from .output import print_blocks, print_json

    keywords = collect_keywords(evaluation, sampler, parse_rule_parameters(run_evaluate, [guidance], parameters))
    result = evaluate(planner, guidance, out=out, workers=workers, ray_address=ray_address, wandb=wandb, **keywords)
    if json:
        print_json(result.model_dump(mode="json"))
    else:
        print_blocks([*build_evaluation_summary(result, details), *_describe_report(out)])


def run_compare(
    planners: list[str],
    /,
    *,
    guidance: options.GuidanceList = ("pdg", "dcg"),
    out: ReportDirectory = None,
    save_tuned: Path | None = None,
    workers: options.Workers = None,
    ray_address: options.RayAddress = None,
    wandb: options.Wandb = False,
    details: options.Details = False,
    json: options.Json = False,
    comparison: ComparisonOptions = None,
    sampler: options.SamplerOptions = None,
    **parameters: options.RuleParameter,
) -> None:
    """Run `diffplan compare`.

    Args:
        planners: Pretrained planners, run directories or checkpoint files, grouped by task and training config.
        save_tuned: A directory for copies of the checkpoints with the tuned settings.
    """
    with _preload_workers(workers, ray_address):
        from ..evaluate.comparison import compare
        from .output import print_blocks, print_json, print_study

    keywords = collect_keywords(comparison, sampler, parse_rule_parameters(run_compare, guidance, parameters))
    keywords |= {"workers": workers, "ray_address": ray_address, "wandb": wandb}
    study = compare(planners, guidance, out=out, save_tuned=save_tuned, **keywords)
    if json:
        print_json(study.model_dump(mode="json"))
    else:
        print_study(study, details)
        print_blocks(_describe_report(out))


def run_render(
    planner: options.PlannerName,
    /,
    *,
    out: Path = Path("rollout.gif"),
    guidance: Annotated[
        options.GuidanceList | None, Parameter(help="As in compare. By default none pdg dcg, and in a maze pdg dcg.")
    ] = None,
    seconds: float = 8.0,
    size: int = 256,
    json: options.Json = False,
    rollout: RolloutOptions = None,
    sampler: options.SamplerOptions = None,
    **parameters: options.RuleParameter,
) -> None:
    """Run `diffplan render`.

    Args:
        out: A new .mp4 or .gif file. The plot of the plans is written beside it, as .png.
        seconds: The maximum simulated time to show.
        size: The width of each rule's panel, in pixels.
    """
    from ..envs.tasks import get_maze
    from ..evaluate.report.opengl import select_opengl_backend
    from ..planner.checkpoint import read_checkpoint

    if get_maze(read_checkpoint(planner, (rollout or {}).get("backbone", ())).metadata.task) is None:
        select_opengl_backend()  # before anything imports MuJoCo
    from ..evaluate.report.render import render
    from .output import print_blocks, print_json

    keywords = collect_keywords(rollout, sampler, parse_rule_parameters(run_render, guidance or (), parameters))
    paths = render(planner, out, guidance, seconds=seconds, size=size, **keywords)
    if json:
        print_json({"files": [str(path) for path in paths]})
    else:
        print_blocks(f"wrote {path}" for path in paths)


def run_export(
    planner: options.PlannerName,
    /,
    *,
    out: Path | None = None,
    guidance: options.Guidance = "dcg",
    json: options.Json = False,
    objective_options: ObjectiveOptions = None,
    sampler: options.SamplerOptions = None,
    **parameters: options.RuleParameter,
) -> None:
    """Run `diffplan export`.

    Args:
        out: A new file. By default, the planner's name with the suffix .onnx.
    """
    from ..planner.planner import load
    from ..utils.dict_observations import format_observation_keys
    from ..utils.files import check_new_file, write_atomically
    from ..utils.provenance import NO_SIMULATOR_NOTE
    from .output import print_blocks, print_json

    ObjectiveConfig.parse(objective_options or {})
    keywords = collect_keywords(objective_options, sampler, parse_rule_parameters(run_export, [guidance], parameters))
    agent = load(planner, guidance, **keywords)
    path = check_new_file(out or f"{Path(planner).resolve().stem}.onnx")
    write_atomically(path, agent.to_onnx())
    notes = [] if agent.checkpoint.metadata.task.has_simulator else [NO_SIMULATOR_NOTE]
    if keys := agent.spec.observation_keys:
        notes.append(f"The input `observation` concatenates {format_observation_keys(keys)}.")
    if json:
        print_json({"file": str(path)} | ({"notes": notes} if notes else {}))
    else:
        print_blocks([f"wrote {path}", *notes])


def _describe_report(out: Path | None) -> list[str]:
    return [f"Report: {out / 'report.html'}"] if out else []


def _preload_workers(workers: int | None, ray_address: str | None) -> AbstractContextManager[None]:
    """Start the rollout workers on the other cores during the second that this process takes to import torch."""
    from ..utils.pools import LocalPool

    return nullcontext() if ray_address else LocalPool(workers).preload_module("diffplan.evaluate.rollout.worker")
