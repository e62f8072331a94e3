"""Helpers that the training tests share."""

import json
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tomli_w
import torch
from conftest import TINY_CONFIG, make_columns

from diffplan.planner.checkpoint import read_checkpoint
from diffplan.train import train
from diffplan.train.builder import build_training
from diffplan.train.run_directory import RunDirectory
from diffplan.train.training import load_dataset_and_config
from diffplan.utils.validation import merge_dicts

OPTIONAL_FEATURES = {
    "actor_critic": {"ensemble_size": 2, "use_double_q": False, "relative": True},
    "denoiser": {"stray_share": 0.25},
}


def make_tiny_keywords(**overrides):
    return merge_dicts(TINY_CONFIG | {"task": "hopper"}, overrides)


def train_tiny(out, dataset=None, **overrides):
    return train(make_columns() if dataset is None else dataset, out, **make_tiny_keywords(**overrides))


def build_tiny(dataset=None, **overrides):
    source = make_columns() if dataset is None else dataset
    return build_training(*load_dataset_and_config(source, None, make_tiny_keywords(**overrides)), torch.device("cpu"))


@contextmanager
def interrupt_after_first_save():
    """Raise KeyboardInterrupt once training has saved its state, and expect the block to end with it."""
    save_state = RunDirectory.save_state

    def save_and_interrupt(*arguments):
        save_state(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunDirectory, "save_state", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            yield


def read_weights_hash(run):
    return read_checkpoint(run).weights_hash


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def write_command_inputs(**overrides):
    """Write hopper.npz and tiny.toml, and return the arguments of a `train` command that reads them."""
    np.savez("hopper.npz", **make_columns())
    config = merge_dicts(TINY_CONFIG, overrides)
    del config["trust_rows"]
    Path("tiny.toml").write_text(tomli_w.dumps(config))
    return ["train", "hopper.npz", "--config", "tiny.toml", "--trust-rows"]


class BanditEnv(gymnasium.Env):
    """The reward is the action, whose bounds are neither symmetric nor representable in float32."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(0.7, 4.3, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), float(action[0]), False, False, {}


def make_bandit_columns(transition_count):
    actions = np.random.default_rng(0).uniform(0.7, 4.3, (transition_count, 1))
    return {"observations": 0 * actions, "actions": actions, "rewards": actions, "terminals": 0 * actions}


def make_maze_columns(episode_count=10, episode_length=120):
    """Return random walks with the dimensions of Maze2D, which start at alternate ends of a corridor of the U-maze."""
    columns = make_columns([episode_length] * episode_count, [False] * episode_count, dims=(4, 2))
    steps = 0.02 * columns["actions"].reshape(episode_count, episode_length, 2)
    starts = np.resize([[1.0, 1.0], [1.0, 3.0]], (episode_count, 1, 2))
    columns["observations"][:, :2] = (starts + steps.cumsum(axis=1)).reshape(-1, 2)
    columns["observations"][:, 2:] = columns["actions"]
    del columns["next_observations"]
    return columns
