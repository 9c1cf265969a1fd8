"""Whatever is drawn has PyTorch's float64 product. `HVP_SEEDS=500` makes the long form longer."""

import os
import warnings

import jax
import numpy as np
import pytest

import hvp
from tests.oracles import normal
from tests.torch_models.random_losses import draw
from tests.torch_models.reference import Loader, over_batches, products_of

QUICK, SYSTEM, LONG = 6, 30, int(os.environ.get("HVP_SEEDS", "300"))
MARKS = [[]] * QUICK + [[pytest.mark.system]] * (SYSTEM - QUICK)
MARKS += [[pytest.mark.system, pytest.mark.slow]] * (LONG - SYSTEM)
UNTRANSLATED = {"its own backward", "selected rows", "hashed labels"}


def product(case, v):
    if case.way == "hvp":
        return hvp.hvp(case.loss, case.model, v, *case.batches)
    if case.way == "one batch":
        return hvp.Hessian(case.loss, case.model, *case.batches) @ v
    batches = Loader(case.batches) if case.way == "a loader" else case.batches
    method = "pytorch" if case.way == "pytorch" else "autodiff"
    options = {"method": method, "weight": lambda batch: len(batch[1])}
    return hvp.Hessian.from_batches(case.loss, case.model, batches, **options) @ v


@pytest.mark.parametrize("seed", [pytest.param(i, marks=x) for i, x in enumerate(MARKS)])
def test_against_float64(seed):
    if seed % 50 == 49:  # or the long form's programs would use up the process's memory maps
        hvp.clear_caches(), jax.clear_caches()
    case = draw(seed)
    v = normal(seed, sum(p.numel() for p in case.model.parameters()))
    weights = [len(y) for _, y in case.batches]
    expected = over_batches(case.oracle, case.model, v, case.batches, weights)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if {"its own backward", "torch.func"} <= set(case.names):
            with pytest.raises(RuntimeError, match="setup_context"):  # PyTorch's own refusal
                product(case, v)
            return
        found = np.asarray(product(case, v))
    # On a saturated softmax, PyTorch's own float32 has lost more digits than that.
    own = [
        w * products_of(case.oracle, case.model, x)(v)
        for x, w in zip(case.batches, weights, strict=True)
    ]
    most = 1e-4 * np.linalg.norm(expected) + 10 * np.linalg.norm(sum(own) / sum(weights) - expected)
    assert np.linalg.norm(found - expected) <= most + 1e-7, case.names
    slower = [str(x.message) for x in caught if "slower" in str(x.message)]
    assert not slower or UNTRANSLATED & set(case.names), case.names
