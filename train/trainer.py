"""The training loop of all stages."""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..planner.backend.devices import CudaGraphFunction, has_fast_bfloat16
from ..utils.errors import DiffplanError
from ..utils.progress import AdvanceFunction, logger, show_progress
from .optimizer import MuonAdamW
from .run_directory import Metrics, RunDirectory
from .stage import Stage
from .threads import open_thread_pool

WARMUP_STEPS = 100
DECAY_FRACTION = 0.6  # of the gradient steps, over which the learning rate decays to 0
LOG_INTERVAL = 100
VALIDATION_BATCH_SIZE = 1024

type UpdateFunction = Callable[[int], Tensor]


@contextmanager
def seed_initialization(seed: int) -> Iterator[None]:
    """Seed torch's global generator, which initializes weights, and restore the caller's state afterward."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Trainer(nn.Module):
    """Trains phases sequentially, and the stages of each phase concurrently.

    Resuming needs only its state dict and the metrics, which record the last step of each stage.
    """

    def __init__(self, phases: Sequence[Sequence[Stage]], seed: int) -> None:
        super().__init__()
        stages = list(chain(*phases))
        if len(set(names := [stage.name for stage in stages])) < len(names):
            raise DiffplanError(f"each stage needs its own name, got {names}")
        self.phases, self._seed, self._device = phases, seed, stages[0].indices.training.device
        self._uses_bfloat16 = has_fast_bfloat16(self._device)
        dtype = torch.bfloat16 if self._uses_bfloat16 else torch.float32
        self._optimizers = {
            stage: MuonAdamW(stage.get_trainable_parameters(), stage.config.weight_decay, dtype) for stage in stages
        }
        self.stages, self.optimizers = nn.ModuleList(stages), nn.ModuleList(self._optimizers.values())

    def fit(self, directory: RunDirectory, save_every: int, log_record: Callable[[dict[str, Any]], None]) -> Metrics:
        """Train from the last saved state, and return the metrics of the whole run.

        Args:
            directory: Where the state is loaded from and saved to.
            save_every: The gradient steps of a phase's longest stage between saves.
            log_record: Called with each new metrics record, once it is saved.
        """
        if metrics := directory.load_state(self):
            logger.info(f"resuming {directory.path} after {metrics[-1]['stage']} step {metrics[-1]['step']}")
        for number, phase in enumerate(self.phases, 1):
            label = f"{number}/{len(self.phases)} {', '.join(stage.name for stage in phase)}"
            total_steps = sum(stage.config.gradient_steps for stage in phase)
            completed_steps = total_steps - sum(_count_remaining_steps(phase, metrics).values())
            with (
                show_progress(label, total_steps, completed_steps) as advance,
                closing(self._iterate_rounds(phase, metrics, save_every, advance)) as rounds,
            ):
                for records in rounds:
                    directory.save_state(self, metrics)
                    for record in records:
                        log_record(record)
                    last_losses = {record["stage"]: f"{record['loss']:.4g}" for record in records}
                    advance(0, note="loss " + ", ".join(last_losses.values()))
            for stage in phase:
                stage.eval()
                last = next(record for record in reversed(metrics) if record["stage"] == stage.name)
                suffix = "" if last["validation_loss"] is None else f", validation loss {last['validation_loss']:.4g}"
                logger.info(f"{stage.name}: {last['step']} gradient steps, loss {last['loss']:.4g}{suffix}")
        return metrics

    def make_update_function(self, stage: Stage) -> UpdateFunction:
        """Return a function that takes gradient step number `step` of a prepared `stage`, and returns its loss."""
        optimizer, generator = self._optimizers[stage], torch.Generator(self._device)

        def update_parameters(learning_rate: Tensor) -> Tensor:
            indices = stage.indices.training
            samples = torch.randint(len(indices), (stage.config.batch_size,), generator=generator, device=self._device)
            with self._autocast():
                losses = stage.compute_losses(indices[samples], generator)
            optimizer.step(losses.sum(), learning_rate)
            stage.update_targets()
            return losses[0].detach()

        graphed_update = CudaGraphFunction(update_parameters, self._device, generator)
        stage_index = list(self._optimizers).index(stage)
        first_seed = int(np.random.SeedSequence([self._seed, stage_index]).generate_state(1)[0])

        def take_step(step: int) -> Tensor:
            generator.manual_seed(first_seed + step)  # seeding each step leaves no random state to save
            total = stage.config.gradient_steps
            factor = min((step + 1) / min(WARMUP_STEPS, total), 1.0, (total - step) / (DECAY_FRACTION * total))
            return graphed_update(torch.full((), stage.config.learning_rate * factor, device=self._device))

        return take_step

    def _iterate_rounds(
        self, phase: Sequence[Stage], metrics: Metrics, round_size: int, advance: AdvanceFunction
    ) -> Generator[Metrics]:
        """Advance all stages by equal fractions, the longest by `round_size` steps, and yield the new records.

        The records are also appended to `metrics`.
        """
        with self._autocast():
            for stage in phase:  # including finished stages, because calibration reads what they prepare
                stage.prepare()
        with open_thread_pool(len(phase), self._device) as (map_stages, cancel_event):
            updates = {stage: self.make_update_function(stage) for stage in phase}
            while remaining_steps := _count_remaining_steps(phase, metrics):
                max_count, jobs = max(round_size, *remaining_steps.values()), []
                for stage, count in remaining_steps.items():
                    start = stage.config.gradient_steps - count
                    jobs.append(
                        (stage, updates[stage], range(start, start + math.ceil(count * round_size / max_count)))
                    )
                train_stage = partial(self._train_stage, advance, cancel_event)
                records = list(chain(*map_stages(train_stage, *zip(*jobs, strict=True))))
                for record in records:  # from the steps of each record to those of the whole run
                    record["update"] += metrics[-1]["update"] if metrics else 0
                    metrics.append(record)
                yield records

    def _train_stage(
        self,
        advance: AdvanceFunction,
        cancel_event: threading.Event,
        stage: Stage,
        update: UpdateFunction,
        steps: range,
    ) -> Metrics:
        records: Metrics = []
        start_time, losses = time.perf_counter(), []
        for step in steps:
            if cancel_event.is_set():
                return []
            losses.append(update(step))
            advance(1)
            if step == steps[-1] or (step + 1) % LOG_INTERVAL == 0:
                loss = torch.stack(losses).mean().item()
                validation_loss = self._compute_validation_loss(stage) if step == steps[-1] else None
                if not math.isfinite(loss + (validation_loss or 0)):
                    raise DiffplanError(
                        f"the {stage.name} loss is not finite at step {step + 1}; lower its learning_rate from "
                        f"{stage.config.learning_rate:g}"
                    )
                records.append(
                    {
                        "stage": stage.name,
                        "step": step + 1,
                        "loss": loss,
                        "validation_loss": validation_loss,
                        "seconds": round(time.perf_counter() - start_time, 3),
                        "update": len(losses),
                    }
                )
                start_time, losses = time.perf_counter(), []
        return records

    def _compute_validation_loss(self, stage: Stage) -> float | None:
        indices, generator = stage.indices.validation, torch.Generator(self._device).manual_seed(0)
        if not len(indices):
            return None
        stage.eval()  # a user's network may have dropout or batch normalization
        with torch.no_grad(), self._autocast():
            batches = indices.split(VALIDATION_BATCH_SIZE)
            total = sum(stage.compute_losses(batch, generator)[0].item() * len(batch) for batch in batches)
        stage.train()
        return total / len(indices)

    def _autocast(self) -> torch.autocast:
        device_type = "cuda" if self._device.type == "cuda" else "cpu"
        return torch.autocast(device_type, torch.bfloat16, enabled=self._uses_bfloat16, cache_enabled=False)


def _count_remaining_steps(phase: Sequence[Stage], metrics: Metrics) -> dict[Stage, int]:
    """Return the remaining gradient steps of each unfinished stage."""
    last_steps = {record["stage"]: record["step"] for record in metrics}
    return {stage: count for stage in phase if (count := stage.config.gradient_steps - last_steps.get(stage.name, 0))}
