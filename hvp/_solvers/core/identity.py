"""Telling whether a checkpoint is of this very run.

An operator is known by checksums of the arrays and the functions that it was made from, and by a
coarse sketch of two products, which is all that the checkpoints of earlier releases have. What was
itself computed may differ by rounding, so it has a profile in place of a checksum.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._results.checkpoints import Contents, Identity
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.checksums import checksum
from hvp._runtime.noise import rounding_noise
from hvp._runtime.types import PyTree
from hvp._solvers.core import arguments, comparison
from hvp._solvers.core.profiles import Profile, are_alike, profile_of
from hvp._solvers.core.stored_format import FORMATS, pick

_SEED = np.array([0x69646E74, 0x9E3779B9], np.uint32)
_PROJECTIONS = 16

# What the caller knows each entry as.
_SHOWN = {
    "seed": "key",
    "wanted": "the number of eigenvalues",
    "eps": "the operator's eps",
    "columns": "the number of right-hand sides",
    "detail": "what is summed over",
    "start": "the first guess",
    "A": "the operator",
    "has_exact": "having true float32 products beside cheap ones",
    "scalars": "the list of the operator's shifts and factors",
    "preconditioner": "the preconditioner",
    "capacity": "the basis size",
    "width": "the block size",
}


def shown(name: str) -> str:
    return _SHOWN.get(name, name)


def arguments_of(A: Operator, inputs: PyTree, start: Vector | None) -> dict[str, Any]:
    named: Any = inputs._asdict() if hasattr(inputs, "_asdict") else {"seed": inputs}
    return {"A": A, **named, "start": start}


def identify(solver: Any, A: Operator, inputs: PyTree, start: Vector | None) -> Identity:
    names = FORMATS[solver.name]
    options = pick(names.options, solver) | {"has_exact": solver.has_exact}
    return of_run(solver.name, A, options, pick(names.inputs, inputs) | {"start": start})


def of_run(
    method: str,
    A: Operator,
    plain: dict[str, Any],
    inputs: dict[str, Any],
    contents: dict[str, list[Contents]] | None = None,
) -> Identity:
    """`plain` holds JSON values, and `inputs` holds operators, vectors and small arrays."""
    space = space_of(A)
    options = {"the method": method, "n": space.size, "the dtype": space.dtype.name} | plain
    options["scalars"] = [float(scalar) for scalar in jax.device_get(interface.scalars(A))]
    contents = {"A": interface.contents(A)} | (contents or {})
    sketches, profiles, products = {}, dict[str, Profile](), {}
    for name, value in ({"A": A} | inputs).items():
        if isinstance(value, Operator):
            sketches[name], profiles[name], products[name] = _of_operator(value)
        elif isinstance(value, tuple):
            sketches[name], profiles[name] = _of_vectors(space, value), profile_of(space, value)
        else:
            options[name] = None if value is None else processes.to_host(value).tolist()
    return {
        "options": options,
        "sketches": sketches,
        "apart": list(space.layout.apart),
        "profiles": profiles,
        "contents": contents,
        "products": products,
        "setting": comparison.setting_of(space),
    }


def resumed(saved: Identity, now: Identity) -> Identity:
    """The first sketches and profiles stay, or small changes could add up over many resumptions."""
    profiles = now["profiles"] | saved.get("profiles", {})
    return now | {"sketches": saved["sketches"], "profiles": profiles}


def difference(saved: Identity, now: Identity, A: Operator) -> str | None:
    """The first thing that differs, in words."""
    for name in {**now["options"], **saved["options"]}:
        if name in saved["sketches"] or name in now["sketches"]:
            continue
        was, present = saved["options"].get(name), now["options"].get(name)
        if was != present and not _asks_for_more(name, was, present):
            values = f"was {_show(was)} and is now {_show(present)}"
            return f"{shown(name)} {'differs' if name == 'seed' else values}"
    if saved["apart"] != now["apart"]:
        return "other leaves of the parameters were sharded"
    changes = dict(_changes(saved, now))
    noise = max(4 * A.eps, 30 * rounding_noise(A.dtype))
    for name in {**saved["sketches"], **now["sketches"], **changes}:
        sketches = saved["sketches"].get(name), now["sketches"].get(name)
        profiles = saved.get("profiles", {}).get(name), now["profiles"].get(name)
        if name in changes:
            return f"{shown(name)} differs ({changes[name]})"
        contents = saved.get("contents", {}).get(name), now["contents"].get(name)
        is_settled = all(contents) and comparison.are_identical(*contents)
        is_alike = is_settled or not all(profiles) or are_alike(*profiles, noise)
        if not (is_alike and _are_close(*sketches, noise)):
            return f"{shown(name)} differs"
    return None


def _changes(saved: Identity, now: Identity) -> Iterator[tuple[str, str]]:
    """Earlier releases stored no contents."""
    setting = saved.get("setting", {})
    is_same_setting = all(setting.get(name, x) == x for name, x in now["setting"].items())
    for name, was in saved.get("contents", {}).items():
        is_same_product = saved["products"].get(name, 0) == now["products"].get(name)
        present = now["contents"].get(name, [])
        if change := comparison.change_in(was, present, is_same_setting, is_same_product):
            yield name, change


def _asks_for_more(name: str, was: Any, present: Any) -> bool:
    """Whether a change of an option only lets the same run go further."""
    if was is None or present is None:
        return False
    return (name == "max_products" and was < present) or (name == "tol" and present < was)


def _show(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def _are_close(saved: Any, now: Any, noise: float) -> bool:
    if saved is None or now is None or np.shape(saved) != np.shape(now):
        return False
    saved, now = np.array(saved), np.array(now)
    bound = 2 * noise * np.abs(saved).max(axis=1, keepdims=True)
    return bool(((np.abs(saved - now) <= bound) | ~(np.isfinite(saved) | np.isfinite(now))).all())


def _of_operator(A: Operator) -> tuple[list[list[float]], Profile, list[int]]:
    """The sketch, and the profile and checksums of the first product."""
    space = space_of(A)
    first = interface.apply(A, _unit(_first_probe(space, arguments.on_device(_SEED, space))))
    rows, sums = _of_vectors(space, first), list(map(checksum, first))
    profile = profile_of(space, first) if A.eps <= rounding_noise(A.dtype) else []
    return rows + _of_vectors(space, interface.apply(A, _unit(first))), profile, sums


def _of_vectors(space: Space, given: Vector) -> list[list[float]]:
    """A row of random projections for a vector, or for each one of a block."""
    rows = processes.to_host(_project(space, arguments.on_device(_SEED, space), given))
    return list(rows.reshape(_PROJECTIONS, -1).T.tolist())


def _projections(space: Space, seed: jax.Array, given: Vector) -> jax.Array:
    is_block = given[0].ndim > len(space.piece_shapes[0])
    along = vectors.overlaps if is_block else vectors.dot
    numbers = jnp.arange(1, 1 + _PROJECTIONS)
    return jax.lax.map(lambda number: along(given, draws.signs(space, seed, number)), numbers)


_project = jit(_projections, static_argnums=0)
_first_probe = jit(lambda space, seed: draws.signs(space, seed, 0), static_argnums=0)
_unit = jit(vectors.unit, donate_argnums=0)
