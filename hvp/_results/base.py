"""The base class of results, their form as text and as HTML, and `load`."""

import dataclasses
import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import numpy as np

from hvp._results import archive
from hvp._results.status import Status
from hvp._runtime import processes

_MOST_ROWS = 40


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def describe(name: str, value: Any) -> str:
    """A field's value if it is small and known, and otherwise its shape."""
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        return _shape(value)
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        if jax.tree_util.all_leaves([value]):
            return repr(value)
        count = len(value) if name == "parts" else len(jax.tree.leaves(value))
        return f"<{count} {'leaf' if count == 1 else 'leaves'}>"
    is_at_hand = getattr(value, "is_fully_addressable", True) or value.is_fully_replicated  # type: ignore[union-attr]
    if value.size > _MOST_ROWS or value.ndim > 1 or not is_at_hand:
        return _shape(value)
    items = np.ravel(jax.device_get(value)).tolist()
    names = {int(status): status.name for status in Status} if name == "status" else {}
    text = ", ".join(names.get(item) or _cell(item) for item in items)
    return f"[{text}]" if value.ndim else text


def to_residual(value: float, residual: float) -> str:
    """A value down to the leading digit of its residual: at least one digit, and at most seven."""
    if not (np.isfinite(value) and value and 0 < residual < np.inf):
        return f"{value:.7g}"
    digits = np.floor(np.log10(abs(value))) - np.floor(np.log10(residual)) + 1
    return f"{value:#.{int(np.clip(digits, 1, 7))}g}".replace(".e", "e").rstrip(".")


def _shape(array: Any) -> str:
    return f"<{array.dtype}[{', '.join(map(str, array.shape))}]>"


def _cell(item: Any) -> str:
    return f"{item:.6g}" if isinstance(item, float | np.floating) else str(item)


def as_text(title: str, fields: dict[str, str]) -> str:
    pairs = [f"{name}={text}" for name, text in fields.items()]
    line = f"{title}({', '.join(pairs)})"
    return line if len(line) <= 100 else f"{title}(\n" + "".join(f"    {p},\n" for p in pairs) + ")"


def as_html(title: str, fields: dict[str, str], table: Table | None) -> str:
    summary = ", ".join(f"{name}: {text}" for name, text in fields.items())
    page = f"<p><b>{html.escape(title)}</b> {html.escape(summary)}</p>"
    if table is not None:
        rows = [_row("th", table.columns), *(_row("td", row) for row in table.rows[:_MOST_ROWS])]
        page += f"<table>{''.join(rows)}</table>"
        if len(table.rows) > _MOST_ROWS:
            page += f"<p>and {len(table.rows) - _MOST_ROWS} more</p>"
    # These classes keep a notebook from reading a name between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'


def _row(tag: str, cells: Sequence[Any]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(_cell(cell))}</{tag}>' for cell in cells)}</tr>"


_kinds: dict[str, Callable[[dict[str, Any]], Any]] = {}


def register_kind(kind: str, restore: Callable[[dict[str, Any]], Any]) -> None:
    """Tell `load` how to restore what was saved under this name."""
    _kinds.setdefault(kind, restore)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What every solver and estimator returns: a frozen pytree that can be saved.

    `ok` says whether the answer is what was asked for, and `products` what it cost.
    """

    _kind: ClassVar[str]  # its name in saved files
    _special: ClassVar[tuple[str, ...]] = ()  # fields that a subclass packs and unpacks itself

    ok: jax.Array
    products: jax.Array

    def __init_subclass__(cls) -> None:
        register_kind(cls._kind, cls._restore)

    def save(self, path: archive.FilePath) -> None:
        """Write an `.npz` file at exactly this path, atomically. `load` reads it.

        For a result of several processes, all of them call this, and the first writes.
        """
        self._require_single("save")
        plain = {name: to_host(getattr(self, name)) for name in self._plain_fields()}
        entries = plain | self._pack()
        if processes.is_first() or not processes.is_global(self):
            archive.write(path, self._kind, entries)

    def _pack(self) -> dict[str, Any]:
        """The special fields, as NumPy arrays and JSON values."""
        return {}

    @classmethod
    def _unpack(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return {}

    @classmethod
    def _restore(cls, saved: dict[str, Any]) -> Self:
        return cls(**{name: saved[name] for name in cls._plain_fields()}, **cls._unpack(saved))

    @classmethod
    def _plain_fields(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name not in cls._special]

    def _is_single(self) -> bool:
        is_known = isinstance(self.ok, jax.Array | np.ndarray | np.generic)
        return is_known and not isinstance(self.ok, jax.core.Tracer) and self.ok.ndim == 0

    def _require_single(self, action: str) -> None:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            raise TypeError(f"Cannot {action} a result under jit or grad. Return it first.")
        if not self._is_single():
            raise ValueError(
                f"Cannot {action} results stacked by vmap or scan. Pick one with "
                "jax.tree.map(lambda leaf: leaf[i], results)."
            )

    def _table(self) -> Table | None:
        """What a notebook shows as a table."""
        return None

    def _described(self) -> dict[str, str]:
        names = [field.name for field in dataclasses.fields(self) if not field.name.startswith("_")]
        values = {name: getattr(self, name) for name in names[2:] + names[:2]}
        return {name: describe(name, v) for name, v in values.items() if v is not None}

    def __repr__(self) -> str:
        return as_text(type(self).__name__, self._described())

    def _repr_html_(self) -> str:
        table = self._table() if self._is_single() else None
        shown = () if table is None else table.columns
        fields = {name: text for name, text in self._described().items() if name not in shown}
        return as_html(type(self).__name__, fields, table)


def to_host(array: Any) -> np.ndarray | None:
    return None if array is None else np.asarray(processes.to_host(array))


def load(path: archive.FilePath) -> Any:
    """Read a result or a `KFAC` that `.save` wrote. Nothing in the file is executed.

    A result holds NumPy arrays, and a tree comes back as a dict from leaf path to array, which
    operators accept like the tree itself.
    """
    saved = archive.read(path)
    kind = saved.get("kind")
    if isinstance(kind, str) and kind not in _kinds:
        raise ValueError(f"{path} holds a result of kind {kind!r}, from a newer release of hvp.")
    try:
        return _kinds[saved["kind"]](saved)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise archive.damaged(path, error) from error
