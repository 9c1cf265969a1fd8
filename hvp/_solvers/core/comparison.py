"""Comparing what two runs' problems consist of.

Arrays must be equal bit for bit. So must the traced function, as long as the same code traced it on
the same devices and shapes. Otherwise it may be spelled differently, and only its constants count.
"""

import functools
import hashlib
import math
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hvp._params.space import Space
from hvp._results.checkpoints import Contents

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
