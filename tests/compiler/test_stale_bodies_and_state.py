"""State that is easy to miss: in the bodies that JAX caches, and in odd corners of Python."""

import builtins
import collections
import dataclasses
import enum
import gc
import operator
import os
import sys
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hvp
from hvp._compiler.frontend.guard import summarize
from hvp._runtime.caches import Recent

W = np.ones(2, np.float32)
STATE = {"c": 0.0}


# These outlive every trace, as the functions of a module do.
def scaled(x):
    return STATE["c"] * x


def scan_body(x, _):
    return scaled(x), None


def loop_body(_, x):
    return scaled(x)


def is_below(count):
    return count < STATE["c"]


def constant():
    return STATE["c"]


def divided(x):
    return x / STATE["c"]


def solve(_, b):
    return scaled(b)


@jax.custom_vjp
def loops_backward(x):
    return x


loops_backward.defvjp(lambda x: (x, None), lambda _, g: (lax.scan(scan_body, g, length=1)[0],))


def sharded(x):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(scaled, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


# Each multiplies by c, or has the derivative of that.
BODIES = {
    "scan": lambda x: lax.scan(scan_body, x, length=1)[0],
    "fori_loop": lambda x: lax.fori_loop(0, 1, loop_body, x),
    "while_loop": lambda x: x * lax.while_loop(is_below, lambda count: count + 1, 0.0),
    "cond": lambda x: lax.cond(x > 0, scaled, jnp.negative, x),
    "constant branch": lambda x: x * lax.cond(x > 0, constant, constant),
    "switch": lambda x: lax.switch(jnp.int32(x > 0), [jnp.negative, scaled], x),
    "checkpoint": lambda x: jax.checkpoint(scaled)(x),
    "checkpoint made once": jax.checkpoint(scaled),
    "linear solve": lambda x: lax.custom_linear_solve(divided, x, solve, symmetric=True),
    "shard_map": sharded,
    "scan under vmap": lambda x: jax.vmap(BODIES["scan"])(x[None])[0],
    "scan under jvp": lambda x: jax.jvp(BODIES["scan"], (x,), (x,))[1],
    "checkpoint under grad": lambda x: x * jax.grad(BODIES["checkpoint"])(x),
    "inside a fresh body": lambda x: jax.checkpoint(lambda x: BODIES["scan"](x))(x),
    "scan in a backward rule": loops_backward,
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_long_lived_body_reads_its_state_again(body):
    def loss(w):
        return body(jnp.sum(w**2) / 2)

    hvp.clear_caches()  # or all of these losses, which share their code, would count as one
    STATE["c"] = 1.0
    jax.make_jaxpr(jax.grad(loss))(W)  # JAX has seen the body before we do
    for value in (2.0, 3.0, 4.0):
        STATE["c"] = value
        np.testing.assert_allclose(hvp.hvp(loss, W, W), value * W, rtol=1e-6)


def test_a_long_lived_body_in_operators_and_under_jit():
    def criterion(z):
        return BODIES["scan"](jnp.sum(z**2) / 2)

    for value in (2.0, 3.0):
        STATE["c"] = value
        np.testing.assert_allclose(hvp.Hessian(criterion, W) @ W, value * W)
        np.testing.assert_allclose(jax.jit(lambda w: hvp.hvp(criterion, w, w))(W), value * W)
        G = hvp.GaussNewton(BODIES["checkpoint"], criterion, W)
        np.testing.assert_allclose(G @ W, value**3 * W)


def test_check_sees_a_draw_in_a_long_lived_body():
    source = np.random.default_rng(0)
    noisy = jax.checkpoint(lambda w: source.random() * jnp.sum(w**2))
    (finding,) = hvp.check(noisy, W).findings
    assert (finding.topic, finding.is_fault) == ("determinism", True)


@pytest.mark.parametrize("has_loop", [False, True])
def test_fresh_closures_add_nothing_to_the_caches_of_jax(has_loop):
    traced = []
    square = jax.jit(lambda x: (traced.append(x.shape), x * x)[1])  # cached, as jax.numpy is

    for value in (1.0, 2.0, 3.0):
        data = jnp.full(2, value)

        def loss(w, data=data):
            if has_loop:
                w = lax.scan(lambda x, _: (jax.nn.relu(x) * data, None), w, length=1)[0]
            return jnp.sum(square(w if has_loop else w * data)) / 2

        np.testing.assert_allclose(hvp.hvp(loss, W, W), value**2)
    assert len(traced) == 1


def test_a_long_lived_body_whose_data_changes_shape():
    def loss(w):
        return jnp.sum(BODIES["checkpoint"](w @ w / 2) * np.ones_like(STATE["c"]))

    for size in (2, 3, 4):
        STATE["c"] = np.ones(size, np.float32)
        np.testing.assert_allclose(hvp.hvp(loss, W, W), size * W)


# How to set up, the expression whose value is then 2, and the statement that makes it 3.
CORNERS = {
    "renamed attribute": (
        "class A: x = 3.",
        "getattr(A, 'y', 2.)",
        "A.y = A.x; del A.x",
    ),
    "enum member": ("class A(enum.IntEnum): X = 1\nA.X.c = 2.", "A.X.c", "A.X.c = 3."),
    "array subclass": (
        "class A(np.ndarray): pass\na = np.zeros(1).view(A); a.c = 2.",
        "a.c",
        "a.c = 3.",
    ),
    "scalar subclass": ("class A(np.float32): pass\na = A(0); a.c = 2.", "a.c", "a.c = 3."),
    "complex subclass": ("class A(complex): pass\na = A(0); a.c = 2.", "a.c", "a.c = 3."),
    "property subclass": ("class A(property): pass\na = A(); a.c = 2.", "a.c", "a.c = 3."),
    "masked array": ("a = np.ma.array([2., 1.], mask=[0, 1])", "float(a.sum())", "a.mask[1] = 0"),
    "strided array": ("a = np.ones((40, 2))[:, 0]", "float(a[-2:].sum())", "a[-1] = 2"),
    "metaclass": ("class M(type): c = 2.\nclass A(metaclass=M): pass", "A.c", "M.c = 3."),
    "special attribute": ("class A: __c__ = 2.", "A.__c__", "A.__c__ = 3."),
    "special method": ("c = 2\nclass A:\n def __hash__(_): return c", "hash(A())", "c = 3"),
    "ufunc": ("c = 2.; f = np.frompyfunc(lambda _: c, 1, 1)", "f(0)", "c = 3."),
    "factory": ("c = 2.; d = collections.defaultdict(lambda: c)", "d.copy()[0]", "c = 3."),
    "order": ("d = collections.OrderedDict({2: 0, 3: 0})", "next(iter(d))", "d.move_to_end(2)"),
    "builtin": ("builtins.my_factor = 2.", "my_factor", "builtins.my_factor = 3."),
    "globals()": ("c = 2.", "globals()['c']", "c = 3."),
    "eval": ("c = 2.", "eval('c')", "c = 3."),
    "getattr on a module": ("module.c = 2.", "getattr(module, 'C'.lower())", "module.c = 3."),
    "module __getattr__": ("c = 2.; module.__getattr__ = lambda _: c", "module.other", "c = 3."),
    "environment": ("os.environ['C'] = '2'", "int(os.getenv('C'))", "os.environ['C'] = '3'"),
    "file": ("np.save(file, 2.)", "float(np.load(file))", "np.save(file, 3.)"),
}


@pytest.mark.parametrize(("setup", "factor", "change"), CORNERS.values(), ids=CORNERS)
def test_state_in_a_corner_of_python(setup, factor, change, tmp_path, monkeypatch):
    monkeypatch.setenv("C", "")
    monkeypatch.setattr(builtins, "my_factor", None, raising=False)
    scope = {m.__name__: m for m in (builtins, collections, enum, os)} | {"np": np, "jnp": jnp}
    scope |= {"module": types.ModuleType("mine"), "file": str(tmp_path / "c.npy")}
    exec(f"{setup}\ndef loss(w): return {factor} * jnp.sum(w**2) / 2", scope)
    np.testing.assert_array_equal(hvp.hvp(scope["loss"], W, W), 2 * W)
    exec(change, scope)
    np.testing.assert_array_equal(hvp.hvp(scope["loss"], W, W), 3 * W)


def test_ordinary_classes_can_be_watched():
    class Sizes(NamedTuple):
        width: int = 2

    @dataclasses.dataclass(frozen=True)
    class Settings:
        sizes: Sizes
        kind: enum.Enum = enum.Enum("Kind", "A B").A
        combine: object = operator.add

    settings = Settings(Sizes())
    first = summarize([settings])
    assert first is not None
    assert Sizes.__annotations__.keys() == {"width"}  # which Python 3.14 computes only now
    assert summarize([settings]).key == first.key
    assert summarize([Settings(Sizes(3))]).key != first.key


def test_traces_share_one_copy_of_numpy_data():
    data = np.arange(2 * 1013, dtype=np.float32).reshape(1013, 2) / 1013

    def loss(w, scale):
        return scale * jnp.sum((data @ w) ** 2) / 2

    for scale in (1, 2, 3):
        np.testing.assert_allclose(hvp.hvp(loss, W, W, scale), scale * data.T @ data @ W, rtol=2e-3)
    gc.collect()
    assert sum(array.shape == data.shape for array in jax.live_arrays()) == 1
    assert sum(sys.getsizeof(part) for part in summarize([loss]).contents[0]) < data.nbytes / 10


def test_the_least_recently_used_entry_goes_first():
    recent = Recent(2)
    for key in "abac":
        recent.put(key, key)
    assert [recent.get(key) for key in "cba"] == ["c", None, "a"]
    recent.put("d", "d")
    assert [recent.get(key) for key in "acd"] == ["a", None, "d"]
