"""Compare the default planner with d3rlpy's ReBRAC, which gets five times the training time on the same cores.

    python3 -m venv build/d3rlpy && build/d3rlpy/bin/pip install d3rlpy==2.8.1
    taskset -c 0 python benchmarks/rebrac.py build/d3rlpy/bin/python datasets results/rebrac

The datasets are those of `make_datasets.sh`. Each finished result is saved, so repeating the command resumes it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diffplan.data.dataset import Dataset
from diffplan.data.loading import load_dataset
from diffplan.envs.rollout import Floats, run_episodes
from diffplan.envs.tasks import make_env_spec
from diffplan.evaluate import evaluate

TIME_RATIO = 5
TEST_SEEDS = range(40_000, 40_050)  # those of studies/locomotion.toml


class Benchmark(NamedTuple):
    file_stems: Sequence[str]
    betas: tuple[float, float]  # of the actor and the critic, as ReBRAC's authors tuned them for the original dataset


BENCHMARKS = {
    "hopper-medium-replay": Benchmark(["hopper-medium-replay"], (0.05, 0.5)),
    "walker2d-medium-expert": Benchmark(["walker2d-medium", "walker2d-expert"], (0.01, 0.01)),
    "halfcheetah-medium-replay": Benchmark(["halfcheetah-medium-replay"], (0.01, 0.001)),
}


class RebracPolicy:
    """The actor that `rebrac_peer.py` saved: a ReLU network with a tanh output, checked against d3rlpy's actions."""

    def __init__(self, path: Path) -> None:
        arrays = dict(np.load(path))
        layer_count = sum(name.startswith("weight") for name in arrays)
        self._layers = [(arrays[f"weight{index}"], arrays[f"bias{index}"]) for index in range(layer_count)]
        self._mean, self._std = arrays["mean"], arrays["std"]
        np.testing.assert_allclose(self.act(arrays["observations"]), arrays["actions"], atol=1e-3)

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        pass

    def act(self, observation: Any, goal: Any = None, *, episodes: Sequence[int] | None = None) -> Floats:
        features = (observation - self._mean) / self._std
        *hidden_layers, (output_weight, output_bias) = self._layers
        for weight, bias in hidden_layers:
            features = np.maximum(features @ weight.T + bias, 0)
        return np.tanh(features @ output_weight.T + output_bias)


def write_d3rlpy_dataset(dataset: Dataset, path: Path) -> None:
    """Write the episodes that diffplan trains on as the arguments of d3rlpy's `MDPDataset`."""
    terminals, timeouts = np.zeros((2, len(dataset.rewards)), np.float32)
    last_indices = dataset.episode_starts + dataset.episode_lengths - 1
    terminals[last_indices], timeouts[last_indices] = dataset.terminated, ~dataset.terminated
    arrays = {"observations": dataset.observations, "actions": dataset.actions, "rewards": dataset.rewards}
    np.savez(path, **arrays, terminals=terminals, timeouts=timeouts)


def run_benchmark(
    benchmark: Benchmark, peer_python: str, dataset_directory: Path, output_directory: Path
) -> dict[str, Any]:
    """Train both algorithms, and return the training time, ReBRAC's gradient steps and the test scores."""
    paths = [dataset_directory / f"{stem}.hdf5" for stem in benchmark.file_stems]
    directory = Path(tempfile.mkdtemp(prefix="models-", dir=output_directory))  # new, so that training cannot resume
    run_directory, dataset_path, policy_path = directory / "run", directory / "dataset.npz", directory / "actor.npz"
    start_time = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("diffplan"), "train", *paths, "--out", run_directory], check=True)
    seconds = time.perf_counter() - start_time

    dataset = load_dataset(paths)
    write_d3rlpy_dataset(dataset, dataset_path)
    script = Path(__file__).with_name("rebrac_peer.py")
    command = [peer_python, script, dataset_path, policy_path, TIME_RATIO * seconds, *benchmark.betas]
    stdout = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    dataset_path.unlink()

    task = dataset.task
    episodes = run_episodes(make_env_spec(task), RebracPolicy(policy_path), TEST_SEEDS)
    scores = {
        method: evaluate(run_directory, method, episodes=len(TEST_SEEDS), seed=TEST_SEEDS[0]).scores
        for method in ("pdg", "dcg", "actor")
    }
    scores["rebrac"] = task.normalize_returns(np.array([episode.rewards.sum() for episode in episodes]))
    return {
        "our_seconds": round(seconds),
        "rebrac_updates": int(stdout.split()[-1]),
        "scores": {method: values.round(2).tolist() for method, values in scores.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_python")
    parser.add_argument("dataset_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--rows", dest="names", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    arguments = vars(parser.parse_args())
    arguments["output_directory"].mkdir(parents=True, exist_ok=True)
    for name in arguments.pop("names"):
        if not (path := arguments["output_directory"] / f"{name}.json").exists():
            path.write_text(json.dumps(run_benchmark(BENCHMARKS[name], **arguments)) + "\n")
        result = json.loads(path.read_text())
        means = ", ".join(f"{method} {np.mean(scores):.1f}" for method, scores in result["scores"].items())
        print(f"{name}: {result['our_seconds']} s, against {result['rebrac_updates']:,} updates of ReBRAC; {means}")
