"""Options that several commands share."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, Union, get_args, get_origin

from cyclopts import App, Parameter
from pydantic.fields import FieldInfo

from ..guidance.config import SamplerConfig
from ..utils.errors import make_unknown_name_error
from ..utils.provenance import Physics

# The registries import torch, which --help must not. A test checks that these are their keys.
BUILTIN_METHOD_NAMES = ("none", "pdg", "dcg", "diffuser", "dps", "cfg", "drgd", "mpgd", "smc", "actor")
RULE_NAMES = f"{', '.join(BUILTIN_METHOD_NAMES)}, or a custom rule or policy as FILE.py:NAME or MODULE:NAME"
NEGATABLE_FLAGS = ("tune", "clip")  # their default is not always false

PlannerName = Annotated[
    str, Parameter(help="A pretrained planner such as hopper-medium, a run directory or a checkpoint file.")
]
Guidance = Annotated[str, Parameter(help=f"One of {RULE_NAMES}.")]
GuidanceList = Annotated[tuple[str, ...], Parameter(consume_multiple=True, help=f"Any of {RULE_NAMES}.")]
TaskName = Annotated[
    str | None,
    Parameter(
        help="hopper, walker2d, halfcheetah, maze2d-umaze, -medium or -large, a Gymnasium id, or MODULE:ID; "
        "none for data with no simulator. By default, it is inferred from the data."
    ),
]
TaskModule = Annotated[
    str | None, Parameter(help="MODULE:ID, if the planner's environment is registered by a module that you trust.")
]
PhysicsName = Annotated[
    Physics | None, Parameter(help="The MuJoCo model. By default, the one that generated the data.")
]
Workers = Annotated[int | None, Parameter(help="The number of worker processes. By default, one per core.")]
RayAddress = Annotated[
    str | None, Parameter(help="HOST:PORT of a running Ray cluster to use instead of the local cores.")
]
Json = Annotated[bool, Parameter(help="Print one JSON object and nothing else.")]
Details = Annotated[bool, Parameter(help="Also print each method's settings and the plan diagnostics.")]
Wandb = Annotated[bool, Parameter(help="Also log to Weights & Biases.")]
Metrics = Annotated[
    tuple[str, ...],
    Parameter(consume_multiple=True, show_default=False, help="FILE.py:NAME of functions that measure an episode."),
]
RuleParameter = Annotated[str, Parameter(help="A parameter of a custom rule, such as --momentum 0.9.")]


def make_option_group(title: str, fields: Mapping[str, FieldInfo], show_defaults: bool = True) -> Any:
    """Return the annotation of a command's argument that receives one flag for each of the pydantic `fields`.

    The argument is a dict of the flags that the user passed, or None. Cyclopts only converts their text: the
    config class validates the values, as it does for a Python call.
    """
    flags = {}
    for name, field in fields.items():
        has_default = show_defaults and field.default not in (None, False, ())
        parameter = Parameter(
            help=f"{field.description} Default: {field.default}." if has_default else field.description,
            negative=f"--no-{name}" if name in NEGATABLE_FLAGS else (),
            consume_multiple=get_origin(field.annotation) is tuple,
        )
        flags[name] = Annotated[_get_flag_type(field.annotation), parameter]
    flag_dict = TypedDict("Flags", flags, total=False)  # type: ignore[misc]
    return Annotated[flag_dict | None, Parameter(name="*", group=title, show_default=False)]


def _get_flag_type(annotation: Any) -> Any:
    """Remove from `annotation` what text cannot express: functions, and pydantic's constraints."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _get_flag_type(arguments[0])
    if origin is Union:
        return reduce(or_, [_get_flag_type(member) for member in arguments if get_origin(member) is not Callable])
    return tuple[_get_flag_type(arguments[0]), ...] if origin is tuple else annotation  # type: ignore[misc]


if TYPE_CHECKING:
    type SamplerOptions = dict[str, Any] | None
else:
    SamplerOptions = make_option_group(
        "Sampler (defaults come from the checkpoint)",
        {name: field for name, field in SamplerConfig.model_fields.items() if name != "parameters"},
        show_defaults=False,
    )


def collect_keywords(*groups: Mapping[str, Any] | None) -> dict[str, Any]:
    """Merge the arguments that `make_option_group` annotates into one dict of keyword arguments."""
    return {name: value for group in groups if group for name, value in group.items()}


def parse_rule_parameters(
    command: Callable[..., None], rule_names: Iterable[str], flags: Mapping[str, str]
) -> dict[str, Any]:
    """Convert the `flags` that `command` does not declare to a `parameters` keyword argument.

    Raises:
        DiffplanError: A flag is not a parameter of any rule in `rule_names`.
    """
    if not flags:
        return {}
    from ..evaluate.methods import resolve_rule

    parameter_names = [name for rule in map(resolve_rule, rule_names) for name in getattr(rule, "parameters", ())]
    parameters = {name.replace("-", "_"): value for name, value in flags.items()}
    for name in parameters:
        if name not in parameter_names:
            known_names = [*_list_option_names(command), *parameter_names]
            raise make_unknown_name_error("option", _format_flag(name), map(_format_flag, known_names))
    return {"parameters": parameters}


def _list_option_names(command: Callable[..., None]) -> list[str]:
    arguments = App(default_command=command).assemble_argument_collection()
    return [argument.name.removeprefix("--") for argument in arguments if argument.name.startswith("--")]


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
