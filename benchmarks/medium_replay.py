"""Write a stand-in for a D4RL medium-replay dataset: SAC's replay buffer once it matches the medium policy's return.

    pip install sbx-rl
    python benchmarks/medium_replay.py hopper datasets/hopper-medium-replay.hdf5
    python benchmarks/medium_replay.py Reacher-v5 datasets/reacher-replay.hdf5 --steps 30000   # any other task

SBX is Stable-Baselines3 on JAX, and takes half as long on one core.
An interrupted run does not resume, but each task takes well under an hour on one core.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from sbx import SAC

from diffplan.data.writer import write_chunks
from diffplan.envs.tasks import find_task, make_env

# The mean return of D4RL's medium dataset, and the transition count of its medium-replay dataset.
TARGETS = {"hopper": (1422, 402_000), "walker2d": (2852, 302_000), "halfcheetah": (4770, 202_000)}
RETURN_WINDOW_STEPS = 20_000  # the policy's return is the mean over the episodes in this many recent steps
EVALUATION_INTERVAL = 2000


def train_agent(task_name: str, seed: int, target_return: float, max_transition_count: int) -> SAC:
    """Train SAC until it reaches `target_return` or `max_transition_count`."""
    agent = SAC(
        "MlpPolicy",
        make_env(find_task(task_name)),
        buffer_size=max_transition_count + 1,
        batch_size=128,
        learning_rate=5e-4,
        train_freq=50,
        gradient_steps=50,
        policy_kwargs={"net_arch": [256, 256]},
        learning_starts=5000,
        seed=seed,
        device="cpu",
    )
    while agent.num_timesteps < max_transition_count:
        agent.learn(EVALUATION_INTERVAL, reset_num_timesteps=False)
        returns, lengths = np.array([(episode["r"], episode["l"]) for episode in agent.ep_info_buffer])[::-1].T
        recent_return = returns[lengths.cumsum() <= RETURN_WINDOW_STEPS].mean()
        print(f"{task_name}: {agent.num_timesteps} steps, return {recent_return:.0f}", flush=True)
        if recent_return >= target_return:
            break
    return agent


def write_replay_buffer(agent: SAC, task_name: str, output_path: Path) -> None:
    """Write the replay buffer of `agent` as a stand-in dataset."""
    buffer = agent.replay_buffer
    arrays = {
        "observations": buffer.observations.astype(np.float32),
        "next_observations": buffer.next_observations.astype(np.float32),
        "actions": buffer.actions.astype(np.float32),
        "rewards": buffer.rewards.astype(np.float32),
        "terminals": buffer.dones > buffer.timeouts,
        "timeouts": buffer.timeouts > 0,
    }
    chunk = {key: values[: buffer.pos, 0] for key, values in arrays.items()}
    write_chunks(iter([chunk]), find_task(task_name), output_path, "stand-in", buffer.pos)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="train for this many steps, whatever the return")
    arguments = parser.parse_args()
    if not arguments.steps and arguments.task not in TARGETS:
        parser.error(f"--steps is required for a task other than {', '.join(TARGETS)}")
    if arguments.output_path.exists():
        parser.error(f"{arguments.output_path} already exists")
    target = (math.inf, arguments.steps) if arguments.steps else TARGETS[arguments.task]
    write_replay_buffer(train_agent(arguments.task, arguments.seed, *target), arguments.task, arguments.output_path)
