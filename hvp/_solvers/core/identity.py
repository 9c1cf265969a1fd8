"""Telling whether a checkpoint is of this very run.

An operator is known by checksums of the arrays and the functions that it was made from, and by a
coarse sketch of two products, which is all that the checkpoints of earlier releases have. What was
itself computed may differ by rounding, so it has a profile in place of a checksum.

A right-hand side is often a gradient, whose last digits depend on the device and on the order of
the data. Rounding moves many entries by a little of their own size. A change moves some by more,
however small they are beside the others.

Arrays must be equal bit for bit. So must the traced function, as long as the same code traced it on
the same devices and shapes. Otherwise it may be spelled differently, and only its constants count.
"""

import functools
import hashlib
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._operators.contents import contents_of
from hvp._operators.interface import space_of
from hvp._params import draws, vectors
from hvp._params.space import Space, Vector
from hvp._results.checkpoints import Checkpoint, Contents, Identity
from hvp._runtime import checksums, processes
from hvp._runtime.caches import jit
from hvp._runtime.frames import caller_level
from hvp._runtime.noise import BFLOAT16_NOISE, rounding_noise
from hvp._runtime.types import PyTree
from hvp._solvers.core import arguments
from hvp._solvers.core.stored_format import FORMATS, pick

_SEED = np.array([0x69646E74, 0x9E3779B9], np.uint32)
_PROJECTIONS = 16
_ROUNDED_EARLIER = (
    "The checkpoint's operator differs from this one, by no more than an earlier release rounded a "
    "16-bit model. So the run is resumed, and its results keep that error of up to a few percent. "
    "To be rid of it, or if the model or data have changed, name another folder."
)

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
Profile = list[list[list[float]]]
"""For each vector of a block, a sum with random signs and a size for each group of entries."""

_GROUPS = 128  # shared out among the leaves, each of which has at least one
_LEAST_SHARE = 1 / 16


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
    options["scalars"] = scalars_of(A)
    contents = {"A": contents_of(A)} | (contents or {})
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
        "setting": setting_of(space),
    }


def scalars_of(A: Operator) -> list[float]:
    """Its shifts and factors, with a number that stands for each diagonal."""
    scalars = interface.traits_of(A).scalars
    numbers = [_checksum(x) if isinstance(x, tuple) else x for x in scalars]
    return list(map(float, jax.device_get(numbers)))


@jit
def _checksum(vector: Vector) -> jax.Array:
    """It adds integers, whose sum is the same in any order. The modulus is a prime."""
    bits = [jax.lax.bitcast_convert_type(piece, np.uint32) % 65521 for piece in vector]
    return jnp.stack([piece.sum(dtype=np.uint32) for piece in bits]).sum(dtype=np.uint32)


def resume(checkpoint: Checkpoint, saved: Identity, A: Operator) -> None:
    """Refuse the checkpoint of another run than `checkpoint.identity` describes."""
    now = checkpoint.identity
    if difference := _difference(saved, now, A, checkpoint.noise):
        # The releases that stored no contents also left more of a 16-bit model in 16 bits.
        has_rounded = "contents" not in saved and interface.widened_plans(A)
        if not has_rounded or _difference(saved, now, A, BFLOAT16_NOISE, BFLOAT16_NOISE):
            raise checkpoint.refusal(difference)
        warnings.warn(_ROUNDED_EARLIER, RuntimeWarning, stacklevel=caller_level())
        return
    # The first sketches and profiles stay, or small changes could add up over many resumptions.
    profiles = now["profiles"] | saved.get("profiles", {})
    checkpoint.identity = now | {"sketches": saved["sketches"], "profiles": profiles}


def _difference(
    saved: Identity, now: Identity, A: Operator, of_vectors: float, of_operator: float = 0.0
) -> str | None:
    """The first thing that differs by more than its noise, in words."""
    for name in {**now["options"], **saved["options"]}:
        # A loader that shuffles gives another sample, which a solve copes with.
        if name in saved["sketches"] or name in now["sketches"] or name == "sample":
            continue
        was, present = saved["options"].get(name), now["options"].get(name)
        if was != present and not _asks_for_more(name, was, present):
            values = f"was {_show(was)} and is now {_show(present)}"
            return f"{shown(name)} {'differs' if name == 'seed' else values}"
    changes = dict(_changes(saved, now))
    for name in {**saved["sketches"], **now["sketches"], **changes}:
        given = of_operator if name == "A" else of_vectors
        noise = max(4 * A.eps, 30 * rounding_noise(A.dtype), 4 * given)
        sketches = saved["sketches"].get(name), now["sketches"].get(name)
        profiles = saved.get("profiles", {}).get(name), now["profiles"].get(name)
        if name in changes:
            return f"{shown(name)} differs ({changes[name]})"
        contents = saved.get("contents", {}).get(name), now["contents"].get(name)
        is_settled = all(contents) and are_identical(*contents)
        is_alike = is_settled or not all(profiles) or are_alike(*profiles, noise)
        if not (is_alike and _are_close(*sketches, max(noise, 4 * interface.stored_noise(A)))):
            return f"{shown(name)} differs"
    return None


def _changes(saved: Identity, now: Identity) -> Iterator[tuple[str, str]]:
    """Earlier releases stored no contents."""
    setting = saved.get("setting", {})
    is_same_setting = all(setting.get(name, x) == x for name, x in now["setting"].items())
    for name, was in saved.get("contents", {}).items():
        is_same_product = saved["products"].get(name, 0) == now["products"].get(name)
        present = now["contents"].get(name, [])
        if change := change_in(was, present, is_same_setting, is_same_product):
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
    rows, sums = _of_vectors(space, first), [vectors.checksum(space, first)]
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


def profile_of(space: Space, given: Vector) -> Profile:
    return list(processes.to_host(_profiles(space, given)).tolist())


def are_alike(saved: Profile, now: Profile, noise: float) -> bool:
    if np.shape(saved) != np.shape(now):
        return False
    for (was, size), (present, new_size) in zip(np.array(saved), np.array(now), strict=True):
        scale = np.maximum(size, new_size)
        counts = np.isfinite(scale) & (scale > 0)
        changes = np.abs(was[counts] - present[counts]) / scale[counts]
        # The fewer groups have changed, the less rounding there can have been.
        share = max(np.count_nonzero(changes) / max(len(changes), 1), _LEAST_SHARE)
        if changes.any() and np.median(changes[changes > 0]) > noise * share:
            return False
    return True


def _of_leaf(leaf: jax.Array, groups: int) -> jax.Array:
    hashes = checksums.places(leaf.shape)
    signed, unit = jnp.where(hashes >> 31 == 0, leaf, -leaf), jnp.abs(leaf).max(initial=0)
    squares = jnp.square(leaf / jnp.where(unit > 0, unit, 1))

    def of_group(number: jax.Array) -> jax.Array:
        is_member = hashes % groups == number
        total, energy = (jnp.where(is_member, x, 0).sum() for x in (signed, squares))
        return jnp.stack([total, unit * jnp.sqrt(energy)])

    return jax.lax.map(of_group, jnp.arange(groups, dtype=np.uint32))


def _of_block(space: Space, given: Vector) -> jax.Array:
    def of_vector(vector: Vector) -> jax.Array:
        groups = max(1, _GROUPS // len(space.segments))
        return jnp.concatenate([_of_leaf(leaf, groups) for leaf in space.by_segment(vector)]).T

    is_block = given[0].ndim > len(space.piece_shapes[0])
    return jax.vmap(of_vector)(given) if is_block else of_vector(given)[None]


_profiles = jit(_of_block, static_argnums=0)


_LIBRARIES = "jax flax optax equinox haiku torch transformers".split()
_LOSS_RTOL = 1e-4
_EXACT = {
    "entries": "other entries of the parameters count",
    "parameters": "the parameters have changed",
    "examples": "the data have changed",
    "arrays": "an array in it, or the way it is put together, has changed",
}
_FUNCTION = "the function, or an array or a number that it reads, has changed"


def setting_of(space: Space) -> dict[str, Any]:
    """All but the user's own code that decides how a function is spelled in its trace."""
    mesh, config = space.layout.mesh, jax.config.values
    loaded = {name: sys.modules[name] for name in _LIBRARIES if name in sys.modules}
    return {name: str(getattr(x, "__version__", "")) for name, x in loaded.items()} | {
        "hvp": _own_source(),
        "devices": f"{jax.device_count()} of {jax.devices()[0].device_kind}",
        "mesh": "" if mesh is None else repr([tuple(mesh.shape.items()), mesh.axis_types]),
        "jax_enable_x64": config["jax_enable_x64"],
    }


def are_identical(saved: list[Contents], now: list[Contents]) -> bool:
    """Whether they leave nothing for products to show, once `change_in` has found no change."""
    is_measured = any(part.keys() & {"is_computed", "reads"} for part in (*saved, *now))
    return not is_measured and [x.get("whole") for x in saved] == [x.get("whole") for x in now]


@functools.cache
def _own_source() -> str:
    """Unlike a version's number, this changes with every change to how a loss is traced."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def change_in(
    saved: list[Contents], now: list[Contents], is_same_setting: bool, is_same_product: bool
) -> str | None:
    """The first thing that differs, in words. `is_same_product` means bit for bit."""
    if [x.keys() for x in saved] != [x.keys() for x in now]:
        # Only products can show whether one matrix is what another's Python code computes.
        is_code = any(len(x) == 1 and x[0].keys() == {"entries", "reads"} for x in (saved, now))
        return None if is_code else "it is made of other parts"
    for was, present in zip(saved, now, strict=True):
        for name, words in _EXACT.items():
            if was.get(name) != present.get(name):
                return words
        if not math.isclose(was.get("weight") or 0, present.get("weight") or 0, rel_tol=1e-6):
            return "the batches' weights have changed"
        if "whole" in was and not _is_same_function(was, present, is_same_setting):
            return _FUNCTION
        # Python code may also read what has no bearing on it, such as a timer.
        if was.get("reads") != present.get("reads") and not is_same_product:
            return _FUNCTION
    return None


def _is_same_function(was: Contents, now: Contents, is_same_setting: bool) -> bool:
    if was["whole"] == now["whole"]:
        return True
    if is_same_setting and was["split"] == now["split"]:
        return False
    if is_same_setting and (shapes := was["traces"].keys() & now["traces"].keys()):
        return all(was["traces"][shape] == now["traces"][shape] for shape in shapes)
    return _has_losses_of(was, now) and _has_constants_of(was, now) and _has_constants_of(now, was)


def _has_losses_of(was: Contents, now: Contents) -> bool:
    """`influence` stores those of its examples, since it has no products to show a change."""
    before, after = (np.nan_to_num(x.get("losses", [0.0])) for x in (was, now))
    return bool(np.allclose(before, after, _LOSS_RTOL, _LOSS_RTOL * np.abs(before).mean()))


def _has_constants_of(one: Contents, other: Contents) -> bool:
    texts = set(one["constants of any"])
    return all(texts.intersection(spellings) for spellings in other["constants of all"])
