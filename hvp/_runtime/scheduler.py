"""When programs compile, and which of them side by side.

On a GPU, XLA times the choices for each matmul and convolution, and programs that do so together
stall each other. So only one *timed* program compiles at a time, beside any number of untimed ones.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax

from hvp._runtime import notice

_MOST_THREADS = 16


class Compilable(Protocol):
    is_timed: bool

    def lower(self, *arguments: Any) -> jax.stages.Lowered: ...


class Job(NamedTuple):
    program: Compilable
    arguments: Sequence[Any]  # An array may be given by its type.


def compile_ahead(
    jobs: Sequence[Job],
    later: Sequence[Job] = (),
    on_a_gpu: bool = False,
    unhurried: Callable[[], Sequence[Job]] = list,
    unawaited: Sequence[Job] = (),
) -> None:
    """Compile side by side for calls that are to come. `later` may still be going on at the end.

    The `unhurried` ones are untimed. They are traced while the others compile, and only their own
    calls wait for them. So it is for the `unawaited` ones, but those start first.
    """
    beside, in_turn = (ThreadPoolExecutor(n, "hvp compiling") for n in (_MOST_THREADS, 1))

    def started(job: Job) -> futures.Future[object]:
        # Lowering stays in the caller's thread, which has the caller's JAX settings.
        lowered = job.program.lower(*job.arguments)
        take_turn(job.program)
        return (in_turn if on_a_gpu and job.program.is_timed else beside).submit(lowered.compile)

    with notice.compiling():
        try:
            for job in unawaited:
                started(job)
            running = list(map(started, (*later, *jobs)))
            for job in unhurried():
                started(job)
        finally:
            beside.shutdown(wait=False)
            in_turn.shutdown(wait=False)
        if later and not any(job.program.is_timed for job in jobs):
            in_background(functools.partial(futures.wait, running[: len(later)]))
            running = running[len(later) :]
        for compiling in running:
            compiling.result()


def take_turn(program: Compilable) -> None:
    """Wait until this program may compile and run."""
    if program.is_timed:
        wait()


class _Background(threading.Thread):
    latest: "_Background | None" = None

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(name="hvp compiling")
        self._work: Callable[[], object] | None = work

    def run(self) -> None:
        work, self._work = self._work, None  # which may hold an operator
        # Whoever needs the program compiles it again, and meets the error then.
        with contextlib.suppress(Exception), notice.wanted(False):
            assert work is not None
            work()


def in_background(work: Callable[[], object]) -> None:
    """The work may compile timed programs. Meanwhile, only untimed ones compile and run."""
    wait()
    thread = _Background(work)
    thread.start()
    _Background.latest = thread


def wait() -> None:
    """Wait for the background, whose search for kernels also takes scratch memory."""
    thread = _Background.latest
    if thread and thread.is_alive() and not isinstance(threading.current_thread(), _Background):
        with notice.compiling():
            thread.join()
