"""What each of two processes runs with a PyTorch module: `python -m ... PORT RANK`."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch

import hvp
from hvp._problems.torch.padding import _Judge
from hvp._problems.torch.rounding import Comparison
from tests.oracles import error
from tests.scaling import modules
from tests.scaling.modules import BATCHES, by_rows, loss, network
from tests.scaling.networks import Loader
from tests.scaling.two_processes import join_processes


def losses(model, batch):
    return model(batch["tokens"]).square().mean((1, 2))


def main(port, rank):
    join_processes(port, rank)
    own, expected = [BATCHES[:4], BATCHES[4:]][rank], modules.dense()

    def build(function=loss, batches=own, model=None):
        return hvp.Hessian.from_batches(function, model or network(), batches, sharding=by_rows())

    def only_in_the_second(*patch):
        return mock.patch.object(*patch) if rank else mock.patch.dict({})

    H = build()
    modules.assert_is(H, expected)
    assert "padded" in str(H.plan)
    top = hvp.eigsh(H, 1)
    assert error(top.values, np.linalg.eigvalsh(expected)[-1:]) < 1e-4
    solved = hvp.influence(H, losses, network(), BATCHES[0], BATCHES[1], damping=3.0)
    alone = hvp.influence(np.float32(expected), losses, network(), *BATCHES[:2], damping=3.0)
    assert error(solved.scores, alone.scores) < 2e-4
    if rank:  # It alone forgets which translations it has tried.
        hvp.clear_caches()
    modules.assert_is(build(batches=Loader([[], BATCHES][rank])), expected)

    with only_in_the_second(_Judge, "agrees", lambda *_: False):
        unpadded = build()
    modules.assert_is(unpadded, expected)
    assert "padded" not in str(unpadded.plan)
    with (
        only_in_the_second(Comparison, "first_fault", lambda *_: 0),
        pytest.raises(ValueError, match=r"Several processes.*its translation"),
    ):
        build(batches=Loader(BATCHES[rank : rank + 1]))
    with pytest.raises(ValueError, match=r"Several processes.*Square"):
        build(modules.untranslatable)
    with pytest.raises(RuntimeError, match=r"Process 1 cannot go on.*Square"):
        build([loss, modules.untranslatable][rank])
    with pytest.raises(ValueError, match="differ in what the loss computes"):
        build(lambda model, batch: (1 + rank) * loss(model, batch))
    with pytest.raises(ValueError, match="differ in a tensor that the loss reads"):
        build(lambda model, batch: torch.tensor([1.0, rank]).sum() * loss(model, batch), own[:1])
    other = network()
    other[2].bias.data += rank
    with pytest.raises(ValueError, match="differ in the parameters"):
        build(model=other)
    with pytest.raises((RuntimeError, TypeError)[rank], match="must be picklable"):
        build(batches=Loader([own[0] | {"name": (None, lambda: 0)[rank]}]))
    modules.assert_is(H, expected)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
