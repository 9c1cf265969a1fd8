"""Telling whether a checkpoint is of this very run.

An operator is known by what it does to a fixed vector, and then to that product, in which its large
eigenvalues stand out. Unlike a hash of its arrays, this survives another choice of kernels, other
devices, and a loader that shuffles.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.interface import space_of
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._results.checkpoints import Identity
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.noise import rounding_noise
from hvp._runtime.types import PyTree
from hvp._solvers.core import arguments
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


def of_run(method: str, A: Operator, plain: dict[str, Any], inputs: dict[str, Any]) -> Identity:
    """`plain` holds JSON values, and `inputs` holds operators, vectors and small arrays."""
    space = space_of(A)
    options = {"the method": method, "n": space.size, "the dtype": space.dtype.name} | plain
    options["scalars"] = [float(scalar) for scalar in jax.device_get(interface.scalars(A))]
    sketches = {}
    for name, value in ({"A": A} | inputs).items():
        if isinstance(value, Operator):
            sketches[name] = _of_operator(value)
        elif isinstance(value, tuple):
            sketches[name] = _of_vectors(space, value)
        else:
            options[name] = None if value is None else processes.to_host(value).tolist()
    return {"options": options, "sketches": sketches, "apart": list(space.layout.apart)}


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
    noise = max(4 * A.eps, 30 * rounding_noise(A.dtype))
    for name in {**saved["sketches"], **now["sketches"]}:
        if not _are_close(saved["sketches"].get(name), now["sketches"].get(name), noise):
            return f"{shown(name)} differs"
    return None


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


def _of_operator(A: Operator) -> list[list[float]]:
    space, rows = space_of(A), []
    vector = _first_probe(space, arguments.on_device(_SEED, space))
    for _ in range(2):
        vector = interface.apply(A, _unit(vector))
        rows += _of_vectors(space, vector)
    return rows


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
