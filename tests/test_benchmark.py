"""The benchmark's arithmetic, and that it runs. Nothing here depends on how long anything takes."""

import pytest

from benchmarks import certified, measure
from benchmarks.tables import Tables


def test_the_tables_derive_their_figures_from_the_rows():
    common = {"workload": "vgg", "device": "a GPU", "jax": "1"}
    start = {"first_build_seconds": 3.2, "first_product_seconds": 9.9}
    rows = [
        {"method": "stock", "ms": 4.0, "error": 0.012},
        {"method": "gradient", "ms": 2.0},
        {"method": "mixed", "ms": 2.5, "error": 6e-4, "gib": 0.5, "build_ms": 10.0, **start},
        {"method": "tenfold", "ms": 20.0, "gib": 4.5},
        {"method": "cg, fast", "ms": 30.0, "products": 9, "error": 7e-5},
        {"workload": "lstm", "method": "stock", "ms": 6.0, "error": 5e-4},
        {"workload": "lstm", "method": "fast", "ms": 2.0, "error": 3e-4},
        {"peer": "compile", "method": "jvp(grad)", "failed": "RuntimeError", "torch": "2"},
    ]
    text = str(Tables(common | row for row in rows))
    for expected in (
        "Measured on a GPU with jax 1, torch 2.",
        "| vgg | 4 ms, 1.2e-02 | 2.5 ms, 1.60×, 6.0e-04 | – |",
        "| stock gradient | 2 ms |",
        "| mixed: compiling | 3 s + 10 s |",
        "| 10 ms, 7 |",
        "| time | 8.0× |\n| memory | 9.0× |",
        "| `torch.compile` | failed |",
        "| lstm | 6 ms, 5.0e-04 | – | 2 ms, 3.00×, 3.0e-04 |",
        "| vgg: damped `cg` | – | – | 30 ms, 9 products, 7e-05 |",
    ):
        assert expected in text
    assert "| fast" not in text


@pytest.mark.system
def test_every_method_of_the_benchmark_computes_the_same_thing(monkeypatch):
    monkeypatch.setattr(measure, "milliseconds", lambda function: function() is not None)
    rows = {row["method"]: row for row in measure.products("lenet", tiny=True)}
    assert max(rows[method]["error"] for method in ("mixed", "fast", "stock", "hvp()")) < 1e-2
    assert rows["top ten, tight"]["eigenvalues"] == pytest.approx(
        rows["SciPy"]["eigenvalues"], rel=5e-3
    )


@pytest.mark.system
def test_the_large_transformer_reports_both_solvers():
    common = {"workload": "billion", "device": "a GPU"}
    rows = [common | row for row in measure.large_transformer("billion", tiny=True)]
    assert [row.get("converged") for row in rows] == [None, True, True]
    assert f"| billion: top five | 7,536 | {rows[-1]['products']} |" in str(Tables(rows))


@pytest.mark.system
def test_the_solves_on_a_trained_network_agree_across_precisions():
    rows = list(certified.solves("trained-cnn", tiny=True))[1:]
    assert [row["converged"] for row in rows] == [True] * 6
    assert max(row["error"] for row in rows[:3]) < 1e-2
    assert max(row["error"] for row in rows[3:]) < 1.05e-4
