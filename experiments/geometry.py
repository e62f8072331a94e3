"""Compare the gradient rules with exact projected gradient descent, on manifolds where the optimum is known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..evaluate.report import plotting
from ..evaluate.report.formats import Table, format_csv
from ..guidance.config import SamplerConfig
from ..guidance.problem import SamplingProblem, SigmaFunction
from ..guidance.rules import RULES
from ..guidance.sampler import iterate_sampling_steps
from ..utils.errors import DiffplanError
from ..utils.files import write_atomically
from ..utils.validation import check_integer
from .toy_manifolds import TOY_MANIFOLDS, ToyManifold, sample_normal

type CostFunction = Callable[[Tensor], Tensor]

# The rules that differ in the order of the gradient step and the denoiser.
GEOMETRY_RULES = ("none", "pdg", "dcg", "diffuser", "drgd")
EXACT_DESCENT_LABEL = "projected gradient"
SAMPLE_COUNT, TRAINING_POINT_COUNT, MAX_DIMENSION = 64, 100_000, 200
PROJECTION_SIGMAS = [10 ** (-power / 4) for power in range(13)]
OFF_MANIFOLD_STD = 0.3  # of the points at which the denoiser is compared with the projection
MIN_PLOTTED_VALUE = 1e-10
# For the reference optimum. A step size below 1 / curvature always descends.
OPTIMUM_START_COUNT, OPTIMUM_STEP_SIZE, OPTIMUM_STEP_COUNT = 128, 0.9, 500


@dataclass(frozen=True)
class ConvergenceTrace:
    """The denoised samples of one rule at each step, averaged over the samples."""

    set: str
    objective: str
    rule: str
    distances: list[float]
    """From the manifold."""
    gaps: list[float]
    """The cost minus the constrained optimum. Negative only off the manifold."""


@dataclass(frozen=True)
class GeometryResult:
    """The result of `run_geometry_experiment`."""

    learned: bool
    traces: list[ConvergenceTrace]
    projection_errors: dict[str, list[float]]
    """For each manifold, ‖D(x, σ) − projection(x)‖ at each of `PROJECTION_SIGMAS`."""

    def build_tables(self) -> list[Table]:
        """Return the tables of the final step and of the projection errors."""
        final_rows = [
            [trace.set, trace.objective, trace.rule, f"{trace.distances[-1]:.1e}", f"{trace.gaps[-1]:+.1e}"]
            for trace in self.traces
        ]
        error_rows = [[name, *(f"{error:.1e}" for error in row[::4])] for name, row in self.projection_errors.items()]
        return [
            Table(
                f"After the last step, with {'learned' if self.learned else 'exact'} denoisers",
                ["set", "objective", "rule", "distance from set", "gap to optimum"],
                final_rows,
                label_column_count=3,
            ),
            Table(
                "Distance of the denoiser from the projection",
                ["set", *(f"σ = {sigma:g}" for sigma in PROJECTION_SIGMAS[::4])],
                error_rows,
            ),
        ]

    def write_files(self, output_directory: Path) -> Path:
        """Write a CSV file of every step and the figure, and return the figure's path."""
        figure_path = output_directory / ("geometry-learned.png" if self.learned else "geometry.png")
        rows = [
            [trace.set, trace.objective, trace.rule, step, *values]
            for trace in self.traces
            for step, values in enumerate(zip(trace.distances, trace.gaps, strict=True), 1)
        ]
        header = ["set", "objective", "rule", "step", "distance", "gap"]
        write_atomically(figure_path.with_suffix(".csv"), format_csv([header, *rows]))

        figure, panels = plotting.create_panels(5 * len(TOY_MANIFOLDS), 5, width=2.6, height=2.2)
        unused_panels = iter(panels)
        for name, errors in self.projection_errors.items():
            for objective in dict.fromkeys(trace.objective for trace in self.traces):
                traces = [trace for trace in self.traces if (trace.set, trace.objective) == (name, objective)]
                for field_name, y_label in (("distances", "distance from set"), ("gaps", "|gap to optimum|")):
                    panel = next(unused_panels)
                    for trace in traces:
                        values = [max(abs(value), MIN_PLOTTED_VALUE) for value in getattr(trace, field_name)]
                        style, color = ":" if trace.rule == EXACT_DESCENT_LABEL else "-", plotting.get_color(trace.rule)
                        panel.semilogy(range(1, len(values) + 1), values, style, color=color, label=trace.rule)
                    plotting.label_axes(panel, f"{name}, {objective}", "step", y_label)
            panel = next(unused_panels)
            panel.loglog(PROJECTION_SIGMAS, errors, ".-", color="black")
            plotting.label_axes(panel, f"{name}, denoiser", "σ", "distance from projection")
        for panel in panels:
            panel.minorticks_off()  # they would take most of the drawing time
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
        plotting.save_figure(figure, figure_path)
        return figure_path


def run_geometry_experiment(
    dimension: int = 10,
    steps: int = 50,
    scale: float = 0.5,
    seed: int = 0,
    train_denoiser: Callable[[Tensor], SigmaFunction] | None = None,
) -> GeometryResult:
    """Minimize two costs on each toy manifold with each of `GEOMETRY_RULES`.

    Args:
        dimension: Of the ambient space.
        steps: The number of denoising steps.
        scale: The guidance weight η.
        seed: Determines the costs and the noise.
        train_denoiser: Fits a denoiser to points of shape (count, dimension), to replace the exact one.
    """
    check_integer("dimension", dimension, 2, MAX_DIMENSION)
    check_integer("steps", steps, 2)
    generator = torch.Generator().manual_seed(check_integer("seed", seed, 0, 2**32 - 1))
    config = SamplerConfig.parse(
        {"scale": scale, "steps": steps, "sigma_max": 3.0, "sigma_min": 1e-3, "temperature": 1}
    )
    # drgd uses half of the steps to reach the manifold, and half to descend along it.
    drgd_config = config.replace(steps=steps - steps // 2, refinements=steps // 2, refine_sigma=0.01)
    configs = dict.fromkeys(GEOMETRY_RULES, config) | {"drgd": drgd_config}
    cost_functions, noise = _create_costs(dimension, generator), sample_normal(generator, SAMPLE_COUNT, dimension)
    traces, projection_errors = [], {}
    for name, create_manifold in TOY_MANIFOLDS.items():
        manifold = create_manifold(dimension)
        denoiser: SigmaFunction = manifold.denoise
        if train_denoiser:
            denoiser = train_denoiser(manifold.sample_points(TRAINING_POINT_COUNT, torch.Generator().manual_seed(seed)))
        perturbed = manifold.sample_points(SAMPLE_COUNT, generator) + OFF_MANIFOLD_STD * noise
        projection_errors[name] = [
            (denoiser(perturbed, sigma) - manifold.project(perturbed)).norm(dim=1).mean().item()
            for sigma in PROJECTION_SIGMAS
        ]
        for objective, cost in cost_functions.items():
            problem = SamplingProblem(denoiser, lambda x, sigma, cost=cost: -cost(x))  # type: ignore[misc]
            iterates = {
                rule: [denoised for _, denoised in iterate_sampling_steps(problem, RULES[rule], rule_config, [noise])]
                for rule, rule_config in configs.items()
            }
            start = manifold.project(config.sigma_max * noise)
            iterates[EXACT_DESCENT_LABEL] = list(iterate_projected_descent(manifold, cost, start, scale, steps))
            min_cost = find_min_cost(manifold, cost, generator)
            for rule, rule_iterates in iterates.items():
                points = torch.stack(rule_iterates)
                distances, gaps = (points - manifold.project(points)).norm(dim=2), cost(points) - min_cost
                if not gaps.isfinite().all():
                    raise DiffplanError(f"{rule} diverges on the {name} at scale={scale}; lower it")
                traces.append(
                    ConvergenceTrace(name, objective, rule, distances.mean(1).tolist(), gaps.mean(1).tolist())
                )
    return GeometryResult(train_denoiser is not None, traces, projection_errors)


def _create_costs(dimension: int, generator: torch.Generator) -> dict[str, CostFunction]:
    """Return two costs with a curvature of at most 1, whose unconstrained minimum lies off every manifold."""
    center = 1.5 * sample_normal(generator, dimension)
    rotation = torch.linalg.qr(sample_normal(generator, dimension, dimension)).Q
    weights = torch.linspace(0.5, 1, dimension, dtype=torch.float64)
    return {
        "convex": lambda x: ((x - center) @ rotation).square() @ weights / 2,
        "nonconvex": lambda x: ((x - center) @ rotation).square().log1p() @ weights / 2,
    }


def iterate_projected_descent(
    manifold: ToyManifold, cost: CostFunction, x: Tensor, step_size: float, step_count: int
) -> Iterator[Tensor]:
    """Yield the iterates of projected gradient descent from `x`, (count, dimension)."""
    for _ in range(step_count):
        (gradient,) = torch.autograd.grad(cost(x := x.detach().requires_grad_()).sum(), x)
        x = manifold.project(x.detach() - step_size * gradient)
        yield x


def find_min_cost(manifold: ToyManifold, cost: CostFunction, generator: torch.Generator) -> float:
    """Return the lowest cost that projected gradient descent reaches from many random starts."""
    starts = manifold.sample_points(OPTIMUM_START_COUNT, generator)
    *_, final_points = iterate_projected_descent(manifold, cost, starts, OPTIMUM_STEP_SIZE, OPTIMUM_STEP_COUNT)
    return cost(final_points).min().item()
