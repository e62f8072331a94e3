"""Run by the Ray test in its own namespaces: a head and two workers, one of which is removed during the study."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
from conftest import TINY_CONFIG, make_columns
from ray.cluster_utils import Cluster

from diffplan.evaluate import compare
from diffplan.evaluate.rollout.cache import EpisodeCache
from diffplan.train import train

assert not subprocess.check_output(["ip", "route"]), "this script must run in an empty network namespace"
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
node_counts, add_results = [], EpisodeCache.add_results


def count_nodes():
    return sum(node["Alive"] for node in ray.nodes())


def add_results_and_remove_node(cache, results):
    if not node_counts:
        node_counts.append(count_nodes())
        cluster.remove_node(workers[0], allow_graceful=False)
        while count_nodes() == node_counts[0]:
            time.sleep(0.1)
        node_counts.append(count_nodes())
    add_results(cache, results)


with tempfile.TemporaryDirectory() as node_directory:
    os.environ["RAY_TMPDIR"] = node_directory
    with contextlib.chdir(node_directory):  # the nodes must not be able to resolve the relative paths below
        node_options = {"object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
        health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
        head_options = {"num_cpus": 0, "include_dashboard": False, "_system_config": health_checks}
        cluster = Cluster(initialize_head=True, head_node_args=head_options | node_options)
        workers = [cluster.add_node(num_cpus=1, **node_options) for _ in range(2)]
    try:
        runs = train(make_columns(), "runs", seeds=[0, 1], task="hopper", ray_address=cluster.address, **TINY_CONFIG)
        EpisodeCache.add_results = add_results_and_remove_node
        rules = ["dcg", "rules.py:custom"]
        study = compare(runs, rules, tune=False, episodes=20, best_of=0, steps=2, ray_address=cluster.address)
    finally:
        cluster.shutdown()

results = {
    "node_counts": node_counts,
    "weights": [evaluation.weights_sha256 for evaluation in study.evaluations],
    "returns": [evaluation.returns for evaluation in study.evaluations],
}
Path("scenario.json").write_text(json.dumps(results))
