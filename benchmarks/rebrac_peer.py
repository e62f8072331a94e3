"""Train d3rlpy's ReBRAC for a fixed time. `rebrac.py` runs this script in d3rlpy's virtual environment."""

import argparse
import sys
import time
from pathlib import Path

import d3rlpy
import numpy as np
import torch

HIDDEN_DIMS = [256, 256, 256]  # the paper's; d3rlpy's defaults match its other hyperparameters
STEPS_PER_EPOCH = 50  # the deadline is checked after each epoch


def train_rebrac(dataset_path: Path, policy_path: Path, seconds: float, actor_beta: float, critic_beta: float) -> int:
    """Train for `seconds`, not counting data loading, save the policy, and return the number of gradient steps."""
    arrays = dict(np.load(dataset_path))
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    observations = arrays["observations"].astype(np.float64)
    d3rlpy.seed(0)
    algorithm = d3rlpy.algos.ReBRACConfig(
        actor_encoder_factory=d3rlpy.models.VectorEncoderFactory(HIDDEN_DIMS),
        critic_encoder_factory=d3rlpy.models.VectorEncoderFactory(HIDDEN_DIMS, use_layer_norm=True),
        actor_beta=actor_beta,
        critic_beta=critic_beta,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(observations.mean(0), observations.std(0)),
    ).create(device="cpu:0")
    deadline, null_logger = time.perf_counter() + seconds, d3rlpy.logging.NoopAdapterFactory()
    for _ in algorithm.fitter(dataset, sys.maxsize, STEPS_PER_EPOCH, logger_adapter=null_logger, show_progress=False):
        if time.perf_counter() > deadline:
            break
    save_actor(algorithm, arrays["observations"][:100], policy_path)
    return int(algorithm.grad_step)


def save_actor(algorithm: d3rlpy.algos.ReBRAC, observations: np.ndarray, path: Path) -> None:
    """Save the actor as arrays, with its actions for `observations`. `save_policy` needs the removed TorchScript."""
    layers = [module for module in algorithm.impl.policy.modules() if isinstance(module, torch.nn.Linear)]
    scaler = algorithm.observation_scaler
    torch.set_float32_matmul_precision("highest")
    np.savez(
        path,
        mean=scaler.mean,
        std=scaler.std + scaler.eps,
        observations=observations,
        actions=algorithm.predict(observations),
        **{f"weight{index}": layer.weight.detach().numpy() for index, layer in enumerate(layers)},
        **{f"bias{index}": layer.bias.detach().numpy() for index, layer in enumerate(layers)},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_path", type=Path)
    parser.add_argument("policy_path", type=Path)
    parser.add_argument("seconds", type=float)
    parser.add_argument("actor_beta", type=float)
    parser.add_argument("critic_beta", type=float)
    torch.set_float32_matmul_precision("medium")  # bfloat16 products where the processor has them, as in diffplan
    print(train_rebrac(**vars(parser.parse_args())))
