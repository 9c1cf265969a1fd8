"""The command's arguments, streams and exit status."""

import argparse
import functools
import math
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from hvp import ConvergenceWarning
from hvp._cli import (
    compilation_cache,
    diagnosis,
    interrupt,
    language_model,
    spectrum,
    stages,
    sweep,
)
from hvp._cli.errors import InputError
from hvp._runtime import processes

DONE, NOT_OK, BAD_INPUT, INTERNAL_ERROR = range(4)


def main() -> NoReturn:
    """Runs the command, and takes over the process for it."""
    options = parse(sys.argv[1:])
    if options.no_cache:
        compilation_cache.disable()
    else:
        compilation_cache.enable()
    sys.exit(run(options, _reserve_stdout()))


def run(options: argparse.Namespace, stdout: TextIO) -> int:
    """Returns the exit status. The report goes to `stdout`, and all else to standard error."""
    try:
        with warnings.catch_warnings():
            _shorten_convergence_warnings()
            return DONE if options.run(options, stdout) else NOT_OK
    except InputError as error:
        print(f"hvp: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print(f"\n{interrupt.MESSAGE}", file=sys.stderr)
        return interrupt.STATUS
    except Exception:  # noqa: BLE001 (Python's own status of 1 would read as "not converged")
        traceback.print_exc()
        return INTERNAL_ERROR


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="hvp", description="Hessian spectra of JAX and PyTorch models.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _add_spectrum(commands)
    _add_check(commands)
    return parser.parse_args(argv)


def _add_spectrum(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "spectrum",
        help="eigenvalues, trace and spectral density of a Hessian",
        description="Prints the top and lowest eigenvalues and the trace of a Hessian.",
        epilog="Exit status: 0 done, 1 not converged, 2 bad input, 3 a fault in hvp, 130 Ctrl-C.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=spectrum.run)
    _add_common(parser, "(loss, params, *args) or an hvp.Operator", nargs="?")
    _add_language_model(parser)
    add = parser.add_argument
    add(
        "--top",
        type=_count,
        metavar="K",
        help=f"how many of the largest eigenvalues to find (default: {stages.DEFAULT_TOP})",
    )
    add(
        "--out",
        type=_local_folder,
        metavar="DIR",
        help="also estimate the spectral density, and write the results and a plot here",
    )
    add(
        "--stages",
        type=stages.read_stages,
        action="extend",
        metavar="LIST",
        help=f"what to compute, of {','.join(stages.STAGES)} (default: all, density with --out)",
    )
    add(
        "--by",
        type=stages.read_grouping,
        metavar="layer|leaf|DEPTH",
        help="also give results for each layer, each leaf, or each start of a path of that depth",
    )
    add("--csv", type=_local_file, metavar="FILE", help="write a row for each run and layer")
    add("--precision", choices=["auto", "highest", "mixed", "fast"], help="default: auto")
    add("--memory-limit", metavar="SIZE", help="device memory to stay within, as in 6GiB")
    add("--tol", type=_fraction, help="the residual to reach, relative to each eigenvalue")
    add(
        "--max-products", type=_count, metavar="N", help="a limit for each eigensolve and the trace"
    )
    add(
        "--checkpoint",
        type=_local_folder,
        metavar="DIR",
        help="save progress here, and resume from it when the same command is run again",
    )
    add(
        "--checkpoint-every",
        type=_count,
        metavar="N",
        help="the products between two saves (default: one every five minutes)",
    )


def _add_language_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "a causal language model on text, in place of FILE.py"
    ).add_argument
    add(
        "--model",
        type=_place,
        metavar="ID_OR_FOLDER",
        help="a hub id, a saved model, a PEFT adapter, or a run's folder of checkpoint-N folders",
    )
    add(
        "--data",
        type=_local_file,
        metavar="FILE",
        help='a text file, or JSON Lines with a field "text"',
    )
    add(
        "--length",
        type=_tokens,
        metavar="L",
        help=f"the most tokens in a sequence (default: {language_model.DEFAULT_LENGTH})",
    )
    add(
        "--tokens",
        type=_tokens,
        metavar="N",
        help=f"the most tokens to use in all (default: {language_model.DEFAULT_TOKENS})",
    )
    add(
        "--batch-size",
        type=_count,
        metavar="B",
        help="the most sequences in a batch "
        f"(default: as many as hold {language_model.DEFAULT_BATCH_TOKENS} tokens)",
    )
    add("--tokenizer", type=_place, metavar="ID_OR_FOLDER", help="if the model came without one")


def _add_check(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "check",
        help="reasons why a Hessian might be wrong or slow",
        description="Examines a loss, and says for each finding what is wrong, where, and the fix.",
        epilog="Exit status: 0 ok, 1 a fault found, 2 bad input, 3 a fault in hvp, 130 Ctrl-C.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=diagnosis.run)
    _add_common(parser, "(loss, params, *args)")


def _add_common(parser: argparse.ArgumentParser, returned: str, **target: Any) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="FILE.py[:FUNCTION]",
        help=f"a function, problem by default, that returns {returned}",
        **target,
    )
    add(
        "--arg",
        type=sweep.read_argument,
        action="append",
        metavar="NAME=VALUE",
        help="an argument of the function; with several, as in step=0,100, spectrum runs for each",
    )
    add("--json", action="store_true", help="print each report as a JSON object on one line")
    add(
        "--wrt",
        action="append",
        metavar="GLOB",
        help="count only the parameters whose path matches, as in 'Dense_0/*'; may be repeated",
    )
    add("--require-gpu", action="store_true", help="stop if the work would not run on a GPU")
    add("--no-cache", action="store_true", help="do not use JAX's persistent compilation cache")


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(
            f"expected a whole number of at least {least}, got {text!r}"
        )
    return int(text)


_tokens = functools.partial(_count, least=2)  # The first token of a sequence is not predicted.


def _place(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected a folder or an id on the hub, got ''")
    return os.path.expanduser(text)  # noqa: PTH111 (a Path would drop the ./ that marks a folder)


def _local_path(kind: str, text: str) -> Path:
    # As a Path, gs://bucket would quietly become the local folder gs:/bucket.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text):
        raise argparse.ArgumentTypeError(
            f"expected a local {kind}, got the URL {text!r}. Mount the bucket, or use a local "
            f"{kind} and copy it"
        )
    if not text or (kind == "file" and Path(text).name in ("", "..", "-")):
        raise argparse.ArgumentTypeError(f"expected the name of a {kind}, got {text!r}")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (a shell leaves the ~ of --out=~/x alone)


_local_folder, _local_file = (functools.partial(_local_path, kind) for kind in ("folder", "file"))


def _fraction(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, got {text!r}")
    return value


def _reserve_stdout() -> TextIO:
    """Keeps standard output for the report, by pointing everyone else's at standard error.

    It is done to the file descriptor and never undone, to catch C code, child processes and
    exit handlers too.
    """
    encoding = sys.stdout.encoding
    reserved = os.fdopen(os.dup(1), "w", buffering=1, encoding=encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reserved


def _shorten_convergence_warnings() -> None:
    """Leaves out their file and line, which are this command's and of no use to its user."""
    show_as_usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if not issubclass(category, ConvergenceWarning):
            show_as_usual(message, category, *rest, **named)
        elif processes.is_first():
            print(f"hvp: warning: {message}", file=sys.stderr)

    warnings.simplefilter("always", ConvergenceWarning)
    warnings.showwarning = show
