"""The cost of measuring the sharpness while a PyTorch module trains, in seconds and in steps.

    python -m benchmarks.sharpness gpt2 mixed   # or fast, pytorch

"pytorch" is Lanczos on PyTorch's double backward, from the last eigenvector and to the tracker's
residual. It does not search for an eigenvalue that has overtaken the last one.
"""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.linalg
import torch

import hvp
from benchmarks.whole_jobs import DEVICE, double_backward, finished, parser_with, problem_of

TOL = 1e-3

Measure = Callable[[], tuple[float, int]]
"""Gives the sharpness, and the products that it took."""


def _by_lanczos(loss: Callable[..., Any], model: Any, *args: Any) -> Measure:
    start = torch.randn(sum(x.numel() for x in model.parameters()), device=DEVICE)

    def measure() -> tuple[float, int]:
        multiply, basis = double_backward(loss, model, *args), [start / start.square().sum().sqrt()]
        alphas, betas = [], list[float]()
        while True:
            w = multiply(basis[-1])
            alphas.append(float((w * basis[-1]).sum()))
            for q in reversed(basis):
                w -= (w * q).sum() * q
            values, vectors = scipy.linalg.eigh_tridiagonal(np.array(alphas), np.array(betas))
            betas.append(float(w.square().sum().sqrt()))
            if not betas[-1] * abs(vectors[-1, -1]) > TOL * abs(values[-1]):
                start.copy_(sum(float(y) * q for y, q in zip(vectors[:, -1], basis, strict=True)))
                return float(values[-1]), len(basis)
            basis.append(w / betas[-1])

    return measure


def _by_tracker(options: Any, loss: Callable[..., Any], model: Any, *args: Any) -> Measure:
    tracker = hvp.SharpnessTracker(
        loss, model, tol=TOL, precision=options.method, verify_every=options.verify_every
    )

    def measure() -> tuple[float, int]:
        found = tracker.measure(*args)
        return float(found.values[0]), int(found.products)

    return measure


def _rows(options: Any) -> Iterator[dict[str, Any]]:
    loss, model, *args = problem = problem_of(options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    measure = (
        _by_lanczos(*problem) if options.method == "pytorch" else _by_tracker(options, *problem)
    )
    for number in range(options.measurements):
        times = [finished(time.perf_counter())]
        for _ in range(options.every):
            loss(model, *args).backward()
            optimizer.step()
            finished(optimizer.zero_grad())
            times.append(time.perf_counter())
        sharpness, products = measure()
        seconds, step = time.perf_counter() - times[-1], float(np.median(np.diff(times)))
        found = {"sharpness": sharpness, "products": products}
        yield {"measurement": number, "seconds": seconds, "steps": seconds / step} | found


def main(arguments: list[str] | None = None) -> None:
    parser = parser_with(__doc__)
    for name, default in (("--measurements", 5), ("--every", 10), ("--verify-every", 1)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args(arguments)
    for row in _rows(options):
        print(json.dumps({"model": options.model, "method": options.method} | row), flush=True)


if __name__ == "__main__":
    torch.set_float32_matmul_precision("high")
    main()
