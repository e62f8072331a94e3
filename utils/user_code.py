"""Load user-defined functions by name, and send them to worker processes."""

import builtins
import importlib
import io
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from .errors import DiffplanError, make_unknown_name_error
from .source_hash import UnhashableError, find_references, is_library, is_library_path

MAX_EXCEPTION_LENGTH = 300
# Globals of user modules that `_import_module` reads.
DIRECTORY_GLOBAL, IMPORTS_GLOBAL = "__diffplan_directory__", "__diffplan_imports__"


def load_function(source: str, kind: str, directory: Path | None = None) -> Callable[..., Any]:
    """Load a user-defined function. Its file and the modules next to it are reloaded if they were edited.

    Args:
        source: `file.py:name` or `module:name`.
        kind: The function's role, for error messages, such as "guidance rule".
        directory: Where to look for the file or module. The default is the working directory.

    Raises:
        DiffplanError: If the file or function does not exist, or the module raises an exception.
    """
    location, _, name = source.rpartition(":")
    if not location or not name.isidentifier():
        raise DiffplanError(f"specify the {kind} as file.py:function or module:function, got {source!r}")
    directory = (directory or Path()).resolve()
    path = directory / Path(location).expanduser() if location.endswith(".py") else None
    if path is not None and not path.is_file():
        raise DiffplanError(f"no such file for the {kind} {name}: {path}")
    importer = _get_importer(str(path.parent.resolve() if path else directory))
    try:
        importer.discard_edited_modules()
        if path is not None:
            module = importer.execute_file(path)
        else:
            with importer.activate(location.partition(".")[0]):
                module = importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise DiffplanError(f"cannot load {location}: {format_exception(error)}") from None
    if not hasattr(module, name):
        if function_names := [key for key, value in vars(module).items() if callable(value)]:
            raise make_unknown_name_error(f"{kind} in {location}:", name, function_names)
        raise DiffplanError(f"{location} has no {name}")
    function: Callable[..., Any] = getattr(module, name)
    if not callable(function):
        raise DiffplanError(f"the {kind} {source} must be a function, got {type(function).__name__}")
    return function


def format_exception(error: BaseException) -> str:
    """Format `error` as one line, with the last file name and line number in user code that it passed through."""
    locations = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals.get("__name__"))
    ]
    message = " ".join(str(error).split())[:MAX_EXCEPTION_LENGTH]
    return f"{type(error).__name__}: {message}{locations[-1] if locations else ''}"


class _DirectoryImporter:
    """Imports the modules of one directory, so that two directories can each have their own `helpers.py`.

    A module stays in `sys.modules` under its plain name, shared with the user's script, unless that name is taken.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._modules: dict[str, ModuleType] = {}
        self._sources: dict[Path, bytes] = {}  # of `_modules`
        self._executed_files: dict[tuple[Path, bytes], ModuleType] = {}

    def discard_edited_modules(self) -> None:
        """Discard all modules if any was edited, since each may hold values imported from the others."""
        importlib.invalidate_caches()
        if self._directory not in sys.path:
            sys.path.append(self._directory)  # for importlib.import_module, which bypasses `__import__`
        if any(not path.is_file() or path.read_bytes() != source for path, source in self._sources.items()):
            for name, module in self._modules.items():
                if sys.modules.get(name) is module:
                    del sys.modules[name]
            self._modules, self._sources, self._executed_files = {}, {}, {}

    def execute_file(self, path: Path) -> ModuleType:
        """Execute `path` once for each version of its source, without leaving it in `sys.modules`."""
        key = path, path.read_bytes()
        if key not in self._executed_files:
            module = ModuleType(f"diffplan_user_{path.stem}")
            module.__file__ = str(path)
            sys.modules[module.__name__] = module  # dataclasses look up their module when they are defined
            try:
                _execute_module(module, self._directory)
            finally:
                del sys.modules[module.__name__]
            self._executed_files[key] = module
        return self._executed_files[key]

    @contextmanager
    def activate(self, package: str) -> Iterator[None]:
        """Make the top-level name `package` refer to this directory's module, if it has one and no library does."""
        if is_library(package) or (spec := self._find_spec(package, package)) is None:
            yield
            return
        displaced = {}
        if _get_location(getattr(sys.modules.get(package), "__spec__", None)) != _get_location(spec):
            displaced = _replace_package(package, self._modules)
        finder: Any = SimpleNamespace(find_spec=partial(self._find_spec, package))
        sys.meta_path.insert(0, finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            for name, module in _select_package(sys.modules, package).items():
                if self._modules.get(name) is not module and (file := getattr(module, "__file__", None)):
                    self._sources[Path(file)] = Path(file).read_bytes()
                self._modules[name] = module
            if displaced:
                _replace_package(package, displaced)

    def _find_spec(self, package: str, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Find `package` or one of its submodules in this directory, as an entry of `sys.meta_path` does."""
        if name.partition(".")[0] != package:
            return None
        if path is None and (location := _get_location(PathFinder.find_spec(name))) and is_library_path(location):
            return None  # an installed package that is not imported yet
        spec = PathFinder.find_spec(name, path or [self._directory])
        if spec is None or (spec.origin is None and not any(Path(str(_get_location(spec))).rglob("*.py"))):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader, spec.loader_state = _SourceLoader(name, spec.loader.path), self._directory
        return spec


class _SourceLoader(SourceFileLoader):
    """Ignores cached bytecode, which is stale after an edit that keeps the file size within the same second."""

    def exec_module(self, module: ModuleType) -> None:
        _execute_module(module, module.__spec__.loader_state)  # type: ignore[union-attr]


_get_importer = cache(_DirectoryImporter)


def _get_location(spec: ModuleSpec | None) -> str | None:
    location = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return str(Path(location).resolve()) if location else None


def _select_package(modules: dict[str, ModuleType], package: str) -> dict[str, ModuleType]:
    return {name: modules[name] for name in list(modules) if name == package or name.startswith(f"{package}.")}


def _replace_package(package: str, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Replace `package` and its submodules in `sys.modules` with those in `modules`, and return the previous ones."""
    previous = {name: sys.modules.pop(name) for name in _select_package(sys.modules, package)}
    sys.modules.update(_select_package(modules, package))
    return previous


def _execute_module(module: ModuleType, directory: str) -> None:
    path = Path(str(module.__file__))
    vars(module).update({"__builtins__": _USER_BUILTINS, DIRECTORY_GLOBAL: directory})
    exec(compile(path.read_bytes(), path, "exec"), vars(module))


def _import_module(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    """Replace `__import__` in user modules, so that an import inside a function also finds its own directory."""
    namespace = globals or {}
    if (key := (name, tuple(fromlist) if fromlist else None, level)) in namespace.get(IMPORTS_GLOBAL, ()):
        return namespace[IMPORTS_GLOBAL][key]
    if DIRECTORY_GLOBAL not in namespace:
        return builtins.__import__(name, globals, locals, fromlist, level)
    package = (namespace.get("__package__") or "" if level else name).partition(".")[0]
    with _get_importer(namespace[DIRECTORY_GLOBAL]).activate(package):
        module = builtins.__import__(name, globals, locals, fromlist, level)
    if locals is None and not is_library(package):  # inside a function, which may run at every step
        namespace.setdefault(IMPORTS_GLOBAL, {})[key] = module
    return module


_USER_BUILTINS = vars(builtins) | {"__import__": _import_module}


@dataclass(frozen=True)
class PickleByValue:
    """A function that is pickled with the user modules that it uses, so that workers need none of their files."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def get_hash_inputs(self) -> Any:
        """Return what `compute_code_hash` hashes in place of this wrapper."""
        return self.function

    def __reduce__(self) -> tuple[Callable[[bytes], PickleByValue], tuple[bytes]]:
        file = io.BytesIO()
        pickler = _UserCodePickler(file)
        try:
            pickler.dump(self.function)
        except (TypeError, cloudpickle.pickle.PicklingError) as error:
            raise DiffplanError(f"user code cannot be sent to workers ({error}); use one worker") from None
        finally:
            for module in pickler.registered_modules:
                cloudpickle.unregister_pickle_by_value(module)
        return _unpickle_function, (file.getvalue(),)


class _UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles user modules by value, including those that a function imports when it runs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.registered_modules: list[ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if isinstance(value, ModuleType | FunctionType | type) and name in sys.modules and not is_library(name):
            module = sys.modules[name]
            if getattr(module, "__name__", None) == name and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self.registered_modules.append(module)
        reduced = super().reducer_override(value)
        if not isinstance(value, FunctionType) or reduced is NotImplemented:
            return reduced
        imports = {}
        for statement in find_references(value.__code__).imports:
            with suppress(UnhashableError):  # the worker raises the ImportError, if it reaches the statement
                if not is_library((module := statement.execute(value)).__name__):
                    imports[tuple(statement)] = module
        constructor, arguments, state, _, _, set_state = reduced
        return _make_function, (constructor, arguments), (set_state, state, imports), None, None, _set_function_state


def _make_function(constructor: Callable[..., FunctionType], arguments: Any) -> FunctionType:
    """Create a function as cloudpickle does, but with `_USER_BUILTINS`, which is bound at creation."""
    function = constructor(*arguments)
    function.__globals__["__builtins__"] = _USER_BUILTINS
    return FunctionType(function.__code__, function.__globals__, closure=function.__closure__)


def _set_function_state(function: FunctionType, pickled_state: Any) -> None:
    set_state, state, imports = pickled_state
    set_state(function, state)
    function.__globals__["__builtins__"] = _USER_BUILTINS  # for nested functions; `set_state` has reset it
    function.__globals__.setdefault(IMPORTS_GLOBAL, {}).update(imports)


def _unpickle_function(pickled: bytes) -> PickleByValue:
    return PickleByValue(cloudpickle.loads(pickled))
