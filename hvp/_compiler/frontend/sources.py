"""Where in the user's code an equation comes from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvp._compiler.ir.calls import callee_of
from hvp._compiler.ir.graph import Equation
from hvp._compiler.ir.interpreter import Interpreter, Value
from hvp._compiler.ir.primitives import CUSTOM_CALLS, PLAIN_CALLS
from hvp._runtime.frames import is_in_hvp, is_in_jax, is_users


class LineTracker(Interpreter):
    """Calls `visit` after each equation, with `line` at the user's line that led to it."""

    line: str | None = None
    _is_in_library = False

    def step(self, equation: Equation, operands: list[Value]) -> list[Value]:
        outside = self.line, self._is_in_library
        if not self._is_in_library:
            self.line = line_of(equation) or self.line
            self._is_in_library = calls_a_library(equation)
        results = super().step(equation, operands)
        self.visit(equation, operands, results)
        self.line, self._is_in_library = outside
        return results

    def visit(self, equation: Equation, operands: list[Value], results: list[Value]) -> None:
        raise NotImplementedError


def line_of(equation: Equation) -> str | None:
    """The innermost line of the user's that led to an equation, as "file:number"."""
    lines = (f"{f.file_name}:{f.line_num}" for f in _frames(equation) if is_users(f.file_name))
    return next(lines, None)


def calls_a_library(equation: Equation) -> bool:
    """JAX caches such a body, whose lines may therefore be those of an earlier caller."""
    if equation.primitive.name not in PLAIN_CALLS | CUSTOM_CALLS:
        return False
    file = callee_of(equation).func_filename
    return file is None or not is_users(file)


def is_called_directly(equation: Equation) -> bool:
    """Whether only JAX's core, and not `jax.nn`, lies between the user's code and the equation."""
    for frame in _frames(equation):
        if not is_in_jax(frame.file_name) or Path(frame.file_name).parent.name in ("nn", "ops"):
            return is_users(frame.file_name)
    return False


def _frames(equation: Equation) -> Iterator[Any]:
    """From the innermost out to this library. Beyond it lies the call of hvp, and not the loss."""
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if is_in_hvp(frame.file_name):
            return
        yield frame
