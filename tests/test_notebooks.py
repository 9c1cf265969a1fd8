"""The notebooks run from scratch, what their text claims is true, and they are fit to commit."""

import io
import re
import textwrap

import nbformat
import numpy as np
import pytest
from PIL import Image

from notebooks import refresh

STRICT = """
    import warnings

    import hvp

    warnings.simplefilter("error", hvp.ConvergenceWarning)
    del hvp, warnings
"""

# Each runs as a last cell, among the names that its notebook leaves behind.
CLAIMS = {
    "1-first-steps": """
        assert difference_error < 1e-3
        assert curvature(H.gradient) > 200 * curvature(v) > 0
        assert top.ok and lowest.ok and lowest.values[0] < 0
        assert newton.converged
        descent, damped = np.array(along["gradient"]), np.array(along["damped Newton"])
        assert descent[1] < damped[1]
        assert damped.argmin() > 2 * descent.argmin()
        assert stepped < descent.min()
        np.testing.assert_allclose(iterative, dense, rtol=1e-4)
        assert report.ok
    """,
    "2-spectrum": """
        assert outliers == {3: 2, 6: 5, 10: 9}
        assert top["after"][8] > 2 * max(top["after"][9], top["before"][0])
        assert lowest["before"] < 5 * lowest["after"] < 0

        np.testing.assert_allclose(top_of_G, top["after"], rtol=0.02)
        assert count_beyond(densities["Gauss-Newton G"], -3e-3) == 0
        rest = densities["the rest, H − G"]
        assert abs(rest.nodes).max() < 0.01 * top["after"][0]
        assert 0.7 < count_beyond(rest, 0.01) / count_beyond(rest, -0.01) < 1.4
        assert count_beyond(density_after, 3e-3) + count_beyond(density_after, -3e-3) < 0.1 * n

        total = traces["after training"]
        assert total.value > 3 * traces["before training"].value
        assert 0.4 < total.parts["first/kernel"][0] / total.value < 0.6
        assert outlier_share > 0.5
    """,
    "3-loss-surface": """
        true, modelled, near, far = (surface - H.value for _, surface in panels.values())
        inner = np.linalg.norm(plane, axis=1) < 0.16
        np.testing.assert_allclose(true[inner], modelled[inner], rtol=0.2, atol=1e-3)
        assert near.max() < levels[1]
        assert 0.3 < far.max() / true.max() < 3

        true, modelled = curves["top eigenvector"]
        assert true[0] < 0.5 * modelled[0] and true[-1] < 0.5 * modelled[-1]
        true, modelled = curves["random direction"]
        assert abs(true - modelled).max() < 0.1 * np.ptp(true)
        true, modelled = curves["lowest eigenvector"]
        assert 0.95 * H.value < true.min() < H.value < min(true[0], true[-1])

        np.testing.assert_allclose(curvatures.mean(), mean_eigenvalue, rtol=0.1)
        assert 0 < curvatures.min() < curvatures.max() < 0.01 * top.values[0]
    """,
    "4-edge-of-stability": """
        assert list(logs) == [0.2, 0.3, 0.4]
        for rate, log in [*logs.items(), (0.3, continued)]:
            ratio = log["sharpness"] * rate / 2
            assert ratio[0] < 0.9
            assert 0.98 < ratio[-1000:].mean() < 1.1
            # Single values are chaotic, so a few may stray.
            assert (abs(ratio[-1000:] - 1) < 0.1).mean() > 0.9
        assert all((np.diff(log["loss"][-1000:]) > 0).mean() > 0.1 for log in logs.values())
        late = [np.median(log["loss"][-500:]) for log in logs.values()]
        assert np.median(logs[0.2]["loss"][1000:1500]) > late[0] > late[1] > late[2]
        assert (np.diff(continued["loss"][:500]) < 0).all()

        assert warm < 0.5 * cold
        assert warm < unchecked < 0.7 * cold
    """,
    "5-newton-and-influence": """
        assert 1 <= price < 1.3
        newton_steps, newton_cost = needed.pop("Newton-CG")
        assert all(3 * newton_steps < steps for steps, _ in needed.values())
        _, lbfgs_cost = needed.pop("L-BFGS")
        adam_cost = min(cost for _, cost in needed.values())
        assert lbfgs_cost < min(newton_cost, adam_cost)
        assert 0.5 < newton_cost / adam_cost < 2

        assert optax.tree.norm(H.gradient) < 1e-3
        assert result.ok
        own = labels[N + chosen, None]
        assert (labels[helpful] == own).mean() > 0.5 > (labels[harmful] == own).mean()
        assert (labels[harmful[2:]] == predicted[chosen[2:], None]).mean() >= 0.3

        estimated, actual = changes[0.1]
        assert np.linalg.norm(actual - estimated) < 0.25 * np.linalg.norm(actual)
        estimated, actual = changes[1.0]
        assert np.corrcoef(estimated, actual)[0, 1] > 0.85
        assert (actual / estimated).max() > 2
    """,
    "6-pretrained-pytorch": """
        assert H.traceable and top.ok and len(shares) == 13
        assert max(shares.values()) > 3 / 13
        is_small = np.abs(density.nodes) < 0.05 * top.values[0]
        assert density.weights[is_small].sum() > 0.95 * density.weights.sum()
        np.testing.assert_allclose(curvature, top.values[0], rtol=0.05)
    """,
    "7-laplace": """
        assert 0.8 < ratio < 1.2
        at_data, in_gap, beyond = np.interp([-1.4, 0, 3.5], grid, spread)
        assert 1.5 * at_data < in_gap < beyond
        assert (abs(mean - jnp.sin(2 * grid)) > 2 * spread).any()
        assert history[-1, 0] > history[0, 0] + 4 * history[-1, 1]
        assert max(prior.values()) > 2 * min(prior.values())
        assert abs(estimated.value - dense) < 3 * estimated.stderr < factored - dense
    """,
    "8-adam-in-pytorch": """
        for rate, log in logs.items():
            assert log[2] * rate < 30
            assert 35 < np.mean(log[-20:]) * rate < 40
        assert max(plain[-20:]) < 0.01 * min(logs[1e-3][-20:])
    """,
}

each_notebook = pytest.mark.parametrize("path", refresh.NOTEBOOKS, ids=lambda path: path.stem)


def code_cell(source):
    return nbformat.v4.new_code_cell(textwrap.dedent(source))


# CI runs the first steps, and PyTorch's.
@pytest.mark.system
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=() if path.stem[0] in "16" else pytest.mark.slow)
        for path in refresh.NOTEBOOKS
    ],
)
def test_notebook_runs_and_its_claims_hold(path, monkeypatch):
    if "pytorch" in path.stem:
        pytest.importorskip("transformers")
    # The other tests turn XLA's optimizations off, and a reader does not.
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    notebook = refresh.read(path)
    committed_pictures = len(refresh.pictures(*notebook.cells))
    notebook.cells = [code_cell(STRICT), *notebook.cells, code_cell(CLAIMS[path.stem])]
    refresh.execute(notebook)
    assert refresh.complaints(notebook) == ""
    assert len(refresh.pictures(*notebook.cells)) == committed_pictures


def test_every_notebook_has_claims_and_is_listed():
    assert [path.stem for path in refresh.NOTEBOOKS] == list(CLAIMS)
    listing = (refresh.FOLDER / "README.md").read_text(encoding="utf-8")
    assert re.findall(r"\]\((\S+)\.ipynb\)", listing) == list(CLAIMS)


@each_notebook
def test_committed_notebook_is_executed_small_and_clean(path):
    notebook = refresh.read(path)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run python notebooks/refresh.py"
    assert len(refresh.pictures(*notebook.cells)) >= 2
    assert path.stat().st_size < 150_000

    assert notebook.metadata == refresh.METADATA
    assert all(set(cell.metadata) <= {"tags"} for cell in notebook.cells)
    assert refresh.complaints(notebook) == ""
    for output in refresh.outputs(*notebook.cells):
        assert output.output_type != "error"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<!\S)/\w+/|at 0x", text), "a path or an address"


@each_notebook
def test_links_lead_to_files(path):
    prose = "\n".join(c.source for c in refresh.read(path).cells if c.cell_type == "markdown")
    targets = re.findall(r"\]\((?!https:)([^)#]+)", prose)
    assert targets
    assert [target for target in targets if not (path.parent / target).exists()] == []


def test_readme_picture_is_that_of_one_notebook():
    tagged = [refresh.readme_picture(refresh.read(path)) for path in refresh.NOTEBOOKS]
    assert list(filter(None, tagged)) == [refresh.README_PICTURE.read_bytes()]
    assert refresh.README_PICTURE.stat().st_size < 60_000


def test_shrinking_keeps_the_picture():
    ramp = np.linspace(0, 255, 300).astype(np.uint8)
    pixels = np.stack([ramp, ramp[::-1], ramp // 2], axis=-1)[None].repeat(20, axis=0)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    small = Image.open(io.BytesIO(refresh.shrink(file.getvalue())))
    assert small.mode == "P"
    np.testing.assert_allclose(np.asarray(small.convert("RGB"), float), pixels, atol=4)
