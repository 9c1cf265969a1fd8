"""Never stale, and never traced or compiled for nothing."""

import enum
import functools
import gc
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from hvp._compiler import backend
from hvp._compiler.frontend import call
from hvp._compiler.frontend.objective import Objective

W = np.ones(3, np.float32)


def curvature(loss, params=W, *args):
    """The c of a loss c·‖w‖²/2, which both entry points must agree on."""
    once = np.asarray(hvp.hvp(loss, params, W, *args))
    np.testing.assert_array_equal(hvp.Hessian(loss, params, *args) @ W, once)
    return once[0]


def half_square(w):
    return jnp.sum(w**2) / 2


# Each defines `loss` with the curvature c, and `change`, which sets c. They run as a notebook does.
SOURCES = {
    "global": "def loss(w): return c * half(w)\ndef change(x): global c; c = x",
    "global of a helper": (
        "def scale(): return c\nloss = lambda w: scale() * half(w)\ndef change(x): global c; c = x"
    ),
    "redefined helper": (
        "loss = lambda w: scale() * half(w)\ndef change(x): global scale; scale = lambda: x"
    ),
    "comprehension": (
        "def loss(w): return sum(c * half(w) for _ in 'a')\ndef change(x): global c; c = x"
    ),
    "closure": (
        "def make(c=0):\n def change(x): nonlocal c; c = x\n"
        " return lambda w: c * half(w), change\nloss, change = make()"
    ),
    "nested container": (
        "d = {'a': [0]}\ndef loss(w): return d['a'][0] * half(w)\ndef change(x): d['a'][0] = x"
    ),
    "default": "def loss(w, c=0): return c * half(w)\ndef change(x): loss.__defaults__ = (x,)",
    "partial": (
        "box = [0]\nloss = functools.partial(lambda w, box: box[0] * half(w), box=box)\n"
        "def change(x): box[0] = x"
    ),
    "attribute": (
        "class Task:\n def loss(self, w): return self.c * half(w)\n"
        "task = Task()\nloss = task.loss\ndef change(x): task.c = x"
    ),
    "slot and property": (
        "class Task:\n __slots__ = ('_c',)\n c = property(lambda self: self._c)\n"
        " def __call__(self, w): return self.c * half(w)\nloss = Task()\ndef change(x): loss._c = x"
    ),
    "inherited class attribute": (
        "class Base: pass\nclass Task(Base):\n def __call__(self, w): return self.c * half(w)\n"
        "loss = Task()\ndef change(x): Base.c = x"
    ),
    "module attribute": "def loss(w): return settings.c * half(w)\ndef change(x): settings.c = x",
    "import inside": (
        "def loss(w):\n from my_settings import c\n return c * half(w)\n"
        "def change(x): settings.c = x"
    ),
    "global of a Linen module": (
        "class Net(nn.Module):\n def __call__(self, w): return c * half(w)\nnet = Net()\n"
        "loss = lambda w: net.apply({}, w)\ndef change(x): global c; c = x"
    ),
    "custom rule": (
        "@jax.custom_jvp\ndef loss(w): return half(w)\n"
        "loss.defjvp(lambda p, t: (loss(*p), jnp.sum(c * p[0] * t[0])))\n"
        "def change(x): global c; c = x"
    ),
    "scan body": (
        "def loss(w): return jax.lax.scan(lambda a, x: (a + c * x**2 / 2, x), 0., w)[0]\n"
        "def change(x): global c; c = x"
    ),
    "method of an enum": (
        "class Kind(enum.Enum):\n A = 1\n def loss(self, w): return c * half(w)\n"
        "loss = Kind.A.loss\ndef change(x): global c; c = x"
    ),
    "result of a cached function": (
        "@functools.cache\ndef config(): return {}\n"
        "def loss(w): return config()['c'] * half(w)\ndef change(x): config()['c'] = x"
    ),
    "class behind a treedef": (
        "class Net(eqx.Module):\n w: jax.Array\n def __call__(self): return c * half(self.w)\n"
        "treedef = jax.tree.structure(Net(0.))\nloss = lambda w: treedef.unflatten([w])()\n"
        "def change(x): global c; c = x"
    ),
    "fresh inner jit": (
        "def loss(w): return jax.jit(lambda w: c * half(w))(w)\ndef change(x): global c; c = x"
    ),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_changed_data_is_read_again_without_compiling(source, compilations, monkeypatch):
    settings = types.ModuleType("my_settings")
    monkeypatch.setitem(sys.modules, "my_settings", settings)
    scope = {"__name__": "__main__", "half": half_square, "settings": settings}
    scope |= {"jax": jax, "jnp": jnp, "nn": nn, "functools": functools, "enum": enum, "eqx": eqx}
    exec(source, scope)
    for value in (2.0, 3.0):
        scope["change"](value)
        assert curvature(scope["loss"]) == value
    first, second = jax.device_put((np.float32(4), np.float32(5)))
    scope["change"](first)
    assert curvature(scope["loss"]) == 4
    scope["change"](second)
    compilations.clear()
    assert np.asarray(hvp.hvp(scope["loss"], W, W))[0] == 5
    assert compilations == []
    assert curvature(scope["loss"]) == 5


def test_numpy_data_changed_in_place(compilations):
    data = np.ones((2, 3), np.float32)

    def loss(w):
        return half_square(w * data[1])

    assert curvature(loss) == 1
    data[1] = 3
    compilations.clear()
    assert curvature(loss) == 9
    assert compilations == []


def test_a_numpy_scalar_array_changed_before_the_first_product():
    scale = np.array(1.25, np.float32)
    H = hvp.Hessian(lambda w: scale * half_square(w * scale), W)
    scale[...] = 7
    np.testing.assert_allclose(H @ W, 1.25**3)


def test_the_size_of_a_named_axis():
    def loss(w, x):
        return half_square(w) * jax.lax.pmean(x, "examples")

    for count in (2, 4):
        products = jax.vmap(lambda x: hvp.hvp(loss, W, W, x), axis_name="examples")(jnp.ones(count))
        np.testing.assert_array_equal(products, np.ones((count, 3)))


def test_state_that_cannot_be_watched_is_read_each_time():
    values = iter(np.arange(1.0, 9.0))
    np.random.seed(0)  # noqa: NPY002
    for loss in (
        lambda w: next(values) * half_square(w),
        lambda w: np.random.rand() * half_square(w),  # noqa: NPY002
    ):
        assert hvp.hvp(loss, W, W)[0] != hvp.hvp(loss, W, W)[0]


def test_what_a_module_in_params_reads_is_watched():
    factors = [2.0]

    class Model(eqx.Module):
        w: jax.Array

        def __call__(self):
            return factors[0] * half_square(self.w)

    def loss(model):
        return model()

    assert curvature(loss, Model(W)) == 2
    factors[0] = 7.0
    assert curvature(loss, Model(W)) == 7


def test_third_derivatives_use_the_current_rule():
    @jax.custom_jvp
    def slope(w):
        return w

    slope.defjvp(lambda primals, tangents: (slope(*primals), box[0] * tangents[0]))

    def loss(w):
        return jnp.sum(slope(w) ** 3)

    def stock(w):
        return jax.jvp(jax.grad(loss), (w,), (W,))[1]

    for value in (2.0, 3.0):
        box = [jnp.full(3, value)]
        expected = jax.grad(lambda w: stock(w).sum())(W)
        for multiply in (lambda w: hvp.hvp(loss, w, W), lambda w: hvp.Hessian(loss, w) @ W):
            np.testing.assert_allclose(jax.grad(lambda w, f=multiply: f(w).sum())(W), expected)


def test_an_unchanged_loss_is_not_traced_again(monkeypatch):
    model, x = nn.Dense(1), jnp.ones((4, 2))
    variables = model.init(jax.random.key(0), x)

    def multiply():
        return hvp.hvp(lambda v: jnp.sum(nn.relu(model.apply(v, x)) ** 2), variables, W)

    expected = multiply()
    monkeypatch.setattr(Objective, "__init__", None)
    np.testing.assert_array_equal(multiply(), expected)


def test_jax_settings_are_part_of_the_trace():
    def loss(w):
        return half_square(jnp.outer(w, w) @ w)

    def program_text():
        return str(jax.make_jaxpr(lambda w: hvp.hvp(loss, w, w))(W))

    assert "HIGHEST" not in program_text()
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in program_text()


def test_closed_over_data_is_an_argument_and_not_a_constant():
    data = [jnp.full((50, 3), value) for value in (1.0, 2.0, 3.0)]

    @jax.custom_jvp
    def project(w):
        return w.sum()

    project.defjvp(lambda p, t: (project(*p), jnp.sum(jnp.sin(data[2] @ p[0]) * t[0].sum())))

    def loss(w):
        def step(total, _):
            return total + jax.jit(lambda w: jnp.sum(jnp.sin(data[1] @ w)))(w), None

        return half_square(data[0] @ w) + jax.lax.scan(step, 0.0, length=2)[0] + project(w)

    H = hvp.Hessian(loss, W)
    assert "50x3xf32" in (text := jax.jit(lambda H: H @ W).lower(H).as_text())
    assert not [line for line in text.splitlines() if "constant" in line and "50x3" in line]
    kept = call._traces.get(next(reversed(call._traces._entries)))
    assert len(kept._data) == 3


def test_closed_over_data_is_not_kept_alive():
    def run():
        data = jnp.ones((100, 3))
        hvp.Hessian(lambda w: half_square(jax.nn.relu(data @ w)), W) @ W
        return weakref.ref(data)

    reference = run()
    gc.collect()
    assert reference() is None


@pytest.mark.system
@pytest.mark.slow
def test_a_thousand_fresh_closures_compile_nothing_and_retain_little(compilations):
    def run(value):
        data = jax.device_put(np.full(3, value, np.float32))
        return np.asarray(hvp.Hessian(lambda w: jnp.sum(data * w**2) / 2, W) @ W)[0]

    run(0)
    gc.collect()
    compilations.clear()
    before = len(jax.live_arrays()), len(backend._living)
    assert [run(value) for value in range(1000)] == list(range(1000))
    gc.collect()
    assert compilations == []
    assert len(jax.live_arrays()) <= before[0] + 2
    assert len(backend._living) <= before[1]
    assert len(call._traces) <= 32


def test_threads_get_their_own_answers():
    def run(value):
        data = np.full(3, value, np.float32)
        return curvature(lambda w: jnp.sum(data * w**2) / 2)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(48))) == list(range(48))


def test_clear_caches_frees_traces_and_programs(compilations):
    curvature(half_square)
    hvp.clear_caches()
    assert len(call._traces) == 0
    gc.collect()
    compilations.clear()
    assert curvature(half_square) == 1
    assert compilations
