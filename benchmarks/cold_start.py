"""From a built model to its top ten eigenvalues, in this fresh process and with no cache.

python -m benchmarks.cold_start resnet18 mixed   # or fast, stock, pytorch

The rivals take 60 plain Lanczos steps on the device, and do not check that they converged.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.linalg
from jax.flatten_util import ravel_pytree

import hvp
from benchmarks.workloads import problem
from hvp._cli.stopwatch import timed

_STEPS = 60

Stages = Iterator[tuple[str, Callable[[], Any]]]


def largest_by_lanczos(multiply: Callable[[Any], Any], v: Any) -> float:
    """The same for JAX's arrays and PyTorch's tensors."""
    v, previous, beta, entries = v / (v @ v) ** 0.5, 0 * v, 0 * (v @ v), []
    for _ in range(_STEPS):
        w = multiply(v) - beta * previous
        alpha = w @ v
        w = w - alpha * v
        beta = (w @ w) ** 0.5
        previous, v = v, w / beta
        entries.append((alpha, beta))
    alphas, betas = np.array([list(map(float, pair)) for pair in entries]).T
    return float(scipy.linalg.eigvalsh_tridiagonal(alphas, betas[:-1])[-1])


def _start(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(size, np.float32)


def _ours(precision: Any, loss: Any, params: Any, *args: Any) -> Stages:
    built: list[hvp.Hessian] = []

    def build() -> float:
        built.append(hvp.Hessian(loss, params, *args, precision=precision))
        return float(built[0].value)

    yield "build", build
    (H,) = built
    yield "top ten", lambda: float(hvp.eigsh(H, 10, progress=False).values.max())
    yield "top three", lambda: float(hvp.eigsh(H, 3, progress=False).values.max())
    yield "trace", lambda: float(hvp.trace(H, rtol=0.2, progress=False).value)
    yield "density", lambda: int(hvp.density(H, probes=1, progress=False).products)


def _stock(loss: Any, params: Any, *args: Any) -> Stages:
    flat, unravel = ravel_pytree(params)

    @jax.jit
    def product(flat: jax.Array, args: Any, v: jax.Array) -> jax.Array:
        return jax.jvp(jax.grad(lambda x: loss(unravel(x), *args)), (flat,), (v,))[1]

    v = jax.device_put(_start(flat.size))
    yield "top ten", partial(largest_by_lanczos, partial(product, flat, args), v)


def _pytorch(name: str, *arrays: Any) -> Stages:
    import torch

    from benchmarks.torch_peers import TRANSLATIONS

    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    workload = TRANSLATIONS[name](*arrays).to(device)
    params = list(workload.model.parameters())
    v = torch.from_numpy(_start(sum(x.numel() for x in params))).to(device)

    def solve() -> float:
        slopes = torch.autograd.grad(workload.loss(), params, create_graph=True)
        gradient = torch.cat([x.flatten() for x in slopes])

        def multiply(v: Any) -> Any:
            product = torch.autograd.grad(gradient, params, v, retain_graph=True)
            return torch.cat([x.flatten() for x in product])

        return largest_by_lanczos(multiply, v)

    yield "top ten", solve


def measure(name: str, method: str, tiny: bool) -> Iterator[dict[str, Any]]:
    loss, *arrays = jax.block_until_ready(problem(name, tiny))
    rivals = {"stock": partial(_stock, loss), "pytorch": partial(_pytorch, name)}
    for stage, work in rivals.get(method, partial(_ours, method, loss))(*arrays):
        result, (seconds, compiling) = timed(work)
        yield {"stage": stage, "seconds": seconds, "compiling": compiling, "result": result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["lenet", "vgg", "resnet18", "gpt"])
    parser.add_argument("method", choices=["mixed", "fast", "stock", "pytorch"])
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    for row in measure(options.workload, options.method, options.tiny):
        print(
            json.dumps({"workload": options.workload, "method": options.method} | row), flush=True
        )


if __name__ == "__main__":
    main()
