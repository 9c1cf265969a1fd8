"""Taking parameter containers apart: plain pytrees, Linen variables, NNX and Equinox modules."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from hvp._caches import memoize

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)


@dataclass(frozen=True)
class Structure:
    """What is needed to put a container back together from its leaves."""

    treedef: Any
    graphdef: Any = None  # set for NNX objects, whose shared references a pytree cannot hold

    def build(self, leaves: Sequence[Any]) -> Any:
        tree = self.treedef.unflatten(leaves)
        return tree if self.graphdef is None else _nnx().merge(self.graphdef, tree)

    @property
    def paths(self) -> tuple[str, ...]:
        return _survey(self.treedef).paths

    @property
    def trainable(self) -> tuple[bool, ...]:
        """For each leaf, whether its framework regards it as a parameter rather than state."""
        return _survey(self.treedef).trainable

    @property
    def statics(self) -> tuple[Any, ...]:
        """The node classes and static fields, which a loss can read without being handed them."""
        return (*_survey(self.treedef).statics, self.graphdef)


def take_apart(container: Any) -> tuple[list[Any], Structure]:
    """Leaves and structure. Building from them gives a copy, also of mutable NNX objects."""
    leaves, treedef = jax.tree.flatten(container)
    if _survey(treedef).has_nnx_module:
        graphdef, state = _nnx().split(container)
        leaves, treedef = jax.tree.flatten(state)
        return leaves, Structure(treedef, graphdef)
    return leaves, Structure(treedef)


def nnx_params(state: Structure) -> tuple[list[int], Structure]:
    """Where the `Param`s are among the leaves of an NNX state, and their own structure."""
    nnx, count = _nnx(), state.treedef.num_leaves
    positions, treedef = jax.tree.flatten(nnx.filter_state(state.build(range(count)), nnx.Param))
    return positions, Structure(treedef)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, ARRAY_TYPES)


def show_path(path: str) -> str:
    return f"leaf {path!r}" if path else "the array"


def list_paths(paths: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(repr(path) for path in paths[:most])
    return shown if len(paths) <= most else f"{shown} and {len(paths) - most} more"


def _nnx() -> Any:
    # An NNX object cannot exist unless its caller imported NNX, so Flax is never loaded here.
    return sys.modules.get("flax.nnx")


@dataclass(frozen=True)
class _Survey:
    paths: tuple[str, ...]
    trainable: tuple[bool, ...]
    statics: tuple[Any, ...]
    has_nnx_module: bool


class _Slot:
    """Stands for a leaf while a structure is examined."""


@memoize
def _survey(treedef: Any) -> _Survey:
    nnx = _nnx()
    statics: dict[int, Any] = {}

    def gather_statics(node: Any) -> None:
        data = node.node_data()
        if data is not None and data[0] not in (dict, list, tuple, type(None)):
            statics.update((id(item), item) for item in data)
        for child in node.children():
            gather_statics(child)

    gather_statics(treedef)
    has_module = nnx is not None and any(
        isinstance(item, type) and issubclass(item, nnx.Pytree) for item in statics.values()
    )

    paths: list[str] = []
    trainable: list[bool] = []

    def visit(node: Any, path: tuple[str, ...], counts: bool) -> None:
        if isinstance(node, _Slot):
            paths.append("/".join(path))
            trainable.append(counts)
            return
        is_variable = nnx is not None and isinstance(node, nnx.Variable)
        counts = counts and (not is_variable or isinstance(node, nnx.Param))
        is_linen = _is_linen_variables(node)
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        for keys, child in children:
            name = jax.tree_util.keystr(keys, simple=True)
            inner = path if is_variable else (*path, name)
            visit(child, inner, counts and (not is_linen or name == "params"))

    visit(treedef.unflatten([_Slot() for _ in range(treedef.num_leaves)]), (), True)
    return _Survey(tuple(paths), tuple(trainable), tuple(statics.values()), has_module)


def _is_linen_variables(node: Any) -> bool:
    return (
        isinstance(node, Mapping)
        and "params" in node
        and all(isinstance(collection, Mapping) for collection in node.values())
    )
