"""The benchmark's records and arithmetic. Nothing here depends on how long anything takes."""

import fcntl
import itertools
import signal
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import chart, figures, jax_jobs, parts, publish, tables, whole_jobs, worker
from benchmarks.__main__ import main
from benchmarks.timing import Run


def figure(item, quantity, value, **changes):
    setting = {"card": "A", "versions": {"jax": "1"}, "commit": "abc", "date": "2026-01-02"}
    return {"item": item, "quantity": quantity, "value": value} | setting | changes


def test_the_published_tables_and_chart_are_up_to_date():
    for path, text in publish.files(figures.read(figures.PUBLISHED)).items():
        assert path.read_text("utf-8") == text, "Run: python -m benchmarks --tables"


def test_every_published_figure_is_shown_and_says_where_it_comes_from():
    published = figures.read(figures.PUBLISHED)
    cards, page = figures.by_card(published), publish.PAGE.read_text("utf-8")
    for name, card in itertools.product(tables.TABLES, cards):
        assert (tables.markdown(name, figures.Card(card.name, published)) or "") in page
        tables.markdown(name, card)
    for x in published:
        assert x["item"] in parts.ITEMS
        assert any(x in card.used for card in cards)
        assert all(x[key] for key in ("card", "versions", "commit", "date"))


def test_a_figure_replaces_only_the_older_one_of_its_key_and_card(tmp_path, capsys):
    here, there = tmp_path / "here.jsonl", tmp_path / "there.jsonl"
    vgg = "products/vgg"
    figures.store(here, [figure(vgg, "fast_ms", 1), figure(vgg, "stock_ms", 2)])
    brought = [
        figure(vgg, "fast_ms", 3, date="2026-01-03"),
        figure(vgg, "fast_ms", 4, card="B"),
        figure(vgg, "stock_ms", 5, date="2026-01-01"),
    ]
    figures.store(there, brought)
    assert main(["--data", str(here), "--merge", str(there)]) == 0
    assert [x["value"] for x in figures.read(here)] == [3, 4, 2]
    printed = capsys.readouterr()
    assert "| vgg | 2 ms | – | 3 ms |" in printed.out
    assert "| vgg | – | – | 4 ms |" in printed.out
    assert "Kept a newer stock_ms" in printed.err


def test_the_tables_and_the_chart_show_losses_and_what_was_only_computed():
    given = [
        figure("headline/bert/hvp", "top_five_s", 9.0),
        figure("headline/bert/pytorch", "top_five_s", 4.5, commit="old", date="2025-01-01"),
        figure("headline/gpt/hvp", "top_five_s", 1.0, ok=False),
        figure("headline/gpt/stock", "top_five_s", 2.0),
        figure("data-sets/hvp", "built_s", 30),
        figure("data-sets/hvp", "trace_s", 10),
        figure("data-sets/hvp", "plain_probes", 50),
        figure("data-sets/pytorch", "vector_ms", 100),
    ]
    text, picture = publish.as_text(given), chart.svg(figures.by_card(given))
    assert "| BERT-base | Top five | 9 s | 4.5 s | 2.0× slower |" in text
    assert "| 1 s (not converged) | 2 s | – |" in text
    assert "| GPT-2 | Top five | – | – | – |" in text
    assert "*A; JAX 1; commits old to abc.*" in text
    assert "| 40 s | 160 s (computed) | 4.0× faster |" in text
    for label in ("9 s, 2.0× slower", "40 s, 4.0× faster", "160 s (computed)"):
        assert f">{label}<" in picture


def test_a_part_is_a_group_a_model_or_an_item():
    def names(*given):
        return [item.name for item in parts.select(given)]

    assert names("headline/gpt") == ["headline/gpt/hvp", "headline/gpt/stock"]
    assert names("products/llama", "many-lengths/hvp") == ["products/llama", "many-lengths/hvp"]
    assert len(names("headline")) == 16
    assert names() == list(parts.ITEMS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["head"], "There is no part 'head'"),
        (["--tiny", "--data", str(figures.PUBLISHED)], "Tiny figures are not published"),
        (["--merge", "tiny.jsonl"], "has figures from --tiny"),
        (["--merge", "missing.jsonl"], "There is no file"),
        (["headline"], "give it with --commit"),
    ],
)
def test_a_wrong_call_measures_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "ROOT", tmp_path / "no-checkout")
    figures.store(tmp_path / "tiny.jsonl", [figure("products/vgg", "fast_ms", 1, tiny=True)])
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_a_slow_rival_is_computed_from_its_time_for_a_product(monkeypatch):
    values, rng = np.linspace(-1, 3, 200), np.random.default_rng(0)
    monkeypatch.setattr(whole_jobs, "milliseconds", lambda function: 100.0)
    found = whole_jobs.rival(lambda: values.__mul__, lambda: rng.normal(size=200), True)
    *_, top, density = found
    assert top["largest"] == pytest.approx(3, rel=1e-4)
    assert "computed" not in top
    assert density["computed"]
    assert density["value"] - top["value"] == pytest.approx(64)


def test_a_product_is_timed_only_while_nobody_else_can_use_the_gpu(tmp_path, monkeypatch):
    def is_free(kind):
        with path.open() as other:
            try:
                fcntl.flock(other, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def probe(run):
        for turn in (lambda: None, run.share_gpu, run.take_gpu):
            turn()
            seen.append((is_free(fcntl.LOCK_SH), is_free(fcntl.LOCK_EX)))
        return ()

    path, seen = tmp_path / "lock", []
    monkeypatch.setattr(signal, "setitimer", lambda *_: None)
    monkeypatch.setattr(jax_jobs, "ours", probe)
    monkeypatch.setitem(worker.sys.modules, "torch", None)
    with path.open("w") as lock:
        worker.measure(replace(parts.ITEMS["headline/gpt/hvp"], arguments=()), lock, tiny=True)
    assert seen == [(True, True), (True, False), (False, False)]


@pytest.mark.system
def test_stock_jax_finds_the_same_eigenvalue_in_a_whole_job(monkeypatch):
    monkeypatch.setattr(whole_jobs, "PATIENCE", np.inf)
    found = [
        x["largest"]
        for side in (jax_jobs.ours, jax_jobs.rival)
        for x in side(Run(tiny=True), "resnet18")
        if "largest" in x
    ]
    assert found == pytest.approx([found[0]] * 4, rel=1e-2)


@pytest.mark.system
def test_the_command_stores_each_figure_with_its_setting(tmp_path):
    data = tmp_path / "figures.jsonl"
    assert main(["products/lenet", "--tiny", "--data", str(data), "--commit", "abc"]) == 0
    found = {x["quantity"]: x for x in figures.read(data)}
    for method in ("stock", "mixed", "fast", "single"):
        assert found[f"{method}_error"]["value"] < 1e-2
        assert found[f"{method}_ms"]["commit"] == "abc"
        assert "jax" in found[f"{method}_ms"]["versions"]
