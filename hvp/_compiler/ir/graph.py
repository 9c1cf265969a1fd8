"""A flat list of JAX equations, and what can be asked of one without running it."""

import collections
import math
import typing
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# JAX's own classes for these differ between releases, so a checker cannot be told more.
Atom = Any
"""A variable or a literal."""
Equation = Any
Body = Any
"""A jaxpr among an equation's parameters, with or without data."""
ArrayType = Any
"""A shape, a dtype and a sharding: what `jax.typeof` returns."""
Operand = Any
"""What a graph computes with: an array or a tracer, a literal's number, a key or a reference."""


Name = typing.Literal[
    "data", "parameters", "vector", "scales", "residuals", "value", "gradient", "product", "sizes"
]
"""What an input or an output is. `parameters` are all that a loss is differentiated in."""

Results = Sequence[Operand] | Mapping[Name, Sequence[Operand]]


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of arrays. The arrays that it closes over are its first inputs."""

    inputs: tuple[Atom, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Atom, ...]
    # The body of a loop or a call has no names.
    input_names: tuple[Name, ...] = ()
    output_names: tuple[Name, ...] = ()
    closure: tuple[Operand, ...] = field(default=(), repr=False)

    @property
    def arguments(self) -> tuple[Atom, ...]:
        """The inputs that a caller gives."""
        return self.inputs[len(self.closure) :]

    def inputs_named(self, name: Name) -> tuple[Atom, ...]:
        return tuple(x for x, y in zip(self.inputs, self.input_names, strict=False) if y == name)

    def outputs_named(self, name: Name) -> tuple[Atom, ...]:
        return tuple(x for x, y in zip(self.outputs, self.output_names, strict=False) if y == name)

    @property
    def vector(self) -> tuple[Atom, ...]:
        return self.inputs_named("vector")

    @property
    def product(self) -> tuple[Atom, ...]:
        return self.outputs_named("product")

    @property
    def moving(self) -> tuple[Atom, ...]:
        """The inputs whose dependents the passes mark: a product's vector, or else parameters."""
        return self.vector or self.inputs_named("parameters")

    def detached(self) -> "Graph":
        """The graph with its closure as arguments, so that keeping it keeps no array alive."""
        return replace(self, closure=()) if self.closure else self

    def between(
        self,
        inputs: Sequence[Atom],
        outputs: Sequence[Atom] | Mapping[Name, Sequence[Atom]],
        *,
        effects: bool = False,
    ) -> "Graph":
        """The equations that compute `outputs` from `inputs`; with `effects`, also prints."""
        given, (results, output_names) = set(inputs), _with_names(outputs)
        needed = set(variables(results)) - given
        kept = []
        for equation in reversed(self.equations):
            if not needed.isdisjoint(equation.outvars) or (effects and equation.effects):
                kept.append(equation)
                needed.update(var for var in variables(equation.invars) if var not in given)
        own = dict(zip(self.inputs, self.input_names, strict=False))
        names = tuple(own.get(var, "residuals") for var in inputs) if own else ()
        return Graph(tuple(inputs), tuple(reversed(kept)), results, names, output_names)

    def pruned(self) -> "Graph":
        live = self.between(self.inputs, self.outputs, effects=True)
        return replace(self, equations=live.equations)

    def then(self, later: "Graph") -> "Graph":
        """`later` on this graph's outputs, without tracing either again. They share no variable."""
        names = dict(zip(later.inputs, self.outputs, strict=True))
        equations = (*self.equations, *(reading(x, names) for x in later.equations))
        outputs = tuple(renamed(later.outputs, names))
        return replace(self, equations=equations, outputs=outputs, output_names=later.output_names)

    @cached_property
    def readers(self) -> collections.Counter[Atom]:
        """How often each variable is an operand or an output."""
        read = (atom for equation in self.equations for atom in equation.invars)
        return collections.Counter(variables([*read, *self.outputs]))

    def used(self) -> set[Atom]:
        return set(self.readers)

    def producers(self) -> dict[Atom, Equation]:
        return {var: equation for equation in self.equations for var in equation.outvars}

    @cached_property
    def has_custom_rules(self) -> bool:
        return any(equation.primitive.name.startswith("custom_") for equation in self.walk())

    @cached_property
    def has_mutable_state(self) -> bool:
        """References are read and written in order, so a graph that has them cannot be cut."""
        atoms = (atom for step in self.equations for atom in (*step.outvars, *step.invars))
        return any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in atoms)

    def walk(self) -> Iterator[Equation]:
        """Every equation, those in loops, branches and calls included. A block's come once."""
        entered = set()
        for equation in self.equations:
            yield equation
            if (callee := equation.params.get("jaxpr", equation)) not in entered:
                entered.add(callee)
                for body in bodies(equation):
                    yield from body.walk()

    def contains(self, *primitives: str) -> bool:
        return any(equation.primitive.name in primitives for equation in self.walk())

    def multiplications(self, kinds: Container[str]) -> int:
        """In these kinds of matmul and convolution, with a scan's body counted for each step."""
        total = 0
        for equation in self.equations:
            name, options = equation.primitive.name, equation.params
            repeats = options["length"] if name == "scan" else 1
            total += repeats * sum(body.multiplications(kinds) for body in bodies(equation))
            if name in kinds:
                shape, axes = equation.invars[1].aval.shape, options["dimension_numbers"]
                summed = axes[0][1] if name == "dot_general" else axes.rhs_spec[1:]
                total += size_of(equation.outvars[0]) * math.prod(shape[axis] for axis in summed)
        return total


def trace(
    function: Callable[..., Results],
    arguments: Sequence[Operand | ArrayType],
    names: Sequence[Name] = (),
) -> Graph:
    """The graph of a function of arrays. It names its results by returning a mapping."""
    output_names: list[Name] = []

    # JAX caches traces by the function's identity, so it gets a function that it has never seen.
    def unseen(*arrays: Operand) -> list[Operand]:
        results, output_names[:] = _with_names(function(*arrays))
        return list(results)

    graph = from_jaxpr(jax.make_jaxpr(unseen)(*arguments))
    closed: list[Name] = ["data" for _ in graph.closure if names]
    return replace(graph, input_names=(*closed, *names), output_names=tuple(output_names))


def _with_names(results: Results) -> tuple[tuple[Operand, ...], tuple[Name, ...]]:
    if not isinstance(results, Mapping):
        return tuple(results), ()
    names = tuple(name for name, group in results.items() for _ in group)
    return tuple(result for group in results.values() for result in group), names


def from_jaxpr(jaxpr: Body) -> Graph:
    closure = tuple(getattr(jaxpr, "consts", ()))
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    inputs = (*jaxpr.constvars, *jaxpr.invars)
    return Graph(inputs, tuple(jaxpr.eqns), tuple(jaxpr.outvars), closure=closure)


def is_jaxpr(value: object) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def bodies(equation: Equation) -> Iterator[Graph]:
    for param in equation.params.values():
        for value in param if isinstance(param, tuple) else (param,):
            if is_jaxpr(value):
                yield from_jaxpr(value)


def variables(atoms: Iterable[Atom]) -> Iterator[Atom]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def renamed(atoms: Iterable[Atom], names: Mapping[Atom, Atom]) -> list[Atom]:
    return [atom if isinstance(atom, Literal) else names.get(atom, atom) for atom in atoms]


def reading(equation: Equation, names: Mapping[Atom, Atom]) -> Equation:
    """The equation with its operands renamed."""
    if names.keys().isdisjoint(variables(equation.invars)):
        return equation
    return equation.replace(invars=renamed(equation.invars, names))


def types_of(atoms: Iterable[Atom]) -> list[ArrayType]:
    return [atom.aval for atom in atoms]


def is_real(atom: Atom) -> bool:
    """Whether an atom holds real floating-point numbers."""
    return bool(jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.floating))


def is_inexact(atom: Atom) -> bool:
    """Whether an atom holds real or complex floating-point numbers."""
    return bool(jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact))


def size_of(atom: Atom) -> int:
    return math.prod(getattr(atom.aval, "shape", (0,)))


def bytes_of(atom: Atom) -> int:
    return size_of(atom) and size_of(atom) * atom.aval.dtype.itemsize
