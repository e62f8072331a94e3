"""The sentences and labels that the terminal output and every report file share."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...guidance.config import RULE_FIELDS, SamplerConfig
from ..results import Analysis, Comparison, Evaluation, GroupSummary, StudyResult, Sweep
from ..statistics.estimates import IntervalEstimate
from ..statistics.hypothesis_tests import GUIDANCE_OFF, HypothesisTestResult
from .formats import format_value

type LabelFunction = Callable[[str], str]  # from a method's name to its display name

BEST_OF_PREFIX = "best-of-"
PHYSICS_NAMES = {"d4rl": "D4RL", "gymnasium": "stock Gymnasium"}
METHOD_DESCRIPTIONS = {
    "none": "the unguided planner",
    "actor": "the TD3+BC actor that was trained with the critic, with no planning",
    "pdg": "guidance after the denoiser: each step denoises the plan, then moves it along the value gradient",
    "dcg": "guidance before the denoiser: each step moves the plan along the value gradient, then denoises it",
    "diffuser": "value guidance as in Diffuser's released code",
    "cfg": "classifier-free guidance, conditioned on a high advantage",
    "drgd": "an unguided plan, refined by gradient steps through the denoiser",
    "dps": "diffusion posterior sampling: guidance by the gradient of the denoised plan's value",
    "mpgd": "manifold-preserving guidance: a gradient step on the denoised plan, with the unguided noise estimate",
    "smc": "Feynman-Kac steering: candidates are resampled by their value at each step",
}
DIAGNOSTIC_LABELS = {
    "promised": "predicted return",
    "realised": "actual return",
    "feasibility_error": "feasibility error",
}
GOOD_RANGE_NOTE = (
    "In the good range, the smoothed tuning score is below the chosen scale's by at most a tenth of the difference "
    "between the best and the worst scale. ≥ marks a range that reaches the lowest or highest scale tried."
)
# A metric has no preferred direction.
METRIC_OUTCOMES = {"better": "higher", "worse": "lower", "equivalent": "equal"}
# The sampler settings that are neither tuned nor, like `proposal`, reported on their own.
SHARED_FIELDS = [name for name in SamplerConfig.model_fields if name not in {*RULE_FIELDS, "blend", "proposal"}]


def format_estimate(estimate: IntervalEstimate, format_spec: str = ".1f") -> str:
    """Format `estimate` as "value [low, high]", or as its value alone if it has no interval."""
    value = format(estimate.value, format_spec)
    return f"{value} [{estimate.low:{format_spec}}, {estimate.high:{format_spec}}]" if estimate.bounds else value


def format_confidence(verdict: HypothesisTestResult) -> str:
    return "corrected" if verdict.confidence is None else f"{100 * verdict.confidence:.4g}%"


def get_quantity_name(summary: GroupSummary) -> str:
    return "score" if summary.is_normalized else "return"


def format_group_name(analysis: Analysis, summary: GroupSummary) -> str:
    return append_provenance(summary.name, analysis.select_evaluations(summary, next(iter(summary.methods))))


def format_sweep_name(sweep: Sweep) -> str:
    """Return the name of the figure of `sweep`, which is also the stem of its files."""
    return "sweep-" + re.sub(r"\W", "-", sweep.setting)


def append_provenance(name: str, evaluations: Iterable[Evaluation]) -> str:
    """Return `name` followed by the provenance of the training data, unless all of it is an original dataset."""
    provenances = dict.fromkeys(part for evaluation in evaluations for part in evaluation.data.provenance.split("+"))
    return name if set(provenances) == {"original"} else f"{name} ({', '.join(provenances)} data)"


def describe_verdicts(study: StudyResult) -> list[str]:
    """Return one sentence for the primary comparison of each group, and of all groups together."""
    return [
        _describe_verdict(study, summary, summary.comparisons[0]) for summary in study.summaries if summary.comparisons
    ]


def _describe_verdict(study: StudyResult, summary: GroupSummary, comparison: Comparison) -> str:
    verdict, first, second = comparison.verdict, study.get_label(comparison.first), study.get_label(comparison.second)
    if verdict.outcome == GUIDANCE_OFF:
        return (
            f"{summary.name}: guidance off. Both {first} and {second} ran at scale 0, so the rules were not compared."
        )
    conclusion = {
        "better": f"{first} is better than {second}",
        "worse": f"{first} is worse than {second}",
        "equivalent": f"{first} and {second} are equivalent within ±{summary.margin:g}",
        "inconclusive": f"{first} against {second} is inconclusive",
    }[verdict.outcome]
    difference, unit = verdict.corrected_difference, "points" if summary.is_normalized else "in return"
    interval = (
        f"{format_confidence(verdict)} interval {difference.low:+.1f} to {difference.high:+.1f}"
        if difference.bounds
        else f"too few {summary.unit} for an interval"
    )
    sentence = f"{summary.name}: {conclusion} ({difference.value:+.1f} {unit}; {interval})."
    if verdict.required_unit_count:
        sentence += f" About {verdict.required_unit_count:,} {summary.unit} would be needed to decide."
    if "episodes" in summary.unit:
        sentence += f" This holds for {'this checkpoint' if len(summary.planners) == 1 else 'these checkpoints'} only."
    return sentence


def describe_caveats(evaluations: Sequence[Evaluation], get_label: LabelFunction = str) -> list[str]:
    """Return the notes of a table of `evaluations`: everything but the rule in which its methods ran differently."""
    notes = [*describe_actor_mixing(evaluations, get_label), *_describe_sampler_differences(evaluations, get_label)]
    if budgets := dict.fromkeys(f"{entry.budget:g}" for entry in evaluations if entry.budget):
        notes.append(f"Methods were matched at up to {' or '.join(budgets)} denoiser plus value evaluations per step.")
    options = (f"{name} {value:g}" for entry in evaluations for name, value in entry.policy_options.items())
    if replanning := ", ".join(dict.fromkeys(options)):
        notes.append(f"Planners replanned with {replanning}.")
    if disabled := [entry for entry in evaluations if entry.is_guidance_off and not entry.is_baseline]:
        notes.append(f"Guidance was off (scale 0) for {_list_methods(disabled, evaluations, get_label)}.")
    if tasks := dict.fromkeys(entry.task.name for entry in evaluations if not entry.is_reproducible):
        notes.append(f"Episodes are unpaired: equal seeds do not reproduce an episode of {', '.join(tasks)}.")
    return notes


def describe_actor_mixing(evaluations: Sequence[Evaluation], get_label: LabelFunction = str) -> list[str]:
    """Return sentences that name the methods that used the actor's proposal, or none if no method did."""
    sampled = [entry for entry in evaluations if entry.sampler_config]
    by_weight: dict[float, list[Evaluation]] = defaultdict(list)
    for entry in sorted(sampled, key=lambda entry: -entry.actor_mixing_weight):
        by_weight[entry.actor_mixing_weight].append(entry)
    if not any(by_weight):
        return []
    usage = "; ".join(
        f"proposal {weight:g} for {_list_methods(entries, sampled, get_label)}" for weight, entries in by_weight.items()
    )
    sentences = [f"The actor's action was mixed into the plans: {usage}."]
    if _differs_within_planner(sampled, "proposal"):
        sentences.append("Differences between methods therefore include the actor's effect.")
    return sentences


def _describe_sampler_differences(evaluations: Sequence[Evaluation], get_label: LabelFunction) -> Iterator[str]:
    sampled = [entry for entry in evaluations if entry.sampler_config]
    sampled = [entry for entry in sampled if entry.budget or not entry.guidance.startswith(BEST_OF_PREFIX)]
    for name in SHARED_FIELDS:
        if _differs_within_planner(sampled, name):
            by_value: dict[str, list[Evaluation]] = defaultdict(list)
            for entry in sampled:
                by_value[format_value(getattr(entry.sampler_config, name))].append(entry)
            usage = (f"{value} for {_list_methods(entries, sampled, get_label)}" for value, entries in by_value.items())
            yield f"The methods differ in {name}: {'; '.join(usage)}."


def _differs_within_planner(evaluations: Sequence[Evaluation], name: str) -> bool:
    """Return whether two methods on one planner took different sets of values of the sampler setting `name`."""
    values: dict[str, dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))
    for entry in evaluations:
        values[entry.planner][entry.guidance].add(getattr(entry.sampler_config, name))
    return any(len(set(map(frozenset, by_method.values()))) > 1 for by_method in values.values())


def _list_methods(selected: Sequence[Evaluation], evaluations: Sequence[Evaluation], get_label: LabelFunction) -> str:
    """List the methods of `selected`, each with its planners unless those are all of its planners in `evaluations`."""
    names = []
    for method in dict.fromkeys(entry.guidance for entry in selected):
        planners = dict.fromkeys(entry.planner for entry in selected if entry.guidance == method)
        planner_count = len({entry.planner for entry in evaluations if entry.guidance == method})
        subset = ", ".join(planners) if len(planners) <= 3 else f"{len(planners)} of {planner_count} planners"
        names.append(get_label(method) + (f" (on {subset})" if len(planners) < planner_count else ""))
    return ", ".join(names)


def describe_methods(evaluations: Sequence[Evaluation], get_label: LabelFunction = str) -> list[str]:
    """Return definitions of the score and of each built-in method."""
    lines = []
    if any(evaluation.task.reference_returns for evaluation in evaluations):
        lines.append("score: the return of an episode, normalized so that a random policy gets 0 and an expert 100.")
    if any(evaluation.denoiser_evaluations for evaluation in evaluations):
        lines.append(
            "denoiser /step, value /step: forward and backward passes of one candidate through that network, "
            "per environment step. latency: the time of one planning call."
        )
    for method in dict.fromkeys(evaluation.guidance for evaluation in evaluations):
        if method in METHOD_DESCRIPTIONS:
            lines.append(f"{get_label(method)}: {METHOD_DESCRIPTIONS[method]}.")
        elif method.startswith(BEST_OF_PREFIX):
            count = method.removeprefix(BEST_OF_PREFIX)
            lines.append(f"{get_label(method)}: the plan with the highest value among {count} unguided plans.")
    return lines


def describe_conditions(evaluations: Sequence[Evaluation], get_label: LabelFunction = str) -> list[str]:
    """Return the data, physics, objective, tuning and seeds behind the scores."""
    lines = [
        f"{entry.task.name}: {entry.data.provenance} data ({entry.data.name}, {entry.data.transition_count:,} "
        f"transitions), {PHYSICS_NAMES[entry.task.physics]} physics"
        + "".join(f", {name} {format_value(value):.60}" for name, value in entry.task.arguments.items())
        + ("." if entry.task.reference_returns else "; no reference returns, so returns are not normalized.")
        for entry in evaluations
    ]
    lines += [f"{entry.data.name}: {note}" for entry in evaluations for note in entry.data.notes]
    lines += [
        f"Planned with {'; '.join(f'{key.replace("_", " ")} {text}' for key, text in entry.objective_spec.items())}."
        for entry in evaluations
        if entry.objective_spec
    ]
    if budgets := sorted({describe_tuning(entry) for entry in evaluations if not entry.is_baseline}):
        lines.append(f"Tuning of each guided method: {', or '.join(budgets)}.")
    if at_edge := [entry for entry in evaluations if entry.tuning and entry.tuning.is_at_edge]:
        methods = _list_methods(at_edge, evaluations, get_label)
        lines.append(f"The best scale lies at the edge of the searched range for {methods}, so a better one may exist.")
    lines += _describe_failures(evaluations, get_label)
    if len(list_backends(evaluations)) > 1:
        lines.append("Latencies come from different backends, named beside each. Compare them within one backend only.")
    intervals = dict.fromkeys(_describe_replanning(entry) for entry in evaluations if entry.sampler_config)
    seeds, replanning = evaluations[0].seeds, " or ".join(intervals) or "every step"
    return [*dict.fromkeys(lines), f"Episode seeds {seeds[0]} to {seeds[-1]}, replanning {replanning}."]


def _describe_failures(evaluations: Sequence[Evaluation], get_label: LabelFunction) -> list[str]:
    causes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for entry in evaluations:
        causes[entry.task.name, entry.guidance].update(filter(None, entry.failure_cause))
    return [
        f"{task}, {get_label(method)}: {counts.total()} episodes missed the goal: "
        f"{', '.join(f'{cause} ({count})' for cause, count in counts.most_common())}."
        for (task, method), counts in causes.items()
        if counts
    ]


def _describe_replanning(evaluation: Evaluation) -> str:
    if evaluation.replan_every == 1:
        return "every step"
    is_never = evaluation.task.time_limit is not None and evaluation.replan_every >= evaluation.task.time_limit
    return "never" if is_never else f"every {evaluation.replan_every} steps"


def describe_tuning(evaluation: Evaluation) -> str:
    if evaluation.tuning is None:
        return "none"
    source = "stored in the checkpoint and not run now" if evaluation.is_tuning_stored else "run for this comparison"
    return f"{evaluation.tuning.episode_count} episodes on other seeds, {source}"


def list_backends(evaluations: Iterable[Evaluation]) -> list[str]:
    return sorted({evaluation.backend for evaluation in evaluations if evaluation.backend})


def describe_statistics(study: StudyResult) -> str:
    """Return a paragraph on how the verdicts are computed."""
    correction = {
        "holm": "The primary comparison is not corrected. On each dataset, and overall, the others are corrected "
        "together by Holm's method, and each shows the interval at the level at which it was tested.",
        "bonferroni": "They have a Bonferroni correction, overall and among all datasets together.",
    }[study.correction]
    margins = {summary.margin for summary in study.summaries}
    sentences = ["Verdicts are based on paired t intervals.", correction]
    sentences += [f"Equivalent means that the whole interval lies within ±{margin:g}." for margin in margins if margin]
    if 0 in margins:
        sentences.append("Returns that are not normalized have no equivalence margin unless you set one.")
    return " ".join(sentences)
