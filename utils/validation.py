"""Validated immutable models, which all configs and stored records derive from, and argument checks."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import DiffplanError, make_unknown_name_error


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys. A field with an alias is read and written by it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, raising a one-line `DiffplanError` if they are invalid."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise cls.format_validation_error(error) from None

    @classmethod
    def format_validation_error(cls, error: ValidationError) -> DiffplanError:
        """Convert the first error of a failed validation to a message that names the key and the value."""
        details = error.errors()[0]
        if details["type"] == "extra_forbidden":
            *table, name = map(str, details["loc"])
            keys = [key.removeprefix("".join(f"{part}." for part in table)) for key in _list_dotted_keys(cls)]
            keys_in_other_tables = [key for key in keys if key.endswith(f".{name}")]
            return make_unknown_name_error("setting", name, keys_in_other_tables[:1] or keys)
        message = details["msg"].removeprefix("Value error, ")
        key = ".".join(map(str, details["loc"]))
        if key and details["type"] != "missing":
            key += f" = {details['input']!r:.60}"
        return DiffplanError(f"{key}: {message}" if key else message)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`, which are keyed by field name or alias."""
        aliases = {name: field.alias for name, field in type(self).model_fields.items() if field.alias}
        return self.parse({aliases.get(name, name): value for name, value in (dict(self) | changes).items()})


def _list_dotted_keys(model_class: Any) -> list[str]:
    if not (isinstance(model_class, type) and issubclass(model_class, FrozenModel)):
        return []
    annotations = {field.alias or name: field.annotation for name, field in model_class.model_fields.items()}
    nested_keys = [f"{name}.{key}" for name, annotation in annotations.items() for key in _list_dotted_keys(annotation)]
    return [*annotations, *nested_keys]


def check_integer(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise `DiffplanError` unless it is an integer in [minimum, maximum]."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or int(value) < minimum or (maximum is not None and int(value) > maximum):
        allowed_range = f"of at least {minimum:,}" if maximum is None else f"between {minimum:,} and {maximum:,}"
        raise DiffplanError(f"{name} must be an integer {allowed_range}, got {value!r:.40}")
    return int(value)


def check_boolean(name: str, value: Any) -> bool:
    """Return `value`, or raise `DiffplanError` unless it is a bool. The string "false" would otherwise be true."""
    if not isinstance(value, bool):
        raise DiffplanError(f"{name} must be true or false, got {value!r:.40}")
    return value


def drop_none_values(**values: Any) -> dict[str, Any]:
    """Return the keyword arguments whose value is not None."""
    return {name: value for name, value in values.items() if value is not None}


def merge_dicts(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`, recursing into nested mappings."""
    merged = dict(base)
    for key, value in overrides.items():
        are_mappings = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge_dicts(base[key], value) if are_mappings else value
    return merged


def flatten_dict(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of nested tables, with their dotted keys."""
    for key, value in table.items():
        dotted_key = f"{prefix}{key}"
        yield from flatten_dict(value, f"{dotted_key}.") if isinstance(value, Mapping) else [(dotted_key, value)]


def unflatten_dict(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert dotted keys to nested tables."""
    table: dict[str, Any] = {}
    for dotted_key, value in values.items():
        for key in reversed(dotted_key.split(".")):
            value = {key: value}
        table = merge_dicts(table, value)
    return table


def find_first_difference(stored: Any, requested: Any, key: str = "") -> str | None:
    """Describe the first key at which two JSON values differ, or return None if they are equal."""
    if isinstance(stored, dict) and isinstance(requested, dict):
        differences = (
            find_first_difference(stored.get(name), requested.get(name), f"{key}.{name}") for name in stored | requested
        )
        return next(filter(None, differences), None)
    return None if stored == requested else f"{key.lstrip('.')} was {stored!r:.40}, now {requested!r:.40}"
