"""One batch, taken apart into its arrays and its other leaves."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from hvp._compiler.frontend.call import Call
from hvp._params.forms import LeafType
from hvp._params.layout import sharding_of
from hvp._params.trees import Structure, is_array, take_apart
from hvp._problems.batches.mappings import is_tensor, open_mappings
from hvp._runtime.tensors import require_fit, to_array
from hvp._runtime.types import Array, PyTree


@dataclass(frozen=True)
class Batch:
    """As a pytree it has the batch's leaves, and unflattens to what the caller's loss takes."""

    leaves: list[Any]  # whose arrays are still where the caller keeps them
    structure: Structure
    weight: float | jax.Array = 1.0
    sharding: NamedSharding | None = None  # that its arrays will get, if they have an axis
    derived: tuple[int, ...] = ()  # the leaves that may change when examples are grouped anew

    @staticmethod
    def of(tree: PyTree) -> "Batch":
        leaves, structure = take_apart(open_mappings(tree))
        return Batch(list(map(from_torch, leaves)), structure)

    @property
    def positions(self) -> list[int]:
        """Of the leaves that a call traces."""
        return [i for i, leaf in enumerate(self.leaves) if Call.is_traced_argument(leaf)]

    @property
    def arrays(self) -> list[Array]:
        return [self.leaves[position] for position in self.positions]

    @property
    def sizes(self) -> frozenset[int]:
        """The leading sizes of its arrays."""
        return frozenset(x.shape[0] for x in self.leaves if is_array(x) and x.shape)

    @property
    def signature(self) -> Hashable:
        """Equal for batches that share a trace."""
        return (self.structure, self.sharding, *map(leaf_signature, self.leaves))


class Unread:
    """As a class, marks a leaf that the loss does not read. An instance raises if it is read."""

    def __init__(self, on_read: Callable[[], object] = lambda: None) -> None:
        self._on_read = on_read


def _refuse(leaf: Unread, *arguments: object) -> NoReturn:
    object.__getattribute__(leaf, "_on_read")()
    raise TypeError("The loss reads a leaf of the batch that it did not read before.")


# Python looks up these methods on the class, and so past `__getattribute__`.
for _name in {*dir(int), *dir(str), "__array__"} - {*dir(type), "__getnewargs__"} | {
    f"__{x}__" for x in "getattribute eq ne lt le gt ge hash repr str format or ror".split()
}:
    if _name.startswith("__"):
        setattr(Unread, _name, _refuse)


def build(structure: Structure, leaves: Iterable[Any]) -> PyTree:
    """The batch in the form in which the caller gave it."""
    return structure.build([Unread() if leaf is Unread else leaf for leaf in leaves])


jax.tree_util.register_pytree_node(Batch, lambda batch: (batch.leaves, batch.structure), build)


def with_leaves(leaves: Sequence[Any], positions: Iterable[int], new: Iterable[Any]) -> list[Any]:
    changed = dict(zip(positions, new, strict=True))
    return [changed.get(*pair) for pair in enumerate(leaves)]


def leaf_signature(leaf: object) -> Hashable:
    if Call.is_traced_argument(leaf):
        return LeafType.of(leaf), sharding_of(leaf)
    try:
        hash(leaf)
    except TypeError:
        return object()
    return type(leaf), leaf


def from_torch(leaf: Any) -> Any:
    if not is_tensor(leaf):
        return leaf
    # On the host, float64 keeps its digits until a reader has seen whether they matter.
    if leaf.is_cuda and str(leaf.dtype) != "torch.float64":
        return to_array(leaf)
    require_fit(leaf)
    tensor = leaf.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy()
