"""Solvers that share one compiled product, as they do when products are long."""

import re

import jax
import numpy as np
import pytest

import hvp
from hvp._operators.structured import OneOfSeveral
from tests.compiler.cases import quick_and_system
from tests.oracles import dense_hessian, error, normal, small_network, squared_loss

pytestmark = pytest.mark.filterwarnings("error::hvp.ConvergenceWarning")

PROBLEM = (squared_loss, *small_network())
B = normal(3, 24)
CALLS = {
    "eigsh": (lambda A, **options: hvp.eigsh(A, 3, tol=1e-4, **options), "values"),
    "cg": (lambda A, **options: hvp.cg(A, B, damping=3.0, **options), "x"),
    "minres": (lambda A, **options: hvp.minres(A, B, damping=3.0, **options), "x"),
    "lanczos": (lambda A, **options: hvp.lanczos(A, 8, **options), "alpha"),
    "trace": (lambda A, **options: hvp.trace(A, **options), "value"),
    "diagonal": (lambda A, **options: hvp.diagonal(A, **options), "value"),
    "density": (lambda A, **options: hvp.density(A, steps=6, probes=3, **options), "nodes"),
}


@pytest.fixture
def long_products(configure):
    """Call it to make every product from then on count as long."""

    def lengthen():
        configure(long_product_bytes=0)
        hvp.clear_caches()  # The tests count what is compiled.

    return lengthen


@pytest.mark.parametrize("name", quick_and_system(["cg"], [x for x in CALLS if x != "cg"]))
def test_steps_from_the_host_give_what_the_loop_gives(name, long_products, compilations):
    call, part = CALLS[name]
    looped = call(hvp.Hessian(*PROBLEM, precision="highest"))
    long_products()
    H = hvp.Hessian(*PROBLEM, precision="highest")
    compilations.clear()
    with jax.transfer_guard("disallow"):
        stepped = call(H)
    assert not any("loop" in program for program in compilations)
    assert stepped.products == looped.products
    assert error(getattr(stepped, part), getattr(looped, part)) < 1e-4


@pytest.mark.system
@pytest.mark.parametrize("is_committed", [False, True])
def test_no_solver_compiles_the_product_again(is_committed, long_products, compilations):
    long_products()
    loss, *arrays = PROBLEM
    arrays = jax.device_put(arrays, jax.devices()[0] if is_committed else None)
    H = hvp.Hessian(loss, *arrays, precision="highest")
    compilations.clear()
    top = hvp.eigsh(H, 2)
    hvp.eigsh(H, 2, init=top)
    for call, _ in CALLS.values():
        call(H)
    assert not holding_a_product(compilations)


@pytest.mark.parametrize("spare", [40, 10])
def test_tight_memory_shares_the_product(spare, long_products, compilations, configure):
    call = CALLS["density"][0]
    expected = call(hvp.Hessian(*PROBLEM, precision="highest"))
    long_products()
    limit = hvp.Hessian(*PROBLEM, precision="highest").plan.peak_bytes
    configure(solver_vectors=0)  # so that the plan stays the same
    H = hvp.Hessian(*PROBLEM, precision="highest", memory_limit=limit + spare * B.nbytes)
    assert H.plan.spare_bytes == spare * B.nbytes
    compilations.clear()
    assert error(call(H).nodes, expected.nodes) < 1e-4
    assert not holding_a_product(compilations)


@pytest.mark.parametrize("is_committed", quick_and_system([True], [False]))
@pytest.mark.parametrize("name", quick_and_system(["eigsh"], ["trace"]))
def test_programs_compiled_ahead_are_the_ones_that_run(
    name, is_committed, long_products, compilations
):
    long_products()
    loss, *arrays = PROBLEM
    arrays = jax.device_put(arrays, jax.devices()[0] if is_committed else None)
    H = hvp.Hessian(loss, *arrays, precision="highest")
    compilations.clear()
    CALLS[name][0](H)
    assert compilations.count("jit(_stepped)") == 1
    assert compilations.count("jit(_requested)") == (name != "eigsh")
    compilations.clear()
    CALLS[name][0](H)
    assert not compilations


def test_every_form_of_vector_and_the_algebra_share_the_product(long_products, compilations):
    long_products()
    H, dense = hvp.Hessian(*PROBLEM, precision="highest"), dense_hessian(*PROBLEM)
    A, tree = 2.0 * H.shift(0.5) - H, H.unflatten(B)
    compilations.clear()
    with jax.transfer_guard("disallow"):
        flat, combined = H @ B, A @ tree
    assert not holding_a_product(compilations)
    assert error(flat, dense @ B) < 1e-5
    assert error(H.flatten(combined), dense @ B + B) < 1e-5


@pytest.mark.parametrize(("size", "is_long"), [(4, False), (32, True)])
def test_a_cpu_keeps_all_but_tiny_convolutions_out_of_loops(size, is_long):
    def loss(kernel, image):
        once = jax.lax.conv(image, kernel, (1, 1), "SAME")
        return (jax.lax.conv(once, kernel, (1, 1), "SAME") ** 2).sum()

    with jax.default_device(jax.devices("cpu")[0]):
        H = hvp.Hessian(loss, normal(0, 8, 8, 3, 3), normal(1, 2, 8, size, size))
    assert H.plan.has_long_products == is_long


def test_solvers_that_run_side_by_side_share_even_a_short_product(compilations):
    call, H = CALLS["cg"][0], hvp.Hessian(*PROBLEM, precision="highest")
    H @ B
    compilations.clear()
    shared = call(OneOfSeveral(H))
    assert not holding_a_product(compilations)
    assert error(shared.x, call(H).x) < 1e-4


def holding_a_product(programs):
    return [name for name in programs if re.search(r"program|loop|apply|_multiply", name)]


@pytest.mark.system
def test_cheap_products_are_certified(long_products):
    long_products()
    H, dense = hvp.Hessian(*PROBLEM, precision="fast"), dense_hessian(*PROBLEM)
    top, solved = CALLS["eigsh"][0](H), CALLS["cg"][0](H)
    np.testing.assert_allclose(top.values, np.linalg.eigvalsh(dense)[:-4:-1], rtol=1e-4)
    x = np.asarray(solved.x, np.float64)
    assert error(dense @ x + 3 * x, B) < 1e-4


@pytest.mark.system
def test_a_checkpoint_goes_on_from_the_loop_to_the_host(long_products, tmp_path):
    call = CALLS["minres"][0]
    H = hvp.Hessian(*PROBLEM, precision="highest")
    whole = call(H)
    with pytest.warns(hvp.ConvergenceWarning):
        call(H, max_products=3, checkpoint=tmp_path)
    long_products()
    resumed = call(hvp.Hessian(*PROBLEM, precision="highest"), checkpoint=tmp_path, progress=True)
    assert resumed.ok
    assert error(resumed.x, whole.x) < 1e-3
