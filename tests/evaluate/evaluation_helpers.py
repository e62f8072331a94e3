"""Options, rules and fixtures that the tests of evaluation share."""

import pytest

from diffplan.evaluate.rollout import runner, worker
from diffplan.evaluate.tuning.tuner import FIRST_TUNING_SEED
from diffplan.planner.checkpoint import read_checkpoint, write_checkpoint

FAST_OPTIONS = {"episodes": 4, "workers": 1, "best_of": 0, "steps": 2}
RULE_SOURCE = """
import diffplan

@diffplan.rule(search={"fraction": [0.25, 1.0]})
def custom(x, step, fraction=0.5):
    return x, step.denoise(x + fraction * step.push(x))
"""


def no_op_rule(x, step):
    return x, step.denoise(x)


class JobLog(list):
    """The jobs that reached a worker."""

    @property
    def seeds(self):
        return [seed for job in self for seed in job.seeds]

    @property
    def tuning_seeds(self):
        return [seed for seed in self.seeds if seed >= FIRST_TUNING_SEED]


@pytest.fixture(name="jobs")
def record_jobs(monkeypatch):
    log = JobLog()
    monkeypatch.setattr(runner, "run_job", lambda pair: log.append(pair[1]) or worker.run_job(pair))
    return log


def write_presets(source, path, **changes_by_rule):
    """Write a copy of the checkpoint `source` with changed presets, and return `path`."""
    checkpoint = read_checkpoint(source)
    presets = dict(checkpoint.metadata.presets)
    for name, changes in changes_by_rule.items():
        presets[name] = presets[name].replace(sampler_config=presets[name].sampler_config.replace(**changes))
    write_checkpoint(path, checkpoint.model, checkpoint.metadata.replace(presets=presets))
    return path


def index_evaluations(study):
    return {evaluation.guidance: evaluation for evaluation in study.evaluations}


def index_outcomes(summary):
    return {(pair.first, pair.second): pair.verdict.outcome for pair in summary.comparisons}
