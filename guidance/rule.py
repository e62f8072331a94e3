"""The declaration of a guidance rule, from which the CLI, the tuner, checkpoints and reports get its properties."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypedDict, Unpack, overload

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from ..utils.errors import DiffplanError, make_unknown_name_error
from ..utils.source_hash import compute_code_hash
from ..utils.validation import check_boolean, check_integer, drop_none_values
from .config import RULE_FIELDS, ParameterValue, SamplerConfig
from .context import GuidanceContext

# Maps (x, step, **parameters) to the sample that the solver steps from, and the denoised sample that it steps toward.
type RuleFunction = Callable[..., tuple[Tensor, Tensor]]
type SearchSpace = Mapping[str, Iterable[Any]]
type DefaultsFunction = Callable[[SamplerConfig], Mapping[str, Any]]
type NoiseDraws = int | Callable[[SamplerConfig], int]

# The keywords of `load`, `evaluate` and `compare`, which would shadow a rule parameter of the same name.
RESERVED_NAMES = frozenset(
    {*SamplerConfig.model_fields, "backbone", "device", "episodes", "guidance", "margin", "out", "seed", "workers"}
) | {"replan_threshold", "warm_start_steps"}
MAX_NOISE_DRAWS = 1000


@dataclass(frozen=True, eq=False)
class Rule:
    """A guidance rule, as created by `rule`. Calling it calls its function."""

    function: RuleFunction
    label: str
    """The name in tables."""
    original_label: str
    """The label of the first declaration, before any relabeling."""
    parameters: Mapping[str, ParameterValue]
    """The function's keyword parameters, with their defaults."""
    config_fields: tuple[str, ...] = ("scale", "shape")
    """The per-rule fields of `SamplerConfig` that the rule uses."""
    search_space: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values that tuning tries for each setting other than the scale."""
    defaults: DefaultsFunction | None = None
    noise_draws: NoiseDraws = 0
    is_elementwise: bool = False
    """Whether each particle's output depends on that particle alone, so that episodes can share one batch."""
    ranks_at_zero_scale: bool = True
    """Whether a planner keeps the best candidate even at scale 0. Otherwise it then keeps the first."""

    def __call__(self, x: Tensor, step: GuidanceContext, /, **parameters: ParameterValue) -> tuple[Tensor, Tensor]:
        return self.function(x, step, **parameters)

    def __repr__(self) -> str:
        return f"Rule({self.label!r})"

    def get_hash_inputs(self) -> Any:
        """Return what `compute_code_hash` hashes in place of this object."""
        return self.function, self.noise_draws, self.is_elementwise, self.ranks_at_zero_scale

    @property
    def setting_names(self) -> tuple[str, ...]:
        """The names of the rule's config fields, then of its parameters."""
        return (*self.config_fields, *self.parameters)

    @property
    def is_builtin(self) -> bool:
        """Whether the function is part of diffplan."""
        return inspect.isfunction(self.function) and self.function.__module__.startswith(f"{__package__}.")

    @property
    def follows_gradient(self) -> bool:
        """Whether the rule is guided by the objective. The scale of a rule that uses `target` weights a condition."""
        return "scale" in self.config_fields and "target" not in self.config_fields

    @property
    def code_hash(self) -> str | None:
        """The current hash of the function and what it depends on, or None if that is not hashable."""
        return compute_code_hash(self.function)

    @property
    def preset_key(self) -> str | None:
        """The key of the rule's tuned settings in a checkpoint. For a user's rule, it includes the code hash."""
        if self.is_builtin:
            return self.original_label
        return None if (code_hash := self.code_hash) is None else f"{self.label}@{code_hash[:16]}"

    def count_step_noise_draws(self, config: SamplerConfig) -> int:
        """Return how often the rule may call `draw_noise` in one step."""
        count = self.noise_draws
        if callable(count):
            count = count(config.replace(parameters={**self.parameters, **config.parameters}))
        return check_integer("noise_draws", count, maximum=MAX_NOISE_DRAWS)

    def count_noise_draws(self, config: SamplerConfig) -> int:
        """Return the number of noise tensors that `sample` needs for this rule and `config`."""
        return config.solver_noise_draws + self.count_step_noise_draws(config) * len(config.get_sigma_pairs())

    def make_default_config(self, base_config: SamplerConfig) -> SamplerConfig:
        """Derive the rule's untuned config from a planner's `base_config`. All gradient rules get the same scale."""
        unused_fields = {name: getattr(SamplerConfig(), name) for name in RULE_FIELDS.difference(self.config_fields)}
        parameters = {name: base_config.parameters.get(name, default) for name, default in self.parameters.items()}
        config = base_config.replace(**unused_fields | {"parameters": parameters})
        return config.replace(**self.defaults(base_config)) if self.defaults else config

    def apply_overrides(self, config: SamplerConfig, overrides: Mapping[str, Any]) -> SamplerConfig:
        """Return `config` with `overrides`, which name fields or rule parameters. Missing parameters get defaults.

        Raises:
            DiffplanError: If a name is unknown, a value is invalid, or the rule would ignore an override.
        """
        fields = dict(overrides)
        parameters = {name: fields.pop(name) for name in self.parameters if name in fields}
        for name in fields.keys() - SamplerConfig.model_fields.keys():
            raise make_unknown_name_error("setting", name, [*SamplerConfig.model_fields, *self.parameters])
        parameters = {**self.parameters, **config.parameters, **fields.pop("parameters", {}), **parameters}
        parsed = {name: self._parse_parameter(name, value) for name, value in parameters.items()}
        updated = config.replace(**fields, parameters=parsed)
        for name in sorted(RULE_FIELDS.intersection(fields).difference(self.config_fields)):
            if updated.get_value(name) != config.get_value(name):
                raise DiffplanError(f"{name} has no effect with guidance {self.label}")
        return updated

    def _parse_parameter(self, name: str, value: Any) -> Any:
        """Convert the text of a flag to the type of the parameter's default. An int default also admits a float."""
        if name not in self.parameters:
            raise DiffplanError(f"guidance {self.label} has no parameter {name!r}")
        default = self.parameters[name]
        expected_type: Any = int | float if type(default) is int else type(default)
        if isinstance(value, str) or isinstance(value, bool) == isinstance(default, bool):
            with suppress(ValidationError):
                return TypeAdapter(expected_type).validate_python(value)
        raise DiffplanError(f"{name} must have the type of its default, {default!r}, got {value!r:.40}")


class _RuleOptions(TypedDict, total=False):
    label: str | None
    search: SearchSpace | None
    owns: Iterable[str] | None
    defaults: DefaultsFunction | None
    noise_draws: NoiseDraws | None
    elementwise: bool | None
    ranks_at_zero_scale: bool | None


@overload
def rule(function: RuleFunction, /, **options: Unpack[_RuleOptions]) -> Rule: ...
@overload
def rule(**options: Unpack[_RuleOptions]) -> Callable[[RuleFunction], Rule]: ...
def rule(
    function: RuleFunction | None = None,
    /,
    *,
    label: str | None = None,
    search: SearchSpace | None = None,
    owns: Iterable[str] | None = None,
    defaults: DefaultsFunction | None = None,
    noise_draws: NoiseDraws | None = None,
    elementwise: bool | None = None,
    ranks_at_zero_scale: bool | None = None,
) -> Rule | Callable[[RuleFunction], Rule]:
    """Declare a guidance rule, as a decorator or a call.

    Args:
        function: Maps `(x, step)` to the sample to step from and the denoised sample, both shaped like `x`. Its
            keywords with a bool, int, float or str default are the rule's parameters. If it is already a `Rule`,
            the result is a copy with the other arguments applied.
        label: The name in tables. By default, the function's name.
        search: The values that tuning tries for parameters, for fields in `owns` and for `blend`. It always
            searches the scale.
        owns: The per-rule fields of the sampler config that the rule uses. By default, "scale" and "shape".
        defaults: Maps the planner's sampler config to the overrides that give this rule's untuned config.
        noise_draws: The number of `step.draw_noise()` calls in each step, or a function from the sampler config to it.
        elementwise: Asserts that the rule never mixes particles, so that a planner can put all episodes in one batch.
        ranks_at_zero_scale: If false, a planner keeps the first candidate at scale 0, instead of the best one. A
            rule that brings its own particles is then unguided at scale 0.

    Raises:
        DiffplanError: If the signature of `function` or an argument is invalid.
    """
    if function is None:
        options = {"owns": owns, "defaults": defaults, "noise_draws": noise_draws, "elementwise": elementwise}
        return partial(rule, label=label, search=search, ranks_at_zero_scale=ranks_at_zero_scale, **options)
    if label is not None and not (isinstance(label, str) and label.strip() and label.isprintable()):
        raise DiffplanError(f"label must be one line of text, got {label!r}")
    if isinstance(function, Rule):
        declared = function
    else:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        declared = Rule(function, name, label or name, _get_parameters(function, name))
    changes = drop_none_values(
        label=label,
        config_fields=None if owns is None else _check_config_fields(owns),
        defaults=defaults,
        noise_draws=noise_draws,
        is_elementwise=elementwise,
        ranks_at_zero_scale=ranks_at_zero_scale,
    )
    declared = replace(declared, **changes)
    check_boolean("elementwise", declared.is_elementwise)
    check_boolean("ranks_at_zero_scale", declared.ranks_at_zero_scale)
    if not callable(declared.noise_draws):
        declared.count_step_noise_draws(SamplerConfig())
    search_space = {name: _parse_search_values(declared, name, values) for name, values in (search or {}).items()}
    return replace(declared, search_space={**declared.search_space, **search_space})


def _check_config_fields(names: Iterable[str]) -> tuple[str, ...]:
    fields, allowed_fields = tuple(names), sorted(RULE_FIELDS - {"parameters"})
    for name in set(fields).difference(allowed_fields):
        raise make_unknown_name_error("per-rule setting", name, allowed_fields)
    return fields


def _get_parameters(function: RuleFunction, name: str) -> dict[str, ParameterValue]:
    try:
        signature = inspect.signature(function)
        positional = signature.bind("x", "step").arguments
    except TypeError, ValueError:
        raise DiffplanError(f"rule {name} must take (x, step), and have a default for any other argument") from None
    return {
        key: parameter.default
        for key, parameter in signature.parameters.items()
        if key not in positional and key not in RESERVED_NAMES and type(parameter.default) in (bool, int, float, str)
    }


def _parse_search_values(declared: Rule, name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    searchable_names = [other for other in (*declared.setting_names, "blend") if other != "scale"]
    if name not in searchable_names:
        choices = ", ".join(searchable_names)
        raise DiffplanError(f"rule {declared.label} cannot search {name!r}; its searchable settings are: {choices}")
    candidates = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not candidates:
        raise DiffplanError(f"search[{name!r}] must be a list of values, got {values!r}")
    configs = (declared.apply_overrides(SamplerConfig(), {name: value}) for value in candidates)
    return tuple(dict.fromkeys(config.get_value(name) for config in configs))
