"""An FFT of a few modes becomes matmuls, and only where that keeps the answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import fft

import hvp
from benchmarks import workloads
from tests.compiler.cases import bound
from tests.oracles import error, exact_product, normal, random_like, standard_promotion, to_float64

FIELD = normal(0, 3, 8, 7, 10) / 4


@pytest.fixture(autouse=True)
def small_grids(configure):
    configure(fewest_fourier_entries=1)


def rewritten(H):
    """How many FFTs became matmuls."""
    lines = [line for line in H.plan.rewrites if "FFT" in line]
    return sum(int(line.partition("×")[2].rstrip(")") or 1) for line in lines)


def matmuls_in(layer):
    """Counted in a float64 Hessian whose product is stock autodiff's."""

    def loss(x):
        with standard_promotion():
            y = layer(x)
            place = jnp.arange(y.size, dtype=x.dtype).reshape(y.shape)
            return jnp.sum(jnp.sin(y.real + place) * jnp.cos(y.imag - 2 * place))

    v = random_like(FIELD)
    with jax.enable_x64():
        H = hvp.Hessian(loss, to_float64(FIELD))
        found = np.asarray(H @ v)
    assert error(found, exact_product(loss, FIELD, v)) < 1e-11
    return rewritten(H)


def modes(x, *shape):
    """Complex numbers with no symmetry, so that the zero and Nyquist modes are not real."""
    corner = x[tuple(map(slice, (3, *shape)))]
    return lax.complex(corner, jnp.cos(3 * corner))


def zeros(x, *shape):
    return jnp.zeros((3, *shape), modes(x).dtype)


def corners(x, norm=None):
    spectrum = fft.rfft2(x, axes=(1, 2), norm=norm)
    kept = jnp.zeros_like(spectrum).at[:, :2, :2].set(spectrum[:, :2, :2] ** 2)
    kept = kept.at[:, -2:, :2].set(1j * spectrum[:, -2:, :2])
    return fft.irfft2(kept, x.shape[1:3], (1, 2), norm)


def centred(x):
    kept = fft.fftshift(fft.rfft2(x), -2)[..., 2:5, :2] ** 2
    return fft.irfft2(fft.ifftshift(jnp.pad(kept, [(0, 0), (0, 0), (2, 2), (0, 4)]), -2))


def joined(x):
    return fft.ifft(jnp.concatenate([modes(x, 2), zeros(x, 6, 7, 10), modes(-x, 1)], 1), axis=1)


def updated(x, start):
    return fft.irfft(
        lax.dynamic_update_slice_in_dim(zeros(x, 8, 7, 6), modes(x, 8, 7, 2), start, 3)
    )


def written_twice(x, second, how="set"):
    first = zeros(x, 8, 7, 12).at[..., 1:4].set(modes(x, 8, 7, 3))
    return fft.irfft(getattr(first.at[..., second], how)(modes(-x)[..., second]))


def scaled(x):
    spectrum = fft.fft(x) / x.sum()
    return spectrum[..., :3] * (spectrum * 1j + spectrum)[:1, ..., 1:4]


ONE = {
    "lowest modes": lambda x: fft.rfft(x)[..., :3],
    "up to Nyquist": lambda x: fft.rfft(x)[..., 4:],
    "odd length": lambda x: fft.rfft(x, axis=2, norm="forward")[:, :, 2:],
    "longer than the data": lambda x: fft.rfft(x, 15)[..., 1:4],
    "three axes": lambda x: fft.rfftn(x, axes=(1, 2, 3))[:, -3:, 1:3, :2],
    "axes out of order": lambda x: fft.rfft2(x, axes=(3, 1))[:, :2, :, -3:],
    "complex": lambda x: fft.fft2(modes(x))[..., -2:, :4],
    "complex inverse": lambda x: fft.ifft(modes(x), axis=1, norm="ortho")[:, 3:6],
    "scaled and summed": scaled,
    "padded by irfft": lambda x: fft.irfft(modes(x, 8, 7, 3), 12),
    "padded to an odd length": lambda x: fft.irfftn(modes(x, 2, 3, 2), (5, 6, 7), (1, 2, 3)),
    "zeros before Nyquist": lambda x: updated(x, 4),
    "last mode of an odd length": lambda x: fft.irfft(
        zeros(x, 8, 7, 6).at[..., 4:].set(modes(x, 8, 7, 2)), 11
    ),
    "joined": joined,
    "overwritten": lambda x: written_twice(x, slice(5)),
    "added": lambda x: written_twice(x, slice(2, 6), "add"),
    "in a loop": lambda x: lax.scan(
        lambda x, _: (x + fft.irfft(modes(x, 8, 7, 2), 10), 0), x, None, 2
    )[0],
}
TWO = {
    "corners": corners,
    "orthonormal": lambda x: corners(x, "ortho"),
    "centred": centred,
    "low-pass": lambda x: fft.irfft(fft.rfft(x)[..., :2], 10),
}
LEFT = {
    "all modes": lambda x: fft.irfft(fft.rfft(x) ** 2),
    "most modes": lambda x: fft.rfft(x)[..., :5],
    "also read whole": lambda x: (y := fft.rfft(x))[..., :2] * y.sum(),
    "every third mode": lambda x: fft.rfft(x)[..., ::3],
    "part of the batch": lambda x: fft.rfft(x)[:1],
    "divisor": lambda x: fft.ifft(1 / (1 + zeros(x, 8, 7, 10).at[..., :2].set(modes(x, 8, 7, 2)))),
    "padded with ones": lambda x: fft.ifft(
        jnp.pad(modes(x, 8, 7, 2), [(0, 0)] * 3 + [(0, 8)], constant_values=1)
    ),
    "overwritten in part": lambda x: written_twice(x, slice(2, 6)),
    "written out of bounds": lambda x: updated(x, 5),
    "written where the data say": lambda x: updated(x, jnp.argmax(x[0, 0, 0, :4])),
}


@pytest.mark.parametrize("name", ONE | TWO | LEFT)
def test_spellings(name):
    assert matmuls_in((ONE | TWO | LEFT)[name]) == (name in ONE) + 2 * (name in TWO)


@pytest.mark.parametrize("precision", ["mixed", "fast"])
def test_a_whole_network(precision, gpu_rewrites):
    loss, params, *args = workloads.problem("fourier", tiny=True)
    v = random_like(params)
    H = hvp.Hessian(loss, params, *args, precision=precision)
    with standard_promotion():
        expected = exact_product(loss, params, v, *args)
    assert error(H @ v, expected) < bound(precision, 1e-5)
    assert rewritten(H) == 4


def test_pytorch(torch):
    def loss(weights, x):
        spectrum = torch.fft.rfftn(x * weights[0, 0], dim=(1, 2, 3), norm="ortho")
        kept, ends = torch.zeros_like(spectrum), (slice(2), slice(-2, None))
        for rows in ends:
            for columns in ends:
                corner = spectrum[:, rows, columns, :2]
                kept[:, rows, columns, :2] = corner * torch.view_as_complex(weights)
        y = torch.fft.irfftn(kept, x.shape[1:])
        return torch.fft.fftshift(torch.fft.fft(y.sin()), -1)[..., 3:7].real.square().sum()

    problem = loss, torch.tensor(normal(1, 2, 2)), torch.tensor(FIELD)
    H, v = hvp.Hessian(*problem, precision="highest"), torch.tensor(normal(2, 4))
    assert error(H @ v, hvp.Hessian(*problem, method="pytorch", precision="highest") @ v) < 1e-5
    assert rewritten(H) == 3


def test_a_function_that_is_applied_to_some_modes_is_no_overwriting():
    def loss(w, data):
        low = fft.rfft(data).at[:, :8].apply(jnp.conj)[:, :8]
        return jnp.sum((w * fft.irfft(low, 1024)) ** 2)

    w, data = np.ones(1024, np.float32), normal(0, 64, 1024)
    low = np.fft.irfft(np.fft.rfft(data)[:, :8].conj(), 1024)
    with standard_promotion():
        assert error(hvp.hvp(loss, w[None], w, data), 2 * (low**2).sum(0)) < 1e-3
