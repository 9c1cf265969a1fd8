"""Measurements as the Markdown tables of docs/performance.md. What is missing shows as a dash."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from benchmarks import long_context
from benchmarks.certified import PRECISIONS
from benchmarks.workloads import ARCHITECTURES, LARGE, NAMES

Row = dict[str, Any]
Cell = Callable[[str], str]


class Tables:
    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = {
            (row["workload"], " ".join(filter(None, (row.get("peer"), row["method"])))): row
            for row in rows
        }

    def __str__(self) -> str:
        rows = self._rows.values()
        devices = sorted({row["device"] for row in rows})
        versions = sorted(
            {f"{key} {row[key]}" for row in rows for key in ("jax", "torch") if key in row}
        )
        sections = {
            "One product": self._products(),
            "Other ways to one product": self._by_workload(
                {
                    "stock `jit(jvp(grad))`": self._time("stock"),
                    '`"mixed"`, a Lanczos step': self._speed("in Lanczos"),
                    '`"mixed"`, a MINRES step': self._speed("in MINRES"),
                    '`"mixed"`, in a block of 32': self._speed("in a block"),
                    "`hvp()`": self._speed("hvp()"),
                    "PyTorch `jvp(grad)`": self._speed("eager jvp(grad)"),
                    "PyTorch double backward": self._speed("eager double backward"),
                    "`torch.compile`": self._speed("compile jvp(grad)"),
                    "stock gradient": self._time("gradient"),
                }
            ),
            "Memory of one product": self._by_method(
                lambda method: lambda name: _gib(self._rows[name, method]["gib"])
            ),
            "Start-up": self._by_workload(self._start_up()),
            "Long contexts": self._long_contexts(),
            "Top ten eigenvalues": self._by_workload(
                {
                    "`eigsh(Hessian(...), 10)`": self._solve("top ten"),
                    "the same with `tol=1e-3`": self._solve("top ten, tight"),
                    "SciPy over stock": self._solve("SciPy"),
                    "curvlinops": self._solve("curvlinops top ten"),
                }
            ),
            "Solves at each precision": self._certified(),
            "At ten times the batch": self._by_workload(
                {"time": self._growth("ms"), "memory": self._growth("gib")}
            ),
            "Tight memory": self._tight_memory(),
            "Large transformers": self._large_transformers(),
        }
        shown = [f"### {title}\n\n{table}" for title, table in sections.items() if table]
        return "\n\n".join(
            [f"Measured on {', '.join(devices)} with {', '.join(versions)}.", *shown]
        )

    def _by_workload(self, cells: dict[str, Cell]) -> str:
        names = [name for name in NAMES if any(key[0] == name for key in self._rows)]
        return _table(
            ["", *names],
            [[label, *(_try(cell, n) for n in names)] for label, cell in cells.items()],
        )

    def _products(self) -> str:
        def with_error(method: str) -> Cell:
            time = (self._time if method == "stock" else self._speed)(method)
            return lambda name: f"{time(name)}, {self._rows[name, method]['error']:.1e}"

        cells = {
            "stock": with_error("stock"),
            '`"mixed"`': with_error("mixed"),
            '`"fast"`': with_error("fast"),
        }
        names = (*NAMES, *ARCHITECTURES)
        lines = [[name, *(_try(cell, name) for cell in cells.values())] for name in names]
        return _table(["", *cells], lines)

    def _by_method(self, cell: Callable[[str], Cell]) -> str:
        return self._by_workload({name: cell(name) for name in ("stock", "mixed", "fast")})

    def _field(self, method: str, field: str, form: str) -> Cell:
        return lambda name: form.format(self._rows[name, method][field])

    def _ms(self, name: str, method: str) -> float:
        return float(self._rows[name, method]["ms"])

    def _time(self, method: str) -> Cell:
        return lambda name: _duration(self._ms(name, method))

    def _speed(self, method: str) -> Cell:
        def cell(name: str) -> str:
            if "failed" in self._rows[name, method]:
                return "failed"
            ms = self._ms(name, method)
            return f"{_duration(ms)}, {self._ms(name, 'stock') / ms:.2f}×"

        return cell

    def _start_up(self) -> dict[str, Cell]:
        def compiling(name: str, method: str) -> str:
            row = self._rows[name, method]
            return f"{row['first_build_seconds']:.0f} s + {row['first_product_seconds']:.0f} s"

        def linearizing(name: str, method: str) -> str:
            cost = self._rows[name, method]["build_ms"]
            gain = self._ms(name, "stock") - self._ms(name, method)
            return f"{_duration(cost)}, {math.ceil(cost / gain) if gain > 0 else 'never'}"

        cells = {"stock: compiling": self._field("stock", "first_product_seconds", "{:.0f} s")}
        for label, cell in (
            ("compiling", compiling),
            ("linearizing, products to repay it", linearizing),
        ):
            for method in ("mixed", "fast"):
                cells[f"{method}: {label}"] = lambda name, c=cell, m=method: c(name, m)  # type: ignore[misc]
        cells["`torch.compile`: compiling"] = self._field(
            "compile jvp(grad)", "compile_seconds", "{:.0f} s"
        )
        return cells

    def _solve(self, method: str) -> Cell:
        def cell(name: str) -> str:
            row = self._rows[name, method]
            if "failed" in row:
                return str(row["failed"]).removeprefix("TimeoutError: ")[:60]
            ms = row["ms"] if "ms" in row else 1e3 * row["seconds"]
            doubt = "" if row.get("converged", True) else ", not converged"
            return f"{_duration(ms)}, {row['products']} products{doubt}"

        return cell

    def _certified(self) -> str:
        def cell(name: str, method: str) -> str:
            return f"{self._solve(method)(name)}, {self._rows[name, method]['error']:.0e}"

        lines = [
            [
                f"{name.removesuffix('-solves')}: {label}",
                *(_try(partial(cell, name), f"{solve}, {mode}") for mode in PRECISIONS),
            ]
            for solve, label in (("ends", "three from each end"), ("cg", "damped `cg`"))
            for name in dict.fromkeys(workload for workload, _ in self._rows)
        ]
        return _table(["", *(f'`"{mode}"`' for mode in PRECISIONS)], lines)

    def _growth(self, field: str) -> Cell:
        return lambda n: f"{self._rows[n, 'tenfold'][field] / self._rows[n, 'mixed'][field]:.1f}×"

    def _long_contexts(self) -> str:
        def product(name: str) -> Row:
            return self._rows[name, "fast" if name.startswith("llama") else "mixed"]

        columns: dict[str, Cell] = {
            "a product": lambda name: _duration(product(name)["ms"]),
            "its kernels": self._time("kernels"),
            "error": lambda name: f"{product(name)['error']:.1e}",
            "its memory": lambda name: _gib(product(name)["product_gib"]),
            "peak while building": lambda name: _gib(product(name)["gib"]),
            "products for the top eigenvalue": self._field("top one", "products", "{}"),
        }
        lines = [[n, *(_try(cell, n) for cell in columns.values())] for n in long_context.PARTS]
        return _table(["", *columns], lines)

    def _tight_memory(self) -> str:
        cases = {
            ("small-card", "top one"): "bigconv's top eigenvalue, allocator capped at 7 GiB",
            ("memory-limit", "top one"): 'the same with `memory_limit="4.5GiB"`',
            (
                "long-attention",
                "hvp()",
            ): "one `hvp()` of gpt with cuDNN attention, 1 × 8,192 tokens",
        }
        lines = [
            [
                label,
                row.get("plan", "–"),
                _gib(row.get("estimate_gib")),
                _gib(row["gib"]),
                _duration(row["ms"]),
            ]
            for key, label in cases.items()
            if (row := self._rows.get(key))
        ]
        return _table(["", "plan", "estimated peak", "measured peak", "a product"], lines)

    def _large_transformers(self) -> str:
        lines = [
            [
                f"{name}: {method}{'' if row.get('converged', True) else ', not converged'}",
                f"{row['parameters']:,}",
                str(row.get("products", "–")),
                f"{row['seconds'] - row['compile_seconds']:.1f} s",
                f"{row['compile_seconds']:.0f} s",
                _gib(row["gib"]),
            ]
            for (name, method), row in self._rows.items()
            if name in LARGE
        ]
        return _table(["", "parameters", "products", "running", "compiling", "peak so far"], lines)


def _try(cell: Cell, name: str) -> str:
    try:
        return cell(name)
    except KeyError:
        return "–"


def _gib(amount: float | None) -> str:
    if amount is None:
        return "–"
    return f"{amount:.2f} GiB" if amount >= 0.1 else f"{1024 * amount:.0f} MiB"


def _duration(ms: float) -> str:
    return f"{ms:.3g} ms" if ms < 999 else f"{ms / 1e3:.3g} s"


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    lines = [line for line in lines if set(line[1:]) - {"–"}]
    rows = [header, ["---"] * len(header), *lines] if lines else []
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
