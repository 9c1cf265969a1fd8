"""The square of a modulus or of a norm has its true curvature at zero."""

import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from tests.oracles import error, normal, standard_promotion

SQUARES = {
    "power": lambda x: x**2,
    "real power": lambda x: x**2.0,
    "square": jnp.square,
    "product": lambda x: x * x,
}
ROOTS = {
    "modulus": lambda w: jnp.abs(jnp.fft.fft(w, norm="ortho")).T,
    "norm": lambda w: jnp.linalg.norm(w, axis=0),
}


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("square", SQUARES)
def test_the_curvature_at_zero_and_elsewhere(square, root):
    def loss(w):
        return SQUARES[square](ROOTS[root](w)).sum() / 2

    v = normal(0, 2, 3)
    with standard_promotion():
        for w in (0 * v, normal(1, 2, 3)):
            assert error(hvp.hvp(loss, w, v), v) < 1e-6


def test_the_root_of_a_negative_number_stays_nan():
    assert np.isnan(hvp.Hessian(lambda w: (jnp.sqrt(w) ** 2).sum(), -np.ones(2, np.float32)).value)
