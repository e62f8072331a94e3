"""Lazy package exports, so that `diffplan --help` and rollout workers do not import torch."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pkgutil import resolve_name
from typing import Any


def make_lazy_exports(
    package: str, names_by_module: dict[str, list[str]], subpackages: Sequence[str] = ()
) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package` that imports each name on first use, and list the names in its `dir`.

    As in an import statement, a name may be written "original as exported".
    """
    import_paths = {
        name.rpartition(" as ")[2]: f"{package}.{module}:{name.partition(' as ')[0]}"
        for module, names in names_by_module.items()
        for name in names
    }
    namespace = vars(sys.modules[package])

    def import_name(name: str) -> Any:
        if name in subpackages:
            return import_module(f"{package}.{name}")
        if name not in import_paths:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(import_paths[name])

    public_names = {*import_paths, *subpackages, *namespace["__all__"]}
    namespace["__dir__"] = lambda: {*public_names, *(name for name in namespace if name.startswith("__"))}
    return import_name
