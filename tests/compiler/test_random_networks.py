"""Random networks in every precision and memory plan, with the GPU's rewrites, against float64.

HVP_SEEDS=100:400 runs those seeds in place of the usual ones.
"""

import os

import jax
import numpy as np
import pytest

import hvp
from hvp._compiler.config import Alignment, configured
from tests.compiler.cases import bound, quick_and_system
from tests.compiler.random_networks import RandomNetwork
from tests.oracles import error, flat, in_float64, random_like

pytestmark = [pytest.mark.usefixtures("gpu_rewrites"), pytest.mark.optimized]

PRECISIONS, PLANS = ("highest", "mixed", "fast"), ("keep", "lean", "recompute")
FLOAT32_TOLERANCE = 5e-5  # saturated units multiply the rounding of their arguments by their size


def seeds():
    if chosen := os.environ.get("HVP_SEEDS"):
        return range(*map(int, chosen.split(":")))
    # In 110 a tangent cancels to exactly zero in float32, but not in float16. In 135 XLA can round
    # what is pooled in two ways. In 207 a gradient's convolution would have negative padding.
    return quick_and_system([0], [*range(1, 6), 110, 135, 207])


def combinations(seed):
    """Each precision and each plan once. Three seeds in a row cover all nine pairs."""
    return zip(PRECISIONS, np.roll(PLANS, seed + 2).tolist(), strict=True)


@pytest.mark.parametrize("seed", seeds())
def test_a_random_network(seed, configure):
    configure(plain_matmul=Alignment(1, 1, 7, 32), batched_matmul=Alignment(1, 1, 3, 8))
    configure(smallest_narrowed_factor=64, fewest_column_entries=64, shortest_column=32)
    network = RandomNetwork(seed)
    problem, v = (network.loss, network.params, network.x), random_like(network.params)
    gradient, product = in_float64(
        lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (v.astype(np.float64),)),
        network.reference,
        *problem[1:],
    )

    once = hvp.hvp(network.loss, network.params, v, network.x, precision="highest")
    assert error(once, product) < FLOAT32_TOLERANCE, network.parts
    for precision, memory in combinations(seed):
        with configured(memory=memory):
            H = hvp.Hessian(*problem, precision=precision)
        case = f"{network.parts}\n{H.plan}"
        assert H.plan.memory == memory
        assert error(flat(H.gradient), gradient) < FLOAT32_TOLERANCE, case
        assert error(H @ v, product) < bound(precision, FLOAT32_TOLERANCE), case
