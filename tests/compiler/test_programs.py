"""Which programs are compiled, and with which of XLA's options."""

import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

import hvp
from hvp._compiler.backend import Program
from hvp._compiler.plan import planner
from hvp._compiler.plan.linearization import Linearization
from hvp._runtime import scheduler, xla
from tests.oracles import dense_hessian, error, normal, small_network, squared_loss


def test_an_option_that_xla_has_dropped_costs_only_itself(monkeypatch):
    given, jit = [], jax.jit

    def recording(function, compiler_options=None, **options):
        given.append(compiler_options)
        return jit(function, compiler_options=compiler_options, **options)

    known = {"xla_backend_optimization_level": 0}
    monkeypatch.setattr(xla, "OPTIONS", {"xla_gone_since": True, **known})
    monkeypatch.setattr(jax, "jit", recording)
    assert xla.Jitted(lambda x: 2 * x)(np.float32(2)) == 4
    assert given[-1] == known


def test_another_memory_limit_with_the_same_plan_compiles_nothing(compilations):
    problem, v = (squared_loss, *small_network()), normal(0, 24)
    hvp.eigsh(first := hvp.Hessian(*problem, memory_limit="1GiB"), 2)
    first @ v
    compilations.clear()
    hvp.eigsh(second := hvp.Hessian(*problem, memory_limit="2GiB"), 2)
    second @ v
    assert not compilations
    assert second.plan.memory_limit == 2**31


def test_only_timed_programs_wait_for_the_background_and_its_error_is_not_theirs():
    release, order = threading.Event(), []

    def work():
        order.append(release.wait(60) and "background")
        raise RuntimeError("to be met again by whoever needs the program")

    scheduler.in_background(work)
    xla.Jitted(lambda: order.append("untimed"), more_options=xla.UNTIMED)()
    threading.Timer(0.2, release.set).start()
    xla.Jitted(lambda: order.append("timed"))()
    assert order == ["untimed", "background", "timed"]


class Compiling:
    """A program whose compilation is a given function."""

    def __init__(self, work, is_timed=True):
        self.compile, self.is_timed = work, is_timed

    def lower(self):
        return self


@pytest.mark.parametrize(
    ("is_timed", "on_a_gpu", "threads"), [(True, False, 2), (False, True, 2), (True, True, 1)]
)
def test_a_gpu_times_only_one_program_at_a_time(is_timed, on_a_gpu, threads):
    together, seen = threading.Barrier(threads, timeout=60), []

    def work():
        seen.append(threading.get_ident())
        together.wait()

    first, later = (scheduler.Job(Compiling(work, x), ()) for x in (is_timed, True))
    scheduler.compile_ahead([first], [later], on_a_gpu)
    scheduler.wait()
    assert (len(seen), len(set(seen))) == (2, threads)


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_solver_compiles_its_steps_while_the_product_compiles(
    is_committed, monkeypatch, compilations
):
    choose, jobs, release = planner._Planner.choose, Linearization.jobs, threading.Event()

    def as_on_a_gpu(self):
        linearization, data = choose(self)
        once = Program(linearization.once.graph, is_timed=False)
        plan = replace(linearization.plan, has_long_products=True)
        return replace(linearization, once=once, plan=plan), data

    def once_the_review_is_compiled(self, inputs):
        once, ((program, arguments),) = jobs(self, inputs)
        lowered = program.lower(*arguments)

        def work():
            for _ in range(1200):
                if "jit(_reviewed)" in compilations or release.wait(0.05):
                    break
            lowered.compile()

        return once, [scheduler.Job(Compiling(work), ())]

    hvp.clear_caches()
    monkeypatch.setattr(planner._Planner, "choose", as_on_a_gpu)
    monkeypatch.setattr(Linearization, "jobs", once_the_review_is_compiled)
    monkeypatch.setitem(xla.UNTIMED_ON_A_GPU, "xla_disable_hlo_passes", "triton-softmax-rewriter")
    given = small_network(13 + is_committed)
    given = jax.device_put(given, jax.devices()[0] if is_committed else None)
    try:
        found = hvp.eigsh(hvp.Hessian(squared_loss, *given, precision="highest"), 2)
    finally:
        release.set()
        hvp.clear_caches()
    names = ("jit(program)", "jit(_reviewed)", "jit(_stepped)")
    assert [name for name in compilations if name in names] == [*names[:2], *names[::2]]
    expected = np.linalg.eigvalsh(dense_hessian(squared_loss, *given))[:-3:-1]
    assert error(found.values, expected) < 1e-4
