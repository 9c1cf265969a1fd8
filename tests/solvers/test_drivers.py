"""What holds for every solver: where it runs, what it compiles, and how much it holds."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._operators.traits import Traits
from hvp._solvers.core import packed_loop
from tests.oracles import error
from tests.solvers.planted import N, matrix, on_host, spectrum, vector

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

DENSE = matrix(spectrum(5, 5, 4, rest=(1, 2)))

# For each: a call on an operator and a vector, and the part of its result to compare.
CALLS = {
    "eigsh": (lambda A, b, **options: hvp.eigsh(A, 3, **options), "values"),
    "lanczos": (lambda A, b, **options: hvp.lanczos(A, 30, **options), "alpha"),
    "cg": (hvp.cg, "x"),
    "minres": (hvp.minres, "x"),
    "density": (lambda A, b, **options: hvp.density(A, **options), "nodes"),
    "trace": (lambda A, b, **options: hvp.trace(A, **options), "value"),
    "diagonal": (lambda A, b, **options: hvp.diagonal(A, **options), "value"),
}
each_solver = pytest.mark.parametrize("name", CALLS)


@each_solver
def test_no_implicit_transfer_and_no_second_compilation(name, compilations):
    call, part = CALLS[name]
    keys = jax.random.key(1), jax.random.key(2)
    with jax.transfer_guard("disallow"):
        first = call(DENSE, vector(), key=keys[0])
        compilations.clear()
        options = {"eigsh": {"tol": 1e-3}, "cg": {"damping": 2}, "trace": {"rtol": 0.1}}
        call(2 * DENSE, vector(), key=keys[1], **options.get(name, {}))
        call(DENSE, vector())
        again = call(DENSE, vector(), key=keys[0])
        assert "products=" in repr(again)
    assert not compilations
    np.testing.assert_array_equal(getattr(first, part), getattr(again, part))


@pytest.mark.parametrize("solve", [hvp.cg, hvp.minres])
def test_a_loop_with_packed_scalars_as_on_a_gpu(solve, monkeypatch):
    asked = []
    monkeypatch.setattr(packed_loop, "is_faster", lambda: not asked.append(True))
    hvp.clear_caches()
    try:
        alone = solve(DENSE, vector(), tol=1e-5)
        mapped = jax.vmap(lambda b: solve(DENSE, b, tol=1e-5).x)(vector()[None])
    finally:
        hvp.clear_caches()
    expected = np.linalg.solve(np.asarray(DENSE, np.float64), np.asarray(vector()))
    assert asked
    assert alone.ok
    assert max(error(alone.x, expected), error(mapped[0], expected)) < 1e-4


@each_solver
def test_progress_bar_counts_and_changes_nothing(name, capsys, compilations):
    call, part = CALLS[name]
    quiet = call(DENSE, vector())
    assert capsys.readouterr().err == ""
    compilations.clear()
    with jax.transfer_guard("disallow"):
        shown = call(DENSE, vector(), progress=True)
    assert "jit(_loop)" not in compilations
    output = capsys.readouterr()
    assert (output.out, name in output.err) == ("", True)
    assert f" {shown.products}" in output.err.split("\r")[-1]
    np.testing.assert_array_equal(getattr(shown, part), getattr(quiet, part))


@pytest.mark.system
@pytest.mark.parametrize("name", ["eigsh", "cg", "density"])
def test_host_loop_agrees_and_counts_its_products(name):
    (call, part), calls = CALLS[name], []
    there, here = call(DENSE, vector()), call(on_host(DENSE, calls), vector())
    assert here.products == len(calls)
    ours, theirs = getattr(here, part), getattr(there, part)
    if name == "density":
        ours, theirs = (np.sum(r.weights * r.nodes**3, axis=1) for r in (here, there))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@each_solver
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_have_the_operators_dtype_when_float64_is_on(name, dtype, float64):
    call, part = CALLS[name]
    result = jax.eval_shape(call, DENSE.astype(dtype), vector())
    assert getattr(result, part).dtype == dtype


@pytest.mark.parametrize("name", ["eigsh", "cg", "minres", "trace"])
def test_cheap_products_are_certified_when_float64_is_on(name, float64):
    def solve(dense, b):
        return CALLS[name][0](hvp.Hessian(lambda w: w @ dense @ w, b, precision="fast"), b)

    assert getattr(jax.eval_shape(solve, DENSE, vector()), CALLS[name][1]).dtype == np.float32


def test_host_operator_under_jit_is_refused():
    with pytest.raises(TypeError, match="cannot use it under jit"):
        jax.jit(lambda b: hvp.cg(on_host(DENSE), b).x)(vector())


class Marked(hvp.Operator):
    """A diagonal operator of any size, whose call sites show in a program."""

    size: int
    spare_vectors: int

    @property
    def shape(self):
        return self.size, self.size

    def matvec(self, v):
        return v * (2 + jnp.tan(jax.lax.iota(np.float32, self.size) / float(self.size)))

    def _traits(self):
        spare = self.spare_vectors * 4 * self.size
        sizes = {"spare_bytes": spare, "memory_limit": spare, "optional_bytes": 0}
        return Traits(plans=(SimpleNamespace(precision="mixed", **sizes),))


@each_solver
def test_huge_program_has_one_product_no_callback_and_no_overflow(name):
    size = 2**31 + 8
    text = (
        jax.jit(CALLS[name][0])
        .lower(Marked(size, 80), jax.ShapeDtypeStruct((size,), np.float32))
        .as_text()
    )
    assert text.count("stablehlo.tan ") == 1
    assert "callback" not in text


@pytest.mark.system
@pytest.mark.parametrize("name", ["eigsh", "density", "trace"])
def test_program_fits_the_spare_memory(name):
    size, spare = 2**24, 24
    compiled = jax.jit(lambda A: CALLS[name][0](A, None)).lower(Marked(size, spare)).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes <= spare * 4 * size


@each_solver
def test_what_cannot_fit_is_refused_before_it_runs(name, compilations):
    with pytest.raises(MemoryError, match=name):
        CALLS[name][0](Marked(N, 2), vector())
    assert "jit(_loop)" not in compilations


@pytest.mark.system
def test_under_vmap_and_scan():
    def top(shift, earlier):
        return hvp.eigsh(hvp.as_operator(DENSE).shift(shift), 3, init=earlier, tol=1e-4 + 0 * shift)

    def follow(shifts):
        return jax.lax.scan(lambda r, s: (top(s, r),) * 2, start, shifts)[1]

    start, shifts = hvp.eigsh(DENSE, 3), np.float32([[0, 1], [2, 3]])
    results = jax.jit(jax.vmap(follow))(shifts)
    assert results.ok.all()
    np.testing.assert_allclose(results.values, shifts[..., None] + [5, 5, 4], rtol=1e-5)
    assert "float32[2, 2, 3]" in repr(results)
