"""The tables of docs/performance.md, from the figures of one card."""

from collections.abc import Callable, Iterator

from benchmarks.figures import Card, Figure
from benchmarks.parts import (
    DATA_SET_BATCHES,
    JAX_MODELS,
    LANCZOS_STEPS,
    TORCH_MODELS,
    WITH_A_DENSITY,
    WORKLOADS,
    rival_of,
)
from benchmarks.workloads import NAMES

Rows = Iterator[list[str]]
"""The heading, and then the rows."""

MODELS = TORCH_MODELS | JAX_MODELS
DATA_SET_JOBS = {"trace_s": "Trace to 1%", "top_ten_s": "Top ten"}
DASH = "–"

_UNITS = {"s": "s", "ms": "ms", "gib": "GiB"}
_LIBRARIES = {"jax": "JAX", "torch": "PyTorch"}


def show(figure: Figure | None) -> str:
    if figure is None:
        return DASH
    value, kind = figure["value"], figure["quantity"].rpartition("_")[2]
    if kind == "error":
        return f"{value:.0e}".replace("e-0", "e-")
    if kind not in _UNITS:
        return str(value)
    text = f"{float(f'{value:.3g}'):,g} {_UNITS[kind]}"
    return text + " (computed)" * figure.get("computed", False) + _unfinished(figure)


def _unfinished(figure: Figure) -> str:
    return "" if figure.get("ok", True) else " (not converged)"


def compare(ours: Figure | None, theirs: Figure | None) -> str:
    if not (ours and theirs) or _unfinished(ours):
        return DASH
    ratio = theirs["value"] / ours["value"]
    factor = f"{max(ratio, 1 / ratio):.1f}"
    return "the same" if factor == "1.0" else f"{factor}× {'faster' if ratio > 1 else 'slower'}"


def whole_job(card: Card, model: str, quantity: str) -> tuple[Figure | None, Figure | None]:
    """Ours and the rival's."""
    ours, theirs = (f"headline/{model}/{side}" for side in ("hvp", rival_of(model)))
    return card.get(ours, quantity), card.get(theirs, quantity)


def data_set_job(card: Card, quantity: str) -> tuple[Figure | None, Figure | None]:
    """Ours with the building, and PyTorch's as computed from its time for a batch."""
    built, ours = (card.get("data-sets/hvp", x) for x in ("built_s", quantity))
    ours = ours | {"value": built["value"] + ours["value"]} if built and ours else None
    probes = card.get("data-sets/hvp", "plain_probes")
    passes = (probes and probes["value"]) if quantity == "trace_s" else LANCZOS_STEPS
    batch = card.get("data-sets/pytorch", "vector_ms")
    if not (batch and passes):
        return ours, None
    seconds = passes * DATA_SET_BATCHES * batch["value"] / 1e3
    return ours, {"quantity": quantity, "value": seconds, "computed": True}


def _beside(ours: Figure | None, theirs: Figure | None) -> list[str]:
    return [show(ours), show(theirs), compare(ours, theirs)]


def _whole_jobs(card: Card) -> Rows:
    yield ["Model", "Job", "hvp", "PyTorch or stock JAX", "hvp is"]
    for quantity, job in (("top_five_s", "Top five"), ("density_s", "Top five, then a density")):
        for model in MODELS if quantity == "top_five_s" else WITH_A_DENSITY:
            yield [MODELS[model], job, *_beside(*whole_job(card, model, quantity))]


def _waits(card: Card) -> Rows:
    rival = "PyTorch or stock JAX"
    yield ["Model", "First product", rival, "A later product", rival, "hvp's arithmetic"]
    for model, label in MODELS.items():
        times = (*whole_job(card, model, "first_product_s"), *whole_job(card, model, "product_ms"))
        yield [label, *map(show, (*times, card.get(f"headline/{model}/hvp", "arithmetic")))]


def _data_sets(card: Card) -> Rows:
    yield ["", "hvp", "PyTorch", "hvp is"]
    yield ["Building the operator", show(card.get("data-sets/hvp", "built_s")), "", ""]
    for quantity, job in DATA_SET_JOBS.items():
        yield [f"{job}, with the building", *_beside(*data_set_job(card, quantity))]
    theirs = card.get("data-sets/pytorch", "vector_ms")
    for quantity, label in (("vector_ms", "alone"), ("block_ms", "in a block of 8")):
        ours = card.get("data-sets/hvp", quantity)
        yield [f"A batch and a vector, {label}", *_beside(ours, theirs)]


def _many_lengths(card: Card) -> Rows:
    yield ["", "hvp", "PyTorch", "hvp is"]
    for quantity, label in (("first_product_s", "First"), ("later_product_s", "A later")):
        ours, theirs = (card.get(f"many-lengths/{side}", quantity) for side in ("hvp", "pytorch"))
        yield [f"{label} product", *_beside(ours, theirs)]


def _products(card: Card) -> Rows:
    yield [
        "Workload", "Stock JAX", '`"mixed"`', '`"fast"`', "`hvp()`",
        "Stock's error", '`"mixed"` error', '`"fast"` error', "`hvp()` error", "The default takes",
    ]  # fmt: skip
    times = [f"{method}_ms" for method in ("stock", "mixed", "fast", "single")]
    errors = [f"{method}_error" for method in ("stock", "mixed", "fast", "single")]
    for name in WORKLOADS:
        found = (card.get(f"products/{name}", x) for x in (*times, *errors, "default_arithmetic"))
        yield [name, *map(show, found)]


def _torch_products(card: Card) -> Rows:
    yield ["Workload", "Double backward", "`torch.compile` of `jvp(grad)`"]
    for name in NAMES:
        item = f"torch-products/{name}"
        yield [name, *(show(card.get(item, x)) for x in ("double_backward_ms", "compiled_ms"))]


def _long_context(card: Card) -> Rows:
    yield ["Building", "A product", "Its error", "Peak memory", "The top eigenvalue", "Its peak"]
    quantities = ("built_s", "product_ms", "error", "built_gib", "top_one_s", "top_one_gib")
    yield [show(card.get("long-context/llama", x)) for x in quantities]


def _large_model(card: Card) -> Rows:
    yield ["", "Built after", "Two products after", "A later step", "JAX's peak", "PyTorch's peak"]
    quantities = ("built_s", "two_products_s", "step_s", "jax_gib", "pytorch_gib")
    for name, label in (("jax", "JAX, within 72 GiB"), ("transformers", "`transformers`")):
        yield [label, *(show(card.get(f"large-model/{name}", x)) for x in quantities)]


TABLES: dict[str, Callable[[Card], Rows]] = {
    "whole-jobs": _whole_jobs,
    "waits": _waits,
    "data-sets": _data_sets,
    "many-lengths": _many_lengths,
    "products": _products,
    "torch-products": _torch_products,
    "long-context": _long_context,
    "large-model": _large_model,
}


def _caption(card: Card) -> str:
    versions = sorted({pair for x in card.used for pair in x["versions"].items()})
    software = ", ".join(f"{_LIBRARIES.get(name, name)} {number}" for name, number in versions)
    dated = sorted(card.used, key=lambda x: x["date"])
    commits = list(dict.fromkeys(x["commit"] for x in dated))
    where = (
        f"commit {commits[0]}" if len(commits) == 1 else f"commits {commits[0]} to {commits[-1]}"
    )
    notes = dict.fromkeys(x["note"] for x in card.used if "note" in x)
    return " ".join([f"*{card.name}; {software}; {where}.*", *notes])


def markdown(name: str, card: Card) -> str | None:
    """The table with its caption, unless the card has none of its figures."""
    heading, *rows = TABLES[name](card)
    if not card.used:
        return None
    lines = [f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows)]
    return "\n".join([*lines, "", _caption(card)])
