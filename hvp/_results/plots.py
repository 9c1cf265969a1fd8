"""Drawing plain arrays. Matplotlib is loaded only when there are no axes to draw on."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType


def _axes(ax: "Axes | None", height: float = 3.6) -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(7, height), layout="constrained")[1]


def _say_not_finite(ax: "Axes") -> "Axes":
    ax.text(0.5, 0.5, "The result is not finite.", ha="center", transform=ax.transAxes)
    return ax


def eigenvalues(
    values: np.ndarray,
    residuals: np.ndarray,
    converged: np.ndarray,
    resolved: np.ndarray,
    ax: "Axes | None",
) -> "Axes":
    ax = _axes(ax)
    ax.set(xlabel="index", ylabel="eigenvalue")
    if not np.isfinite(values).all():
        return _say_not_finite(ax)
    index = np.arange(len(values))
    marks: list[Any] = []
    for chosen, color, fill, label in (
        (converged & resolved, "C0", "C0", "converged"),
        (~converged & resolved, "C0", "w", "not converged"),
        (converged & ~resolved, "C1", "C1", "not resolved"),
        (~converged & ~resolved, "C1", "w", "not converged or resolved"),
    ):
        if chosen.any():
            style: dict[str, Any] = {
                "fmt": "o",
                "color": color,
                "markerfacecolor": fill,
                "label": label,
            }
            marks.append(ax.errorbar(index[chosen], values[chosen], residuals[chosen], **style))
    ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.axhline(0, color="0.85", zorder=0)  # or equal values would fill the axis with their rounding
    if (residuals > 0).any():
        # Good residuals are far too small to see as error bars.
        right = ax.twinx()
        marks += right.semilogy(index, residuals, "x", color="0.5", label="residual")
        positive = residuals[residuals > 0]
        right.set(ylabel="residual ‖Av − λv‖", ylim=(positive.min() / 3, positive.max() * 3))
    ax.legend(handles=marks, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    return ax


def default_width(nodes: Any) -> Any:
    """A Gaussian's width that bridges the gaps between nodes. Works on NumPy and JAX arrays."""
    xp = nodes.__array_namespace__()
    width = xp.maximum((nodes.max() - nodes.min()) / nodes.shape[-1], 1e-3 * xp.abs(nodes).max())
    return xp.where(width == 0, 1e-3, width)


def smooth(nodes: Any, weights: Any, grid: Any, width: Any) -> Any:
    """Σⱼ weightsⱼ·N(grid; nodesⱼ, widthⱼ²), over the last axis of the nodes."""
    xp = nodes.__array_namespace__()
    row = (1,) * grid.ndim + (-1,)
    nodes, weights, width = (xp.reshape(x, row) for x in (nodes, weights, width))
    bumps = xp.exp(-0.5 * ((grid[..., None] - nodes) / width) ** 2)
    return xp.sum(bumps * (weights / (width * (2 * np.pi) ** 0.5)), axis=-1)


def density(
    nodes: np.ndarray,
    weights: np.ndarray,
    size: int,
    xscale: str,
    sigma: float | None,
    ax: "Axes | None",
    label: str | None,
    color: "ColorType | None",
) -> "Axes":
    ax = _axes(ax)
    earlier = (ax.get_xlim(), ax.get_ylim()) if ax.has_data() else None
    ax.set(xlabel="eigenvalue", ylabel="density")
    if not np.isfinite(nodes).all():
        return _say_not_finite(ax)
    nodes, weights = nodes.astype(float), weights.astype(float)
    widths = np.full_like(nodes, sigma or default_width(nodes))
    if xscale == "symlog":
        # Quadrature cannot tell apart what lies closer to zero than its innermost nodes.
        inner = np.median(np.sort(np.abs(nodes))[:, min(1, nodes.shape[1] - 1)])
        linear = 10 ** np.ceil(np.log10(max(inner, 1e-6 * np.abs(nodes).max()) or 1))
        ax.set_xscale("symlog", linthresh=linear)
        if sigma is None:
            widths = 0.12 * np.maximum(np.abs(nodes), linear)
    scale = ax.xaxis.get_transform()
    left, right = scale.transform(
        np.array([(nodes - 6 * widths).min(), (nodes + 6 * widths).max()])
    )
    grid = scale.inverted().transform(np.linspace(left, right, 1000))
    grid = np.sort(np.concatenate([grid, nodes[0]]))
    curves = np.array([smooth(nodes[i], weights[i], grid, widths[i]) for i in range(len(nodes))])

    peaks = weights / (widths * np.sqrt(2 * np.pi))
    # One eigenvalue has weight 1/n, and nodes with much less stand for none.
    bottom = 0.01 / (size * widths.max() * np.sqrt(2 * np.pi))
    low, mean, high = np.maximum([curves.min(0), curves.mean(0), curves.max(0)], bottom / 10)
    names = ("mean", "range of probes", "nodes") if label is None else (label, None, None)
    (curve,) = ax.plot(grid, mean, color=color, label=names[0])
    color, shown = curve.get_color(), peaks > bottom
    ax.fill_between(grid, low, high, color=color, alpha=0.25, linewidth=0, label=names[1])
    dots = "0.15" if label is None else color
    ax.plot(nodes[shown], peaks[shown], ".", color=dots, markersize=2.5, label=names[2])
    across, up = (grid[0], grid[-1]), (bottom, 3 * high.max())
    if earlier is not None:
        across = min(across[0], earlier[0][0]), max(across[1], earlier[0][1])
        up = min(up[0], earlier[1][0]) if earlier[1][0] > 0 else up[0], max(up[1], earlier[1][1])
    ax.set(yscale="log", ylim=up, xlim=across)
    if grid[0] < 0 < grid[-1]:
        ax.axvline(0, color="0.7", linewidth=0.8, zorder=0)
    ax.legend(frameon=False)
    return ax


def _by_sign(
    nodes: np.ndarray, weights: np.ndarray, ax: "Axes", label: str | None, color: "ColorType | None"
) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, Any]]]:
    """For a log axis: each sign's magnitudes, largest first, their weights, and a line's style."""
    if not np.isfinite(nodes).all():
        _say_not_finite(ax)
        return
    # The sign and size of anything smaller are those of rounding errors.
    smallest = 10 * np.finfo(nodes.dtype).eps * np.abs(nodes).max()
    if smallest == 0:
        ax.text(0.5, 0.5, "Every eigenvalue is zero.", ha="center", transform=ax.transAxes)
        return
    names = ("positive", "negative") if label is None else (label, f"{label}, negative")
    for sign, line, name in zip((1, -1), ("-", "--"), names, strict=True):
        if (chosen := sign * nodes > smallest).any():
            sizes, shares = sign * nodes[chosen].astype(float), weights[chosen].astype(float)
            order = np.argsort(-sizes)
            style = {"linestyle": line, "label": name, "color": color}
            yield sizes[order], shares[order] / len(nodes), style
            color = ax.lines[-1].get_color()
    ax.legend(frameon=False)


def log_density(
    nodes: np.ndarray,
    weights: np.ndarray,
    size: int,
    sigma: float | None,
    ax: "Axes | None",
    label: str | None,
    color: "ColorType | None",
) -> "Axes":
    ax, width = _axes(ax), float(sigma or 0.1)
    ax.set(xlabel="|eigenvalue|", ylabel="share of eigenvalues per decade")
    for sizes, shares, style in _by_sign(nodes, weights, ax, label, color):
        decades = np.log10(sizes)
        grid = np.union1d(
            np.linspace(decades[-1] - 4 * width, decades[0] + 4 * width, 1000), decades
        )
        curve = smooth(decades, shares, grid, np.asarray(width))
        # Far less than one eigenvalue stands for none, and would stretch the axis.
        ax.loglog(10**grid, np.where(curve > 0.004 / (size * width), curve, np.nan), **style)
    return ax


def ranks(
    nodes: np.ndarray,
    weights: np.ndarray,
    size: int,
    ax: "Axes | None",
    label: str | None,
    color: "ColorType | None",
) -> "Axes":
    ax = _axes(ax)
    ax.set(xlabel="rank", ylabel="|eigenvalue|")
    for sizes, shares, style in _by_sign(nodes, weights, ax, label, color):
        # A node stands for the ranks after those of the larger nodes.
        last_ranks = np.maximum(size * np.cumsum(shares), 1)
        ax.loglog(np.r_[1, last_ranks], np.r_[sizes[0], sizes], drawstyle="steps-pre", **style)
    return ax


def trace_parts(
    names: Sequence[str], values: np.ndarray, stderrs: np.ndarray, most: int, ax: "Axes | None"
) -> "Axes":
    shown = np.sort(np.argsort(-np.abs(values), kind="stable")[:most])
    ax = _axes(ax, height=1.2 + 0.25 * len(shown))
    which = f"; the largest {most} of {len(names)} leaves" if len(names) > most else ""
    ax.set_xlabel(f"trace ± two standard errors{which}")
    if not np.isfinite(values).all():
        return _say_not_finite(ax)
    places = np.arange(len(shown))
    ax.barh(places, values[shown], xerr=2 * stderrs[shown], color="C0", ecolor="0.15")
    ax.set_yticks(places, [names[i] for i in shown], parse_math=False, usetex=False)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    ax.axvline(0, color="0.15", linewidth=0.8)
    return ax
