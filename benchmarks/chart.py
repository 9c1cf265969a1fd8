"""The README's chart of whole jobs, as an SVG that depends on the figures alone."""

from collections.abc import Iterator
from html import escape

from benchmarks.figures import Card, Figure
from benchmarks.parts import DATA_SET_BATCHES, WITH_A_DENSITY, rival_of
from benchmarks.tables import DASH, DATA_SET_JOBS, MODELS, compare, data_set_job, show, whole_job

Pair = tuple[str, str, Figure, Figure]
"""A label, the rival's name, our figure and the rival's."""

_SIDES = {
    "hvp": ("hvp", "#0969da"),
    "pytorch": ("PyTorch's double backward", "#d4761a"),
    "stock": ("Stock JAX", "#7d8590"),
}
_INK, _LOSS = "#1f2328", "#b42318"
_MARGIN, _COLUMN, _LABEL, _LONGEST_BAR = 16, 440, 112, 180
_ROW, _BAR, _TOP = 34, 12, 78


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " "}{style}>{escape(text)}</text>'


def _bar(x: float, y: float, length: float, color: str, is_computed: bool = False) -> str:
    paint = f'fill="{color}" stroke="{color}"' + ' fill-opacity="0.2"' * is_computed
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{_BAR - 1}" {paint}/>'


def _panels(card: Card) -> list[dict[str, list[Pair]]]:
    """Each column's panels by their titles, with only the jobs that both sides have."""

    def pairs(quantity: str, models: tuple[str, ...]) -> list[Pair]:
        found = [(x, *whole_job(card, x, quantity)) for x in models]
        return [(MODELS[x], rival_of(x), a, b) for x, a, b in found if a and b]

    over_data = [(label, *data_set_job(card, x)) for x, label in DATA_SET_JOBS.items()]
    return [
        {"Top five eigenvalues, on one batch": pairs("top_five_s", tuple(MODELS))},
        {
            "Top five and then a density, on one batch": pairs("density_s", WITH_A_DENSITY),
            f"GPT-2 over {DATA_SET_BATCHES} batches": [
                (label, "pytorch", a, b) for label, a, b in over_data if a and b
            ],
        },
    ]


def _panel(x: float, y: float, title: str, pairs: list[Pair]) -> Iterator[str]:
    yield _text(x, y, title, 'font-size="14" font-weight="bold"')
    scale = _LONGEST_BAR / max(figure["value"] for pair in pairs for figure in pair[2:])
    for row, (label, rival, ours, theirs) in enumerate(pairs):
        top, verdict = y + 12 + row * _ROW, compare(ours, theirs)
        yield _text(x, top + _BAR + 5, label)
        own_text = show(ours) + ("" if verdict == DASH else f", {verdict}")
        own_style = f'font-weight="bold" fill="{_LOSS if "slower" in verdict else _INK}"'
        for at, side, figure, text, style in (
            (top, "hvp", ours, own_text, own_style),
            (top + _BAR + 2, rival, theirs, show(theirs), ""),
        ):
            length = scale * figure["value"]
            yield _bar(x + _LABEL, at, length, _SIDES[side][1], figure.get("computed", False))
            yield _text(x + _LABEL + length + 5, at + _BAR - 2, text, style)


def svg(cards: list[Card]) -> str:
    """It shows the card with the most jobs."""

    def jobs(card: Card) -> int:
        return sum(len(pairs) for column in _panels(card) for pairs in column.values())

    card = max(cards, key=jobs)
    title = f"Seconds from a built model to the answer, compiling included ({card.name})"
    shapes = [_text(_MARGIN, 26, title, 'font-size="15" font-weight="bold"')]
    x = _MARGIN
    for label, color in _SIDES.values():
        shapes += [_bar(x, 38, _BAR, color), _text(x + _BAR + 6, 48, label)]
        x += 40 + 7 * len(label)
    height = _TOP
    for place, column in enumerate(_panels(card)):
        y = _TOP
        for name, pairs in column.items():
            if pairs:
                shapes += _panel(_MARGIN + place * _COLUMN, y, name, pairs)
                y += len(pairs) * _ROW + 34
        height = max(height, y - 16)
    size = f'width="{2 * _COLUMN + _MARGIN}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} '
            f'viewBox="0 0 {2 * _COLUMN + _MARGIN} {height}" '
            f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}">',
            f"<title>{escape(title)}</title>",
            # A ground of its own keeps it legible on a dark page.
            f'<rect {size} rx="8" fill="#ffffff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
