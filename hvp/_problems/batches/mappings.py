"""Mappings that JAX takes for leaves, such as `UserDict` and Hugging Face's `BatchEncoding`."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from hvp._params.trees import is_array
from hvp._runtime.types import PyTree


def open_mappings(tree: PyTree) -> PyTree:
    """The tree with a pytree node for each mapping of arrays. Unflattening gives mappings again."""
    return _open_within(tree, ())


def is_tensor(leaf: object) -> bool:
    return hasattr(type(leaf), "__torch_function__")


class _Fields(dict[Hashable, Any]):
    """Stands for a mapping that cannot be copied around other values, such as an open file."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The batch has no {name!r}. Its keys are {list(self)}.")
        return self[name]


@dataclass(frozen=True)
class _Outline:
    """A mapping without its values."""

    kind: type
    keys: tuple[Hashable, ...]  # of the items that it holds as a dict
    attributes: tuple[str, ...] = ()
    is_own_namespace: bool = False  # as after `self.__dict__ = self`

    def build(self, values: Iterable[PyTree]) -> PyTree:
        # Past the class's own methods, which may convert or check values that are now traced.
        mapping: Any = (dict if issubclass(self.kind, dict) else object).__new__(self.kind)
        base: Any = OrderedDict if issubclass(self.kind, OrderedDict) else dict
        rest = iter(values)
        for key in self.keys:
            base.__setitem__(mapping, key, next(rest))
        for name in self.attributes:
            object.__setattr__(mapping, name, next(rest))
        if self.is_own_namespace:
            object.__setattr__(mapping, "__dict__", mapping)
        return mapping


@dataclass(frozen=True)
class _Opened:
    outline: _Outline
    values: list[PyTree]


jax.tree_util.register_pytree_node(
    _Opened, lambda node: (node.values, node.outline), _Outline.build
)


def _open_within(tree: PyTree, parents: tuple[int, ...]) -> PyTree:
    def opened(node: Any) -> PyTree:
        return _open(node, parents) if isinstance(node, Mapping) else node

    # JAX sorts the keys of a dict. One inside a mapping may hold its items, and keeps its order.
    return jax.tree.map(opened, tree, is_leaf=lambda node: bool(parents) and type(node) is dict)


def _open(mapping: Mapping[Hashable, Any], parents: tuple[int, ...]) -> PyTree:
    if id(mapping) in parents:
        return None  # a link back to a mapping that holds this one
    parents = (*parents, id(mapping))
    items = _Opened(_Outline(_Fields, tuple(mapping)), _open_within([*mapping.values()], parents))
    leaves = jax.tree.leaves(items)
    has_arrays = any(is_array(leaf) or is_tensor(leaf) for leaf in leaves)
    is_settings = not has_arrays and any(isinstance(leaf, float) for leaf in leaves)
    if type(mapping) is not dict and (is_settings or not leaves):
        return mapping  # as a static leaf, so that the loss can branch on its floats

    stored = dict(mapping.items()) if isinstance(mapping, dict) else {}
    is_own_namespace = getattr(mapping, "__dict__", None) is mapping
    attributes = {} if is_own_namespace else _attributes(mapping)
    outline = _Outline(type(mapping), tuple(stored), tuple(attributes), is_own_namespace)
    whole = _Opened(outline, _open_within([*stored.values(), *attributes.values()], parents))
    holds_its_items = set(map(id, leaves)) <= set(map(id, jax.tree.leaves(whole)))
    return whole if holds_its_items else items


def _attributes(instance: object) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    state: Any = object.__getstate__(instance)
    namespace, slots = state if isinstance(state, tuple) else (state, None)
    return (namespace or {}) | (slots or {})
