"""One training run: from a dataset and a config to a checkpoint in a run directory."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..planner.backend.devices import select_device, translate_device_errors
from ..planner.checkpoint import Checkpoint, Metadata, write_checkpoint
from ..utils.errors import DiffplanError
from ..utils.files import lock_directory, write_atomically
from ..utils.progress import logger
from ..utils.provenance import DataSummary
from ..utils.validation import check_boolean, check_integer, drop_none_values
from ..utils.wandb_log import open_wandb_run
from .builder import TrainingSetup, build_training
from .calibration import calibrate_presets
from .config import TrainConfig
from .critics.state_value import compute_return_scale
from .goal_defaults import ROUTE_REPLAN_INTERVAL
from .offline import REPORT_FILENAME, measure_offline
from .rewards import has_reward_signal
from .run_directory import MANIFEST_FILENAME, Metrics, RunDirectory


@dataclass(frozen=True)
class RunOptions:
    """How a run is executed. None of these options is part of its signature."""

    device: str = "cpu"
    save_every: int = 500
    wandb: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise DiffplanError(f"device must be a string such as 'cpu' or 'cuda', got {self.device!r:.40}")
        check_integer("save_every", self.save_every, minimum=1)
        check_boolean("wandb", self.wandb)


@dataclass(frozen=True)
class Run:
    """The inputs and the output path of a training run."""

    dataset: Dataset = field(repr=False)
    data_summary: DataSummary
    config: TrainConfig
    path: Path
    base: Checkpoint | None = None
    """A planner whose denoiser is frozen and reused."""
    has_custom_reward: bool = False
    held_out: Dataset | None = field(default=None, repr=False)
    """If the task has no simulator, the transitions that `dataset` omits."""

    def compute_signature(self) -> dict[str, Any]:
        """Return JSON values that are equal for two runs if and only if one may resume the other."""
        return drop_none_values(
            config=self.config.model_dump(mode="json"),
            task=self.dataset.task.model_dump(mode="json"),
            data=self.data_summary.sha256,
            base=self.base.weights_hash if self.base else None,
        )

    @contextmanager
    def open_directory(self) -> Iterator[RunDirectory]:
        """Lock and yield the run directory. Raises `DiffplanError` if it holds another run or other files."""
        with lock_directory(self.path, MANIFEST_FILENAME):
            yield RunDirectory(self.path, self.config, self.data_summary, self.compute_signature())

    @translate_device_errors()
    def execute(self, options: RunOptions) -> None:
        """Train or resume, and write the checkpoint. A finished run is left unchanged."""
        base_model = self.base.model if self.base else None
        setup = build_training(self.dataset, self.config, select_device(options.device), base_model)
        with self.open_directory() as directory:
            if directory.checkpoint_path.exists():
                logger.info(f"{self.path} is already finished")
            else:
                metrics = self._fit(setup, directory, options)
                if setup.value_stage:
                    return_scale = compute_return_scale(setup.segments, self.config)
                    statistics = setup.model.value_statistics = setup.value_stage.compute_statistics(return_scale)
                    if not self.config.value.normalize_gradient:
                        statistics.gradient_norm.copy_(1 / statistics.label_std)
                metadata = self._build_metadata(setup, metrics)
                if self.held_out:
                    model = copy.deepcopy(setup.model).cpu().requires_grad_(False)
                    self._write_offline_report(Checkpoint(str(self.path), model, metadata), self.held_out)
                write_checkpoint(directory.checkpoint_path, setup.model, metadata)
            directory.remove_state()

    def _write_offline_report(self, checkpoint: Checkpoint, held_out: Dataset) -> None:
        try:
            measurements = measure_offline(checkpoint, held_out)
        except DiffplanError as error:  # the trained planner must still be saved
            measurements = {"error": str(error)}
        report = {"has_simulator": False, "notes": self.data_summary.notes} | measurements
        write_atomically(self.path / REPORT_FILENAME, json.dumps(report, indent=2))

    def _fit(self, setup: TrainingSetup, directory: RunDirectory, options: RunOptions) -> Metrics:
        task, summary, config = self.dataset.task, self.data_summary, self.config
        source = f"{summary.name} ({summary.provenance}, {summary.transition_count:,} transitions)"
        target = f"for {task.name}" if task.has_simulator else "with no simulator"
        logger.info("\n".join([f"training on {source} {target} on {setup.segments.device}", *summary.notes]))
        for stage in chain(*setup.trainer.phases):
            if (cap := config.max_gradient_steps) and (steps := stage.config.gradient_steps) > cap:
                logger.info(f"steps = {cap} does not cap the {stage.name} stage, whose table sets steps = {steps}")
        wandb_config = {"config": config.model_dump(), "data": summary.model_dump(), "task": task.model_dump()}
        wandb_options = {"id": directory.run_id, "resume": "allow", "name": self.path.name, "dir": self.path}
        with open_wandb_run(options.wandb, "train", wandb_config, **wandb_options) as log:
            return setup.trainer.fit(directory, options.save_every, lambda record: log(_to_wandb_row(record)))

    def _build_metadata(self, setup: TrainingSetup, metrics: Metrics) -> Metadata:
        config = self.config
        if (proposal := config.sampler_config.proposal) and not setup.model.can_mix_actor:
            logger.info(f"planning.proposal = {proposal} is ignored: it needs an actor, and plans that contain actions")
            config = config.replace(sampler_config=config.sampler_config.replace(proposal=0.0))
        if config.prior_only and config.goals.stitch:  # there is no value to rank candidates
            config = config.replace(sampler_config=config.sampler_config.replace(candidates=1))
        return Metadata(
            task=self.dataset.task,
            data=self.data_summary,
            train_config=self.config.model_dump(mode="json"),
            validation_losses=drop_none_values(**{record["stage"]: record["validation_loss"] for record in metrics}),
            sampler_config=config.sampler_config,
            replan_every=ROUTE_REPLAN_INTERVAL if config.goals.stitch else 1,
            presets=calibrate_presets(setup, config, has_reward_signal(self.dataset)),
            has_custom_reward=self.has_custom_reward,
        )


def _to_wandb_row(record: dict[str, Any]) -> dict[str, Any]:
    losses = drop_none_values(loss=record["loss"], validation_loss=record["validation_loss"])
    return {"update": record["update"]} | {f"{record['stage']}/{name}": loss for name, loss in losses.items()}
