"""The solves of one run of `hvp spectrum`, on the whole operator and then on each layer."""

import argparse
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from hvp import Operator, density, eigsh, trace
from hvp._cli.errors import InputError, blaming_input
from hvp._cli.report import Report
from hvp._cli.stopwatch import Duration, timed
from hvp._compiler.plan.report import Plan
from hvp._operators import interface
from hvp._operators.interface import space_of
from hvp._operators.structured import OneOfSeveral
from hvp._params.selection import ExactPath
from hvp._params.space import zero_vector
from hvp._runtime import processes, scheduler

DEFAULT_TOP = 10
STAGES = ("top", "lowest", "trace", "density")
_VECTORS_FOR_ALL_STAGES = 4096


def read_stages(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(STAGES):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(STAGES)}, got {text!r}")
    return names


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The options that the user set. The library has its own defaults for the others."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _is_small(operator: Operator) -> bool:
    """Whether its solvers mostly compile, and can do so side by side with memory to spare."""
    plan, space = getattr(operator, "plan", None), interface.space_of(operator)
    if not isinstance(plan, Plan) or not operator.traceable or space.layout.mesh is not None:
        return False
    has_room = plan.spare_bytes >= _VECTORS_FOR_ALL_STAGES * space.vector_bytes
    return has_room and not (plan.has_long_products or plan.callbacks)


def _compile_products(operator: Operator) -> None:
    """One after another, while the stages compile their own steps."""
    for A in filter(None, (operator, interface.exact(operator))):
        interface.apply(A, zero_vector(interface.space_of(A)))


def solve(
    operator: Operator, options: argparse.Namespace, checkpoint: Path | None, report: Report
) -> dict[str, Any]:
    """Returns the results of the whole operator, if they are to be written."""
    size = operator.shape[0]
    if (options.top or 0) > size:
        raise InputError(f"--top {options.top} is more than the {size} eigenvalues that there are")
    wanted = options.stages or STAGES[: 4 if options.out else 3]
    groups = layers_of(operator, options.by) if options.by else {}
    accuracy = given(options, "tol", "max_products")
    solvers: dict[str, Callable[..., Any]] = {
        "top": lambda A, **more: eigsh(
            A, min(options.top or DEFAULT_TOP, A.shape[0]), **accuracy, **more
        ),
        "lowest": partial(eigsh, k=1, which="smallest", **accuracy),
        "trace": partial(trace, by=groups or None, **given(options, "max_products")),
        "density": density,
    }

    def run(name: str, A: Operator, folder: str) -> tuple[Any, Duration]:
        watching: dict[str, Any] = {} if processes.is_first() else {"progress": False}
        if checkpoint:
            watching |= {"checkpoint": checkpoint / folder, **given(options, "checkpoint_every")}
            if any((checkpoint / folder).glob("*[0-9]")):
                report.say(f"\nresuming from {checkpoint / folder}")
        with blaming_input("computing the spectrum"):
            return timed(lambda: solvers[name](A, **watching))

    results, names = {}, [name for name in STAGES if name in wanted]
    is_side_by_side = len(names) > 1 and _is_small(operator) and not checkpoint
    started: dict[str, Future[Any]] = {}

    def wait_for(name: str) -> Any:
        if not started:
            scheduler.in_background(partial(_compile_products, operator))
            for stage in names:
                bar = {} if stage == name and processes.is_first() else {"progress": False}
                started[stage] = pool.submit(solvers[stage], OneOfSeveral(operator), **bar)
        return started[name].result()

    with ThreadPoolExecutor(len(STAGES), "hvp") as pool:
        for name in names:
            if is_side_by_side:
                with blaming_input("computing the spectrum"):
                    result, duration = timed(partial(wait_for, name))
            else:
                result, duration = run(name, operator, name)
            getattr(report, name)(result, duration)
            if options.out:
                # On the host, the eigenvectors leave the device's memory to the next stage.
                results[name] = processes.to_host(result)
            del result
    for number, (layer, paths) in enumerate(groups.items()):
        block = operator.block(paths)
        part = report.layer(layer, block)
        for name in (name for name in ("top", "lowest") if name in wanted):
            getattr(part, name)(*run(name, block, f"layers/{number}/{name}"))
        report.finish_layer(layer)
    return results


def read_grouping(text: str) -> str | int:
    if text in ("layer", "leaf"):
        return text
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected layer, leaf or a depth such as 2, got {text!r}")
    return int(text)


def layers_of(operator: Operator, by: str | int) -> dict[str, list[ExactPath]]:
    """Each is named by the start that its paths share."""
    segments = [segment for segment in space_of(operator).segments if segment.size]
    # The names of a PyTorch module's parameters have dots between their segments.
    separator = "/" if any("/" in segment.path for segment in segments) else "."
    depth = by if isinstance(by, int) else -1 if by == "layer" else None
    found: dict[str, list[ExactPath]] = {}
    for segment in segments:
        path = segment.unboxed_path or segment.path
        name = separator.join(path.split(separator)[:depth]) or path or "params"
        found.setdefault(name, []).append(ExactPath(segment.path))
    return found
