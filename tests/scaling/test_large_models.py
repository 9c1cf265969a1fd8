"""Models so large that only a few vectors fit, tried at a small scale or by compiling alone."""

import gc
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._params import layout
from hvp._params.segments import Segment
from hvp._params.space import Space
from hvp._runtime import scheduler
from hvp._solvers.certification import CertifiedRestart
from hvp._solvers.core import stepping
from hvp._solvers.eigsh import _fitted
from hvp._solvers.thick_restart import Inputs
from models import gpt
from tests.checkpointing import begin, steps_in
from tests.compiler.cases import quick_and_system
from tests.oracles import dense_hessian, error, flat
from tests.scaling.layered import PARAMS, RUNS, X, loss
from tests.scaling.runs import CHEAP_RUNS, MATRIX, B

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

SAVED = Path(__file__).parent / "checkpoints"


@pytest.fixture
def lay_out(monkeypatch):
    """Call it to have PARAMS count as a large model, in one flat piece or in one for each leaf."""

    def choose(is_flat):
        monkeypatch.setattr(layout, "LARGE_MODEL", 500)
        monkeypatch.setattr(layout, "LARGE_LEAF", 64)
        monkeypatch.setattr(layout, "longest_flat_vector", lambda: 1000 * is_flat)
        hvp.clear_caches()

    yield choose
    hvp.clear_caches()


@pytest.fixture
def large(lay_out):
    lay_out(is_flat=False)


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


@pytest.mark.parametrize(
    ("entries", "card", "is_flat"),
    [(0.13, 1, True), (0.5, 80, True), (1.7, 80, False), (1.7, 141, True), (2.2, 1000, False)],
)
def test_a_vector_is_flat_if_many_fit_on_the_card(entries, card, is_flat, monkeypatch):
    """Entries come in billions, and the card's size in gigabytes."""
    limit = int(0.75 * 0.9 * card * 1e9)
    monkeypatch.setattr(layout, "default_memory_limit", lambda device: (limit, None))
    monkeypatch.setattr(layout, "longest_flat_vector", layout.longest_flat_vector.__wrapped__)
    segments = [Segment(str(i), (int(entries * 1e8),)) for i in range(10)]
    assert (not layout.Layout.choose(segments, None, []).apart) == is_flat


def test_a_large_flat_basis_is_restarted_in_stretches(lay_out):
    lay_out(is_flat=True)
    entries = np.float32([5, 5, 4, *np.linspace(-1, 2, 598)])  # 32 stretches leave a remainder
    top = hvp.eigsh(np.diag(entries), 3, basis_size=6)
    np.testing.assert_allclose(top.values, [5, 5, 4], rtol=1e-5)
    assert error(entries[:, None] * top.vectors, top.vectors * top.values[None]) < 1e-3


@pytest.mark.system
@pytest.mark.parametrize("size", [494_032_769, 1_711_376_384])
def test_no_step_copies_a_large_flat_basis(size):
    space, number, count = Space.flat(size, np.float32), np.float32(1), np.int32(1)
    solver = CertifiedRestart(space, 5, "largest", 14, keeps_tail=False)
    inputs = Inputs(*[number] * 4, count, count, np.True_, np.zeros(2, np.uint32))
    state = stepping.init.eval_shape(solver, inputs, None)
    programs = [stepping.review.lower(solver, inputs, state)]
    for is_exact in (False, True):
        how = stepping._How(solver, space, is_exact, False)
        programs.append(stepping._timed_step.lower(how, inputs, state, [state.chain.vector]))
    for program in programs:
        assert program.compile().memory_analysis().temp_size_in_bytes < 4.1 * space.vector_bytes


def assert_right(name, result):
    dense = dense_hessian(loss, PARAMS, X)
    assert np.all(result.ok)
    if name == "eigsh":
        values = np.linalg.eigvalsh(dense)[:-3:-1]
        assert error(result.values, values) < 1e-5
        assert error(dense @ result.vectors, np.asarray(result.vectors) * values) < 1e-3
    elif name == "cg":
        shift = np.linspace(30, 31, len(dense))
        assert error((dense + np.diag(shift)) @ flat(result.x), flat(PARAMS)) < 1e-4
    else:
        part = {"density": "nodes", "diagonal": "value", "influence": "scores"}[name]
        assert error(flat(getattr(result, part)), flat(getattr(RUNS[name](), part))) < 1e-4


@pytest.mark.parametrize(
    "file",
    quick_and_system(
        ["pieces-eigsh"], ["flat-eigsh", "pieces-density", "pieces-influence", "pieces-cg"]
    ),
)
def test_a_release_checkpoint_resumes_in_the_other_layout(file, lay_out, tmp_path, saves):
    shutil.unpack_archive(SAVED / f"{file}.zip", tmp_path)
    (saved_at,), (was, name) = steps_in(tmp_path), file.split("-")
    lay_out(is_flat=was != "flat")
    assert_right(name, RUNS[name](checkpoint=tmp_path))
    assert min(saves) > saved_at or name == "influence"  # whose solves count from zero


@pytest.mark.system
def test_format_1_resumes_in_the_other_layout(large, monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "LARGE_MODEL", 100)
    shutil.unpack_archive(SAVED / "cheap-minres-unfinished.zip", tmp_path)
    x = CHEAP_RUNS["minres"](checkpoint=tmp_path).x
    assert error((MATRIX - 0.55 * np.eye(len(B))) @ np.asarray(x), B) <= 1e-4


@pytest.mark.system
@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize("name", ["cg", "diagonal", "influence"])
def test_a_run_changes_its_layout_halfway(name, is_flat, lay_out, tmp_path, saves):
    lay_out(not is_flat)
    begin(lambda: RUNS[name](checkpoint=tmp_path, checkpoint_every=2), saves)
    lay_out(is_flat)
    assert_right(name, RUNS[name](checkpoint=tmp_path))


def test_a_release_result_in_pieces_starts_a_flat_run(lay_out):
    lay_out(is_flat=True)
    saved = hvp.load(SAVED / "pieces-eigsh.npz")
    assert_right("eigsh", saved)
    assert RUNS["eigsh"](init=saved, verify=False).products < saved.products // 2
