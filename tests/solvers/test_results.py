import dataclasses
import json
import os
from pathlib import Path

import jax
import matplotlib.figure
import numpy as np
import pytest

import hvp
from tests.solvers.planted import TREE, N, host, matrix, over_tree, spectrum, vector

DENSE = matrix(spectrum(5, 4, 3, rest=(1, 2)))
SAVED = Path(__file__).parent / "saved"
ODD_NAME = r"<b>$\oops_^$</b>"


@pytest.fixture
def ax():
    return matplotlib.figure.Figure().subplots()


@pytest.fixture
def by_odd_leaf():
    like = {"z": np.zeros(1, np.float32), ODD_NAME: np.zeros(2, np.float32)}
    return hvp.trace(hvp.as_operator(np.diag([1.0, 2, -7]), like=like), by="leaf")


@pytest.mark.parametrize(
    "compute",
    [
        lambda: hvp.eigsh(DENSE, 3),
        lambda: hvp.lanczos(DENSE, 30),
        lambda: hvp.lanczos(DENSE, 30, keep_basis=False),
        lambda: hvp.cg(DENSE, vector()),
        lambda: hvp.minres(DENSE, vector(N, 4)),
        lambda: hvp.density(DENSE),
        lambda: hvp.trace(DENSE),
        lambda: hvp.trace(over_tree(DENSE), by="leaf"),
        lambda: hvp.diagonal(DENSE),
    ],
)
def test_round_trip(compute, tmp_path):
    result = compute()
    with jax.transfer_guard("disallow"):
        result.save(tmp_path / "result")
        loaded = hvp.load(str(tmp_path / "result"))
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), result, loaded)
    assert (repr(loaded), loaded._repr_html_()) == (repr(result), result._repr_html_())
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.ok = False


def test_loaded_tree_is_a_dict_by_path_that_operators_accept(tmp_path):
    A = over_tree(DENSE)
    hvp.cg(A, A.unflatten(vector())).save(tmp_path / "x.npz")
    x = hvp.load(tmp_path / "x.npz").x
    assert {path: leaf.shape for path, leaf in x.items()} == {
        f"layer/{name}": leaf.shape for name, leaf in TREE["layer"].items()
    }
    np.testing.assert_allclose(A.flatten(A @ x), vector(), atol=1e-3)


def test_loaded_result_is_a_warm_start(tmp_path):
    cold = hvp.eigsh(DENSE, 3)
    cold.save(tmp_path / "top.npz")
    warm = hvp.eigsh(DENSE, 3, init=hvp.load(tmp_path / "top.npz"))
    np.testing.assert_allclose(warm.values, [5, 4, 3], rtol=1e-5)
    assert warm.products < cold.products


def test_files_of_format_1_still_load(tmp_path):
    # All are of diag(1, 2, 5, 6, 7): row 0 and row 2 of a 3×2 leaf "w/z", then the leaf "b".
    diagonal = np.array([1.0, 2, 5, 6, 7])
    loaded = {path.stem: hvp.load(path) for path in SAVED.glob("*.npz")}
    assert all(result.ok for result in loaded.values())
    loaded["eigsh"].save(tmp_path / "again.npz")
    for top in (loaded["eigsh"], hvp.load(tmp_path / "again.npz")):
        np.testing.assert_allclose(top.values, [7, 6], rtol=1e-6)
        np.testing.assert_allclose(np.abs(top.vectors), np.eye(5)[:, [4, 3]], atol=1e-6)
        np.testing.assert_allclose(
            np.abs(top.vector(1)["w/z"]), [[0, 0], [0, 0], [0, 1]], atol=1e-6
        )
        np.testing.assert_allclose(np.abs(top.vector(0)["b"]), [1], atol=1e-6)
    basis = host(loaded["lanczos"].basis)
    np.testing.assert_allclose(diagonal @ basis**2, loaded["lanczos"].alpha, rtol=1e-5)
    np.testing.assert_allclose(loaded["solve"].x["w/z"], [[1, 1 / 2], [0, 0], [1 / 5, 1 / 6]], 1e-4)
    np.testing.assert_allclose(loaded["density"].evaluate(diagonal, 0.1), 0.7979, rtol=1e-3)
    assert [(path, part[0]) for path, part in loaded["trace"].parts.items()] == [
        ("w/z", 14),
        ("b", 7),
    ]
    np.testing.assert_array_equal(loaded["diagonal"].value, diagonal)


def test_truncated_or_altered_file_never_loads_wrongly(tmp_path):
    whole, path = (SAVED / "diagonal.npz").read_bytes(), tmp_path / "bad.npz"
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated or damaged"):
            hvp.load(path)
    path.write_bytes(whole.replace(np.float32([5, 6]).tobytes(), np.float32([5, 9]).tobytes()))
    with pytest.raises(ValueError, match="truncated or damaged"):
        hvp.load(path)


def rewritten(path, arrays=None, **changes):
    with np.load(SAVED / "eigsh.npz") as file:
        members = dict(file) | (arrays or {})
    header = json.loads(str(members.pop("header"))) | changes
    np.savez(path, header=json.dumps(header), **members)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("eigenvalues"), "not a result saved by hvp"),
        (lambda path: np.savez(path, values=np.ones(3)), "not a result saved by hvp"),
        (lambda path: np.savez(path, header=np.array([{}])), "not a result saved by hvp"),
        (lambda path: rewritten(path, version=2), "version 2, from a newer release"),
        (lambda path: rewritten(path, kind="novelty"), "'novelty', from a newer release"),
        (lambda path: rewritten(path, {"vectors": np.ones((4, 2))}), "damaged.*shape"),
        (lambda path: rewritten(path, {"values": np.array([{}])}), "damaged.*pickle"),
    ],
)
def test_foreign_or_newer_file(write, message, tmp_path):
    write(tmp_path / "bad.npz")
    with pytest.raises(ValueError, match=message):
        hvp.load(tmp_path / "bad.npz")


def test_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("no space left")

    path = tmp_path / "result.npz"
    hvp.load(SAVED / "eigsh.npz").save(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        hvp.load(SAVED / "trace.npz").save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_saving_that_cannot_work_says_why(tmp_path):
    result = hvp.load(SAVED / "diagonal.npz")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        result.save(tmp_path / "missing" / "result.npz")
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        result.save(tmp_path)
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda r: r.save(tmp_path / "result.npz"))(result)
    with pytest.raises(ValueError, match="stacked"):
        jax.tree.map(lambda leaf: leaf[None], result).save(tmp_path / "result.npz")


def test_text_names_the_status():
    result = hvp.load(SAVED / "eigsh.npz")
    assert "values=[7.000000, 6.000000]" in repr(result)
    assert "status=CONVERGED" in repr(result)
    assert "values=<float32[2]>" in repr(jax.eval_shape(lambda r: r, result))


def test_leaf_names_stay_text(by_odd_leaf, ax):
    page = by_odd_leaf._repr_html_()
    assert r"<td>&lt;b&gt;$\oops_^$&lt;/b&gt;</td><td>3</td>" in page
    assert by_odd_leaf.plot(ax) is ax
    ax.figure.draw_without_rendering()  # as mathematics, the name would not parse
    assert [label.get_text() for label in ax.get_yticklabels()] == [ODD_NAME, "z"]
    assert [bar.get_width() for bar in ax.patches] == [3, -7]


def test_trace_plot_keeps_the_largest_leaves(by_odd_leaf, ax):
    by_odd_leaf.plot(ax, most=1)
    assert [bar.get_width() for bar in ax.patches] == [-7]
    assert "1 of 2" in ax.get_xlabel()
    with pytest.raises(ValueError, match='by="leaf"'):
        hvp.trace(DENSE).plot(ax)


def test_eigenvalue_plot(ax):
    result = hvp.eigsh(DENSE, 3)
    assert result.plot(ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), result.values)
    np.testing.assert_array_equal(ax.figure.axes[1].lines[0].get_ydata(), result.residuals)
    assert ax.get_ylim()[0] < 0 < ax.get_ylim()[1]


@pytest.mark.parametrize("xscale", ["linear", "symlog"])
def test_density_plot_shows_a_small_negative_tail(xscale, ax):
    assert hvp.density(matrix(spectrum(100, -0.05))).plot(ax, xscale=xscale) is ax
    assert (ax.get_xscale(), ax.get_yscale()) == (xscale, "log")
    curve, nodes = ax.lines[:2]
    np.testing.assert_allclose(np.trapezoid(curve.get_ydata(), curve.get_xdata()), 1, rtol=0.01)
    np.testing.assert_allclose(nodes.get_xdata().min(), -0.05, atol=1e-3)


def test_a_second_density_does_not_clip_the_first(ax):
    hvp.density(matrix(spectrum(100, -0.05))).plot(ax, label="wide")
    limits = ax.get_xlim()
    hvp.density(DENSE).plot(ax, label="narrow")
    assert ax.get_xlim() == limits
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["wide", "narrow"]
    assert len({line.get_color() for line in ax.get_legend().get_lines()}) == 2


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::hvp.ConvergenceWarning")
@pytest.mark.parametrize("entry", [0, 2, np.nan])
def test_plots_of_degenerate_results(entry):
    dense = np.diag(np.full(N, entry))
    spread, top = hvp.density(dense), hvp.eigsh(dense, 3)
    axes = matplotlib.figure.Figure().subplots(3)
    spread.plot(axes[0]), spread.plot(axes[1], xscale="symlog"), top.plot(axes[2])
    axes[0].figure.draw_without_rendering()
    assert [bool(ax.texts) for ax in axes] == [np.isnan(entry)] * 3
