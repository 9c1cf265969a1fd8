"""The PyTorch side of the benchmark works on the same Hessians."""

import importlib

import jax
import numpy as np
import pytest

import hvp
from benchmarks import tables
from benchmarks.figures import Card
from benchmarks.timing import Run
from benchmarks.workloads import problem
from tests.compiler.cases import quick_and_system


@pytest.fixture
def peers(torch):
    return importlib.import_module("benchmarks.torch_peers")


@pytest.mark.parametrize("name", quick_and_system(["vgg"], ["lenet", "resnet18", "bigconv", "gpt"]))
def test_pytorch_in_float64_gives_our_product(name, peers, torch):
    translate = peers.TRANSLATIONS[name]
    loss, params, *args = problem(name, tiny=True)
    rng = np.random.default_rng(0)
    vector = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), params)
    ours = hvp.hvp(loss, params, vector, *args, precision="highest")

    def in_pytorch_layout(tree):
        return [leaf.detach().double() for leaf in translate(tree, *args).model.parameters()]

    workload = translate(params, *args).to("cpu")
    workload.model.double()
    if workload.inputs.is_floating_point():
        workload.inputs = workload.inputs.double()
    theirs = workload.product(in_pytorch_layout(params), in_pytorch_layout(vector))
    actual, expected = (
        torch.cat([leaf.flatten() for leaf in leaves])
        for leaves in (in_pytorch_layout(ours), theirs)
    )
    assert len(expected) == sum(leaf.size for leaf in jax.tree.leaves(params))
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.system
def test_the_data_set_gives_every_figure_of_its_table(torch, monkeypatch):
    pytest.importorskip("transformers")
    from benchmarks import data_sets

    monkeypatch.setattr(data_sets, "_TRAINING_STEPS", 30)
    found = [
        x | {"item": f"data-sets/{side}", "card": "cpu"}
        for side, measure in (("hvp", data_sets.ours), ("pytorch", data_sets.rival))
        for x in measure(Run(tiny=True))
    ]
    cells = [x for row in tables.TABLES["data-sets"](Card("cpu", found)) for x in row[:3]]
    assert tables.DASH not in cells
