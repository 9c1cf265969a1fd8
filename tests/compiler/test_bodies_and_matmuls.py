"""The compiler enters sharded calls, and is cautious about the precision of what it cannot set."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import hvp
from hvp._compiler.config import Target, configured
from hvp._compiler.ir.graph import trace
from hvp._compiler.passes.context import Context
from hvp._compiler.passes.product.precision import set_precision
from tests.compiler.cases import quick_and_system
from tests.oracles import error, exact_product, normal


def mesh_of(kind):
    return jax.make_mesh((min(2, len(jax.devices())),), ("d",), axis_types=(kind,))


def mapped(function, kind=AxisType.Auto, **options):
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    return jax.shard_map(function, mesh=mesh_of(kind), **specs, **options)


def placed(function):
    return jax.jit(function, out_shardings=jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("d")))


WRAPPERS = {
    "shard_map": mapped,
    "jit with shardings": placed,
    "unchecked shard_map": lambda function: mapped(function, check_vma=False),
    "nested": lambda function: placed(mapped(jax.checkpoint(function))),
}
CASES = quick_and_system(list(WRAPPERS)[:2], list(WRAPPERS)[2:])


@pytest.mark.parametrize("name", CASES)
def test_sharded_calls_are_widened_and_rewritten(name):
    def body(w, x, dtype=jnp.bfloat16):
        logits = jax.nn.softplus(x.astype(dtype) @ w.astype(dtype)) * 4
        best = lax.reduce_window(logits, -np.inf, lax.max, (1, 2), (1, 2), "VALID")
        return (jax.nn.log_softmax(best) * jax.nn.softmax(logits)[:, :2]).astype(x.dtype)

    w, x = (normal(i, *s).astype(jnp.bfloat16).astype("f") for i, s in enumerate([(3, 4), (6, 3)]))
    v = normal(2, 12)
    expected = exact_product(lambda w, x: jnp.sum(body(w, x, x.dtype) ** 2), w, v, x)
    H = hvp.Hessian(
        lambda w, x: jnp.sum(WRAPPERS[name](body)(w, x) ** 2), w, x, precision="highest"
    )
    assert error(H @ v, expected) < 1e-5
    assert H.eps == 1e-6
    found = "; ".join(H.plan.rewrites)
    assert all(word in found for word in ("widened", "softplus", "log-softmax", "max-pool"))
    assert "left to JAX" not in found


def precisions(function, precision):
    """The matmuls' precisions and the noise, where `function(w, v)` runs on a GPU."""
    graph = trace(lambda w, v: [function(w, v)], [normal(0, 4, 4)] * 2, ["parameters", "vector"])
    with configured(platform="gpu", capability=(8, 0)):
        context = Context(Target.of(), precision)
    graph, noise = set_precision(graph, context), context.findings.noise
    return [step.params["precision"] for step in graph.walk() if "precision" in step.params], noise


def product(w, v):
    return lax.dot(v, w, precision="default")


def experts(w, v):
    return lax.ragged_dot(v, jnp.stack([w, w]), np.array([1, 3], np.int32), precision="default")


@pytest.mark.parametrize("function", [mapped(product), placed(product), experts])
def test_precision_is_set_in_sharded_calls_and_for_ragged_dot(function):
    assert precisions(function, "highest") == ([(lax.Precision.HIGHEST,) * 2], 1e-6)
    assert precisions(function, "mixed") == ([(lax.Precision.DEFAULT,) * 2], 1e-3)


def solved_with(matvec):
    return lambda w, v: lax.custom_linear_solve(lambda x: matvec(w, x), v, lambda mv, b: mv(b))


@pytest.mark.parametrize(
    ("function", "noise"),
    [
        (solved_with(lambda w, v: lax.dot(v, w, precision="highest")), 1e-6),
        (solved_with(product), 1e-3),
        (solved_with(lambda w, v: (w * v).astype(jnp.bfloat16).astype(v.dtype)), 1.5e-2),
        (
            lambda w, v: jax.ffi.ffi_call("kernel", jax.ShapeDtypeStruct(v.shape, v.dtype))(w, v),
            1e-3,
        ),
    ],
)
def test_what_is_not_entered_counts_with_its_own_precision(function, noise):
    assert precisions(function, "highest")[1] == noise
