"""What a run knows between two passes, and how a checkpoint holds it.

The vectors are its arrays. All else is small, and goes into the header under the fields' names,
which therefore must stay.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import jax
import numpy as np

from hvp._operators import interface
from hvp._operators.base import Operator
from hvp._params.space import Vector, zero_vector
from hvp._results.checkpoints import Checkpoint
from hvp._solvers.block_passes.search import Search
from hvp._solvers.block_passes.subspace import Subspace
from hvp._solvers.core import arguments, identity, stored_format
from hvp._solvers.thick_restart import Inputs

METHOD = "eigsh in block passes"


@dataclass
class Record:
    data_stderr: list[float]  # of the wanted pairs, with NaN where it is not known
    products: float = 0.0
    passes: int = 0
    audits: int = 0
    finds: int = 0  # of the searches
    draws: int = 0
    norm: float = 0.0  # the largest Ritz value so far, in magnitude
    sample_norm: float = 0.0
    mean: float = 0.0  # of the sample's eigenvalues
    excesses: list[float] = field(default_factory=list)  # since the last audit or find
    cleared: list[int] = field(default_factory=list)  # the sides on which nothing was missed


@dataclass
class State:
    subspace: Subspace
    record: Record
    searches: list[Search] = field(default_factory=list)
    found: list[Vector] = field(default_factory=list)  # by searches, and not yet in the subspace


def save(checkpoint: Checkpoint, state: State) -> None:
    subspace, products = state.subspace, math.ceil(state.record.products)
    if products <= checkpoint.saved_at:
        return
    checkpoint.identity["state"] = {
        "record": asdict(state.record),
        "projected": subspace.projected.tolist(),
        "covariance": subspace.covariance.tolist(),
        "searches": [[x.side, x.edge, x.coupling.tolist(), x.growth] for x in state.searches],
        "found": len(state.found),
    }
    searches = [[x.residual, x.direction] for x in state.searches]
    checkpoint.save(products, _arrays(subspace.basis, subspace.products, searches, state.found))


def _arrays(*lists: list[Any]) -> dict[str, list[Any]]:
    return dict(zip(("basis", "products", "searches", "found"), lists, strict=True))


def resumed(
    checkpoint: Checkpoint, A: Operator, options: dict[str, Any], inputs: Inputs, start: Any
) -> State | None:
    """The saved state, if there is one. That of another run is refused."""
    space, saved = interface.space_of(A), checkpoint.read_identity()
    given = stored_format.pick(stored_format.FORMATS["eigsh"].inputs, inputs) | {"start": start}
    options = options | {"has_exact": interface.exact(A) is not None}
    checkpoint.identity = identity.of_run(METHOD, A, options, arguments.on_device(given, space))
    if saved is None:
        return None
    identity.resume(checkpoint, saved, A)
    small = saved["state"]
    kind = tuple(
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in zero_vector(space)
    )
    rows = [kind] * len(small["projected"])
    types = _arrays(rows, rows, [[kind, kind]] * len(small["searches"]), [kind] * small["found"])
    cut = space.with_apart(checkpoint.saved_apart)
    arrays = stored_format.read_as_cut(checkpoint.restore, cut, space, types)
    matrices = np.array(small["projected"]), np.array(small["covariance"])
    subspace = Subspace(space, options["which"], arrays["basis"], arrays["products"], *matrices)
    state = State(subspace, Record(**small["record"]), found=arrays["found"])
    if saved["options"]["tol"] != checkpoint.identity["options"]["tol"]:
        # The edges have moved, so all but the subspace begins again.
        state.record.cleared, state.record.excesses, state.record.audits = [], [], 0
        return state
    for (side, edge, coupling, growth), (residual, direction) in zip(
        small["searches"], arrays["searches"], strict=True
    ):
        state.searches.append(Search(side, edge, np.array(coupling), residual, direction, growth))
    return state
