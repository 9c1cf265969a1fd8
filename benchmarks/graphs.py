"""Record the graphs that a GPU would run, and compare two records. It needs no GPU.

    python -m benchmarks.graphs record out/before
    python -m benchmarks.graphs record out/after
    python -m benchmarks.graphs compare out/before out/after

Equal graphs take equal time, so a change that leaves them equal needs no new measurement.
"""

import argparse
import functools
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

import hvp
from benchmarks import workloads
from hvp._compiler.config import configured
from hvp._compiler.ir.calls import inline_calls, is_plain_call
from hvp._compiler.ir.graph import from_jaxpr
from hvp._compiler.ir.inspection import lines_of
from hvp._operators import interface
from models import gru

_AN_H100: dict[str, Any] = {"platform": "gpu", "capability": (9, 0), "checks_kernels": False}
_MEMORY = "56GiB"
_PRECISIONS = ("highest", "mixed", "fast", None)
_PLANS: dict[str, dict[str, Any]] = {
    "keep": {"memory": "keep"},
    "lean": {"memory": "lean"},
    "recompute": {"memory": "recompute"},
    "blocks": {"memory": "recompute", "saves_memory": True},
}

Build = Callable[..., Any]
"""From a loss and its arrays to an operator, or to a product."""


def _channels_first() -> tuple[Any, ...]:
    """A network as PyTorch's translation spells it, with BatchNorm's stored statistics."""

    def loss(params: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
        for layer in params:
            x = jax.lax.conv(x, layer["kernel"], (1, 1), "SAME") * layer["scale"] + layer["bias"]
            window = (1, 1, 2, 2)
            x = jax.lax.reduce_window(jax.nn.gelu(x), -np.inf, jax.lax.max, window, window, "VALID")
        return jax.nn.logsumexp(x.mean((2, 3)), 1).mean()

    shapes = ({"kernel": (64, n, 3, 3), "scale": (1, 64, 1, 1)} for n in (3, 64))
    params = [{k: jnp.ones(x) for k, x in (s | {"bias": s["scale"]}).items()} for s in shapes]
    return loss, params, jnp.ones((64, 3, 64, 64))


# Equal layers give equal graphs, so two of them show all there is.
_SHORTENED: dict[str, dict[str, Any]] = {
    "gpt": {"layers": 2},
    "vit": {"layers": 2},
    "resnet18": {"blocks": (1, 1, 1, 1)},
}
_MODELS: dict[str, Callable[[], tuple[Any, ...]]] = {
    name: functools.partial(workloads.problem, name, **_SHORTENED.get(name, {}))
    for name in (*workloads.NAMES, *workloads.ARCHITECTURES)
} | {
    "gpt-remat": functools.partial(workloads.problem, "gpt", layers=1, remat=True),
    "llama-deep": functools.partial(workloads.problem, "llama", layers=12, width=256, hidden=512),
    "llama-queued": functools.partial(workloads.problem, "llama", layers=4),
    "gru": gru.problem,
    "channels-first": _channels_first,
}


def _product(loss: Callable[..., Any], params: Any, *args: Any, **options: Any) -> Any:
    return hvp.hvp(loss, params, params, *args, **options)


def _over_batches(loss: Callable[..., Any], params: Any, *args: Any, **options: Any) -> Any:
    return hvp.Hessian.from_batches(lambda p, x: loss(p, *x), params, [args] * 2, **options)


def _gauss_newton(loss: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    parts = workloads.classifier("resnet18", **_SHORTENED["resnet18"])
    return hvp.GaussNewton(*parts, *arrays, **options)


def _cases(model: str) -> Iterator[tuple[str, dict[str, Any], Build]]:
    """A name, the compiler's settings, and what to build."""
    for precision in _PRECISIONS:
        options: dict[str, Any] = {"precision": precision, "memory_limit": _MEMORY}
        for plan, settings in _PLANS.items():
            if plan != "blocks" or model.startswith(("gpt", "llama", "vit")):
                yield f"{precision}-{plan}", settings, functools.partial(hvp.Hessian, **options)
        if precision != "fast":
            yield f"{precision}-single", {}, functools.partial(_product, precision=precision)
        if model == "lenet":
            yield f"{precision}-batches", {}, functools.partial(_over_batches, **options)
        if model == "resnet18":
            yield f"{precision}-ggn", {}, functools.partial(_gauss_newton, **options)


def describe(build: Build, loss: Callable[..., Any], *arrays: Any) -> str:
    """The plan, and each program of a build and its products. They are traced and never run."""
    plans = []

    def run(*given: Any) -> Any:
        if not isinstance(built := build(loss, *given), hvp.Operator):
            return built
        plans.append("\n".join(sorted(repr(built.plan).splitlines())))  # type: ignore[attr-defined]
        both = filter(None, (built, interface.exact(built)))
        return [A @ jnp.zeros(built.shape[0]) for A in both]

    with configured(queues_when_traced=True):
        programs = dict.fromkeys(_programs(jax.make_jaxpr(run)(*arrays).jaxpr))
    flat = (inline_calls(from_jaxpr(x), is_plain_call) for x in programs)  # as XLA has them
    return "\n\n".join([*plans, *("\n".join(lines_of(x)) for x in flat)]) + "\n"


def _programs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    for equation in jaxpr.eqns:
        for body in jaxprs_in_params(equation.params):
            yield from [body] if equation.params.get("name") == "program" else _programs(body)


def record(folder: Path, pattern: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for model, make in _MODELS.items():
        problem = None
        for case, settings, build in _cases(model):
            if re.search(pattern, name := f"{model}-{case}"):
                problem = problem or make()
                began = time.process_time()
                with configured(**_AN_H100, **settings):
                    text = describe(build, *problem)
                (folder / f"{name}.txt").write_text(text, encoding="utf-8")
                print(f"{name}: {time.process_time() - began:.1f} s", flush=True)
        hvp.clear_caches()
        jax.clear_caches()


def compare(before: Path, after: Path) -> bool:
    """Whether they hold the same graphs. `diff` shows how two files differ."""
    old, new = ({x.name: x.read_bytes() for x in y.glob("*.txt")} for y in (before, after))
    changed = sorted(name for name in old | new if old.get(name) != new.get(name))
    for name in changed:
        print(f"{name} {'differs' if name in old and name in new else 'is in only one record'}")
    print(f"{len(old | new) - len(changed)} of {len(old | new)} cases are equal")
    return bool(old) and not changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    recording, comparing = map(commands.add_parser, ("record", "compare"))
    recording.add_argument("folder", type=Path)
    recording.add_argument("--only", default="", help="a regular expression for the cases' names")
    comparing.add_argument("folders", type=Path, nargs=2)
    options = parser.parse_args()
    if options.command == "record":
        record(options.folder, options.only)
    elif not compare(*options.folders):
        sys.exit(1)


if __name__ == "__main__":
    main()
