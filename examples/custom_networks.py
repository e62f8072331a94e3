"""A custom backbone, critic and solver. As a script, this trains a small planner with them on random Pendulum data.

python examples/custom_networks.py [RUN]
diffplan evaluate RUN --backbone examples/custom_networks.py:Mixer --solver examples/custom_networks.py:step_half_eta
"""

import math
import sys

import gymnasium
import numpy as np
import torch
from torch import nn

import diffplan
from diffplan.train import Critic, Stage, train


class Mixer(diffplan.Backbone):
    """An MLP-Mixer with one block for each of `hidden_dims`."""

    def __init__(self, channel_count, horizon, hidden_dims, embedding_dim):
        super().__init__(channel_count, horizon, hidden_dims, embedding_dim)
        dim = hidden_dims[0]
        self.input, self.output = nn.Linear(channel_count, dim), nn.Linear(dim, channel_count)
        self.context = nn.Linear(embedding_dim, dim)
        self.time_layers = nn.ModuleList(nn.Linear(horizon, horizon) for _ in hidden_dims)
        self.channel_layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, width), nn.SiLU(), nn.Linear(width, dim))
            for width in hidden_dims
        )

    def forward(self, x, embedding):
        hidden = self.input(x) + self.context(embedding).unsqueeze(1)
        for time_layer, channel_layer in zip(self.time_layers, self.channel_layers, strict=True):
            hidden = hidden + time_layer(hidden.mT).mT
            hidden = hidden + channel_layer(hidden)
        return self.output(hidden)


class ReturnStage(Stage):
    """Regress the mean discounted reward of the next `critic.n_step` steps on the observation."""

    name = "monte_carlo"

    def __init__(self, segments, config):
        network = nn.Sequential(nn.Linear(segments.spec.condition_dim, 64), nn.SiLU(), nn.Linear(64, 1))
        super().__init__(network, segments.transition_indices, config.critic)
        self.segments = segments

    def predict(self, indices):
        return self.network(self.segments.get_conditions(indices))[:, 0].float()

    def compute_losses(self, indices, generator):
        returns = self.segments.compute_n_step_return(indices, self.config.n_step, self.config.discount).returns
        targets = returns / (self.segments.reward_scale * self.config.n_step)
        return (self.predict(indices) - targets).square().mean().reshape(1)


class MonteCarloCritic(Critic):
    """Label each segment with the increase of the predicted return from its first state to its last."""

    def __init__(self, model, segments, config):
        super().__init__(model, segments, config)
        self.stages = [ReturnStage(segments, config)]

    def compute_labels(self):
        values = torch.cat([self.stages[0].predict(indices) for indices in self.segments.split_all_indices()])
        step_counts = self.segments.remaining_steps.clamp(max=self.segments.spec.span) - 1
        return values[torch.arange(len(values), device=values.device) + step_counts] - values


@diffplan.solver(stochastic=True)
def step_half_eta(x, denoised, step):
    """Take a DDIM step with η = 0.5, between deterministic DDIM and DDPM."""
    noise_std = 0.5 * step.next_sigma * math.sqrt(1 - (step.next_sigma / step.sigma) ** 2)
    kept_fraction = math.sqrt(step.next_sigma**2 - noise_std**2) / step.sigma
    return denoised + kept_fraction * (x - denoised) + step.temperature * noise_std * step.noise


def collect_dataset(episode_count):
    env, transitions = gymnasium.make("Pendulum-v1"), []
    env.action_space.seed(0)
    for seed in range(episode_count):
        (observation, _), truncated = env.reset(seed=seed), False
        while not truncated:
            action = env.action_space.sample()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            transitions.append((observation, action, reward, terminated, truncated))
            observation = next_observation
    keys = "observations", "actions", "rewards", "terminals", "timeouts"
    return dict(zip(keys, map(np.array, zip(*transitions, strict=True)), strict=True))


def main(run="runs/custom-networks", episode_count=20, steps=300):
    dataset = collect_dataset(episode_count)
    train(dataset, run, task="Pendulum-v1", steps=steps, backbone=Mixer, critics=[MonteCarloCritic])
    policy = diffplan.load(run, seed=0, backbone=Mixer, solver=step_half_eta).make_policy()  # needs no critic
    print(f"backend: {policy.backend}")
    print(f"action: {policy.act(dataset['observations'][0])}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
