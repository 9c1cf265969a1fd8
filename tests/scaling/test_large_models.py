"""Models so large that only a few vectors fit, tried at a small scale or by compiling alone."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._params import layout
from hvp._runtime import scheduler
from hvp._solvers.eigsh import _fitted
from models import gpt
from tests.compiler.cases import quick_and_system
from tests.oracles import dense_hessian, error, flat, normal, weights

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

PARAMS = weights(0, **{f"w{i}": (8, 8) for i in range(8)}, **{f"w{i}b": (8,) for i in range(8)})
X = normal(1, 4, 8)


def loss(params, x):
    for i in range(8):
        x = x + jnp.tanh(x @ params[f"w{i}"] + params[f"w{i}b"][None]) / 2
    return jnp.mean(x**2)


@pytest.fixture
def large(monkeypatch):
    """Lays PARAMS out as a large model's are."""
    monkeypatch.setattr(layout, "LARGE_MODEL", 500)
    monkeypatch.setattr(layout, "LARGE_LEAF", 64)
    hvp.clear_caches()
    yield
    hvp.clear_caches()


def leaving(vectors):
    """The operator under a limit that leaves a solver so many vectors."""
    with pytest.raises(MemoryError) as refusal:
        hvp.Hessian(loss, PARAMS, X, memory_limit=1)
    least = int(re.search(r"\(([\d,]+) bytes\)", str(refusal.value))[1].replace(",", ""))
    return hvp.Hessian(loss, PARAMS, X, memory_limit=least + int(vectors * flat(PARAMS).size * 4))


@pytest.mark.system
@pytest.mark.usefixtures("large")
def test_five_eigenpairs_in_the_room_of_eight_vectors():
    dense, H = dense_hessian(loss, PARAMS, X), leaving(8.5)
    assert len(H._space.piece_shapes) == 9
    assert _fitted(H, 5, "largest", None).capacity == 7
    top, expected = hvp.eigsh(H, 5), np.linalg.eigvalsh(dense)[::-1][:5]
    assert error(top.values, expected) < 1e-5
    assert error(dense @ top.vectors, np.asarray(top.vectors) * expected) < 1e-3
    np.testing.assert_array_equal(flat(top.vector(3)), top.vectors[:, 3])
    spread = hvp.density(H, steps=20, probes=2)
    assert error(spread.nodes.max(), expected[0]) < 1e-4
    with pytest.raises(MemoryError, match=r"eigsh needs.*lower k"):
        hvp.eigsh(H, 7)


@pytest.mark.system
@pytest.mark.usefixtures("large")
def test_any_number_of_eigenvalues_in_the_room_of_three_vectors():
    expected = np.linalg.eigvalsh(dense_hessian(loss, PARAMS, X))[::-1][:7]
    assert error(hvp.eigsh(leaving(3.5), 7, vectors=False).values, expected) < 1e-5


@pytest.mark.parametrize("how", quick_and_system(["plain"], ["watched", "resumed"]))
def test_a_tight_solve_compiles_its_loop_once_and_before_its_basis_exists(
    how, tmp_path, monkeypatch, compilations
):
    entries = np.float32([5, 4, *np.linspace(-1, 2, 331)])
    H = hvp.Hessian(
        lambda w: jnp.sum(entries * w**2) / 2, np.ones(333), memory_limit=40 * entries.nbytes
    )
    options = {} if how == "plain" else {"checkpoint": tmp_path, "checkpoint_every": 8}
    if how == "resumed":
        with pytest.warns(hvp.ConvergenceWarning):
            hvp.eigsh(H, 2, basis_size=9, max_products=12, **options)
    bases_alive, compile_ahead = [], scheduler.compile_ahead

    def watched(jobs):
        bases_alive.extend(x for x in jax.live_arrays() if x.shape == (9, 333))
        compile_ahead(jobs)
        compilations.append("compiled ahead")

    monkeypatch.setattr(scheduler, "compile_ahead", watched)
    hvp.clear_caches()
    gc.collect()
    compilations.clear()
    np.testing.assert_allclose(hvp.eigsh(H, 2, basis_size=9, **options).values, [5, 4], rtol=1e-5)
    assert [name for name in compilations if "_loop" in name or "ahead" in name] == [
        "jit(_loop)",
        "compiled ahead",
    ]
    assert not bases_alive


@pytest.mark.system
def test_the_basis_grows_with_the_memory_there_is():
    solvers = [_fitted(leaving(room), 2, "largest", None) for room in (16, 30, 200)]
    assert 4 <= solvers[0].capacity < solvers[1].capacity < solvers[2].capacity == 32
    assert [solver.keeps_tail for solver in solvers] == [False, False, True]


@pytest.mark.parametrize("keeps_tail", [False, pytest.param(True, marks=pytest.mark.system)])
def test_the_smallest_basis_finds_repeated_eigenvalues(keeps_tail):
    entries = np.float32([5, 5, 5, 4, *np.linspace(-1, 2, 596)])
    limit = None if keeps_tail else 23 * entries.nbytes
    H = hvp.Hessian(
        lambda w: jnp.sum(entries * w**2) / 2, np.ones_like(entries), memory_limit=limit
    )
    assert _fitted(H, 4, "largest", 6).keeps_tail == keeps_tail
    for seed in range(5):
        result = hvp.eigsh(H, 4, basis_size=6, key=jax.random.key(seed))
        np.testing.assert_allclose(result.values, [5, 5, 5, 4], rtol=1e-5)
        assert error(result.vectors.T @ result.vectors, np.eye(4)) < 1e-4


@pytest.mark.system
@pytest.mark.parametrize(("width", "least"), [(2**13, 2**31), (2**14, 2**32)])
def test_nothing_overflows_in_a_transformer_past_two_billion_parameters(width, least):
    model = gpt.GPT(vocabulary=2**18, positions=8, width=width, layers=1, heads=64)
    tokens = jax.ShapeDtypeStruct((1, 9), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 8), np.int32))["params"]

    def spectrum(params, tokens):
        H = hvp.Hessian(gpt.next_token_loss(model), params, tokens, memory_limit="8TiB")
        assert H.shape[0] > least
        step = hvp.cg(H, H.gradient).x
        return hvp.eigsh(H, 5).vector(0), hvp.density(H), hvp.trace(H, by="leaf"), step

    with np.errstate(over="raise"):
        text = jax.jit(spectrum).lower(shapes, tokens).as_text()
    # Every axis can be indexed in 32 bits, as kernels and cuBLAS need.
    shown = set(re.findall(r"tensor<([\dx]+)x\D", text))
    assert max(int(extent) for shape in shown for extent in shape.split("x")) < 2**31
