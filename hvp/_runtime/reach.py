"""A walk over the Python objects that a function can reach.

It follows closures, globals, containers, attributes and classes. An object that may hold more
than the walk can see, such as an iterator or an open file, is marked as opaque.
"""

import collections
import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import logging
import re
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_MOST_NEAR = 10_000  # objects; what a function uses lies near the start of its walk

# Packages whose functions depend on their arguments alone, so that their globals need no walk.
# The rest of the standard library (os, time, io, ...) reads the outside world, and is opaque.
_PURE_LIBRARIES = frozenset(
    "hvp jax jaxlib numpy scipy flax optax equinox lineax diffrax optimistix chex jaxtyping einops "
    "ml_dtypes typing_extensions".split()
)
_PURE_STANDARD_MODULES = frozenset(
    "abc annotationlib bisect builtins cmath collections collections_abc contextlib copy "
    "dataclasses enum fractions functools heapq inspect itertools json logging math numbers "
    "operator pathlib pprint random re reprlib statistics string textwrap thread threading types "
    "typing warnings weakref".split()
)
# Names by which code reaches files, or variables that it does not spell out.
_OPAQUE_BUILTINS = frozenset("__import__ eval exec globals input".split())
_FILE_READERS = frozenset(
    "exists fromfile genfromtxt glob iterdir load loadtxt memmap open read_bytes read_text".split()
)
_REFLECTION = frozenset({"getattr", "hasattr", "vars", "__dict__", "attrgetter"})
# What Python records about a class. It may fill these in late, and they change no behaviour.
_CLASS_RECORDS = frozenset(
    "_abc_impl __annotate__ __annotate_func__ __annotations__ __annotations_cache__ "
    "__classcell__ __classdictcell__ __dataclass_fields__ __dataclass_params__ __dict__ "
    "__orig_bases__ __parameters__ __slotnames__ __weakref__".split()
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_HEAP_TYPE = 1 << 9

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
)
"""Immutable values that hold no other object. The walk does not visit them."""

UNBOUND = ...  # stands for a variable or slot that has no value


class Access(enum.Enum):
    """How a holder's members are reached. The value spells one of them, as in the user's code."""

    ITEM = "{holder}[{key!r}]"
    ATTRIBUTE = "{holder}.{key}"
    GLOBAL = "{key}"
    CELL = "{key!s}"
    INNER = "{holder}"  # a part with no name of its own, which cannot be assigned to


@dataclasses.dataclass(slots=True, eq=False)
class Members:
    access: Access
    holder: Any
    keys: Iterable[Any]
    values: Sequence[Any]


OPAQUE = Members(Access.INNER, None, (), ())
"""Among an object's members, says that there may be more to it."""

IDENTITY = Members(Access.INNER, None, (), ())
"""Among an object's members, says that its identity stands for whatever is not listed."""


class Unchanging:
    """A base for large objects of this library that never change, and so need no walk."""


def instances_behind(
    roots: Iterable[Any], kinds: tuple[type, ...], skipped: tuple[type, ...]
) -> list[Any]:
    """The objects of some kinds that lie near the roots. Neither they nor `skipped` are entered."""
    walk = Walk(roots, skipped=(*kinds, *skipped, type, types.ModuleType))
    return [x for x, _ in itertools.islice(walk, _MOST_NEAR) if isinstance(x, kinds)]


class Walk:
    """Yields each reachable object with its members, breadth first.

    It does not enter objects of the types in `skipped`.
    """

    def __init__(self, roots: Iterable[Any], skipped: tuple[type, ...] = ()) -> None:
        self._skipped = skipped
        self.numbers: dict[int, int] = {}  # by id, in the order of discovery
        self._found: list[Any] = []  # keeps those ids from being reused
        self._names = {"__getattr__"}
        self._modules: list[tuple[types.ModuleType, set[str]]] = []
        self._discover(roots)

    def __iter__(self) -> Iterator[tuple[Any, list[Members]]]:
        found, skipped = self._found, self._skipped
        for item in found:  # which grows as it goes
            kind: Any = type(item)
            groups = [] if skipped and issubclass(kind, skipped) else _reader(kind)(self, item)
            for members in groups:
                if members.values:
                    self._discover(members.values)
            yield item, groups
            if item is found[-1]:
                yield from self._module_attributes()

    def _discover(self, values: Iterable[Any]) -> None:
        numbers, found = self.numbers, self._found
        for value in values:
            if type(value) not in ATOMS and id(value) not in numbers:
                numbers[id(value)] = len(found)
                found.append(value)

    def _module_attributes(self) -> Iterator[tuple[Any, list[Members]]]:
        # A module can be passed around, so any name in any code may be one of its attributes.
        is_reflected = not _REFLECTION.isdisjoint(self._names)
        for module, opened in self._modules:
            namespace = vars(module)
            wanted = self._names & namespace.keys()
            if is_reflected:
                wanted.update(name for name in namespace if not name.startswith("__"))
            if names := tuple(sorted(wanted - opened)):
                opened.update(names)
                members = Members(Access.ATTRIBUTE, module, names, [namespace[n] for n in names])
                self._discover(members.values)
                yield module, [members]

    def _module(self, module: types.ModuleType) -> list[Members]:
        if _is_pure(module.__name__):
            return [IDENTITY]
        if _is_standard(module.__name__):
            return [OPAQUE]
        self._modules.append((module, set()))
        return [IDENTITY, _inner(type(module))]

    def _function(self, function: types.FunctionType) -> list[Members]:
        code, scope = function.__code__, function.__globals__
        defaults = function.__defaults__, function.__kwdefaults__
        groups = [_inner(code, function.__name__, *defaults)]
        if function.__dict__:
            groups.append(_attributes(function, function.__dict__))
        if function.__closure__:
            cells = dict(zip(code.co_freevars, function.__closure__, strict=True))
            groups.append(Members(Access.CELL, cells, cells, [*map(_cell_value, cells.values())]))
        if _is_pure(scope.get("__name__")):
            return groups
        names = _names_in(code)
        if _is_standard(scope.get("__name__")):
            return [*groups, OPAQUE]
        self._names.update(names.all)
        builtins = function.__builtins__  # type: ignore[attr-defined]
        values = [scope[n] if n in scope else builtins.get(n, UNBOUND) for n in names.globals]
        groups.append(Members(Access.GLOBAL, scope, names.globals, values))
        if names.imports:
            imported = _imported(names.imports, scope.get("__package__"))
            groups.append(_inner(*map(sys.modules.get, imported)))
        return groups if _FILE_READERS.isdisjoint(names.all) else [*groups, OPAQUE]


Reader = Callable[[Walk, Any], list[Members]]


@functools.lru_cache(maxsize=1024)
def _is_standard(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    # A user's own file can shadow a standard module.
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY))


@functools.lru_cache(maxsize=1024)
def _is_pure(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    if _is_standard(module_name):
        return package.lstrip("_") in _PURE_STANDARD_MODULES
    return package in _PURE_LIBRARIES


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def _inner(*values: Any) -> Members:
    return Members(Access.INNER, None, (), values)


def _attributes(holder: Any, namespace: Mapping[str, Any]) -> Members:
    return Members(Access.ATTRIBUTE, holder, tuple(namespace), tuple(namespace.values()))


def _through(*names: str) -> Reader:
    return lambda _, item: [_inner(*[getattr(item, name) for name in names])]


def _sequence(kind: type) -> Reader:
    def read(_: Walk, items: Any) -> list[Members]:
        values = tuple(kind.__iter__(items))  # type: ignore[attr-defined]
        return [Members(Access.ITEM, items, range(len(values)), values)]

    return read


def _mapping(kind: Any) -> Reader:
    def read(_: Walk, items: Any) -> list[Members]:
        keys, values = tuple(kind.keys(items)), tuple(kind.values(items))
        return [_inner(*keys), Members(Access.ITEM, items, keys, values)]

    return read


def _class(_: Walk | None, kind: type) -> list[Members]:
    related = [*itertools.filterfalse(_is_pure_class, (type(kind), *kind.__mro__[1:]))]
    if _is_pure_class(kind):
        return [IDENTITY, _inner(*related)] if related else [IDENTITY]
    if _is_compiled(kind):
        return [OPAQUE]
    members = {name: member for name, member in vars(kind).items() if name not in _CLASS_RECORDS}
    return [IDENTITY, _inner(kind.__name__, *related), _attributes(kind, members)]


@functools.lru_cache(maxsize=1024)
def _is_pure_class(kind: type) -> bool:
    # A class that exec or a factory made can name a module that does not define it.
    is_defined = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return _is_pure(kind.__module__) and (is_defined or _is_compiled(kind))


def _builtin(_: Walk, function: Any) -> list[Members]:
    if function.__qualname__ in _OPAQUE_BUILTINS:
        return [OPAQUE]
    return [_inner(function.__qualname__, function.__self__)]


def _identity(_: Walk, item: Any) -> list[Members]:
    return [IDENTITY]


def _opaque(_: Walk, item: Any) -> list[Members]:
    return [OPAQUE]


# These are read by their entry alone, whatever attributes they have.
_WHOLE: tuple[tuple[Any, Reader], ...] = (
    (jax.core.Tracer, _opaque),
    (types.FunctionType, Walk._function),
    (types.ModuleType, Walk._module),
    (type, _class),
    (types.BuiltinFunctionType, _builtin),
    (
        (
            *(np.dtype, re.Pattern, logging.Logger, types.CodeType, types.GenericAlias),
            *(type(threading.Lock()), type(threading.RLock()), types.UnionType),
            *(types.GetSetDescriptorType, types.MemberDescriptorType),
            *(types.MethodDescriptorType, types.WrapperDescriptorType),
            type(collections.namedtuple("Pair", "field").field),  # type: ignore[attr-defined]
        ),
        _identity,
    ),
    (
        inspect.Signature,
        lambda _, s: [IDENTITY, _inner(*[x.default for x in s.parameters.values()])],
    ),
    # A ufunc with no numeric loop wraps a Python function.
    (np.ufunc, lambda _, f: [OPAQUE if all("O" in loop for loop in f.types) else IDENTITY]),
    # The results in a cache are out of sight, and a user's may be mutable.
    (type(functools.cache(int)), lambda _, f: [IDENTITY if _is_pure(f.__module__) else OPAQUE]),
    # A treedef builds objects, whose classes and static fields the loss then reads.
    (type(jax.tree.structure(0)), lambda _, t: [_inner(*(t.node_data() or ()), *t.children())]),
)

# The compiled types that are understood. A subclass adds its class, slots and attributes.
_COMPILED: dict[type, Reader] = {
    **{kind: _sequence(kind) for kind in (list, tuple, set, frozenset, collections.deque)},
    **{kind: _mapping(kind) for kind in (dict, collections.OrderedDict, types.MappingProxyType)},
    **{
        kind: lambda _, item, kind=kind: [_inner(kind.__repr__(item))]  # type: ignore[misc]
        for kind in (int, float, complex, str, bytes)
    },
    **dict.fromkeys((object, types.SimpleNamespace), lambda _, item: []),
    **dict.fromkeys((staticmethod, classmethod), _through("__func__")),
    collections.defaultdict: _through("default_factory"),
    functools.partial: _through("func", "args", "keywords"),
    types.MethodType: _through("__func__", "__self__"),
    property: _through("fget", "fset", "fdel"),
    slice: _through("start", "stop", "step"),
    weakref.ref: lambda _, reference: [_inner(reference())],
    np.ndarray: lambda _, array: [OPAQUE if array.dtype.hasobject else IDENTITY],
}


@functools.lru_cache(maxsize=1024)
def _reader(kind: type) -> Reader:
    for kinds, reader in _WHOLE:
        if issubclass(kind, kinds):
            return reader
    package = kind.__module__.partition(".")[0]
    if package == "typing" or kind.__name__ == "PRNGKeyArray" or issubclass(kind, Unchanging):
        return _identity
    if package == "numpy" and issubclass(kind, np.number | np.bool_):
        return lambda _, number: [_inner(number.tobytes())]
    compiled = [base for base in kind.__mro__ if base in _COMPILED or _is_compiled(base)]
    if package in ("jax", "jaxlib") and not all(base in _COMPILED for base in compiled):
        return _identity  # arrays, shardings and jitted functions are immutable
    if kind in (list, tuple, dict):
        return _COMPILED[kind]
    readers = [_COMPILED.get(base, _opaque) for base in compiled if base is not object]
    slots = {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }

    own_class = [] if _class(None, kind) == [IDENTITY] else [_inner(kind)]

    def read(walk: Walk, item: Any) -> list[Members]:
        groups = own_class.copy()
        for reader in readers:
            groups += reader(walk, item)
        if slots:
            groups.append(_attributes(item, {n: _slot_value(s, item) for n, s in slots.items()}))
        if kind.__dictoffset__:
            groups.append(_attributes(item, object.__getattribute__(item, "__dict__")))
        return groups

    return read


def _slot_value(slot: types.MemberDescriptorType, item: Any) -> Any:
    try:
        return slot.__get__(item)
    except AttributeError:
        return UNBOUND


def _is_compiled(kind: type) -> bool:
    members = vars(kind)
    return kind.__module__ != "typing" and (
        not kind.__flags__ & _HEAP_TYPE
        or isinstance(members.get("__new__"), types.BuiltinFunctionType)
        or isinstance(members.get("__init__"), types.WrapperDescriptorType)
    )


class _Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    all: tuple[str, ...]  # those two, and attributes


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    """The names in a function, and in the functions and classes that it defines."""
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    own = _Names(
        tuple(name for operation, name in steps if operation in ("LOAD_GLOBAL", "LOAD_NAME")),
        tuple(name for operation, name in steps if operation == "IMPORT_NAME"),
        code.co_names,
    )
    inner = [_names_in(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return _Names(*(tuple(sorted(set().union(*names))) for names in zip(own, *inner, strict=True)))


def _imported(names: Iterable[str], package: str | None) -> list[str]:
    """The modules that import statements inside a function may mean, relative ones included."""
    parents = package.split(".") if package else []
    prefixes = [parents[:depth] for depth in range(len(parents) + 1)]
    return [".".join(filter(None, [*prefix, name])) for name in names for prefix in prefixes]
