"""A study on tiny Pendulum datasets, and the fixtures that write and observe it."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tomli_w
from conftest import TINY_CONFIG

from diffplan.study import runner
from diffplan.train.run import Run

TRAIN_CONFIG = {key: TINY_CONFIG[key] for key in TINY_CONFIG if key != "trust_rows"}
TRAIN_CONFIG |= {"task": "Pendulum-v1", "time_limit": 10}
USER_CODE = """
import diffplan

@diffplan.rule(label="Custom", search={"share": [0.5, 1.0]})
def custom(x, step, share=1.0):
    return x, step.denoise(x + share * step.push(x))

def compute_height(plan):
    return plan.observations[:, 1:, 0].mean(dim=1)

def clip_actions(plan):
    return plan.observations, plan.actions.clamp(-0.5, 0.5)

def effort(episode):
    return float(abs(episode.actions).mean())
"""


def write_pendulum_dataset(path, seed):
    env, generator, transitions = gymnasium.make("Pendulum-v1", max_episode_steps=10), np.random.default_rng(seed), []
    for episode in range(12):
        observation, truncated = env.reset(seed=100 * seed + episode)[0], False
        while not truncated:
            action = generator.uniform(-2, 2, 1).astype(np.float32)
            next_observation, reward, _, truncated, _ = env.step(action)
            transitions.append((observation, action, reward, next_observation, False, truncated))
            observation = next_observation
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez(path, **dict(zip(names, map(np.array, zip(*transitions, strict=True)), strict=True)))


@pytest.fixture
def write_study():
    """Return a function that writes a study file outside the working directory, since its paths are relative to it."""
    Path("paper").mkdir()
    Path("paper/rules.py").write_text(USER_CODE)
    for seed, name in enumerate("ab"):
        write_pendulum_dataset(f"paper/{name}.npz", seed)

    def write_file(**changes):
        values = {"guidance": ["dcg"], "episodes": 2, "tune": False, "data": {"Row A": "a.npz"}, "train": TRAIN_CONFIG}
        Path("paper/study.toml").write_text(tomli_w.dumps(values | changes), encoding="utf-8")
        return "paper/study.toml"

    return write_file


@pytest.fixture
def trained_directories(monkeypatch):
    """Record the directories in which training starts, and skip the report, which takes longer than the rest."""
    directories, execute = [], Run.execute

    def record_run(run, options):
        directories.append(run.path.relative_to(Path.cwd()))
        return execute(run, options)

    monkeypatch.setattr(Run, "execute", record_run)
    monkeypatch.setattr(runner, "write_report", lambda study, directory: None)
    return directories
