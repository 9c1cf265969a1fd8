"""Measures the published figures, stores them, and writes the manual's tables and the chart."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import figures, parts, publish, runner


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="such as headline or products/vgg (default: all)")
    add("--list", action="store_true", help="name the items of these parts, and stop")
    add("--tiny", action="store_true", help="shrink the models, to try it out on a CPU")
    add("--jobs", type=int, default=1, metavar="N", help="how many `products` compile side by side")
    add("--commit", help="the commit to record (default: git's)")
    add("--data", type=Path, metavar="FILE", help="store here, and only print the tables")
    add("--merge", type=Path, metavar="FILE", help="measure nothing, and take this file's figures")
    add("--tables", action="store_true", help="measure nothing, and write the tables and chart")
    return parser


def _commit() -> str:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(figures.ROOT), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()

    try:
        changes = git("status", "--porcelain", "--", "hvp", "models", "benchmarks/*.py")
        return git("rev-parse", "--short=7", "HEAD") + "-dirty" * bool(changes)
    except (OSError, subprocess.CalledProcessError):
        raise ValueError("git cannot tell the commit here, so give it with --commit.") from None


def _check(options: argparse.Namespace) -> None:
    if options.jobs < 1:
        raise ValueError(f"--jobs must be at least 1, but is {options.jobs}.")
    if (options.merge or options.tables) and (options.parts or options.tiny):
        raise ValueError("--merge and --tables measure nothing, so leave out the parts and --tiny.")
    if options.tiny and options.data and options.data.resolve() == figures.PUBLISHED.resolve():
        raise ValueError("Tiny figures are not published, so give --data another file.")
    if options.merge and not options.merge.is_file():
        raise ValueError(f"There is no file {options.merge} to merge.")
    if options.merge and any(x.get("tiny") for x in figures.read(options.merge)):
        raise ValueError(f"{options.merge} has figures from --tiny, which are not merged.")


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    measures = not (options.list or options.merge or options.tables)
    try:
        _check(options)
        items = parts.select(options.parts)
        commit = options.commit or (_commit() if measures and not options.tiny else "unknown")
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print(*(item.name for item in items), sep="\n")
        return 0

    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        data = options.data or (Path(scratch, "tiny.jsonl") if options.tiny else figures.PUBLISHED)
        if measures:
            failures = runner.measure(items, data, commit, options.jobs, options.tiny)
        for older in figures.merge(data, options.merge) if options.merge else ():
            print(f"Kept a newer {older['quantity']} of {older['item']}.", file=sys.stderr)
        if data.resolve() == figures.PUBLISHED.resolve():
            publish.write(figures.read(data))
        else:
            print(publish.as_text(figures.read(data)))
    for failure in failures:
        print(failure, file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
