"""Reference tracking: plan once with a learned prior, then execute the actions open loop in the true dynamics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..envs.vehicles import ARENA_HALF_WIDTH, HORIZON, VEHICLES, Array, Vehicle, make_circle_reference
from ..evaluate.config import compute_tuning_budget
from ..evaluate.report import plotting
from ..evaluate.report.formats import Table, format_csv
from ..evaluate.statistics.estimates import estimate_mean
from ..evaluate.tuning.search import ROUND_COUNT, ScaleSearch, Trial
from ..guidance.config import SamplerConfig
from ..guidance.rules import RULES
from ..guidance.sampler import sample
from ..guidance.schedules import GUIDANCE_SCHEDULES
from ..planner.checkpoint import PRETRAINED_DIRECTORY, read_checkpoint
from ..planner.model import Model
from ..utils.errors import make_unknown_name_error
from ..utils.files import write_atomically
from ..utils.pools import LocalPool
from ..utils.progress import show_progress
from ..utils.validation import check_integer
from .optimal_control import compute_optimal_states, compute_tracking_cost

TRACKING_RULES = ("none", "pdg", "dcg", "drgd")
OPTIMUM_LABEL = "optimum"
METRIC_NAMES = ("planned_cost", "executed_cost", "feasibility_error")
MAX_REFERENCE_COUNT = 1000
# The best scales lie just below those that diverge on a few references, so the budget is larger than usual.
TUNING_EPISODES, TUNING_SEED = 14, 2**40
# At full temperature, the noise would determine the actions before the positions can influence them.
SAMPLER_CONFIG = SamplerConfig(steps=32, sigma_max=15, sigma_min=0.01, temperature=0.1)
# DDIM moves a fifth of the way to each denoised sample, so this scale halves the distance to the reference.
INITIAL_SCALE = 2.5
SEARCHED_SCHEDULES = tuple(name for name in GUIDANCE_SCHEDULES if name != "ddpm")  # that one is for the DDPM solver
DIVERGENCE_THRESHOLD = 10 * ARENA_HALF_WIDTH


@dataclass(frozen=True)
class References:
    """Tracking problems, with the initial noise of their plans."""

    starts: Array  # (count, 4)
    positions: Array  # (count, HORIZON, 2)
    noise: Tensor  # (count, HORIZON, 6)

    def __getitem__(self, indices: slice | list[int]) -> References:
        return References(self.starts[indices], self.positions[indices], self.noise[indices])


@dataclass(frozen=True)
class TrackingRollouts:
    """Planned and executed states, each (count, HORIZON, 4). Each metric has shape (count,)."""

    references: References
    planned: Array
    executed: Array

    @property
    def planned_cost(self) -> Array:
        return compute_tracking_cost(self.planned, self.references.positions)  # type: ignore[no-any-return]

    @property
    def executed_cost(self) -> Array:
        return compute_tracking_cost(self.executed, self.references.positions)  # type: ignore[no-any-return]

    @property
    def feasibility_error(self) -> Array:
        return np.sqrt(np.square(self.planned - self.executed).sum(axis=2).mean(axis=1))


@dataclass(frozen=True)
class TrackingResult:
    """The result of `run_tracking_experiment`."""

    rollouts: dict[tuple[str, str, str], TrackingRollouts]
    """Keyed by vehicle, kind of reference, and rule."""
    tuned_configs: dict[tuple[str, str], SamplerConfig]
    """Keyed by vehicle and rule."""

    def to_records(self) -> list[dict[str, Any]]:
        """Return the metrics of every plan as JSON values."""
        return [
            {"vehicle": vehicle, "reference": kind, "rule": rule}
            | {name: getattr(rollouts, name).tolist() for name in METRIC_NAMES}
            for (vehicle, kind, rule), rollouts in self.rollouts.items()
        ]

    def build_tables(self) -> list[Table]:
        """Return the tables of the tuned settings and of the mean metrics."""
        setting_rows = [
            [vehicle, rule, config.format_values(RULES[rule].setting_names)]
            for (vehicle, rule), config in self.tuned_configs.items()
        ]
        metric_rows = [
            [*key, *(_format_mean(getattr(rollouts, name)) for name in METRIC_NAMES)]
            for key, rollouts in self.rollouts.items()
        ]
        tuning_title = f"Tuned on {compute_tuning_budget(TUNING_EPISODES)} plans per rule, for other references"
        metric_header = ["vehicle", "reference", "rule", *(name.replace("_", " ") for name in METRIC_NAMES)]
        return [
            Table(tuning_title, ["vehicle", "rule", "settings"], setting_rows, label_column_count=3),
            Table("Means with 95% intervals", metric_header, metric_rows, label_column_count=3),
        ]

    def write_files(self, output_directory: Path) -> Path:
        """Write a CSV file of every plan's metrics and the figure, and return the figure's path."""
        rows = [
            [*key, *values]
            for key, rollouts in self.rollouts.items()
            for values in zip(*(getattr(rollouts, name).tolist() for name in METRIC_NAMES), strict=True)
        ]
        header = ["vehicle", "reference", "rule", *METRIC_NAMES]
        write_atomically(output_directory / "track.csv", format_csv([header, *rows]))
        figure, panels = plotting.create_panels(len(self.rollouts), len(TRACKING_RULES) + 1, width=2.4, height=2.3)
        for panel, ((vehicle, kind, rule), rollouts) in zip(panels, self.rollouts.items(), strict=True):
            panel.plot(*rollouts.references.positions[0].T, color="#cccccc", linewidth=5, label="reference")
            panel.plot(*rollouts.planned[0, :, :2].T, color=plotting.get_color("dcg"), label="plan")
            panel.plot(*rollouts.executed[0, :, :2].T, "--", color=plotting.get_color("pdg"), label="rollout")
            panel.set_aspect("equal", "datalim")
            plotting.label_axes(panel, rule, y=f"{vehicle}, {kind}" if rule == TRACKING_RULES[0] else "")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        plotting.save_figure(figure, figure_path := output_directory / "track.png")
        return figure_path


def run_tracking_experiment(
    vehicle_names: Sequence[str] = tuple(VEHICLES),
    reference_count: int = 32,
    seed: int = 0,
    priors: Mapping[str, Path] | None = None,
) -> TrackingResult:
    """Tune each of `TRACKING_RULES` for each vehicle, and track a circle and random references with it.

    Args:
        vehicle_names: Keys of `VEHICLES`. Each runs in its own process.
        reference_count: The number of random references, and of noise draws for the circle.
        seed: Determines the references and the noise.
        priors: A checkpoint for each vehicle, instead of the pretrained ones.
    """
    check_integer("references", reference_count, 1, MAX_REFERENCE_COUNT)
    check_integer("seed", seed, 0, 2**32 - 1)
    for name in set(vehicle_names).difference(VEHICLES):
        raise make_unknown_name_error("vehicle", name, VEHICLES)
    prior_paths = {
        name: Path(priors[name]).resolve() if priors else PRETRAINED_DIRECTORY / f"{name}.safetensors"
        for name in vehicle_names
    }
    results, pool = {}, LocalPool(max(1, len(prior_paths)))
    with show_progress("vehicles", len(prior_paths)) as advance:
        for name, result in pool.map(partial(_track_vehicle, reference_count, seed), prior_paths.items()):
            results[name] = result
            advance(1)
    return TrackingResult(
        {key: rollouts for name in prior_paths for key, rollouts in results[name].rollouts.items()},
        {key: config for name in prior_paths for key, config in results[name].tuned_configs.items()},
    )


def _track_vehicle(reference_count: int, seed: int, job: tuple[str, Path]) -> tuple[str, TrackingResult]:
    name, prior_path = job
    vehicle, model, result = VEHICLES[name], read_checkpoint(prior_path).model, TrackingResult({}, {})
    # The training dataset has seed 0, and no reference may be one of its episodes.
    random = sample_references(vehicle, reference_count, seed + 1)
    start, positions = make_circle_reference()
    circles = References(
        np.tile(start, (reference_count, 1)), np.tile(positions, (reference_count, 1, 1)), random.noise
    )
    configs = dict.fromkeys(TRACKING_RULES, SAMPLER_CONFIG)
    configs["drgd"] = SAMPLER_CONFIG.replace(refinements=SAMPLER_CONFIG.steps)
    for rule in TRACKING_RULES[1:]:
        configs[rule] = result.tuned_configs[name, rule] = _tune_rule(model, vehicle, rule, configs[rule])
    for kind, references, distinct in (("circle", circles, circles[:1]), ("random", random, random)):
        for rule, config in configs.items():
            result.rollouts[name, kind, rule] = plan_and_execute(model, vehicle, rule, [config], references)
        optimal_states = compute_optimal_states(vehicle, distinct.starts, distinct.positions)
        result.rollouts[name, kind, OPTIMUM_LABEL] = TrackingRollouts(distinct, optimal_states, optimal_states)
    return name, result


def plan_and_execute(
    model: Model, vehicle: Vehicle, rule: str, configs: Sequence[SamplerConfig], references: References
) -> TrackingRollouts:
    """Plan for `references` and simulate the planned actions.

    `configs` holds one config, or one for each reference. They may differ only in `scale` and `shape`.
    """
    positions = torch.tensor(references.positions, dtype=torch.float32)
    # With this factor, a guidance weight of 1 moves each planned position onto the reference.
    cost_factor = HORIZON / (2 * model.normalizer.std[:2].square().mean())

    def compute_objective(x: Tensor, sigma: float) -> Tensor:
        return -cost_factor * compute_tracking_cost(model.to_plans(x), positions)  # type: ignore[no-any-return]

    guidance_weights = torch.tensor([config.get_guidance_weights() for config in configs]).T[:, :, None, None]
    with torch.no_grad():
        condition = model.build_condition(torch.tensor(references.starts).float())
        problem = replace(model.build_sampling_problem(condition, target=0.0, blend=0.0), objective=compute_objective)
        segments = sample(problem, RULES[rule], configs[0], [references.noise], list(guidance_weights))
        plans = model.normalizer.clip(model.to_plans(segments)).double().numpy()
    executed_states = vehicle.simulate(references.starts, model.spec.get_actions(plans))
    return TrackingRollouts(references, model.spec.get_observations(plans), executed_states)


def sample_references(vehicle: Vehicle, count: int, seed: int) -> References:
    """Return the paths of `count` episodes under random actions."""
    states, _ = vehicle.sample_episodes(count, HORIZON, seed)
    noise = np.random.default_rng([seed, 1]).standard_normal((count, HORIZON, 6), dtype=np.float32)
    return References(states[:, 0], states[..., :2], torch.from_numpy(noise))


def _tune_rule(model: Model, vehicle: Vehicle, rule: str, base_config: SamplerConfig) -> SamplerConfig:
    """Return the config that minimizes the executed cost, searching the guidance schedule too if `rule` has one."""
    references = sample_references(vehicle, compute_tuning_budget(TUNING_EPISODES), TUNING_SEED)
    options = {"shape": SEARCHED_SCHEDULES} if "shape" in RULES[rule].config_fields else {}
    search = ScaleSearch(
        base_config.replace(scale=INITIAL_SCALE), {**options, **RULES[rule].search_space}, TUNING_EPISODES
    )
    for round_index in range(ROUND_COUNT):
        batches: dict[tuple[tuple[float, float], ...], list[Trial]] = {}  # trials with equal noise levels share one
        for trial in search.propose_trials(round_index):
            batches.setdefault(tuple(trial.sampler_config.get_sigma_pairs()), []).append(trial)
        for trials in batches.values():
            configs = [trial.sampler_config for trial in trials for _ in trial.episodes]
            indices = [index for trial in trials for index in trial.episodes]
            rollouts = plan_and_execute(model, vehicle, rule, configs, references[indices])
            # A diverged plan still has bounded actions, which could score well by chance.
            is_stable = np.abs(rollouts.planned).max(axis=(1, 2)) < DIVERGENCE_THRESHOLD
            # The costs span orders of magnitude, and the search fits a smooth curve to the scores.
            scores = iter(np.where(is_stable, -np.log(rollouts.executed_cost), -np.inf).tolist())
            for trial in trials:
                search.record(trial, [next(scores) for _ in trial.episodes])
    return search.select_best()


def _format_mean(values: Array) -> str:
    estimate = estimate_mean([values])
    return f"{estimate.value:.4f}" + ("" if estimate.high is None else f" ± {estimate.high - estimate.value:.4f}")
