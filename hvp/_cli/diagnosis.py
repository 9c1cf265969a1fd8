"""`hvp check`: the report of `check` on a problem file."""

import argparse
import contextlib
import dataclasses
import json
from typing import TextIO

from hvp import Operator, check
from hvp._cli import interrupt, problem_file
from hvp._cli.errors import InputError, blaming_input
from hvp._cli.problem_file import ProblemFile
from hvp._runtime import processes


def run(options: argparse.Namespace, stdout: TextIO) -> bool:
    """Returns whether no fault was found."""
    source = ProblemFile.find(options.target)
    with interrupt.exiting_at_once():
        function, points = problem_file.load(source, options)
        if len(points) > 1:
            raise InputError("check takes one value for each --arg")
        problem, _ = problem_file.call(source, function, points[0], options)
        if isinstance(problem, Operator):
            raise InputError(
                f"{source} returned an Operator, but check needs the loss itself. Name a function "
                "that returns (loss, params, *args), for one batch"
            )
        with blaming_input(f"checking {source}"):
            report = check(*problem, wrt=options.wrt)
    text = json.dumps({"ok": report.ok} | dataclasses.asdict(report)) if options.json else report
    if processes.is_first():
        with contextlib.suppress(BrokenPipeError):
            print(text, file=stdout, flush=True)
    return report.ok
