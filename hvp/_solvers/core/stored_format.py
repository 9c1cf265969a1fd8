"""The names under which checkpoints hold a run, and the migrations from older versions.

In each table the key is the stored name, and the value is the attribute that holds it now. To
rename or move a field, change only the value. To store something new, add it here, raise
`checkpoints.VERSION`, and add a `Migration` from the version before.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvp._params import packing
from hvp._params.space import Space
from hvp._results.checkpoints import VERSION, Identity
from hvp._results.status import RUNNING
from hvp._runtime import processes
from hvp._runtime.noise import TF32_NOISE
from hvp._runtime.types import PyTree

Names = dict[str, str]
Stored = dict[str, PyTree]  # an array, or the tuple of a vector's pieces


def _within(stored: str, attribute: str, names: Names) -> Names:
    return {stored + name: attribute + path for name, path in names.items()}


def _same(names: str) -> Names:
    """For attributes that still have the names under which they were first stored."""
    return {name: name for name in names.split()}


class Format(NamedTuple):
    state: Names
    options: Names  # of the solver
    inputs: Names  # "" stands for the inputs as a whole


_CHAIN = _same("vector tail basis needs_repair")
_SEED_ALONE = {"seed": ""}
_DETAIL = {"detail": "summed_over"}
_ESTIMATOR_INPUTS = _same("rtol atol eps max_products seed")


def _linear(recurrence: Names) -> Format:
    iterate = _same("x r") | _within("memory-", "recurrence.", recurrence)
    column = _within("iterate-", "iterate.", iterate)
    column |= _same("scale residual target verifying reason status")
    column |= _within("retreat-", "retreat.", _same("is_trying x"))
    return Format(
        _within("columns-", "columns.", column) | _same("steps products done is_exact"),
        _same("columns is_sampled"),
        _same("b damping tol eps max_products radius sample")
        | {"preconditioner": "given_preconditioner"},
    )


FORMATS = {
    "eigsh": Format(
        _within("chain-", "chain.", _CHAIN)
        | _within("check-", "check.", _same("edges carried growth cleared"))
        | _within("audit-", "audit.", _same("phase pending cursor earlier is_cut_short"))
        | _same("size locked projected link drift values residuals")
        | _same("norm next_review products status"),
        _same("wanted which capacity keeps_tail"),
        _same("tol eps max_products verify seed"),
    ),
    "eigsh without vectors": Format(
        _within("chain-", "chain.", _CHAIN)
        | _same("alpha beta steps values links norm is_exact next_review products status"),
        _same("wanted which capacity"),
        _same("tol eps max_products verify seed"),
    ),
    "cg": _linear(_same("search rho")),
    "minres": _linear(
        _same("search lanczos tail")
        | {"earlier_update": "first_axis", "last_update": "second_axis"}
        | _within("corner-", "corner.", _same("first second below first_side second_side"))
        | _within("factorization-", "factorization.", _same("cosine sine near far remainder norm"))
    ),
    "lanczos": Format(
        _within("chain-", "chain.", _CHAIN) | _same("alpha beta products done"),
        _same("steps keep_basis"),
        _SEED_ALONE,
    ),
    "density": Format(
        _within("chains-", "chain.", _CHAIN) | _same("alpha beta group steps_taken products done"),
        _same("steps groups width keep_basis"),
        _SEED_ALONE,
    ),
    "logdet": Format(
        _within("chains-", "chains.", _CHAIN)
        | _within("resolvents-", "resolvents.", _same("unit first coupling squared_residual"))
        | _within("resolvents-", "resolvents.", _same("later_terms least_squared_residual"))
        | _within("resolvents-", "resolvents.", _same("is_positive"))
        | _within("tally-", "tally.", _same("probes logarithm scatter least bias inverse"))
        | _same("products status"),
        _same("width"),
        _ESTIMATOR_INPUTS | _same("damping"),
    ),
    "funm": Format(
        _within("columns-", "columns.", _same("alpha beta coordinates x length"))
        | _within("columns-", "columns.", _same("basis error status"))
        | _within("columns-chain-", "columns.chain.", _CHAIN)
        | _same("steps rows next_review products done"),
        _same("width capacity most_steps"),
        _same("b damping tol max_products"),
    ),
    "sampling the diagonal": Format(
        _within("deflation-", "deflation.", _same("basis size is_growing captured"))
        | _within("deflation-", "deflation.", _same("rough_trace rough_energy"))
        | _same("block scale known magnitude mean scatter probes products status is_exact"),
        _DETAIL | _same("width capacity"),
        _ESTIMATOR_INPUTS | _same("part_rtol"),
    ),
    "reading the diagonal": Format(
        _same("block known magnitude products done is_exact"),
        _DETAIL | _same("width"),
        _ESTIMATOR_INPUTS | _same("part_rtol"),
    ),
}


def pick(names: Names, holder: object) -> dict[str, Any]:
    """The named attributes. All within one that is None are None."""

    def follow(path: str) -> object:
        found = holder
        for attribute in filter(None, path.split(".")):
            found = None if found is None else getattr(found, attribute)
        return found

    return {name: follow(path) for name, path in names.items()}


def to_stored(method: str, state: PyTree) -> Stored:
    stored = {name: x for name, x in pick(FORMATS[method].state, state).items() if x is not None}
    assert len(jax.tree.leaves(stored)) == len(jax.tree.leaves(state)), "a field has no stored name"
    return stored


def from_stored(method: str, stored: Stored, like: PyTree) -> PyTree:
    structure: Any = jax.tree.structure(like)
    places = to_stored(method, structure.unflatten(range(structure.num_leaves)))
    found = dict(zip(jax.tree.leaves(places), jax.tree.leaves(stored), strict=True))
    return structure.unflatten([found[place] for place in range(structure.num_leaves)])


def read_as_cut(
    read: Callable[[PyTree], PyTree], saved: Space, space: Space, types: PyTree
) -> PyTree:
    """`read(types)`, for a state whose vectors were stored in the pieces of another layout."""
    if saved.layout.apart == space.layout.apart:
        return read(types)

    def is_vector(node: PyTree) -> bool:
        if type(node) is not tuple or len(node) != len(space.piece_shapes):
            return False
        pairs = zip(node, space.piece_shapes, strict=True)
        return all(getattr(x, "shape", ())[-len(shape) :] == shape for x, shape in pairs)

    def as_saved(node: PyTree) -> PyTree:
        if not is_vector(node):
            return node
        front = node[0].shape[: -len(space.piece_shapes[0])]
        return tuple(jax.ShapeDtypeStruct((*front, *x), space.dtype) for x in saved.piece_shapes)

    def as_now(node: PyTree, found: PyTree) -> PyTree:
        if not is_vector(node):
            return found
        return jax.device_put(packing.recut(found, saved, space), tuple(x.sharding for x in node))

    found = read(jax.tree.map(as_saved, types, is_leaf=is_vector))
    return jax.tree.map(as_now, types, found, is_leaf=is_vector)


@dataclass(frozen=True)
class Migration:
    """From one version to the next. It works on stored names alone, so it never goes stale."""

    identity: Callable[[Identity, Identity], Identity]  # (the saved one, the present call's)
    earlier_types: Callable[[Stored], Stored]  # what the older version holds of these
    state: Callable[[Stored, Stored], Stored]  # (the older arrays, the newer types)


_OF_TRUE_PRODUCTS = ("audit-", "is_exact")
_NEW_IN_2 = (*_OF_TRUE_PRODUCTS, "columns-retreat-", "columns-iterate-memory-corner-")


def _identity_to_2(saved: Identity, now: Identity) -> Identity:
    """Version 1 stored the noise of cheap products as eps, and had no true ones beside them."""
    options = saved["options"] | {"has_exact": now["options"]["has_exact"]}
    if options["has_exact"] and options.get("eps", 0) > 1e-5:
        options["eps"] = now["options"].get("eps")
    return saved | {"options": options}


def _types_of_1(types: Stored) -> Stored:
    return {name: x for name, x in types.items() if not name.startswith(_NEW_IN_2)}


def _state_to_2(stored: Stored, types: Stored) -> Stored:
    """Zeros in the new fields mean that all products so far were cheap, and nothing was tried."""
    new = {name: kind for name, kind in types.items() if name not in stored}
    with jax.transfer_guard("allow"):
        added = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), new)
    if "audit-phase" in added:
        # Pairs that were locked then are known only to the noise, so they are all in doubt.
        residuals = np.full_like(*processes.to_host((stored["residuals"], stored["norm"])))
        added["residuals"] = jax.device_put(residuals, types["residuals"].sharding)
    if "columns-iterate-memory-corner-first" in added:
        # minres then had another recurrence. It goes on from x, with a new residual.
        is_running = processes.to_host(stored["columns-status"]) == RUNNING
        for name, value in (("columns-verifying", True), ("columns-residual", np.inf)):
            changed = np.where(is_running, value, processes.to_host(stored[name]))
            added[name] = jax.device_put(changed.astype(types[name].dtype), types[name].sharding)
    return stored | added


MIGRATIONS = {1: Migration(_identity_to_2, _types_of_1, _state_to_2)}


def migrated_identity(version: int, saved: Identity, now: Identity) -> Identity:
    for older in range(version, VERSION):
        saved = MIGRATIONS[older].identity(saved, now)
    was, present = saved["options"], now["options"]
    if _may_go_on_from_tf32(was, present):
        return saved | {"options": was | {x: present[x] for x in ("eps", "has_exact") if x in was}}
    return saved


def _may_go_on_from_tf32(was: dict[str, Any], present: dict[str, Any]) -> bool:
    """A run in TF32 may now get a trial of float16, or true products where it had none."""
    eps, newer = was.get("eps"), present.get("eps")
    if not (eps and newer):
        return False
    gains_true_products = bool(present.get("has_exact") and not was.get("has_exact"))
    if not math.isclose(eps, TF32_NOISE, rel_tol=1e-6):
        return gains_true_products and eps == newer > TF32_NOISE  # the eps of a sum's noisier term
    # Any other smaller eps would vouch for the old products. `logdet` has counted their errors.
    return gains_true_products or was["the method"] == "logdet" or eps <= newer < 4 * TF32_NOISE


def restore(
    read: Callable[[Stored], Stored], version: int, types: Stored, goal: int = VERSION
) -> Stored:
    """A state of version `goal`. `read(types)` gives the arrays that were saved in `version`."""
    if version == goal:
        return read(types)
    migration = MIGRATIONS[goal - 1]
    return migration.state(restore(read, version, migration.earlier_types(types), goal - 1), types)


def gaining_true_products(read: Callable[[Stored], Stored], types: Stored) -> Stored:
    """`read(types)`, for a run that was saved without true products and now has them."""
    older = {name: x for name, x in types.items() if not name.startswith(_OF_TRUE_PRODUCTS)}
    return _state_to_2(read(older), types)
