"""A particle rule: in each step, keep the better half of the candidate plans, and refill with perturbed copies.

python examples/particle_rule.py [PLANNER]
diffplan compare hopper-medium --guidance dcg smc examples/particle_rule.py:keep_best_half
"""

import sys

import numpy as np
import torch

import diffplan


@diffplan.rule(noise_draws=1, defaults=lambda settings: {"candidates": 8}, search={"jitter": [0.1, 0.3, 1.0]})
def keep_best_half(x, step, jitter=0.3):
    """`x` holds the particles of one episode: (particle_count, horizon, channels)."""
    ranking = step.value(x).argsort(descending=True)
    ranks = torch.arange(step.particle_count, device=x.device)
    (x,) = step.resample(ranking[ranks // 2], x)  # two copies of each survivor
    x = x + jitter * step.sigma * (ranks % 2).reshape(-1, 1, 1) * step.draw_noise()  # perturb the second copy
    x = step.problem.apply_conditioning(x)
    return x, step.denoise(x + step.push(x))


def main(checkpoint="hopper-medium"):
    planner = diffplan.load(checkpoint, keep_best_half, seed=0)
    policy = planner.make_policy()
    print(f"backend: {policy.backend}")
    print(f"cost of a plan: {planner.count_evaluations()}")
    print(f"action: {policy.act(np.zeros(planner.spec.observation_dim))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
