"""The findings of `hvp spectrum`, as text while they arrive and as one JSON object at the end."""

import contextlib
import json
import math
from typing import Any, TextIO

import numpy as np

from hvp import DensityResult, EigshResult, Operator, TraceResult
from hvp._cli.stopwatch import Duration
from hvp._cli.sweep import Point
from hvp._results.base import Result, to_residual
from hvp._runtime import processes


class Report:
    def __init__(self, text: TextIO | None) -> None:
        self._text = text
        self._findings: dict[str, Any] = {}
        self._stages: dict[str, dict[str, Any]] = {}
        self._layers: dict[str, Report] = {}
        self._traces: dict[str, tuple[float, float]] = {}

    @property
    def converged(self) -> bool:
        own = all(stage.get("converged", True) for stage in self._stages.values())
        return own and all(layer.converged for layer in self._layers.values())

    def say(self, line: str) -> None:
        if self._text is not None and processes.is_first():
            # A reader that has seen enough, such as `head`, must not cost the run its files.
            with contextlib.suppress(BrokenPipeError):
                print(line, file=self._text, flush=True)

    def arguments(self, point: Point) -> None:
        if point.texts:
            self._findings["args"] = point.to_json()
            self.say(f"arguments: {point}")

    def device(self, name: str) -> None:
        self._findings["device"] = name
        self.say(f"device: {name}")

    def data(self, used: dict[str, Any]) -> None:
        self._findings["data"] = used
        extent = "the whole file" if used["whole_file"] else "as far as --tokens allows"
        self.say(f"tokenizer: {used['tokenizer']}")
        self.say(f"texts: {used['texts']:,} ({extent})")
        self.say(
            "sequences: {sequences:,}, padded to {batches:,} x {batch_size:,} x {length:,} "
            "(batches x rows x tokens)".format(**used)
        )
        alone = f"; {used['left_out']:,} more left out, each alone in its sequence"
        counts = "tokens: {tokens:,}, of which {predicted:,} are predicted".format(**used)
        self.say(counts + (alone if used["left_out"] else ""))

    def loss(self, value: float) -> None:
        self._findings["loss"] = _number(value)
        self.say(f"loss: {value:.6g}")

    def operator(self, operator: Operator, duration: Duration | None) -> None:
        self._findings["parameters"] = size = int(operator.shape[0])
        self.say(f"parameters: {size:,}")
        if duration is not None:
            self.say(f"linearized in {self._record('linearize', duration)}")

    def top(self, result: EigshResult, duration: Duration) -> None:
        self._findings["eigenvalues"] = [_number(x) for x in np.asarray(result.values)]
        self._findings["residuals"] = [_number(x) for x in np.asarray(result.residuals)]
        self._findings["resolved"] = np.asarray(result.resolved).tolist()
        self.say(f"\ntop eigenvalues: {self._record('top', duration, result)}")
        self._list_pairs(result)

    def lowest(self, result: EigshResult, duration: Duration) -> None:
        self._findings["lowest"] = {
            "eigenvalue": _number(np.asarray(result.values)[0]),
            "residual": _number(np.asarray(result.residuals)[0]),
            "resolved": bool(np.asarray(result.resolved)[0]),
        }
        self.say(f"\nlowest eigenvalue: {self._record('lowest', duration, result)}")
        self._list_pairs(result)

    def trace(self, result: TraceResult, duration: Duration) -> None:
        value, stderr = float(result.value), float(result.stderr)
        self._findings["trace"] = {"value": _number(value), "stderr": _number(stderr)}
        self.say(f"\ntrace: {self._record('trace', duration, result)}")
        self.say(f"{value:18.6g}   standard error {stderr:.1e}{_flag(result.ok)}")
        self._traces = {name: (float(x), float(e)) for name, (x, e) in (result.parts or {}).items()}

    def density(self, result: DensityResult, duration: Duration) -> None:
        self.say(f"\ndensity: {self._record('density', duration, result)}")

    def layer(self, name: str, block: Operator) -> "Report":
        """A silent report for a layer's own solves. Its trace is a part of the whole one."""
        part = self._layers[name] = Report(None)
        part.operator(block, None)
        if name in self._traces:
            value, stderr = map(_number, self._traces[name])
            part._findings["trace"] = {"value": value, "stderr": stderr}
            part._stages["trace"] = {"converged": self._stages["trace"]["converged"]}
        return part

    def finish_layer(self, name: str) -> None:
        found = self._layers[name].findings()
        cells = {"parameters": f"{found['parameters']:,}"}
        if "eigenvalues" in found:
            cells["top eigenvalue"] = _shown(found["eigenvalues"][0], found["residuals"][0])
        if "lowest" in found:
            cells["lowest"] = _shown(found["lowest"]["eigenvalue"], found["lowest"]["residual"])
        if "trace" in found:
            cells["trace"] = "{:.4g} +- {:.2g}".format(*self._traces[name])
        if len(self._layers) == 1:
            self.say("\n" + "".join(f"{title:>20}" for title in cells) + "   layer")
        row = "".join(f"{cell:>20}" for cell in cells.values())
        self.say(f"{row}   {name}{_flag(found['converged'])}")

    def findings(self) -> dict[str, Any]:
        layers = {name: layer.findings() for name, layer in self._layers.items()}
        outcome = {"converged": self.converged, "stages": self._stages}
        return self._findings | ({"layers": layers} if layers else {}) | outcome

    def to_json(self) -> str:
        return json.dumps(self.findings(), allow_nan=False)

    def _list_pairs(self, result: EigshResult) -> None:
        columns = (result.values, result.residuals, result.converged, result.resolved)
        for index, row in enumerate(zip(*map(np.asarray, columns), strict=True)):
            value, residual, converged, resolved = row
            flags = _flag(converged) + ("" if resolved else "   NOT RESOLVED from zero")
            self.say(
                f"{index:4}{to_residual(value, residual):>14}   residual {residual:.1e}{flags}"
            )

    def _record(self, stage: str, duration: Duration, result: Result | None = None) -> str:
        """Records how a stage went, and returns its cost in words."""
        cost = self._stages[stage] = {
            "seconds": duration.total,
            "compile_seconds": duration.compiling,
        }
        words = f"{duration.total:.2f} s, of which {duration.compiling:.2f} s compiling"
        if result is None:
            return words
        cost.update(products=int(result.products), converged=bool(result.ok))
        return f"{cost['products']:,} products in {words}"


def _shown(value: float | None, residual: float | None) -> str:
    if value is None or residual is None:
        return "nan"
    return to_residual(value, residual) if abs(value) > residual else f"0 +- {2 * residual:.0e}"


def _flag(converged: object) -> str:
    return "" if converged else "   NOT CONVERGED"


def _number(value: float) -> float | None:
    """JSON has no NaN or infinity, so they become null."""
    return float(value) if math.isfinite(value) else None
