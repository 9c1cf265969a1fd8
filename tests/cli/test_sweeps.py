"""`--arg`, `--stages`, `--by` and `--csv`."""

import csv
import json
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from matplotlib.figure import Figure

import hvp
from hvp._cli import command, sweep
from tests.cli.test_command import (  # noqa: F401 (fixtures)
    EXACT,
    QUADRATIC,
    TRACE,
    assert_refused,
    contents,
    isolated,
    run,
    write,
)

# ruff: noqa: F811
# The Hessian is diagonal, and holds the parameters' own values times the scale.
NESTED = """
import jax
import jax.numpy as jnp

def problem(scale=1.0, layer="head"):
    params = {
        "body": {"head": {"w": jnp.array([7.0, 8.0])}, "in[0]": {"b": jnp.array([-1.0])}},
        layer: {"b": jnp.array([2.0]), "w": jnp.array([3.0, 4.0, 5.0])},
    }

    def loss(params):
        return sum(jnp.sum(x**3) for x in jax.tree.leaves(params)) / 6

    return loss, jax.tree.map(lambda x: scale * x, params)
"""


def rows(path="table.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_sweep_by_layer_compiles_once(run, compilations):
    options = write("mine.py", NESTED), EXACT, "--by", "layer", "--top", "2"
    result = run(*options, "--arg", "scale=1,2", "--arg=scale=0.5", "--json", "--csv", "table.csv")
    assert (result.status, result.err) == (0, "")
    reports = list(map(json.loads, result.out.splitlines()))
    assert [report["args"] for report in reports] == [{"scale": 1}, {"scale": 2}, {"scale": 0.5}]
    expected = {"": (8, -1, 28), "body/head": (8, 7, 15), "body/in[0]": (-1, -1, -1)}
    expected["head"] = (5, 2, 14)
    assert [row["layer"] for row in rows()] == 3 * list(expected)
    for row in rows():
        found = [float(row[name]) for name in ("top_1", "lowest", "trace")]
        assert found == pytest.approx(float(row["scale"]) * np.array(expected[row["layer"]]), 1e-4)
    assert (rows()[2]["top_2"], rows()[2]["parameters"]) == ("", "1")
    assert reports[1]["layers"]["head"]["eigenvalues"] == pytest.approx([10, 8], 1e-4)
    assert not Path("table.csv.partial").exists()

    compilations.clear()
    assert "   body/in[0]\n" in run(*options, "--arg", "scale=3,4").out
    assert not compilations


@pytest.mark.parametrize(
    ("by", "traces"),
    [
        ("1", {"body": 14, "head": 14}),
        ("leaf", {"body/head/w": 15, "body/in[0]/b": -1, "head/b": 2, "head/w": 12}),
    ],
)
def test_other_groupings_and_one_stage(run, by, traces):
    result = run(write("mine.py", NESTED), EXACT, "--by", by, "--stages", "trace", "--json")
    report = json.loads(result.out)
    assert list(report["stages"]) == ["linearize", "trace"]
    found = {name: layer["trace"]["value"] for name, layer in report["layers"].items()}
    assert found == pytest.approx(traces, 1e-5)


@pytest.mark.system
def test_each_run_has_its_own_folders(run):
    options = write("mine.py", NESTED), EXACT, "--stages", "top", "--checkpoint", "state"
    assert run(*options, "--arg", "scale=2", "--arg", "layer=../up", "--out", "one").status == 0
    assert set(contents("one")) == {"top.npz", "summary.json", "spectrum.png"}
    result = run(*options, "--arg", "layer=../up", "--arg", "scale=2,3", "--out", "two")
    assert result.out.count("resuming from") == 1
    assert hvp.load("two/scale=3/top.npz").values[0] == pytest.approx(24, 1e-4)
    saved = sorted(path.name for path in Path("state").iterdir())
    assert saved == ["layer=..%2Fup,scale=2", "layer=..%2Fup,scale=3"]


@pytest.mark.system
@pytest.mark.parametrize("stages", ["lowest", "trace", "density", "lowest,trace,density"])
def test_any_stages_can_be_written(run, stages):
    result = run(write("mine.py", NESTED), "--stages", stages, "--by", "1", "--out", "out")
    assert result.status == 0
    names = {f"{stage}.npz" for stage in stages.split(",")}
    assert set(contents("out")) == names | {"summary.json", "spectrum.png"}


@pytest.fixture
def figures(monkeypatch):
    """The figures that have been saved, by the name of their file."""
    saved, save = {}, Figure.savefig

    def keep(figure, path, **options):
        saved[path.name] = figure
        if path.name == "sweep.png":  # Drawing the others too would only take time.
            save(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    return saved


def labelled(ax):
    return {
        label.strip(): line for line, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }


def test_a_sweep_is_plotted_in_the_order_of_its_values(run, figures):
    options = write("mine.py", NESTED), EXACT, "--by", "layer", "--top", "2", "--out", "out"
    assert run(*options, "--arg", "scale=100,1,10", "--stages", "top,lowest,trace").status == 0
    assert matplotlib.image.imread("out/sweep.png").std() > 0
    panels = {ax.get_ylabel(): ax for ax in figures["sweep.png"].axes}
    assert {(ax.get_xlabel(), ax.get_xscale()) for ax in panels.values()} == {("scale", "symlog")}
    for line, slope in [
        (labelled(panels["top eigenvalue"])["λ2"], 7),
        (panels["lowest eigenvalue"].lines[0], -1),
        (panels["trace"].lines[0], 28),
        (labelled(panels["top eigenvalue by layer"])["head"], 5),
        (labelled(panels["trace by layer"])["body/head"], 15),
    ]:
        np.testing.assert_allclose(line.get_xydata(), np.outer([1, 10, 100], [1, slope]), 1e-4)


def test_a_sweep_over_two_names_has_a_line_for_each_text(run, figures):
    write("mine.py", QUADRATIC, "def problem(_name, scale): return quadratic(scale)")
    options = "mine.py", EXACT, "--stages", "trace,density", "--out", "out"
    assert run(*options, "--arg", r"_name=$\bad$,b", "--arg", "scale=1,2").status == 0
    traces, densities = figures["sweep.png"].axes
    assert list(labelled(traces)) == [r"_name=\$\bad\$", "_name=b"]
    assert labelled(traces)["_name=b"].get_xdata().tolist() == [1, 2]
    assert labelled(densities)["_name=b, scale=2"].get_ydata()[0] == pytest.approx(120, 1e-4)


def test_a_sweep_over_texts_is_plotted_despite_nan(run, figures):
    write("mine.py", QUADRATIC, "def problem(scale): return quadratic(float(scale))")
    assert run("mine.py", "--arg", "scale=nan,1", "--stages", "trace", "--out", "out").status == 1
    (ax,) = figures["sweep.png"].axes
    assert [label.get_text() for label in ax.get_xticklabels()] == ["nan", "1"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [np.nan, TRACE], 1e-2)


def test_text_stays_text_in_the_table(run):
    name = '=HYPERLINK("é,x")'
    options = "--stages", "trace", "--by", "1", "--csv", "table.csv", "--arg", "scale=-1"
    run(write("mine.py", NESTED), *options, "--arg", f"layer={name}")
    assert [row["layer"] for row in rows()] == ["", f"'{name}", "body"]
    assert (rows()[0]["arg_layer"], rows()[0]["scale"]) == (f"'{name}", "-1")
    assert float(rows()[0]["trace"]) == pytest.approx(-28, 1e-2)


def test_a_run_that_fails_loses_no_row_and_no_earlier_table(run):
    write("table.csv", "earlier")
    options = "--stages", "trace", "--csv", "table.csv", "--arg", "scale=1,oops,3"
    result = run(write("mine.py", NESTED), *options)
    assert_refused(result, "with scale=oops: calling mine.py:problem", "table.csv.partial")
    assert Path("table.csv").read_text() == "earlier"
    assert [row["scale"] for row in rows("table.csv.partial")] == ["1"]


def test_one_run_that_does_not_converge_is_status_1(run):
    write("mine.py", QUADRATIC, "def problem(scale): return quadratic(float(scale))")
    result = run("mine.py", "--arg", "scale=nan,1", "--stages", "trace", "--csv", "table.csv")
    assert result.status == 1
    assert [(row["converged"], bool(row["trace"])) for row in rows()] == [
        ("False", False),
        ("True", True),
    ]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x=007,-2,1e-3,.5", [7, -2, 1e-3, 0.5]),
        ("x=False,false,None", [False, False, None]),
        ("x=2024_01,nan,a=b,it's, c", ["2024_01", "nan", "a=b", "it's", "c"]),
        (
            "x=(3,4),[[1,2],[3]],'a,b',{'k':1,'l':2}",
            [(3, 4), [[1, 2], [3]], "a,b", {"k": 1, "l": 2}],
        ),
        ("x=run(1,2),[draft]", ["run(1,2)", "[draft]"]),
        ("annotated=007,1e3", ["007", "1e3"]),
        ("default=12", ["12"]),
    ],
)
def test_values(text, values):
    def problem(x=0, annotated: str | None = None, default="a"): ...

    points = sweep.points([sweep.read_argument(text)], problem, "mine.py")
    assert repr([value for point in points for value in point.values.values()]) == repr(values)


def test_long_values_get_short_and_distinct_folders():
    given = [("path", ["a/" * 200 + end for end in "12"])]
    names = {point.folder(["path"]) for point in sweep.points(given, lambda path: 0, "mine.py")}
    assert [len(name) for name in names] == [120, 120]


@pytest.mark.parametrize(
    ("argv", "phrases"),
    [
        (["--arg", "step=1"], ["problem(scale=1.0, layer='head')", "'step'"]),
        (["--arg", f"scale={','.join(map(str, range(10_001)))}"], ["more than 10,000 runs"]),
        (["--stages", "density"], ["needs --out"]),
        (["--stages", "trace", "--top", "2"], ["--top needs top"]),
        (["--csv", "mine.py/table.csv"], ["cannot write to --csv"]),
    ],
)
def test_bad_input(argv, phrases, run):
    assert_refused(run(write("mine.py", NESTED), *argv), *phrases)


@pytest.mark.parametrize(
    "argv",
    [
        *(["--arg", text] for text in ("step", "step=", "1=2", "step=1,,2", "step=1, ")),
        ["--stages", "top,middle"],
        ["--by", "0"],
        ["--csv", "."],
    ],
)
def test_bad_options_are_named(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.parse(["spectrum", "mine.py", *argv])
    assert f"argument {argv[0]}" in capsys.readouterr().err


def test_check_takes_one_value(run):
    assert run(write("mine.py", NESTED), "--arg", "scale=2", name="check").status == 0
    assert_refused(run("mine.py", "--arg", "scale=1,2", name="check"), "one value")
