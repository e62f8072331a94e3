"""Train a planner on the log of a system that has no simulator, and act with it.

Usage: python no_simulator.py [GRADIENT_STEPS]
"""

import sys
from pathlib import Path

import numpy as np

import diffplan
from diffplan.train import read_offline_report, train

EPISODE_COUNT, EPISODE_LENGTH = 100, 40


def write_log(path: str) -> None:
    """Stand in for a real log: a room that a noisy controller keeps near 19 °C, although 21 °C is preferred."""
    generator, rows = np.random.default_rng(0), []
    for episode in range(EPISODE_COUNT):
        room, outside = generator.uniform(14, 24), generator.uniform(0, 10)
        for _ in range(EPISODE_LENGTH):
            power = np.clip(1.4 + 0.3 * (19 - room) + generator.normal(0, 0.5), 0, 4)
            rows.append((episode, room, outside, power, -abs(room - 21)))
            room += 0.5 * power - 0.05 * (room - outside)
    keys = "episode_id", "observations/room", "observations/outside", "actions", "rewards"
    np.savez(path, **dict(zip(keys, np.transpose(rows), strict=True)))


if __name__ == "__main__":
    write_log("log.npz")
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    run = train("log.npz", "runs/heater", action_low=0, action_high=4, steps=steps)

    report = read_offline_report(run)
    print(f"error after one step: {report['plan_error'][0]:.3f}")
    print(f"error of repeating the state: {report['repeat_state_error'][0]:.3f}")

    planner = diffplan.load(run, seed=0)
    print(f"power at 17 °C: {planner.act({'room': 17.0, 'outside': 5.0})[0]:.2f} kW")
    Path("heater.onnx").write_bytes(planner.to_onnx())
