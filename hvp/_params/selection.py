"""Reading `wrt`: which leaves, and which of their entries, the derivative is taken in."""

import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from hvp._params.forms import LeafType, Template
from hvp._params.layout import AnyMesh, Layout, mesh_of, sharding_of
from hvp._params.segments import Mask, Segment
from hvp._params.space import Space
from hvp._params.trees import Structure, is_array, list_paths, nnx_params, show_path, take_apart
from hvp._runtime import processes
from hvp._runtime.caches import memoize
from hvp._runtime.reach import ATOMS, Walk
from hvp._runtime.types import Wrt

_MOST_OBJECTS = 10_000
# What these hold are constants of the code, as in a closure.
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)

_NNX_REMEDY = "For an NNX model, pass nnx.with_vars(model, ref=False, hijax=False)."
_KERAS_REMEDY = (
    "Pass [v.value for v in model.trainable_variables], and call model.stateless_call in the loss."
)


class HiddenArray(NamedTuple):
    path: str
    leaf: object  # the array, or the object that it is inside
    array: object

    def refusal(self, name: str) -> str:
        kind = type(self.array)
        package = kind.__module__.partition(".")[0]
        what, remedy = f"a {package} {kind.__name__}", "Convert it with jnp.asarray."
        if self.leaf is not self.array:
            holder = type(self.leaf).__name__
            what = f"inside a {holder}, which is not a pytree"
            remedy = f"Use a dict, or register {holder}, as with jax.tree_util.register_dataclass."
        elif package == "torch":
            remedy = f"{remedy} For a PyTorch loss, pass the module itself."
        elif isinstance(self.array, jax.Ref):
            what, remedy = "a mutable jax.Ref", f"Pass its value, ref[...]. {_NNX_REMEDY}"
        elif package == "flax":
            remedy = _NNX_REMEDY
        return (
            f"{show_path(self.path)} of {name} is {what}, so it cannot be differentiated. "
            f"{_KERAS_REMEDY if package == 'keras' else remedy} If it is a constant, leave it out "
            "with wrt, or pass it as an argument."
        )


def hidden_arrays(leaf: object, path: str) -> Iterator[HiddenArray]:
    """Those in a leaf that is no JAX or NumPy array: the leaf itself, or what it holds."""
    if type(leaf) in ATOMS or isinstance(leaf, _CODE):
        return
    if _is_floating(leaf):
        yield HiddenArray(path, leaf, leaf)
        return
    paths = {id(leaf): path}
    for item, groups in itertools.islice(Walk([leaf], skipped=_CODE), _MOST_OBJECTS):
        here = paths[id(item)]
        if _is_floating(item) and not isinstance(item, np.generic):  # those are settings
            yield HiddenArray(here, leaf, item)
        for members in groups:
            for key, value in itertools.zip_longest(members.keys, members.values):
                paths.setdefault(id(value), here if key is None else f"{here}/{key}".lstrip("/"))


def _is_floating(item: Any) -> bool:
    """Judged by name, since every library has its own kind of dtype."""
    if type(item) in ATOMS or isinstance(item, _CODE):
        return False
    try:
        return len(item.shape) == item.ndim and "float" in str(item.dtype)
    except Exception:  # noqa: BLE001 (the __getattr__ of a configuration may raise anything)
        return False


class ExactPath(str):
    """Stands where a glob may, and matches only the leaf of this very path."""

    __slots__ = ()


@dataclass(frozen=True)
class _Globs:
    patterns: tuple[str, ...]
    kinds: tuple[type, ...] = ()  # for caches, to which an `ExactPath` equals its string


@dataclass(frozen=True)
class _Masks:
    by_path: tuple[tuple[str, Mask | None], ...]  # None for a leaf that is not boolean


def space_of(
    leaves: Sequence[Any],
    structure: Structure,
    wrt: Wrt,
    name: str = "params",
    beside: Sequence[NamedSharding | None] = (),
) -> Space:
    """The vector space of the entries of a container that count.

    Its vectors lie on the mesh of the container, or else on that of the shardings `beside` it.
    """
    types = _types_of(leaves, structure)
    shardings = tuple(map(sharding_of, leaves))
    mesh, is_nnx = mesh_of(shardings) or mesh_of(beside), structure.modules is not None
    selection = _read_wrt(wrt)
    for position, kind in enumerate(types):
        if kind is None and structure.roles[position].is_trainable:
            for hidden in hidden_arrays(leaves[position], structure.unboxed_paths[position]):
                if _selects(selection, hidden):
                    raise TypeError(hidden.refusal(name))
    return _space_of(structure.as_states(), is_nnx, types, shardings, mesh, selection, name)


def _types_of(leaves: Sequence[Any], structure: Structure) -> tuple[LeafType | None, ...]:
    """A Python float is a scalar, as in `jax.grad`, unless it is a module's setting or state."""
    types = [LeafType.of(leaf) for leaf in leaves]
    numbers = [i for i, x in enumerate(leaves) if not types[i] and isinstance(x, float | complex)]
    for position in numbers:
        if (role := structure.roles[position]).is_trainable and not role.in_module:
            # Its type is weak, so it does not make the vectors of a float32 model float64.
            beside = {kind.dtype for kind in types if kind and kind.is_inexact}
            narrow = [np.float32] if beside and np.dtype(np.float64) not in beside else []
            types[position] = LeafType((), jnp.result_type(leaves[position], *narrow))
    return tuple(types)


def subspace(space: Space, wrt: Wrt, name: str = "wrt") -> Space:
    """The entries of a space that `wrt` selects."""
    whole, selection = dict(zip(space.positions, space.segments, strict=True)), _read_wrt(wrt)
    chosen, paths = whole, tuple(segment.path for segment in space.segments)
    if isinstance(selection, _Globs):
        is_dotted = any("." in path for path in paths)
        patterns = with_dots(selection.patterns, paths) if is_dotted else selection.patterns
        chosen = _match_globs(whole, _Globs(tuple(patterns)), name)
    elif isinstance(selection, _Masks):
        paths = (space.whole or space.template).structure.paths
        chosen = _match_masks(whole, dict(selection.by_path), paths)
    if not any(segment.size for segment in chosen.values()):
        raise ValueError(f"{name} selects no entry. {_offer(whole)}")

    def narrowed(template: Template) -> Template:
        pairs = zip(template.positions, whole, strict=True)
        return replace(template, positions=tuple(own for own, key in pairs if key in chosen))

    segments = tuple(chosen.values())
    layout = Layout.choose(segments, space.layout.mesh, space.layout.shardings)
    whole_form = space.whole and narrowed(space.whole)
    return Space(space.dtype, segments, layout, narrowed(space.template), whole_form)


def with_dots(wrt: Wrt, paths: Sequence[str]) -> Wrt:
    """Globs as the paths that they match if dots separate segments too, as in PyTorch's names."""
    globs = [wrt] if isinstance(wrt, str) else wrt
    if not _is_globs(globs):
        return wrt

    def matches(pattern: str) -> list[str]:
        glob = pattern.replace(".", "/")
        found = (x for x in paths if Segment(x.replace(".", "/"), ()).matches(glob))
        return [ExactPath(path) for path in found]

    def expanded(pattern: str) -> list[str]:
        found = (
            [] if isinstance(pattern, ExactPath) else matches(pattern) or matches(f"{pattern}.*")
        )
        return found or [pattern]  # One that matches nothing stays, to be refused by its name.

    return [path for pattern in globs for path in expanded(pattern)]


def _is_globs(wrt: Wrt) -> bool:
    return isinstance(wrt, list | tuple | set | frozenset) and all(isinstance(x, str) for x in wrt)


def _selects(wrt: _Globs | _Masks | None, hidden: HiddenArray) -> bool:
    if isinstance(wrt, _Globs):
        return any(map(Segment(hidden.path, ()).matches, wrt.patterns))
    masks = dict(wrt.by_path) if wrt else {}
    mask = next((masks[path] for path in lineage(hidden.path) if path in masks), None)
    return mask is None or bool(mask.to_array().any())


def _read_wrt(wrt: Wrt) -> _Globs | _Masks | None:
    if wrt is None:
        return None
    if _is_globs(globs := [wrt] if isinstance(wrt, str) else wrt):
        return _Globs(tuple(sorted(globs)), tuple(map(type, sorted(globs))))
    leaves, structure = take_apart(wrt)
    return _Masks(tuple(zip(structure.paths, map(_read_mask, leaves), strict=True)))


def _read_mask(leaf: Any) -> Mask | None:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(
            "wrt must be concrete, because it fixes the length of the vectors, but it holds a "
            "traced value. Build the masks with NumPy, outside jit."
        )
    if isinstance(leaf, bool) or (is_array(leaf) and leaf.dtype == bool):
        return Mask.of(np.asarray(processes.to_host(leaf)))
    return None


@memoize
def _space_of(
    structure: Structure,
    is_nnx: bool,
    types: tuple[LeafType | None, ...],
    shardings: tuple[NamedSharding | None, ...],
    mesh: AnyMesh | None,
    wrt: _Globs | _Masks | None,
    name: str,
) -> Space:
    paths, roles = structure.paths, structure.roles
    whole = {
        position: Segment(paths[position], kind.shape, None, structure.unboxed_paths[position])
        for position, kind in enumerate(types)
        if kind is not None and kind.is_inexact and roles[position].is_trainable
    }
    if not any(segment.size for segment in whole.values()):
        raise ValueError(
            f"{name} has no floating-point array to differentiate in. Integers, a module's "
            "settings and state (Linen collections such as 'batch_stats', NNX variables other "
            "than Param) do not count; convert with jnp.asarray(x, jnp.float32)."
        )
    chosen = whole
    doubtful = {i: key for i in whole if (key := roles[i].doubtful_key) and whole[i].size}
    if isinstance(wrt, _Globs):
        chosen = _match_globs(whole, wrt)
    elif isinstance(wrt, _Masks):
        masks = dict(wrt.by_path)
        unnamed = [i for i in doubtful if masks.keys().isdisjoint(lineage(paths[i]))]
        chosen = _match_masks({i: whole[i] for i in whole if i not in unnamed}, masks, paths)
    for position, key in doubtful.items():
        if position in chosen and not _settles(wrt, key, whole[position]):
            raise ValueError(_ambiguity(name, key, paths[position]))
    if not any(segment.size for segment in chosen.values()):
        raise ValueError(f"wrt selects no entry. {_offer(whole)}")

    dtypes = {position: kind.dtype for position in chosen if (kind := types[position])}
    for position, dtype in dtypes.items():
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(
                f"{show_path(paths[position])} of {name} is {dtype}, but only real parameters "
                "have a symmetric Hessian. Keep the real and imaginary parts as separate real "
                "leaves, or leave this one out with wrt."
            )
    segments = tuple(chosen.values())
    placed = [((paths[i], kind.shape), shardings[i]) for i, kind in enumerate(types) if kind]
    everything = Template(structure, types, tuple(chosen))
    has_state = is_nnx and not all(role.is_trainable for role in roles)
    return Space(
        np.dtype(np.float64 if np.dtype(np.float64) in dtypes.values() else np.float32),
        segments,
        Layout.choose(segments, mesh, placed),
        _without_state(everything) if has_state else everything,
        everything if has_state else None,
    )


def _settles(wrt: _Globs | _Masks | None, key: str, segment: Segment) -> bool:
    """Whether a leaf that may be state is chosen on purpose. Collections repeat layers' names."""
    if not isinstance(wrt, _Globs):
        return wrt is not None
    naming = [glob for glob in wrt.patterns if glob == "*" or key.split("/")[-1] in glob]
    return any(
        glob == segment.path or segment.matches(glob) or segment.matches(f"{glob}/*")
        for glob in naming
    )


def _ambiguity(name: str, key: str, path: str) -> str:
    params = "/".join([*key.split("/")[:-1], "params"])
    return (
        f"{name} is ambiguous: {key!r} stands beside {params!r}, so {show_path(path)} may be a "
        f"parameter, or the state of a Linen collection. To count it, name it in wrt, as in "
        f"wrt={[params, key]}, or rename the key 'params'. To leave it out, pass wrt={params!r} or "
        "a tree of bools, or move it to an argument of the loss."
    )


def _without_state(whole: Template) -> Template:
    """The form that `nnx.grad` gives. Zeros for the state would do harm in `nnx.update`."""
    kept, structure = nnx_params(whole.structure)
    types = tuple(whole.types[position] for position in kept)
    return Template(structure, types, tuple(map(kept.index, whole.positions)))


def _offer(whole: dict[int, Segment]) -> str:
    return f"The leaves that can count are {list_paths([s.path for s in whole.values()], 40)}."


def _match_globs(whole: dict[int, Segment], globs: _Globs, name: str = "wrt") -> dict[int, Segment]:
    def leaves(pattern: str) -> set[int]:
        if isinstance(pattern, ExactPath):
            return {i for i, segment in whole.items() if segment.path == pattern}
        return {i for i, segment in whole.items() if segment.matches(pattern)}

    matched: set[int] = set()
    for pattern in globs.patterns:
        hits = leaves(pattern) or leaves(f"{pattern}/*")
        if not hits:
            raise ValueError(f"{name}={pattern!r} matches no leaf that can count. {_offer(whole)}")
        matched |= hits
    return {position: segment for position, segment in whole.items() if position in matched}


def _match_masks(
    whole: dict[int, Segment], masks: dict[str, Mask | None], paths: tuple[str, ...]
) -> dict[int, Segment]:
    known = {ancestor for path in paths for ancestor in lineage(path)}
    if strangers := [path for path in masks if path not in known]:
        raise ValueError(f"wrt has {list_paths(strangers)}, which params has not. {_offer(whole)}")

    chosen = {}
    for position, segment in whole.items():
        # A flag higher up the tree stands for everything below it.
        owner = next((path for path in lineage(segment.path) if path in masks), None)
        if owner is None:
            raise ValueError(
                f"wrt says nothing about {show_path(segment.path)}. Give it True, False or a "
                "boolean array."
            )
        mask = masks[owner]
        if mask is None:
            raise TypeError(
                "wrt must be a glob, a list of globs, or a tree like params of bools and boolean "
                f"arrays, but its entry for {show_path(segment.path)} is not boolean."
            )
        flags = _align(mask.to_array(), segment)
        flags = flags if segment.mask is None else flags & segment.mask.to_array()
        if flags.all():
            chosen[position] = segment
        elif flags.any():
            chosen[position] = replace(segment, mask=Mask.of(flags))
    return chosen


def lineage(path: str) -> list[str]:
    """A path, then each path above it, up to the root."""
    names = path.split("/")
    return ["/".join(names[:depth]) for depth in range(len(names), -1, -1)]


def _align(flags: np.ndarray, segment: Segment) -> np.ndarray:
    try:
        np.broadcast_to(flags, segment.shape)
    except ValueError:
        raise ValueError(
            f"wrt has a mask of shape {flags.shape} for {show_path(segment.path)}, which does not "
            f"broadcast to its shape {segment.shape}. To choose rows, use mask[:, None]."
        ) from None
    return flags.reshape((1,) * (len(segment.shape) - flags.ndim) + flags.shape)
