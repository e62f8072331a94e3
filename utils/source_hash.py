"""Compute cache keys for user code from its source and from the values that it uses."""

import ast
import copyreg
import dataclasses
import dis
import hashlib
import importlib
import inspect
import sys
import sysconfig
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import filterfalse
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, GetSetDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from .errors import DiffplanError

# The results of these libraries depend only on their arguments and version, except for IMPURE_FUNCTIONS.
PURE_LIBRARIES = frozenset({
    "_abc", "_collections", "_functools", "_operator", "abc", "builtins", "cmath", "collections", "copy", "copyreg",
    "dataclasses", "diffplan", "einops", "enum", "functools", "gymnasium", "itertools", "math", "mujoco", "numpy",
    "operator", "scipy", "statistics", "torch", "types", "typing",
})  # fmt: skip
IMPURE_FUNCTIONS = frozenset({
    "from_binary_path", "from_file", "from_xml_path", "fromfile", "genfromtxt", "load", "loadmat", "loadtxt", "make",
    "memmap",
})  # fmt: skip
IMPURE_BUILTINS = frozenset({"__import__", "eval", "exec", "globals", "input", "open"})  # but not `network.eval()`
REFLECTION_NAMES = frozenset(
    {"__dict__", "__getattribute__", "attrgetter", "getattr", "hasattr", "methodcaller", "vars"}
)
LITERAL_TYPES = frozenset({type(None), type(...), bool, int, float, complex, str, range})
IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
MAX_PARTS = 100_000


class UnhashableError(DiffplanError):
    """The code may depend on something that cannot be inspected, such as a file or the clock."""


def compute_code_hash(*values: Any, with_versions: bool = False, allow_impure: bool = False) -> str | None:
    """Hash `values`, the source of the user functions that they refer to, and all values that those functions use.

    The hash does not depend on the Python version, file paths, line numbers or comments. Library code counts by name.

    Args:
        values: Functions, classes or data.
        with_versions: Also hash the versions of the libraries used, and the source of diffplan.
        allow_impure: Count any library by its name, and ignore the files that the code reads. Not for caching results.

    Returns:
        A hex digest, or None if a value is not hashable or a source is unavailable or differs from the loaded code.
    """
    try:
        snapshot = CodeSnapshot(values, allow_impure)
        parts = [_describe_source(part) if isinstance(part, CodeType) else part for part in snapshot.parts]
    except UnhashableError:
        return None
    if with_versions:
        parts += [str(getattr(sys.modules.get(name), "__version__", "")) for name in sorted(snapshot.libraries)]
        parts.append(compute_package_hash("diffplan"))
    return _hash_parts([*parts, *snapshot.get_tensor_bytes()])


@cache
def compute_package_hash(name: str) -> str:
    """Hash the Python files of the top-level package or module `name`, which can change while its version does not."""
    if name in sys.stdlib_module_names:
        return sys.version
    module = importlib.import_module(name)
    roots = map(Path, getattr(module, "__path__", ()))
    files = [file for root in roots for file in sorted(root.rglob("*.py", recurse_symlinks=True))]
    return _hash_parts(file.read_bytes() for file in files or [Path(str(module.__file__))])


def is_library(module_name: str | None) -> bool:
    """Return whether an imported module belongs to Python, diffplan or an installed package rather than to the user."""
    package = (module_name or "__main__").partition(".")[0]
    if package in PURE_LIBRARIES:
        return True
    if package in ("__main__", "__mp_main__"):
        return False
    namespace = getattr(sys.modules.get(package), "__dict__", {})
    path = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
    return is_library_path(path) if path else package in sys.stdlib_module_names


@cache
def is_library_path(path: str) -> bool:
    """Return whether `path` is in the standard library or in a directory of installed packages."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return is_installed or Path(path).is_relative_to(sysconfig.get_path("stdlib"))


class CodeSnapshot:
    """The code objects and values that determine what a value computes. It is cheap enough to take before each call.

    Attributes:
        parts: Equal lists mean the same computation on `tensors`.
        tensors: The torch tensors used, whose elements are not in `parts`.
        names: The identifiers in the user's code, and the names of the library objects that it uses.
        libraries: The top-level packages of those library objects.

    Raises:
        UnhashableError: If `value` uses something that cannot be inspected.
    """

    def __init__(self, value: Any, allow_impure: bool = False) -> None:
        self.parts: list[str | bytes | CodeType] = []
        self.tensors: list[Any] = []
        self.names: set[str] = set()
        self.libraries: set[str] = set()
        self._allow_impure = allow_impure
        self._visited: dict[int, tuple[int, Any]] = {}  # keeps each object alive, so that its id is not reused
        self._deferred_attributes: list[dict[str, Any]] = []
        self._user_packages: set[str] = set()  # a function passed directly is user code, even if it is installed
        self._function_depth = 0
        try:
            self._add(value)
            self._function_depth = 1
            while self._add_referenced_attributes():
                pass
        except RecursionError:
            raise UnhashableError("it uses values that are nested too deeply") from None

    def get_tensor_bytes(self) -> tuple[bytes, ...]:
        """Return the current elements of each of `tensors`."""
        return tuple(
            (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor)
            .numpy(force=True)
            .tobytes()
            for tensor in self.tensors
        )

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in LITERAL_TYPES:
            self.parts.append(repr(value))
        elif kind is bytes:
            self.parts += "bytes", value
        elif kind is tuple:
            self._add_all("tuple", value)
        elif id(value) in self._visited:
            self.parts.append(f"reference {self._visited[id(value)][0]}")
        else:
            self._visited[id(value)] = len(self._visited), value
            self._add_object(value)

    def _add_all(self, tag: str | CodeType, values: Iterable[Any]) -> None:
        self.parts.append(tag)
        for value in values:
            if len(self.parts) > MAX_PARTS:
                raise UnhashableError(f"it uses more than {MAX_PARTS:,} values")
            self._add(value)
        self.parts.append("end")

    def _add_object(self, value: Any) -> None:
        kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")  # neither is imported here
        if kind is FunctionType:
            self._function_depth += 1
            self._add_function(value)
            self._function_depth -= 1
        elif torch and isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_meta:
                raise UnhashableError("it uses a tensor that is not dense")
            self.tensors.append(value)
            self.parts.append(f"{value.dtype} {tuple(value.shape)} {value.device}")
            if kind is not torch.Tensor or vars(value):
                self._add((kind, vars(value)))
            if value.is_leaf and value.grad is not None:
                self._deferred_attributes.append({"grad": value.grad})
        elif numpy and kind is numpy.ndarray and not value.dtype.hasobject:
            self.parts += f"array {value.dtype.descr} {value.shape}", value.tobytes()
        elif isinstance(value, ModuleType):
            self._add_module(value)
        elif kind is list:
            self._add_all("list", value)
        elif kind is dict or (kind is OrderedDict and not vars(value)):  # a torch module has a dozen of the latter
            self._add_all("dict", value.items())
        elif kind is set or kind is frozenset:
            self._add_all("set", sorted(value, key=repr))
        elif kind is BuiltinFunctionType and value.__module__:
            self._add_library_object(value.__module__, value.__name__)
        elif kind in (MethodType, staticmethod, classmethod):
            self._add_all(kind.__name__, [value.__func__, getattr(value, "__self__", None)])
        elif kind is property:
            self._add_all("property", [value.fget, value.fset])
        elif isinstance(value, type):
            self._add_class(value)
        elif hasattr(kind, "get_hash_inputs"):
            self._add(value.get_hash_inputs())
        else:
            self._add_instance(value)

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        module_name = function.__globals__.get("__name__") or "__main__"  # a decorator may have copied `__module__`
        package = module_name.partition(".")[0]
        if self._function_depth == 1 and package not in PURE_LIBRARIES and package not in sys.stdlib_module_names:
            self._user_packages.add(package)
        closure = map(_get_cell_contents, function.__closure__ or ())
        if self._is_library(module_name):
            self._add_library_object(module_name, code.co_qualname)
            self._add_all(f"line {code.co_firstlineno}" if code.co_name == "<lambda>" else "closure", closure)
            return
        references = find_references(code)
        impure_names = references.names & IMPURE_FUNCTIONS | IMPURE_BUILTINS.intersection(references.global_names)
        if impure_names and not self._allow_impure:
            raise UnhashableError(f"it calls {min(impure_names)}")
        self.names.update(references.names)
        self._add_all(code, closure)
        if function.__defaults__ or function.__kwdefaults__ or vars(function):
            self._add((function.__defaults__, function.__kwdefaults__, vars(function)))
        for name in references.global_names:
            self._add(function.__globals__.get(name))
        for statement in references.imports:
            self._add(statement.execute(function))

    def _add_module(self, module: ModuleType) -> None:
        if self._is_library(module.__name__) and sys.modules.get(module.__name__) is module:
            self._add_library_object(module.__name__, "")
            return
        # These can matter even if no user code names them, as in `"{.GAIN}".format(module)`.
        attributes = dict(vars(module))
        literals = {name for name, value in attributes.items() if type(value) in LITERAL_TYPES}
        self._add_namespace(attributes, {"__getattr__", *filterfalse(_is_special_name, literals)})

    def _add_class(self, cls: type) -> None:
        # A class made by `type` or `exec` can claim the module of a library that does not define it.
        is_importable = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
        if cls.__flags__ & IMMUTABLE_TYPE_FLAG or (self._is_library(cls.__module__) and is_importable):
            self._add_library_object(cls.__module__, cls.__qualname__)
            return
        self._add_all(f"class {cls.__qualname__}", [type(cls), *cls.__bases__])
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            defaults = [
                default for default in (field.default, field.default_factory) if default is not dataclasses.MISSING
            ]
            self._add_all("field", [field.name, field.init, field.kw_only, field.compare, *defaults])
        # Torch and Python call methods such as `forward` and `__call__`, which no user code needs to name.
        members = {name: member for name, member in vars(cls).items() if not _is_generated(member)}
        methods = {name for name, member in members.items() if hasattr(member, "__get__") and name != "__doc__"}
        self._add_namespace(members, {*methods, *filterfalse(_is_special_name, members)})

    def _add_namespace(self, attributes: dict[str, Any], used_names: set[str]) -> None:
        """Add the `attributes` in `used_names`, and defer the others."""
        self._deferred_attributes.append(attributes)
        self._add_all("namespace", [(name, attributes.pop(name)) for name in list(attributes) if name in used_names])

    def _add_referenced_attributes(self) -> bool:
        """Add the deferred attributes that any user code could read, and return whether there were any.

        A module can be passed to any function, so an attribute counts wherever its name appears.
        """
        part_count, uses_reflection = len(self.parts), not REFLECTION_NAMES.isdisjoint(self.names)
        for index, attributes in enumerate(self._deferred_attributes):
            for name in list(attributes):
                if name in self.names or (uses_reflection and not _is_special_name(name)):
                    self._add_all(f"attribute {index} {name}", [attributes.pop(name)])
        return len(self.parts) > part_count

    def _add_instance(self, value: Any) -> None:
        """Add the state that pickle would store, and any that the user's class omits from it."""
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            raise UnhashableError(f"it uses a {kind.__name__}, whose state cannot be read") from None
        if not isinstance(reduced, str):
            self._add_all("object", [*reduced[:3], *(list(items or ()) for items in reduced[3:5])])
            if _has_custom_pickling(kind):  # type: ignore[arg-type]
                self._add((kind, object.__getstate__(value)))
        elif self._is_library(module_name := getattr(value, "__module__", None) or kind.__module__):
            self._add_library_object(module_name, reduced)
        elif hasattr(value, "__wrapped__"):  # functools.cache
            self._add(value.__wrapped__)
        else:
            raise UnhashableError(f"it uses {reduced}, whose code cannot be read")

    def _add_library_object(self, module_name: str, name: str) -> None:
        module_path = module_name.split(".")
        is_impure = module_path[0] not in PURE_LIBRARIES or name in IMPURE_FUNCTIONS or name in IMPURE_BUILTINS
        if is_impure and not self._allow_impure:
            raise UnhashableError(f"it uses {module_name}{name and '.'}{name}")
        self.libraries.add(module_path[0])
        self.names.update(module_path, [name])
        self.parts.append(f"library {module_name} {name}")

    def _is_library(self, module_name: str) -> bool:
        return is_library(module_name) and module_name.partition(".")[0] not in self._user_packages


class ImportStatement(NamedTuple):
    """The arguments that an import statement inside a function passes to `__import__`."""

    name: str
    fromlist: tuple[str, ...] | None
    level: int

    def execute(self, function: FunctionType) -> Any:
        """Return the module that this statement imports when `function` runs."""
        import_module = function.__builtins__["__import__"]  # type: ignore[attr-defined, unused-ignore]
        try:
            return import_module(self.name, function.__globals__, None, self.fromlist, self.level)
        except Exception:
            raise UnhashableError(f"it imports {self.name or '.'}, which fails") from None


class References(NamedTuple):
    """What a code object and those nested in it refer to. Each tuple has the same order in all Python versions."""

    global_names: tuple[str, ...]
    names: frozenset[str]  # of globals, attributes and modules
    imports: tuple[ImportStatement, ...]


@lru_cache(maxsize=4096)
def find_references(code: CodeType) -> References:
    """Return the names and imports in `code`."""
    global_names, imports = set(), set()
    names = frozenset(name for nested in _walk_code(code) for name in nested.co_names)
    for nested in _walk_code(code):
        instructions = [item for item in dis.get_instructions(nested) if item.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                level, fromlist = (item.argval for item in instructions[index - 2 : index])
                imports.add(ImportStatement(instruction.argval, fromlist, level))
    return References(tuple(sorted(global_names)), names, tuple(sorted(imports, key=repr)))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant.co_name != "__annotate__":
            yield from _walk_code(constant)


def _get_cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return None


def _is_special_name(name: str) -> bool:
    """Return whether `name` is like those under which Python stores its own data, which differs between versions."""
    return name[:1] == name[-1:] == "_" or name == "_abc_impl"


def _is_generated(member: Any) -> bool:
    """Return whether a class member was generated by Python, for example for a dataclass, named tuple or enum."""
    function = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
    if not isinstance(function, FunctionType) or not isinstance(function := inspect.unwrap(function), FunctionType):
        return isinstance(member, GetSetDescriptorType)
    module_name, name = function.__globals__.get("__name__", ""), function.__code__.co_qualname
    return (
        module_name in ("collections", "dataclasses", "enum", "typing")
        or module_name.startswith("namedtuple_")
        or name.startswith("__create_fn__")
        or name.endswith("__annotate__")
    )


@lru_cache(maxsize=256)
def _has_custom_pickling(cls: type) -> bool:
    hooks = {"__getstate__", "__reduce__", "__reduce_ex__"}
    return any(not hooks.isdisjoint(vars(base)) and not is_library(base.__module__) for base in cls.__mro__)


@lru_cache(maxsize=4096)
def _describe_source(code: CodeType) -> str:
    """Return the syntax tree of the function that `code` was compiled from, after checking that it was."""
    try:
        path = Path(code.co_filename)
        tree, modules = _compile_source(path.read_bytes() if path.is_file() else "".join(inspect.findsource(code)[0]))
    except OSError, SyntaxError, ValueError:
        raise UnhashableError(f"the source of {code.co_name} is unavailable") from None
    for module_codes in modules:
        # Several lambdas can start on one line.
        candidates = [c for c in module_codes if (c.co_name, c.co_firstlineno) == (code.co_name, code.co_firstlineno)]
        if code in candidates:
            definitions = [
                [node.args, node.body]
                for node in ast.walk(tree)
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
                and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
            ]
            return f"{candidates.index(code)} {_serialize_syntax(definitions)}"
    raise UnhashableError(f"the source of {code.co_name} has changed since it was loaded")


@lru_cache(maxsize=32)
def _compile_source(source: str | bytes) -> tuple[ast.Module, list[list[CodeType]]]:
    """Parse `source`, and compile it as a file, and statement by statement as a notebook does."""

    def compile_statements(statements: list[ast.stmt]) -> Iterator[CodeType]:
        module, flags = ast.Module(statements, []), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return _walk_code(compile(module, "<source>", "exec", flags, dont_inherit=True))

    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
        by_statement = [code for statement in tree.body for code in compile_statements([statement])]
        return tree, [list(compile_statements(tree.body)), by_statement]


def _serialize_syntax(node: Any) -> str:
    """Like `ast.dump`, but omit empty fields, such as those that a later Python version adds."""
    if isinstance(node, list):
        return f"[{', '.join(map(_serialize_syntax, node))}]"
    if isinstance(node, ast.Constant) or not isinstance(node, ast.AST):
        return repr(getattr(node, "value", node))
    fields = ", ".join(f"{name}={_serialize_syntax(value)}" for name, value in ast.iter_fields(node) if value)
    return f"{type(node).__name__}({fields})"


def _hash_parts(parts: Iterable[str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part if isinstance(part, bytes) else part.encode(errors="surrogatepass")).digest())
    return digest.hexdigest()
