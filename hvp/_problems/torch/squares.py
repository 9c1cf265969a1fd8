"""Squares of norms, absolute values and standard deviations, computed without their roots.

`x.norm() ** 2` is smooth, but its root has a kink at zero, where the chain rule loses the whole
second derivative. So each such root is remembered with a way to compute its square directly.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hvp._problems.torch.containers import Tensor, tensors_of
from hvp._problems.torch.operations.plain.missing import squared_distances

Square = Callable[[], Tensor]

_POWERS = {"pow", "__pow__", "float_power"}
_PRODUCTS = {"mul", "__mul__", "__rmul__", "multiply"}
_QUOTIENTS = {"div", "__truediv__", "divide", "true_divide"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm"}
_ARRANGING = set(
    """__getitem__ cat clone concat contiguous double expand expand_as flatten float permute reshape
    squeeze stack to transpose unsqueeze view view_as""".split()
)


class _Root(NamedTuple):
    square: Square
    versions: list[tuple[Tensor, int]]  # of what the square is computed from
    own_version: int


class Squares:
    def __init__(self) -> None:
        self._roots: Any = WeakIdKeyDictionary()

    def of_root(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call's result if it squares a root, and otherwise NotImplemented."""
        name = getattr(function, "__name__", "")
        if not (args and self._is_root(args[0])) or not torch.is_grad_enabled():
            return NotImplemented
        other = next(iter([*args[1:], *kwargs.values()]), None)
        is_two = isinstance(other, int | float) and other == 2
        is_square = (name in _POWERS and is_two) or (name in _PRODUCTS and other is args[0])
        return self._square(args[0]) if is_square or name == "square" else NotImplemented

    def follow(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        """The result of a call, which is remembered if it is a root."""
        if not (args and isinstance(result, torch.Tensor) and result.requires_grad):
            return result
        name = getattr(function, "__name__", "")
        square = self._new_root(name, args, kwargs, result)
        if square is not None and name in _NORMS and self._is_root(args[0]):
            total = square()  # A norm of norms is smooth where only some of them are zero.
            result = torch.where(total == 0, 0, torch.where(total == 0, 1, total).sqrt())
        if square is None and self._roots and result is not args[0]:
            square = self._moved_root(name, function, args, kwargs)
        if square is not None:
            versions = [(x, x._version) for x in tensors_of(args)]
            self._roots[result] = _Root(square, versions, result._version)
        return result

    def _new_root(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
    ) -> Square | None:
        x, node = args[0], result.grad_fn if name in _NORMS else None
        shape, dtype = result.shape, result.dtype
        if name in ("abs", "__abs__", "absolute"):
            return lambda: self._square(x)
        if name == "std":
            return lambda: torch.var(*args, **kwargs)
        if name == "hypot" and len(args) == 2:
            return lambda: self._square(x) + self._square(args[1])
        if name == "dist" and [*args[2:], *kwargs.values()] in ([], [2]):
            return lambda: self._square(x - args[1]).sum()
        if name in ("cdist", "pdist"):
            return _of_distances(name, args, kwargs)
        # Autograd's node has the order and the axes in one form, however they were given.
        if node is not None and getattr(node, "_saved_ord", None) == 2:
            # It holds a negative axis as an unsigned number.
            axes = [axis - 2**64 * (axis >= 2**63) for axis in node._saved_dim or ()]
            return lambda: self._square(x).sum(axes, dtype=dtype).reshape(shape)
        return None

    def _moved_root(
        self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Square | None:
        """Rearranged or scaled, a root is still one."""
        first = args[0]
        if name in _ARRANGING and any(map(self._is_root, tensors_of(first))):
            return lambda: function(self._square(first), *args[1:], **kwargs)
        is_scaling = (name in _PRODUCTS or name in _QUOTIENTS) and len(args) == 2 and not kwargs
        if is_scaling and any(map(self._is_root, args)):
            return lambda: function(*map(self._square, args))
        return None

    def _is_root(self, x: Any) -> bool:
        root = self._roots.get(x) if torch.is_tensor(x) else None
        if root is None:
            return False
        pairs = [(x, root.own_version), *root.versions]
        return all(tensor._version == version for tensor, version in pairs)

    def _square(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(self._square, x))
        if self._is_root(x):
            return self._roots[x].square()
        return (x * x.conj()).real if isinstance(x, torch.Tensor) and x.is_complex() else x * x


def _of_distances(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Square | None:
    """Only Euclidean distances have a smooth square."""
    names = ("x1", "x2", "p", "compute_mode") if name == "cdist" else ("input", "p")
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.pop("p", 2) != 2:
        return None
    if name == "cdist":
        return lambda: squared_distances(**given).to(args[0].dtype)
    first, second = torch.triu_indices(len(args[0]), len(args[0]), 1, device=args[0].device)
    return lambda: (args[0][first] - args[0][second]).square().sum(-1)
