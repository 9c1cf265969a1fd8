"""The manual's recipe for a language model gives what PyTorch's float64 gradients give."""

import copy

import numpy as np
import pytest

from tests.oracles import error, standard_promotion
from tests.test_readme import ROOT, run_page

pytestmark = [pytest.mark.system, pytest.mark.slow]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_lora(torch, monkeypatch):
    pytest.importorskip("peft")
    with standard_promotion():
        page = run_page(ROOT / "docs" / "influence.md", monkeypatch)
    model = copy.deepcopy(page.model).double()
    adapter = [x for x in model.parameters() if x.requires_grad]

    def jacobian(losses, batch):
        values = losses(model, batch)
        rows = (torch.autograd.grad(x, adapter, retain_graph=True) for x in values.flatten())
        flat = torch.stack([torch.cat([x.flatten() for x in row]) for row in rows])
        return flat.reshape(*values.shape, -1).numpy()

    train = np.concatenate([jacobian(page.token_losses, batch) for batch in page.texts])
    system = np.float64(page.K.shift(page.damping).to_dense())
    solutions = np.linalg.solve(system, jacobian(page.completion_loss, page.queries).T)
    scores = -np.einsum("pi,jtp->ijt", solutions, train)
    order = np.argsort(-abs(scores.sum(2)), 1)[:, :3]
    np.testing.assert_array_equal(page.found.indices, order)
    assert error(page.found.scores, np.take_along_axis(scores, order[..., None], 1)) < 1e-3
