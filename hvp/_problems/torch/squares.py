"""Squares of norms, absolute values and standard deviations, where those are zero.

`x.norm() ** 2` is smooth, but its root has a kink at zero, where the chain rule loses the whole
second derivative. So each such root is remembered with a way to compute its square directly. That
way is taken only if the root has a zero, and only if it gives the same values.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from hvp._problems.torch.containers import Tensor, tensors_of
from hvp._problems.torch.operations.plain import flat_at_zero, squared_distances, wide

Square = Callable[[], Tensor]

_POWERS = {"pow", "__pow__", "float_power"}
_PRODUCTS = {"mul", "__mul__", "__rmul__", "multiply"}
_SCALINGS = _PRODUCTS | {"div", "__truediv__", "divide", "true_divide"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm"}
_ARRANGING = set(
    """__getitem__ cat clone concat contiguous double expand expand_as flatten float permute reshape
    squeeze stack to transpose unsqueeze view view_as""".split()
)


class _Root(NamedTuple):
    square: Square
    gives_nan: bool  # as a second derivative at zero, so that it must leave the graph altogether


class Squares:
    def __init__(self) -> None:
        self._roots: Any = WeakIdKeyDictionary()
        self._has_left_one_out = False

    def follow(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        """A call's result, which is mended if it squares a root, or remembered if it is one."""
        if not (args and isinstance(result, torch.Tensor) and result.requires_grad):
            return result
        name, first = getattr(function, "__name__", ""), args[0]
        root = self._root_of(first)
        if root and _squares(name, first, next(iter([*args[1:], *kwargs.values()]), None)):
            return self._mended(result, first, root, root.square)
        if square := self._new_root(name, args, kwargs, result):
            self._roots[result] = _Root(square, name in _NORMS or name in ("dist", "hypot"))
            if root and name in _NORMS:  # A norm of norms is smooth where only some are zero.
                mended = self._mended(result, first, root, lambda: flat_at_zero(square(), 0.5))
                self._roots[mended] = self._roots[result]
                return mended
        elif self._roots and result is not first and torch.is_grad_enabled():
            self._move(name, function, args, kwargs, result)
        return result

    def require_whole_graph(self, inputs: object) -> None:
        """For the inputs of a derivative that the loss takes itself."""
        if self._has_left_one_out and any(map(self._root_of, tensors_of(inputs))):
            raise ValueError(
                "The loss differentiates in a norm that is zero somewhere, and so has no second "
                "derivative. Leave those entries out, or add a small constant under the root."
            )

    def _mended(self, result: Tensor, tensor: Tensor, root: _Root, direct: Square) -> Tensor:
        # What is read here chooses between equal functions, and so is no branch of the loss.
        with _disable_current_modes(), contextlib.suppress(RuntimeError):  # as under vmap
            if tensor.all():
                return result
        try:
            other = direct().to(result.dtype)
        except (RuntimeError, IndexError):  # An argument has changed since.
            return result
        with _disable_current_modes(), contextlib.suppress(RuntimeError):
            rtol = 100 * torch.finfo(tensor.dtype).eps
            if other.shape != result.shape or not other.allclose(result, min(rtol, 0.1), 1e-30):
                return result
        if root.gives_nan or other.shape != tensor.shape:
            self._has_left_one_out = True
            return other
        return other.where(tensor == 0, result)

    def _new_root(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
    ) -> Square | None:
        x, node = args[0], result.grad_fn if name in _NORMS else None
        if name in ("abs", "__abs__", "absolute"):
            return lambda: self._square(x)
        if name == "std":
            return lambda: torch.var(*args, **kwargs)
        if name in ("hypot", "dist", "cdist", "pdist"):
            return self._of_distances(name, args, kwargs)
        # Autograd's node has the order and the axes in one form, however they were given.
        if node is not None and getattr(node, "_saved_ord", None) == 2:
            # It holds a negative axis as an unsigned number.
            axes = [axis - 2**64 * (axis >= 2**63) for axis in node._saved_dim or ()]
            shape = result.shape
            return lambda: self._square(x).sum(axes).reshape(shape)
        return None

    def _of_distances(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Square | None:
        """Only Euclidean distances have a smooth square."""
        names = {"cdist": ("x1", "x2", "p", "compute_mode"), "pdist": ("input", "p")}
        given = dict(zip(names.get(name, ("input", "other", "p")), args, strict=False)) | kwargs
        x, other = args[0], given.get("other")
        if given.pop("p", 2) != 2:
            return None

        def of_pairs() -> Tensor:
            first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
            return self._square(x[first] - x[second]).sum(-1)

        return {
            "hypot": lambda: self._square(x) + self._square(other),
            "dist": lambda: self._square(x - other).sum(),
            "cdist": lambda: squared_distances(**given),
            "pdist": of_pairs,
        }[name]

    def _move(
        self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
    ) -> None:
        """Rearranged or scaled, a root is still one."""
        count = 1 if name in _ARRANGING else 2 * (name in _SCALINGS and not kwargs)
        operands = [list(x) if isinstance(x, list | tuple) else x for x in args[:count]]
        if roots := list(filter(None, map(self._root_of, tensors_of(operands)))):
            self._roots[result] = _Root(
                lambda: function(*map(self._square, operands), *args[count:], **kwargs),
                any(root.gives_nan for root in roots),
            )

    def _root_of(self, x: Any) -> _Root | None:
        is_plain_result = torch.is_tensor(x) and x.requires_grad and not x._backward_hooks
        return self._roots.get(x) if is_plain_result else None

    def _square(self, x: Any) -> Any:
        if isinstance(x, list):
            return list(map(self._square, x))
        if root := self._root_of(x):
            return root.square()
        if not torch.is_tensor(x):
            return float(abs(x)) ** 2
        return (x * x.conj()).real if x.is_complex() else wide(x) * wide(x)


def _squares(name: str, root: Tensor, other: object) -> bool:
    is_two = isinstance(other, int | float) and other == 2
    return name == "square" or (name in _POWERS and is_two) or (name in _PRODUCTS and other is root)
