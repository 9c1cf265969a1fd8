"""`hvp spectrum`: from a problem to a report. Every cheap check comes before the long work."""

import argparse
import contextlib
import gc
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from hvp import Hessian, Operator
from hvp._cli import figure, interrupt, out_folder, problem_file, stages, sweep_figure
from hvp._cli.errors import InputError, blaming_input
from hvp._cli.language_model import ModelOnText
from hvp._cli.problem_file import ProblemFile
from hvp._cli.report import Report
from hvp._cli.stopwatch import timed
from hvp._cli.sweep import Point
from hvp._cli.table import Table
from hvp._runtime import devices, processes
from hvp._runtime.tensors import share_the_gpu

PLOT, SUMMARY, SWEEP_PLOT = "spectrum.png", "summary.json", "sweep.png"
FILES = (PLOT, SUMMARY, *(f"{stage}.npz" for stage in stages.STAGES))
_BUILDING_OPTIONS = ("wrt", "precision", "memory_limit")
_MODEL_OPTIONS = ("data", "length", "tokens", "batch_size", "tokenizer")
Build = Callable[[Point, Report], Operator]


def run(options: argparse.Namespace, stdout: TextIO) -> bool:
    """Returns whether everything converged."""
    _refuse_idle_options(options)
    # Made absolute, because the user's file may change the working directory.
    out, checkpoint = (path and path.absolute() for path in (options.out, options.checkpoint))
    if out:
        out_folder.require_writable(out, "--out", (*FILES, SWEEP_PLOT))
    if checkpoint:
        out_folder.require_writable(checkpoint, "--checkpoint")
    table = Table(options.csv.absolute()) if options.csv else None
    with interrupt.exiting_at_once():
        source, points, build = (_from_model if options.model else _from_file)(options)
    runs: list[sweep_figure.Run] = []

    def run_at(point: Point) -> bool:
        report, folder = Report(None if options.json else stdout), point.folder(point.swept)
        if point is not points[0]:
            report.say("")
            gc.collect()  # or the last operator's memory might count against this one
        report.arguments(point)
        with interrupt.exiting_at_once():
            operator = build(point, report)
            saves = checkpoint and checkpoint / point.folder(list(point.texts))
            results = stages.solve(operator, options, saves, report)
        if out:
            _write(out / folder, results, report, title=f"{source} {point}".strip())
            report.say(f"\nwrote the results to {options.out / folder}")
            runs.append(sweep_figure.Run(point, report.findings(), results.get("density")))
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
    if out and points[0].swept and processes.is_first():
        with out_folder.staging(out, "--out") as stage:
            sweep_figure.draw(runs, source, stage / SWEEP_PLOT)
        Report(None if options.json else stdout).say(
            f"plotted the sweep in {options.out / SWEEP_PLOT}"
        )
    return all(outcomes)


def _refuse_idle_options(options: argparse.Namespace) -> None:
    if bool(options.target) == bool(options.model):
        raise InputError("expected either FILE.py, or --model ID_OR_FOLDER with --data FILE")
    if options.model and not options.data:
        raise InputError("--model needs --data FILE, with the text to measure its loss on")
    if not options.model and (idle := stages.given(options, *_MODEL_OPTIONS)):
        raise InputError(f"{_flags(idle)} can only be used with --model")
    if options.checkpoint_every and not options.checkpoint:
        raise InputError("--checkpoint-every needs --checkpoint DIR")
    if "density" in (options.stages or ()) and not options.out:
        raise InputError("the stage density needs --out DIR, for its plot and its file")
    if options.top and options.stages and "top" not in options.stages:
        raise InputError("--top needs top among the --stages")


def _from_file(options: argparse.Namespace) -> tuple[str, list[Point], Build]:
    source = ProblemFile.find(options.target)
    function, points = problem_file.load(source, options)

    def build(point: Point, report: Report) -> Operator:
        problem, in_use = problem_file.call(source, function, point, options)
        _report_device(in_use, report)
        if not isinstance(problem, Operator):
            return _linearize(partial(Hessian, *problem), str(source), options, report)
        if given := stages.given(options, *_BUILDING_OPTIONS):
            raise InputError(
                f"{_flags(given)} cannot change the operator that {source} has already built. "
                "Choose these there, or return (loss, params, *args)"
            )
        report.operator(problem, None)
        return problem

    return str(source), points, build


def _from_model(options: argparse.Namespace) -> tuple[str, list[Point], Build]:
    share_the_gpu()
    in_use = problem_file.find_devices((), options.require_gpu)
    source = ModelOnText(options)

    def build(point: Point, report: Report) -> Operator:
        problem = source.problem(point, in_use[0])
        _report_device(in_use, report)
        report.data(source.data)
        hessian = _linearize(
            partial(Hessian.from_batches, *problem), options.model, options, report
        )
        report.loss(float(hessian.value))
        return hessian

    return f"{options.model} on {options.data}", source.points, build


def _report_device(in_use: list[devices.Device], report: Report) -> None:
    report.device(devices.describe(in_use))
    if (notice := devices.unused_gpu_notice(in_use)) and processes.is_first():
        print(f"hvp: warning: {notice}", file=sys.stderr)


def _linearize(
    build: Callable[..., Hessian], name: str, options: argparse.Namespace, report: Report
) -> Hessian:
    with blaming_input(f"building the Hessian of {name}"):
        hessian, duration = timed(partial(build, **stages.given(options, *_BUILDING_OPTIONS)))
    report.operator(hessian, duration)
    return hessian


def _flags(names: Iterable[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def _write(out: Path, results: dict[str, Any], report: Report, title: str) -> None:
    if not processes.is_first():
        return
    with out_folder.staging(out, "--out") as stage:
        for name, result in results.items():
            result.save(stage / f"{name}.npz")
        (stage / SUMMARY).write_text(report.to_json() + "\n", encoding="utf-8")
        figure.draw(results, title, stage / PLOT)
