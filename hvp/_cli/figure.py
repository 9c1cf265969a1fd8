"""The picture that `hvp spectrum` writes."""

from pathlib import Path
from typing import Any

import numpy as np


def draw(top: Any, lowest: Any, density: Any, title: str, path: Path) -> None:
    # A bare figure needs no screen, and leaves the user's own pyplot state alone.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    top.plot(left)
    density.plot(right)
    values = np.concatenate([top.values, lowest.values])
    if np.isfinite(values).all():
        height = np.full(len(values), 0.02)
        style = {"color": "C3", "transform": right.get_xaxis_transform()}
        right.plot(values, height, "^", label="top and lowest eigenvalues", **style)
        right.legend(frameon=False)
    figure.savefig(path, dpi=130)
