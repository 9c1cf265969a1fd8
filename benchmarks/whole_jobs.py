"""From a built model to its first product, its top five eigenvalues, and then a spectral density.

Each time is counted from the built model, so it includes the stages before it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg

import hvp
from benchmarks.parts import DENSITY_PROBES, DENSITY_STEPS, LANCZOS_STEPS
from benchmarks.timing import Clock, Readings, finished, milliseconds, reading

Multiply = Callable[[Any], Any]

# A rival's stage that would take more seconds is computed from its time for a product.
PATIENCE = 15.0


def ours(problem: tuple[Any, ...], v: Any, with_density: bool) -> Readings:
    clock = Clock()
    with clock.running():
        H = hvp.Hessian(*problem)
        v = H.flatten(v)
        finished(H @ v)
    yield reading("first_product_s", clock.seconds, arithmetic=H.plan.arithmetic)

    top = clock.run(hvp.eigsh, H, 5, progress=False)
    outcome = {"largest": float(top.values[0]), "products": int(top.products), "ok": bool(top.ok)}
    del top
    yield reading("top_five_s", clock.seconds, arithmetic=H.plan.arithmetic, **outcome)
    if with_density:
        sizes: dict[str, Any] = {"steps": DENSITY_STEPS, "probes": DENSITY_PROBES}
        found = clock.run(hvp.density, H, progress=False, **sizes)
        outcome = {"largest": float(found.nodes.max()), "ok": bool(found.ok)}
        yield reading("density_s", clock.seconds, arithmetic=H.plan.arithmetic, **outcome)
    yield reading("product_ms", milliseconds(lambda: H @ v))
    yield reading("arithmetic", H.plan.arithmetic, plan=[*H.plan.rewrites, *H.plan.notes])


def gauss_rule(multiply: Multiply, v: Any, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights from plain Lanczos, on JAX's arrays or PyTorch's tensors."""
    v, previous, beta, entries = v / (v @ v) ** 0.5, 0 * v, 0 * (v @ v), []
    for _ in range(steps):
        w = multiply(v) - beta * previous
        alpha = w @ v
        w = w - alpha * v
        beta = (w @ w) ** 0.5
        previous, v = v, w / beta
        entries.append((alpha, beta))
    alphas, betas = np.array([list(map(float, pair)) for pair in entries]).T
    nodes, vectors = scipy.linalg.eigh_tridiagonal(alphas, betas[:-1])
    return nodes, vectors[0] ** 2


def rival(build: Callable[[], Multiply], draw: Callable[[], Any], with_density: bool) -> Readings:
    """`draw` gives a new random vector each time."""
    clock, v = Clock(), finished(draw())
    multiply = clock.run(build)
    clock.run(multiply, v)
    yield reading("first_product_s", clock.seconds)
    ms = milliseconds(lambda: multiply(v))
    yield reading("product_ms", ms)

    stages = [("top_five_s", 1, LANCZOS_STEPS), ("density_s", DENSITY_PROBES, DENSITY_STEPS)]
    is_computed = False
    for quantity, probes, steps in stages[: 1 + with_density]:
        expected = probes * steps * ms / 1e3
        is_computed |= expected > PATIENCE
        if is_computed:
            clock.seconds += expected
            yield reading(quantity, clock.seconds, computed=True)
        else:
            rules = [clock.run(gauss_rule, multiply, clock.run(draw), steps) for _ in range(probes)]
            yield reading(quantity, clock.seconds, largest=max(float(x[-1]) for x, _ in rules))
