"""A function's value, gradient and Hessian-vector product in float64, found in three ways."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import hvp
from hvp._problems.torch.translation import translate


class Respelled(TorchFunctionMode):
    def __init__(self, spellings):
        super().__init__()
        self.spellings = spellings

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in self.spellings:
            result = self.spellings[function](*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        return function(*args, **kwargs or {})


def respelled(function, spellings):
    def run(*args):
        with Respelled(spellings), sdpa_kernel(SDPBackend.MATH):
            return function(*args)

    return run


def noise(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def _scalar(y, library):
    """Every entry gets a slope and a curvature of its own."""
    y = y.reshape(-1)
    return library.sin(y + library.asarray(noise(len(y), seed=1).numpy())).sum()


def _gradient(function, x, **options):
    value = _scalar(function(x), torch) + 0 * x.sum()
    return value.detach(), torch.autograd.grad(value, x, **options)[0].to_dense()


def value_of(function, x):
    return _scalar(function(x.clone().requires_grad_()), torch).detach()


def slope(function):
    """A function that differentiates this one inside, by a backward pass."""
    return lambda x: torch.autograd.grad(_scalar(function(x), torch), x, create_graph=True)[0]


def fitted(function, x):
    """Its cotangent is exactly zero at x, as at a perfect fit, or in a product with a Jacobian."""
    target = function(x).detach()
    return lambda x: (function(x) - target).square().sum()


def tangent(function):
    """A function that differentiates this one inside, in forward mode."""
    return lambda x: torch.func.jvp(function, (x,), (x.cos(),))[1]


def by_double_backward(function, x):
    x = x.clone().requires_grad_()
    value, gradient = _gradient(function, x, create_graph=True)
    along = ((gradient + 0 * x) * noise(*x.shape, seed=2)).sum()
    (product,) = torch.autograd.grad(along, x)
    return value, gradient.detach(), product


def by_differences(function, x):
    """The product comes from PyTorch's gradients at four points around x."""

    def at(step):
        return _gradient(function, (x + step * noise(*x.shape, seed=2)).requires_grad_())

    h = 1e-4
    near, far = (at(step)[1] - at(-step)[1] for step in (h, 2 * h))
    return *at(0), (8 * near - far) / (12 * h)


def by_translation(function, x):
    def scalar(x):
        return _scalar(translation(x).astype(float), jnp)

    def derivatives(x, v):
        (value, gradient), (_, product) = jax.jvp(jax.value_and_grad(scalar), (x,), (v,))
        return value, gradient, product

    translation = translated(function, x)
    with jax.enable_x64():
        return jax.jit(derivatives)(x.numpy(), noise(*x.shape, seed=2).numpy())


def by_compiler(function, x):
    """The library's own product. Its rewrites settle ties in a pool, which JAX leaves open."""
    translation = translated(function, x)
    with jax.enable_x64():
        return hvp.hvp(
            lambda x: _scalar(translation(x), jnp), x.numpy(), noise(*x.shape, seed=2).numpy()
        )


def translated(function, x):
    """The translation of the operations that a function runs, its backward passes included."""
    stops = {torch.Tensor.detach: lambda x: torch.ops.hvp.stop_gradient(x.detach())}
    run = respelled(lambda x: function(x.requires_grad_()), stops)
    module = make_fx(run, _error_on_data_dependent_ops=False)(x.clone())
    names = [node.target for node in module.graph.nodes if node.op == "get_attr"]
    constants = [getattr(module, name) for name in names]

    def replay(x, *given):
        interpreter = torch.fx.Interpreter(module)
        interpreter.fetch_attr = dict(zip(names, given, strict=True)).get
        return [interpreter.run(x.clone())]

    translation = translate(replay, [x, *constants])
    return lambda x: translation(x, *(jnp.asarray(c.detach().numpy()) for c in constants))[0]


def assert_same(found, expected, most=1e-9):
    for name, a, b in zip(
        ("value", "gradient", "product"), found, map(np.asarray, expected), strict=True
    ):
        assert np.isfinite(b).all(), f"the expected {name} is not finite"
        np.testing.assert_allclose(a, b, rtol=0, atol=most * (1 + abs(b).max()), err_msg=name)
