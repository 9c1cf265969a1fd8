"""`eigsh(vectors=False)` and `density` in the memory of two or three vectors."""

import gc
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._operators import interface
from hvp._operators.measuring import measured_eps
from hvp._operators.planned import Planned, Source
from hvp._params import draws, layout
from hvp._params.selection import space_of
from hvp._params.trees import take_apart
from hvp._solvers.core import in_place
from tests.checkpointing import begin
from tests.compiler.cases import quick_and_system
from tests.oracles import dense_hessian, error
from tests.scaling import layered

pytestmark = pytest.mark.filterwarnings("error")

TOP = [9, 7, 6, 5, 4]
CALLS = {
    "eigsh": lambda A, **options: hvp.eigsh(A, 5, vectors=False, **options),
    "density": lambda A, **options: hvp.density(A, steps=5, probes=3, **options),
}


@pytest.fixture(autouse=True)
def in_pieces(monkeypatch):
    monkeypatch.setattr(layout, "LARGE_MODEL", 500)
    monkeypatch.setattr(layout, "LARGE_LEAF", 64)
    monkeypatch.setattr(layout, "longest_flat_vector", lambda: 0)
    hvp.clear_caches()
    yield
    hvp.clear_caches()


def entries_of(size):
    return np.random.default_rng(0).permutation(np.float32([*TOP, *np.linspace(-1, 2, size - 5)]))


def live_bytes():
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}.values())


class Entrywise(Source):
    """A diagonal matrix that holds no gradient, and notes the memory in use during each product."""

    is_compiled = True

    def __init__(self, leaves, room, adds_in_place):
        """`room` is for all vectors."""
        shapes = {"bias": (9,), **{f"w{i}": (64, 64 + i % 2) for i in range(leaves)}}
        space = space_of(*take_apart({name: jnp.zeros(x) for name, x in shapes.items()}), None)
        plan = hvp.Hessian(jnp.sum, np.ones(2, np.float32)).plan
        spare = (room - 2 * (not adds_in_place)) * space.vector_bytes
        self.space, self.value, self.is_exact, self.exact_block_size = (
            space,
            jnp.zeros(()),
            False,
            0,
        )
        self.plan = replace(plan, spare_bytes=spare, adds_in_place=adds_in_place, eps=0)
        self.trial_error, self.entries = None, space.from_flat(jnp.array(entries_of(space.size)))

    def settled(self):
        return self

    def contents(self):
        return {"is_computed": True}

    def multiply(self, given, is_block):
        if is_block:
            return jax.vmap(lambda vector: self.multiply(vector, False))(given)
        product = tuple(map(jnp.multiply, self.entries, given))
        PEAKS.append(live_bytes())
        return product

    def add_product(self, given, total):
        if not self.plan.adds_in_place:
            return super().add_product(given, total)
        total = tuple(map(add_to, total, self.entries, given))
        PEAKS.append(live_bytes())
        return total


PEAKS = []
add_to = jax.jit(lambda total, entries, piece: total + entries * piece, donate_argnums=0)


def assert_right(name, result, size):
    assert result.ok
    if name == "eigsh":
        np.testing.assert_allclose(result.values, TOP, rtol=1e-5)
    else:  # Each rule has the trace, since the probes' squares are all 1.
        means = (result.nodes * result.weights).sum(1)
        np.testing.assert_allclose(means, entries_of(size).mean(), rtol=1e-5)
        looped = CALLS[name](hvp.as_operator(lambda v: entries_of(size) * v, size))
        assert error(result.nodes, looped.nodes) < 1e-5


@pytest.mark.parametrize("is_flat", quick_and_system([False], [True]))
@pytest.mark.parametrize("room", [2, 3])
@pytest.mark.parametrize("name", CALLS)
def test_only_two_or_three_vectors_are_held(name, room, is_flat, monkeypatch):
    monkeypatch.setattr(layout, "longest_flat_vector", lambda: 2**20 * is_flat)
    A = Planned(Entrywise(40, room, adds_in_place=room == 2))
    monkeypatch.setattr(draws, "piece_and_zeros", Watched(draws.piece_and_zeros))
    for program in ("_subtract", "_divide", "_scale"):
        monkeypatch.setattr(in_place, program, Watched(getattr(in_place, program)))
    gc.collect()
    PEAKS.clear()
    before = live_bytes()
    with jax.transfer_guard("disallow"):
        result = CALLS[name](A)
    assert room <= (max(PEAKS) - before) / A._space.vector_bytes < room + 0.2
    assert_right(name, result, A.shape[0])
    with pytest.raises(MemoryError, match=name):
        CALLS[name](Planned(Entrywise(40, room - 1, adds_in_place=room == 2)))


class Watched:
    is_timed = False

    def __init__(self, program):
        self.lower, self._program, self._calls = program.lower, program, 0

    def __call__(self, *arguments):
        found = self._program(*arguments)
        self._calls += 1
        if self._calls < 170 or self._calls % 13 == 0:
            PEAKS.append(live_bytes())
        return found


@pytest.mark.parametrize("name", quick_and_system(["density"], ["eigsh"]))
def test_the_programs_do_not_grow_with_the_leaves(name, compilations):
    counts = []
    for leaves in (2, 2, 16):  # The first also compiles what the test itself needs.
        A = Planned(Entrywise(leaves, 2, adds_in_place=True))
        hvp.clear_caches()
        compilations.clear()
        CALLS[name](A)
        counts.append(len(compilations))
        assert compilations.count("jit(_less)") == 3  # one for each shape
    assert counts[1] == counts[2]


@pytest.mark.parametrize("name", CALLS)
def test_a_checkpoint_goes_on_in_two_vectors(name, tmp_path, saves):
    A = Planned(Entrywise(40, 2, adds_in_place=True))
    begin(lambda: CALLS[name](A, checkpoint=tmp_path, checkpoint_every=7), saves)
    gc.collect()
    PEAKS.clear()
    before = live_bytes()
    resumed = CALLS[name](A, checkpoint=tmp_path, checkpoint_every=7)
    assert (max(PEAKS) - before) / A._space.vector_bytes < 2.2
    jax.tree.map(np.testing.assert_array_equal, resumed, CALLS[name](A))


@pytest.mark.system
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("begins_in_place", [False, True])
def test_a_checkpoint_goes_between_the_loop_and_two_vectors(
    name,
    begins_in_place,
    tmp_path,
    saves,
    monkeypatch,
):
    def run(is_in_place, **options):
        monkeypatch.setattr(layout, "longest_flat_vector", lambda: 2**20 * (not is_in_place))
        hvp.clear_caches()
        A = Planned(Entrywise(2, 2 if is_in_place else 10, adds_in_place=is_in_place))
        assert in_place.suits(A) == is_in_place
        return CALLS[name](A, checkpoint=tmp_path, **options)

    begin(lambda: run(begins_in_place, checkpoint_every=7), saves)
    assert_right(name, run(not begins_in_place), 9 + 64 * 129)


@pytest.mark.system
def test_cheap_products_give_way_to_exact_ones():
    dense = dense_hessian(layered.loss, layered.PARAMS, layered.X)
    H = hvp.Hessian(layered.loss, layered.PARAMS, layered.X, precision="fast")
    assert in_place.suits(H)
    assert interface.exact(H)
    top = hvp.eigsh(H, 2, tol=3e-5, vectors=False)
    assert error(top.values, np.linalg.eigvalsh(dense)[:-3:-1]) < 1e-5


@pytest.mark.usefixtures("gpu_rewrites")
def test_the_check_of_cheap_products_compiles_one_draw_for_each_shape(monkeypatch):
    traced, piece = [], draws.piece
    monkeypatch.setattr(draws, "piece", lambda *given: traced.append(given[2]) or piece(*given))
    H = hvp.Hessian(layered.loss, layered.PARAMS, layered.X, precision="mixed")
    traced.clear()
    assert measured_eps(H) == H.eps
    shapes = interface.space_of(H).piece_shapes
    assert len(traced) == len(set(shapes[1:])) + 1 < len(shapes)


def test_a_vector_too_long_for_flat_indices_has_the_same_start(monkeypatch):
    monkeypatch.setattr(draws, "_MOST_INDICES", 100)
    A = Planned(Entrywise(4, 2, adds_in_place=True))
    found = hvp.density(A, steps=5, probes=1)
    A = Planned(Entrywise(4, 99, adds_in_place=False))
    assert error(found.nodes, jax.jit(lambda: hvp.density(A, steps=5, probes=1))().nodes) < 1e-5
