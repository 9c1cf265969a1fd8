"""`hvp spectrum`: from a problem file to a report. Every cheap check comes before the long work."""

import argparse
import contextlib
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from hvp import Hessian, Operator
from hvp._cli import figure, interrupt, out_folder, problem_file, stages
from hvp._cli.errors import InputError, blaming_input
from hvp._cli.problem_file import ProblemFile
from hvp._cli.report import Report
from hvp._cli.stopwatch import timed
from hvp._cli.sweep import Point
from hvp._cli.table import Table
from hvp._runtime import devices, processes

PLOT, SUMMARY = "spectrum.png", "summary.json"
FILES = (PLOT, SUMMARY, *(f"{stage}.npz" for stage in stages.STAGES))


def run(options: argparse.Namespace, stdout: TextIO) -> bool:
    """Returns whether everything converged."""
    source = ProblemFile.find(options.target)
    _refuse_idle_options(options)
    # Made absolute, because the user's file may change the working directory.
    out, checkpoint = (path and path.absolute() for path in (options.out, options.checkpoint))
    if out:
        out_folder.require_writable(out, "--out", FILES)
    if checkpoint:
        out_folder.require_writable(checkpoint, "--checkpoint")
    table = Table(options.csv.absolute()) if options.csv else None
    with interrupt.exiting_at_once():
        function, points = problem_file.load(source, options)

    def run_at(point: Point) -> bool:
        report, folder = Report(None if options.json else stdout), point.folder(point.swept)
        if point is not points[0]:
            report.say("")
            gc.collect()  # or the last operator's memory might count against this one
        report.arguments(point)
        with interrupt.exiting_at_once():
            operator = _build_operator(source, function, point, options, report)
            saves = checkpoint and checkpoint / point.folder(list(point.texts))
            results = stages.solve(operator, options, saves, report)
        if out:
            _write(out / folder, results, report, title=f"{source} {point}".strip())
            report.say(f"\nwrote the results to {options.out / folder}")
        if table:
            table.add(report.findings())
        if options.json and processes.is_first():
            with contextlib.suppress(BrokenPipeError):
                print(report.to_json(), file=stdout, flush=True)
        return report.converged

    outcomes = []
    for point in points:
        try:
            outcomes.append(run_at(point))
        except InputError as error:
            kept = f"\n  The rows so far are in {table.unfinished}" if table and table.rows else ""
            raise InputError(f"with {point}: {error}{kept}" if point.texts else error) from error
    if table:
        table.finish()
    return all(outcomes)


def _refuse_idle_options(options: argparse.Namespace) -> None:
    if options.checkpoint_every and not options.checkpoint:
        raise InputError("--checkpoint-every needs --checkpoint DIR")
    if "density" in (options.stages or ()) and not options.out:
        raise InputError("the stage density needs --out DIR, for its plot and its file")
    if options.top and options.stages and "top" not in options.stages:
        raise InputError("--top needs top among the --stages")


def _build_operator(
    source: ProblemFile,
    function: Callable[..., object],
    point: Point,
    options: argparse.Namespace,
    report: Report,
) -> Operator:
    problem, in_use = problem_file.call(source, function, point, options)
    report.device(devices.describe(in_use))
    if (notice := devices.unused_gpu_notice(in_use)) and processes.is_first():
        print(f"hvp: warning: {notice}", file=sys.stderr)

    given = stages.given(options, "wrt", "precision", "memory_limit")
    if isinstance(problem, Operator):
        if given:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
            raise InputError(
                f"{flags} cannot change the operator that {source} has already built. "
                "Choose these there, or return (loss, params, *args)"
            )
        report.operator(problem, None)
        return problem
    with blaming_input(f"building the Hessian of {source}"):
        operator, duration = timed(lambda: Hessian(*problem, **given))
    report.operator(operator, duration)
    return operator


def _write(out: Path, results: dict[str, Any], report: Report, title: str) -> None:
    if not processes.is_first():
        return
    with out_folder.staging(out, "--out") as stage:
        for name, result in results.items():
            result.save(stage / f"{name}.npz")
        (stage / SUMMARY).write_text(report.to_json() + "\n", encoding="utf-8")
        figure.draw(results, title, stage / PLOT)
