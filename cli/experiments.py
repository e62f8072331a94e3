"""The commands of the experiments that show why the order of guidance and denoising matters."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from . import options

VehicleNames = Annotated[tuple[Literal["double-integrator", "unicycle"], ...], Parameter(consume_multiple=True)]


def run_geometry(
    *,
    out: Path = Path("figures"),
    learned: bool = False,
    dimension: int = 10,
    steps: int = 50,
    scale: float = 0.5,
    seed: int = 0,
    json: options.Json = False,
) -> None:
    """Run the gradient rules on a subspace, a box and a sphere, where the optimum is known.

    Args:
        out: The directory for the figure and a CSV file of every step.
        learned: Train a denoiser for each set instead of using the exact one.
        dimension: The dimension of the ambient space.
        steps: The number of denoising steps.
        scale: The guidance weight η.
        seed: Determines the objectives and the noise.
    """
    from ..experiments.geometry import run_geometry_experiment
    from ..experiments.priors import train_point_denoiser
    from ..utils.files import check_writable
    from .output import print_blocks, print_json

    out = check_writable(out / "geometry.png").parent
    result = run_geometry_experiment(dimension, steps, scale, seed, train_point_denoiser if learned else None)
    figure_path = result.write_files(out)
    if json:
        print_json(asdict(result))
    else:
        print_blocks([*result.build_tables(), f"Figure: {figure_path}"])


def run_track(
    *,
    out: Path = Path("figures"),
    vehicle: VehicleNames = ("double-integrator", "unicycle"),
    references: int = 32,
    seed: int = 0,
    train: Path | None = None,
    json: options.Json = False,
) -> None:
    """Track reference paths with a learned prior, and execute the plans open loop.

    Args:
        out: The directory for the figure and a CSV file of each plan's metrics.
        vehicle: The vehicles to run.
        references: The number of random references, and of noise draws for the circle.
        seed: Determines the references and the noise.
        train: Train the priors in this directory, or reuse those there, instead of the pretrained ones.
    """
    from ..utils.files import check_writable
    from ..utils.pools import LocalPool

    out = check_writable(out / "track.png").parent
    with LocalPool(max(1, len(set(vehicle)))).preload_module("diffplan.experiments.tracking"):
        from ..experiments.tracking import run_tracking_experiment
        from .output import print_blocks, print_json

    priors: dict[str, Path] | None = None
    if train:
        from ..experiments.priors import train_vehicle_prior

        priors = {name: train_vehicle_prior(name, train / name) for name in vehicle}
    result = run_tracking_experiment(vehicle, references, seed, priors)
    figure_path = result.write_files(out)
    if json:
        print_json({"results": result.to_records()})
    else:
        print_blocks([*result.build_tables(), f"Figure: {figure_path}"])
