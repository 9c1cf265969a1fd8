"""What an operator is made of, for a checkpoint to know it again."""

import itertools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from hvp._operators.products import BuiltIn, Products
from hvp._problems.batches.mappings import is_tensor
from hvp._results.checkpoints import Contents
from hvp._runtime.checksums import checksum, digest
from hvp._runtime.reach import Walk

_MOST_WALKED = 100_000  # objects
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def contents_of(A: Products) -> list[Contents]:
    """An entry for each matrix in it, and for each that its Python code can reach."""
    found, waiting, seen = list[Contents](), [A], {id(A)}
    for whole in waiting:  # which grows as it goes
        for part in _parts(whole):
            own, space = part._own_contents(), part._space
            seen.add(id(part))
            reached = read_hidden(own)
            waiting += [x for x in reached if id(x) not in seen]
            seen.update(map(id, reached))
            masks = [(x.shape, x.mask and x.mask.bits) for x in space.segments]
            entries = digest(masks, list(map(int, space.positions)))
            if own or not found or entries != found[-1]["entries"]:  # or it merely joins others
                found.append(own | {"entries": entries})
    return found


def _parts(A: Products) -> Iterator[Products]:
    """The operands at any depth, each after its own, and last the matrix itself."""
    for operand in A._operands():
        yield from _parts(operand)
    yield A


def read_hidden(contents: Contents) -> list[Products]:
    """Replaces the code under "hidden" by a digest of what it reads, and returns its matrices.

    Text is left out, since it is mostly names and paths.
    """
    if not (roots := contents.pop("hidden", None)):
        return []
    reads, matrices = list[object](), list[Products]()
    for item, values in _reachable(roots):
        if isinstance(item, BuiltIn):
            matrices.append(item)
        elif isinstance(item, types.CodeType):
            reads += _code(item)
        elif _is_numeric(item):
            reads.append(checksum(item))
        reads += [value for value in values if type(value) in (float, int, bool)]
    contents["reads"] = digest(reads)
    return matrices


def reaches_a_matrix(root: object) -> bool:
    return any(isinstance(item, BuiltIn) for item, _ in _reachable([root]))


class _OwnCode(Walk):
    """It stays out of the modules and classes of installed libraries, and enters `jax.jit`."""

    def _discover(self, values: Iterable[Any]) -> None:
        inner = (x.__wrapped__ if type(x) is _JITTED else x for x in values)
        super()._discover(x for x in inner if not _is_installed(x))


_JITTED: Any = type(jax.jit(abs))


def _is_installed(item: object) -> bool:
    module = sys.modules.get(item.__module__) if isinstance(item, type) else item
    is_module = isinstance(module, types.ModuleType)
    return is_module and (vars(module).get("__file__") or "").startswith(_LIBRARIES)


def _reachable(roots: Iterable[object]) -> Iterator[tuple[Any, list[Any]]]:
    for item, groups in itertools.islice(_OwnCode(roots, skipped=(BuiltIn,)), _MOST_WALKED):
        yield item, [value for members in groups for value in members.values]


def _code(code: types.CodeType) -> Iterator[object]:
    if not code.co_filename.startswith(_LIBRARIES):
        yield code.co_code, code.co_names
        for value in code.co_consts:
            if isinstance(value, types.CodeType):
                yield from _code(value)
            elif isinstance(value, int | float | tuple):
                yield value


def _is_numeric(item: Any) -> bool:
    if isinstance(item, np.ndarray | np.number):
        return item.dtype.kind in "biufc" or jax.dtypes.issubdtype(item.dtype, np.floating)
    if isinstance(item, jax.Array):
        return not isinstance(item, jax.core.Tracer) and not item.is_deleted()
    return is_tensor(item) and not item.is_meta
