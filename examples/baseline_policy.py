"""Two policies for Hopper that join a comparison as baselines: a function, and a class with state.

python examples/baseline_policy.py [PLANNER]
diffplan compare hopper-medium --guidance dcg examples/baseline_policy.py:SmoothedNoise
"""

import sys

import numpy as np

import diffplan
from diffplan.evaluate import compare


@diffplan.policy(elementwise=True)  # no state and no randomness, so episodes may share a batch
def hold_joints(observations):
    """A PD controller that holds the three joints straight: (batch_size, 11) to (batch_size, 3)."""
    return np.clip(-2 * observations[:, 2:5] - 0.05 * observations[:, 8:11], -1, 1)


@diffplan.policy(label="smoothed noise")
class SmoothedNoise:
    def reset(self, seeds):  # called before each episode
        self.actions, self.generator = 0.0, np.random.default_rng(seeds)

    def act(self, observations):
        noise = self.generator.normal(size=(len(observations), 3))
        self.actions = np.clip(0.9 * self.actions + 0.1 * noise, -1, 1)
        return self.actions


def main(checkpoint="hopper-medium", **options):
    study = compare(checkpoint, ["dcg", hold_joints, SmoothedNoise], **{"episodes": 10, "tune": False} | options)
    print(study.markdown())


if __name__ == "__main__":
    main(*sys.argv[1:])
