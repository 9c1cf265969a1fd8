"""Whether the examples of a batch affect each other's loss, as under train-mode BatchNorm.

If the loss is a sum over examples, then for two halves A and B of a batch,
H(A, B) + H(B, A) = H(A, A) + H(B, B), whatever its penalties and dropout masks. Every term has the
shapes of the whole batch, so nothing is traced or compiled.
"""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from hvp._check.findings import Finding
from hvp._check.probes import Probes, norm
from hvp._check.trial import Evaluation, Leaves
from hvp._compiler.frontend.call import Call
from hvp._params.trees import take_apart
from hvp._runtime import processes
from hvp._runtime.types import PyTree

TOPIC = "independent examples"

_TOLERANCE = 2e-3


def find_batch(call: Call, args: Sequence[PyTree]) -> list[int]:
    """The positions of the arrays that share their leading size with the largest argument."""
    groups: dict[int, list[int]] = {}
    for owner, arg in enumerate(args, 1):
        structure = take_apart(arg)[1]
        names = {path.rpartition("/")[2] for path in structure.paths}
        if structure.modules is not None or names & {"kernel", "weight", "var"}:
            continue  # a model or its statistics
        positions = [i for i, x in enumerate(call.arrays) if call.owners[i] == owner and x.ndim]
        for position in positions:
            if not jax.dtypes.issubdtype(call.arrays[position].dtype, jax.dtypes.prng_key):
                groups.setdefault(len(call.arrays[position]), []).append(position)
    size = max(groups, key=lambda n: max(call.arrays[i].size for i in groups[n]), default=0)
    # Vectors alone are more often settings, such as a grid of times, than examples.
    return groups[size] if size > 1 and any(call.arrays[i].ndim > 1 for i in groups[size]) else []


def examine(
    call: Call, batch: list[int], probes: Probes, v: Leaves, whole: Evaluation, noise: np.ndarray
) -> Iterator[Finding]:
    arrays = processes.to_host([call.arrays[position] for position in batch])
    count = len(arrays[0])
    a, b, odd = np.split(np.arange(count), [count // 2, count // 2 * 2])

    def product(*halves: np.ndarray) -> Leaves:
        rows = np.concatenate([*halves, odd])
        given = {position: array[rows] for position, array in zip(batch, arrays, strict=True)}
        return probes.trial.multiply(v, arrays=given).product

    terms = zip(whole.product, product(b, a), product(a, a), product(b, b), strict=True)
    gaps = probes.sizes((ab - aa) + (ba - bb) for ab, ba, aa, bb in terms)
    if not norm(gaps) <= _TOLERANCE * norm(probes.sizes(whole.product)) + 10 * norm(noise):
        owners = sorted({call.owners[position] - 1 for position in batch})
        yield Finding(
            TOPIC,
            False,
            "The examples are coupled: the loss is no sum over them, as with BatchNorm in training "
            "mode, a contrastive loss or a mean over a varying number of tokens. This batch's "
            "Hessian is right, but splitting the data into batches gives another Hessian.",
            "For one that does not depend on the split, use BatchNorm's running averages "
            "(use_running_average=True, or model.eval()). For a mean over tokens, give "
            "from_batches their number as weight.",
            sites=(
                f"the {count} rows of {', '.join(f'args[{i}]' for i in owners)}, taken as examples",
            ),
        )
