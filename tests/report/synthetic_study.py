"""Synthetic evaluations whose correct statistics are known."""

import numpy as np

from diffplan import Settings
from diffplan.evaluate import Evaluation, Study
from diffplan.evaluate.analysis import analyze_pairs, analyze_sweep, select_pairs
from diffplan.planner.metadata import TuningRecord
from diffplan.utils.provenance import DataSummary, Task

METHOD_MEANS = {"none": 40, "actor": 70, "pdg": 60, "dcg": 66, "custom": 75}
SPECIAL_CHARACTERS = "=a_<b>&$x^$|% σ"
TRIAL_SCORES = {0: 40.0, 0.25: 45.0, 0.5: 58.0, 1: 60.0, 2: 59.0, 4: 20.0}


def make_evaluation(dataset, training_seed, method, scores):
    """Return an evaluation on a task whose returns equal its scores."""
    count, is_guided = len(scores), method not in ("none", "actor")
    trials = [
        {"scale": scale, "family": "", "score": score, "episode_count": 9, "standard_error": 2, "smoothed_score": score}
        for scale, score in TRIAL_SCORES.items()
    ]
    trials.append({"scale": 1, "family": "shape sigma", "score": 30, "episode_count": 2})
    progress = [(10 + training_seed, 50.0), (40, 55.0 + training_seed), (90, 60.0)]
    tuning = TuningRecord(
        episode_count=90, physics="d4rl", replan_every=1, trials=trials, progress=progress, good_scale_range=(0.5, 2)
    )
    data = DataSummary(
        name="data", provenance="original", sha256="0", transition_count=9, episode_count=1, mean_return=45
    )
    return Evaluation(
        planner=f"{dataset}/{training_seed}", guidance=method, score=np.mean(scores), score_interval=None,
        mean_return=np.mean(scores), return_interval=None, termination_count=0, latency_ms=0.01 * len(method),
        returns=list(scores), seeds=range(count), steps=[9] * count, fell=[False] * count,
        promised=list(scores), realised=[70.0] * count, feasibility_error=[0.1] * count,
        sampler_config=None if method == "actor" else Settings(scale=float(is_guided)),
        method_settings={"scale": 1} if is_guided else {}, is_baseline=not is_guided, is_guidance_off=method == "none",
        tuning=tuning if is_guided else None, replan_every=1, data=data, training_seed=training_seed,
        task=Task(name="hopper", physics="d4rl", reference_returns=(0, 100)),
        weights_sha256="0", versions={}, backend="onnx",
    )  # fmt: skip


def make_analysis(datasets=("A", "B"), seed_count=3, shift=0, transform=lambda evaluation: evaluation, episode_count=5):
    generator = np.random.default_rng(shift)
    evaluations = [
        transform(make_evaluation(dataset, seed, method, generator.normal(mean + shift + 10 * index, 8, episode_count)))
        for index, dataset in enumerate(datasets)
        for seed in range(seed_count)
        for method, mean in METHOD_MEANS.items()
    ]
    groups = {dataset: [f"{dataset}/{seed}" for seed in range(seed_count)] for dataset in datasets}
    return analyze_pairs(evaluations, groups, select_pairs(["dcg", "pdg", "custom", "none", "actor"], "custom"), None)


def make_study(**options):
    return Study(**dict(make_analysis(**options)))


def make_sweep_study(setting="steps", values=(2, 4, 16), **options):
    points = [(value, make_analysis(shift=3 * index, **options)) for index, value in enumerate(values)]
    return Study(**dict(points[0][1]), sweeps=[analyze_sweep(setting, points)])


def set_sampler(methods, **changes):
    """Return a transform that applies `changes` to the sampler config of `methods`."""

    def transform(evaluation):
        if evaluation.guidance not in methods:
            return evaluation
        return evaluation.replace(sampler_config=evaluation.sampler_config.replace(**changes))

    return transform


def get_seed_means(analysis, group_index, method):
    evaluations = analysis.select_evaluations(analysis.groups[group_index], method)
    return np.array([np.mean(evaluation.returns) for evaluation in evaluations])


def join_blocks(blocks):
    return "\n".join(block if isinstance(block, str) else block.to_markdown() for block in blocks)
