"""Run user-defined code so that no episode's result depends on another episode or on the global random state."""

import hashlib
import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

UNBATCHED_IN_PLACE_OPERATORS = frozenset({
    "addcdiv_", "addcmul_", "clamp_", "clip_", "cumprod_", "cumsum_", "fmod_", "lerp_", "pow_", "remainder_", "square_",
})  # fmt: skip


class _UseBatchedOperators(TorchFunctionMode):
    """Replace common operators that vmap runs in a loop, which could be traced for only one batch size."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in UNBATCHED_IN_PLACE_OPERATORS:
            target, *operands = args
            return target.copy_(getattr(target.clone(), name.removesuffix("_"))(*operands, **kwargs))
        if func is functional.mish and not kwargs.get("inplace"):  # its backward pass has no batching rule
            return args[0] * functional.softplus(args[0]).tanh()
        return func(*args, **kwargs)


def map_over_axis(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], axis: int, chunk_size: int | None = None
) -> Tensor:
    """Apply `function` to each slice of `inputs` along `axis`: by `torch.vmap`, or by a loop where that fails."""
    if inputs[0].shape[axis] == 1:
        return function(*(tensor.squeeze(axis) for tensor in inputs)).unsqueeze(axis)
    try:
        with warnings.catch_warnings(), _UseBatchedOperators():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over one operation
            return torch.vmap(function, in_dims=axis, out_dims=axis, chunk_size=chunk_size)(*inputs)
    except RuntimeError:
        pass  # If the error is the function's own, the loop raises it again.
    return torch.stack([function(*slices) for slices in zip(*(x.unbind(axis) for x in inputs), strict=True)], dim=axis)


class EpisodeSeeder:
    """Seed the global generators of torch, numpy and Python for each episode, once code is seen to draw from them.

    Deterministic code keeps its batch and remains traceable. The caller's random state is always left as it was.
    """

    def __init__(self) -> None:
        self._uses_global_generators = False

    def run(self, run_batch: Callable[[], Tensor], run_episode: Callable[[int], Tensor], seed_source: Tensor) -> Tensor:
        """Return `run_batch()`, or stack each `run_episode(index)`, seeded by a hash of `seed_source[index]`."""
        device = seed_source.device
        initial_state = _get_random_state(device)
        try:
            if not self._uses_global_generators:
                outputs = run_batch()
                if _get_random_state(device) == initial_state:
                    return outputs
                self._uses_global_generators = True
            torch.rand(())  # so that a tracer reports the random numbers, instead of the conversion to numpy below
            episode_outputs = []
            for index, values in enumerate(seed_source.cpu().numpy()):
                _seed_global_generators(hashlib.sha256(values.tobytes()).digest(), device)
                episode_outputs.append(run_episode(index))
            return torch.stack(episode_outputs)
        finally:
            if self._uses_global_generators:
                _set_random_state(initial_state, device)


def _get_random_state(device: torch.device) -> bytes:
    device_state = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device).numpy()
    numpy_state = np.random.get_state(legacy=False)  # noqa: NPY002 - user code may use the global generator
    return pickle.dumps((random.getstate(), numpy_state, torch.get_rng_state().numpy(), device_state))


def _set_random_state(state: bytes, device: torch.device) -> None:
    python_state, numpy_state, cpu_state, device_state = pickle.loads(state)
    random.setstate(python_state)
    np.random.set_state(numpy_state)  # noqa: NPY002
    torch.set_rng_state(torch.from_numpy(cpu_state))
    if device_state is not None:
        torch.get_device_module(device).set_rng_state(torch.from_numpy(device_state), device)


def _seed_global_generators(digest: bytes, device: torch.device) -> None:
    # All three are Mersenne Twisters, so each gets a different part of the digest.
    python_seed, numpy_seed, torch_seed = np.frombuffer(digest, np.uint32)[:3].tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)  # noqa: NPY002
    torch.default_generator.manual_seed(torch_seed)
    if device.type != "cpu":
        device_state = torch.Generator(device).manual_seed(torch_seed).get_state()
        torch.get_device_module(device).set_rng_state(device_state, device)
