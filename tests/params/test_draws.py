"""The random vectors are as good as independent, and the same in every layout."""

import jax
import numpy as np
import pytest
import scipy.stats

from hvp._params import draws, layout
from hvp._params.selection import space_of
from hvp._params.space import Space
from hvp._params.trees import take_apart

SEED = np.uint32([0, 1])
SIDE = 1024


def block(draw, size=SIDE, count=SIDE):
    space = Space.flat(size, np.float32)
    return np.asarray(jax.jit(lambda: draw(space, SEED, 0, count))()[0], np.float64)


def test_normal_entries_are_normal():
    assert scipy.stats.kstest(block(draws.normal_block).ravel(), "norm").pvalue > 0.01


@pytest.mark.parametrize("draw", [draws.normal_block, draws.sign_block])
def test_no_direction_or_frequency_stands_out(draw):
    sample = block(draw)
    # The singular values of a square matrix of independent entries follow a quarter circle.
    singular = np.linalg.svd(sample, compute_uv=False) / np.sqrt(SIDE)
    assert singular[0] < 2.03
    assert (
        scipy.stats.kstest(
            singular / 2, lambda x: 2 * scipy.stats.semicircular.cdf(x) - 1
        ).statistic
        < 0.01
    )
    power = np.abs(np.fft.rfft(block(draw, SIDE**2, 1)[0])) ** 2 / SIDE**2
    assert power.max() < np.log(len(power)) + 6


def test_neighbours_are_independent_in_fours():
    signs = block(draws.sign_block)
    for gap in (1, 2, 16, 256):
        a, b, c, d = (signs[:, np.arange(SIDE) ^ (gap * i)] for i in range(4))
        for product, copies in ((a * b, 2), (a * b * c * d, 4)):
            assert abs(product.mean()) < 4 * np.sqrt(copies / product.size)


def test_pieces_hold_the_entries_of_the_flat_vector():
    shapes = {"a": (3,), "b": (4, 5, 6), "c": (), "d": (2, 3, 4, 5), "e": (7, 2)}
    tree = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    wrt = dict.fromkeys(tree, True) | {"d": np.arange(12).reshape(3, 4, 1) % 5 > 1}
    whole = space_of(*take_apart(tree), wrt)
    cut = Space(whole.dtype, whole.segments, layout.Layout(apart=(1, 3)), whole.template)
    found, expected = (
        jax.jit(lambda s=s: s.to_flat(draws.normal(s, SEED, 3)))() for s in (cut, whole)
    )
    np.testing.assert_array_equal(found, expected)
