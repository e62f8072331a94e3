"""Export a policy's action as one ONNX file, which needs neither torch nor diffplan."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..utils.errors import DiffplanError
from .backend.compiler import export_onnx
from .backend.graph import UntraceableError
from .model import Model
from .programs import make_example_condition


def export_action_function(
    model: Model, compute_actions: Callable[[Tensor, Tensor], Tensor], noise_shape: tuple[int, ...]
) -> bytes:
    """Return a graph with the inputs `observation`, `noise` and possibly `goal`, and the output `action`.

    Args:
        model: Defines the inputs. Observations and goals are float64 if its spec has an offset, otherwise float32.
        compute_actions: Maps centered conditions and noise to actions. Values that it closes over become constants.
        noise_shape: The shape of the noise for one observation.
    """
    spec = model.spec
    offset = None
    if spec.observation_offset:
        offset = torch.tensor(spec.observation_offset, dtype=torch.float64)[model.condition_encoder.source_indices]

    def make_examples(batch_size: int, generator: torch.Generator) -> dict[str, Tensor]:
        condition = make_example_condition(model, batch_size, generator)["condition"]
        if offset is not None:
            condition = condition + offset
        examples = {
            "observation": spec.get_observations(condition).clone(),
            "noise": torch.randn(batch_size, *noise_shape, generator=generator),
        }
        return examples | {"goal": condition[:, spec.observation_dim :].clone()} if spec.goal_indices else examples

    def act(observation: Tensor, noise: Tensor, *goal: Tensor) -> Tensor:
        condition = torch.cat([observation, *goal], dim=1)
        return compute_actions(condition if offset is None else (condition - offset).float(), noise)

    try:
        return export_onnx(act, make_examples, "action")
    except UntraceableError as error:
        raise DiffplanError(f"this planner cannot be exported: {error}") from None
