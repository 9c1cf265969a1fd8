"""Taking parameter containers apart: plain pytrees, Linen variables, NNX and Equinox modules."""

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from hvp._runtime.caches import Recent
from hvp._runtime.types import PyTree

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)

TreeDef: TypeAlias = Any  # JAX's PyTreeDef, which has no stub

# Flax's own layers and methods keep their state in these.
_LINEN_STATE = (
    "batch_stats",
    "cache",
    "intermediates",
    "perturbations",
    "_overwrite_with_gradient",
)


class Role(NamedTuple):
    """What the containers around a leaf say about it."""

    is_trainable: bool = True  # Its framework does not regard it as state.
    in_module: bool = False  # A Python float is then a setting.
    doubtful_key: str | None = (
        None  # The path of a mapping around it that may be a Linen collection.
    )


@dataclass(frozen=True)
class _Description:
    paths: tuple[str, ...]
    unboxed_paths: tuple[str, ...]
    roles: tuple[Role, ...]
    has_custom_nodes: bool
    has_nnx_module: bool


@dataclass(frozen=True)
class _Modules:
    """The NNX modules of a container. They are split together, since they may share variables."""

    graphdef: Any
    outer: TreeDef  # the container's treedef, with each module as a leaf
    positions: tuple[int, ...]

    def merge(self, tree: PyTree) -> PyTree:
        nnx, items = _nnx(), self.outer.flatten_up_to(tree)
        state = nnx.State({i: items[at].raw_mapping for i, at in enumerate(self.positions)})
        for position, module in zip(self.positions, nnx.merge(self.graphdef, state), strict=True):
            items[position] = module
        return self.outer.unflatten(items)


@dataclass(frozen=True)
class Structure:
    """What is needed to put a container back together from its leaves."""

    treedef: TreeDef  # with an nnx.State in place of each NNX module
    description: _Description = field(compare=False)
    modules: _Modules | None = None

    def build(self, leaves: Sequence[Any]) -> PyTree:
        tree = self.treedef.unflatten(leaves)
        return tree if self.modules is None else self.modules.merge(tree)

    def as_states(self) -> "Structure":
        return self if self.modules is None else replace(self, modules=None)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.description.paths

    @property
    def unboxed_paths(self) -> tuple[str, ...]:
        """The paths as they would be without boxes, such as those of `nn.with_partitioning`."""
        return self.description.unboxed_paths

    @property
    def roles(self) -> tuple[Role, ...]:
        return self.description.roles

    @property
    def statics(self) -> tuple[object, ...]:
        """The objects that hold the container's classes and static fields, which a loss reads."""
        return (self.treedef, self.modules) if self.description.has_custom_nodes else ()


def take_apart(container: PyTree) -> tuple[list[Any], Structure]:
    """Leaves and structure. Building from them gives a copy, also of mutable NNX objects."""
    leaves, treedef = jax.tree.flatten(container)
    description = _describe(container, treedef)
    # A module that is declared with pytree=False is a leaf to JAX.
    is_opaque = (_is_nnx_module(leaf) for leaf in leaves if not isinstance(leaf, jax.Array))
    if not (description.has_nnx_module or (_nnx() and any(is_opaque))):
        return leaves, Structure(treedef, description)

    nnx = _nnx()
    outer: TreeDef
    items, outer = jax.tree.flatten(container, is_leaf=_is_nnx_module)
    positions = tuple(position for position, item in enumerate(items) if _is_nnx_module(item))
    graphdef, state = nnx.split([items[position] for position in positions])
    for index, position in enumerate(positions):
        items[position] = state[index] if index in state else nnx.State({})
    states = outer.unflatten(items)
    leaves, treedef = jax.tree.flatten(states)
    return leaves, Structure(
        treedef,
        _describe(states, treedef, (outer, positions)),
        _Modules(graphdef, outer, positions),
    )


def nnx_params(states: Structure) -> tuple[list[int], Structure]:
    """The leaves that are left when each NNX state keeps only its `Param`s, and their structure."""
    nnx = _nnx()

    def filtered(item: PyTree) -> PyTree:
        has_state = not all(states.roles[i].is_trainable for i in jax.tree.leaves(item))
        return (
            nnx.filter_state(item, nnx.Param) if isinstance(item, nnx.State) and has_state else item
        )

    tree = jax.tree.map(
        filtered,
        states.build(range(states.treedef.num_leaves)),
        is_leaf=lambda item: isinstance(item, nnx.State),
    )
    return take_apart(tree)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, ARRAY_TYPES)


def show_path(path: str) -> str:
    return f"leaf {path!r}" if path else "the array"


def list_paths(paths: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(repr(path) for path in paths[:most])
    return shown if len(paths) <= most else f"{shown} and {len(paths) - most} more"


def _nnx() -> Any:
    # An NNX object cannot exist unless its caller imported NNX, so Flax is never loaded here.
    return sys.modules.get("flax.nnx")


def _is_nnx(node: object, kind: str) -> bool:
    return (nnx := _nnx()) is not None and isinstance(node, getattr(nnx, kind))


def _is_nnx_module(node: object) -> bool:
    return _is_nnx(node, "Pytree")


_descriptions: Recent[_Description] = Recent(128)


def _describe(
    container: PyTree, treedef: TreeDef, modules: tuple[TreeDef, Sequence[int]] | None = None
) -> _Description:
    """`modules` is an outer treedef, and the positions in it of states that were NNX modules."""
    if known := _descriptions.get((treedef, modules)):
        return known
    of_modules = [modules[0].flatten_up_to(container)[i] for i in modules[1]] if modules else []
    paths: list[str] = []
    unboxed_paths: list[str] = []
    roles: list[Role] = []
    nodes: list[object] = []

    def opens_state(node: PyTree) -> bool:
        # A State without Variables is one of plain parameters, as nnx.Optimizer makes.
        return _is_nnx(node, "State") and (
            _has_variables(node) or any(node is state for state in of_modules)
        )

    def visit(
        node: PyTree, path: tuple[str, ...], unboxed: tuple[str, ...], role: Role, in_state: bool
    ) -> None:
        below: TreeDef
        children, below = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if below.node_data() is None:
            paths.append("/".join(path))
            unboxed_paths.append("/".join(unboxed))
            # A hijax Param is a leaf, where any other is a node.
            is_state = in_state and not _is_nnx(node, "Param")
            roles.append(role._replace(is_trainable=False) if is_state else role)
            return
        nodes.append(node)
        is_variable, is_linen = _is_nnx(node, "Variable"), _is_linen_variables(node)
        if is_variable:
            role = role._replace(is_trainable=role.is_trainable and _is_nnx(node, "Param"))
        if is_variable or _is_module(node):
            role = role._replace(in_module=not is_variable)
        in_state = (in_state or opens_state(node)) and not is_variable
        is_box = is_variable or (len(children) == 1 and hasattr(type(node), "unbox"))
        for keys, child in children:
            name = jax.tree_util.keystr(keys, simple=True)
            is_collection = is_linen and name != "params" and isinstance(child, Mapping)
            is_collection = is_collection and not opens_state(child)
            visit(
                child,
                path if is_variable else (*path, name),
                unboxed if is_box else (*unboxed, name),
                _in_collection(role, node, (*path, name)) if is_collection else role,
                in_state,
            )

    visit(container, (), (), Role(), in_state=False)
    is_custom = any(type(node) not in (dict, list, tuple, type(None)) for node in nodes)
    description = _Description(
        tuple(paths),
        tuple(unboxed_paths),
        tuple(roles),
        is_custom,
        any(map(_is_nnx_module, nodes)),
    )
    _descriptions.put((treedef, modules), description)
    return description


def _has_variables(state: PyTree) -> bool:
    def is_variable(node: object) -> bool:
        return _is_nnx(node, "Variable")

    return any(map(is_variable, jax.tree.leaves(state, is_leaf=is_variable)))


def _is_module(node: object) -> bool:
    equinox = sys.modules.get("equinox")
    return callable(node) or (equinox is not None and isinstance(node, equinox.Module))


def _in_collection(role: Role, variables: PyTree, path: tuple[str, ...]) -> Role:
    """The role within a mapping that stands beside "params"."""
    is_state, doubtful = path[-1] in _LINEN_STATE, role._replace(doubtful_key="/".join(path))
    if isinstance(variables, OrderedDict):  # Flax makes none, and PyTorch's parameters are in one.
        return doubtful if is_state else role
    return role._replace(is_trainable=False) if is_state else doubtful


def _is_linen_variables(node: PyTree) -> bool:
    is_plain = isinstance(node, Mapping) and not _is_nnx(node, "State")
    return is_plain and "params" in node and isinstance(node["params"], Mapping)
