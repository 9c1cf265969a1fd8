"""PyTorch's own gradients and products, from one run of a loss, and whether they are right."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge

from hvp._compiler.options import Curvature
from hvp._problems.protocol import NoSecondDerivative
from hvp._problems.torch import vectors
from hvp._problems.torch.containers import Tensor, tensors_of
from hvp._problems.torch.loss import Loss, Run, backward_steps
from hvp._runtime.frames import caller_level

_STEPS = (1e-2, 3e-3)  # relative to each entry; the first is more than bfloat16's rounding
_MOST_ERROR = 1e-2

Gradients = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Derivatives:
    """They are in the parameters that `wrt` chose, with a tensor for each."""

    def __init__(self, run: Run, with_products: bool, first: int = 0) -> None:
        """With products, the graph of the gradient is kept for all of them.

        The parameters before the `first` are held constant, and have no tensors.
        """
        chosen = run.loss.parameters.chosen[first:]
        self._run, self._curvature = run, run.loss.curvature
        own: list[Tensor] = []
        with run.entered():
            self._params = Inputs(run, chosen)
            value = run.value
            if self._curvature is Curvature.HESSIAN:
                self._gradient = derivative([value], self._params, None, with_products)
            else:
                cut = run.criterion_inputs or [run.result]
                self._cut = Inputs(run, cut)
                # A criterion may also read parameters itself, which adds to the gradient alone.
                direct = chosen if run.criterion_inputs else []
                found = derivative([value], Inputs(run, [*cut, *direct]), None, with_products)
                self._slopes, own = found[: len(cut)], found[len(cut) :]
                outputs = run.outputs if run.criterion_inputs else [run.result]
                # The gradient is linear in these, so its derivative in them is the Jacobian.
                cotangents = [x.detach().requires_grad_() for x in self._slopes]
                self._outputs, self._cotangents = outputs, Inputs(run, cotangents)
                self._gradient = derivative(outputs, self._params, cotangents, with_products)
        is_jacobian = self._curvature is Curvature.JACOBIAN
        self.value = (run.result if is_jacobian else value).detach()
        self.gradient = [x.detach() for x in self._gradient]
        if own:
            self.gradient = [a + b.detach() for a, b in zip(self.gradient, own, strict=True)]

    def multiply(self, v: Sequence[Tensor]) -> list[Tensor]:
        """For a Jacobian the result is one flat tensor."""
        with self._run.entered():
            if self._curvature is Curvature.HESSIAN:
                return second(self._gradient, self._params, v)
            tangents = second(self._gradient, self._cotangents, v)
            if self._curvature is Curvature.JACOBIAN:
                return tangents
            if self._curvature is Curvature.GAUSS_NEWTON:
                cotangents = second(self._slopes, self._cut, tangents)
            else:
                cotangents = [tangents[0] / len(tangents[0])]
            return derivative(self._outputs, self._params, cotangents, keeps_graph=True)

    def multiply_once(self, v: Iterable[Tensor]) -> list[Tensor]:
        """It spends the gradient and the graph as it goes, and so needs less memory."""
        with self._run.entered():
            pairs = zip(self._gradient, v, strict=True)
            self._gradient, self.gradient = [(x * y.to(x)).sum() for x, y in pairs], []
            del pairs
            ones = list(map(torch.ones_like, self._gradient))
            if self._curvature is Curvature.HESSIAN:
                return second(self._gradient, self._params, ones, keeps_graph=False)
        return self.multiply(ones)

    def pull_back(self, cotangents: Sequence[Tensor]) -> list[Tensor]:
        with self._run.entered():
            return derivative(self._outputs, self._params, cotangents, keeps_graph=True)


def value_and_gradient(run: Run) -> list[Tensor]:
    found = Derivatives(run, with_products=False)
    return [found.value, *vectors.masked(run.loss.parameters.space, found.gradient)]


class Inputs:
    """Tensors by their places in autograd's graph, which stay whatever happens to the tensors."""

    def __init__(self, run: Run, tensors: Sequence[Tensor]) -> None:
        self.run = run
        self.edges = list(map(get_gradient_edge, tensors))
        self.types = [(x.shape, x.dtype, x.device) for x in tensors]


def derivative(
    outputs: Sequence[Tensor],
    inputs: Inputs,
    cotangents: Sequence[Tensor] | None,
    makes_graph: bool = False,
    keeps_graph: bool = False,
) -> list[Tensor]:
    """`torch.autograd.grad`, with dense results, and zeros where nothing depends on an input."""
    pairs = zip(outputs, cotangents or map(torch.ones_like, outputs), strict=True)
    live = [(x, weight.to(x)) for x, weight in pairs if x.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(inputs.edges)
    if live:
        # Given edges and not tensors, PyTorch keeps function modes on during the backward pass.
        edges, weights = [get_gradient_edge(x) for x, _ in live], [x for _, x in live]
        with torch.autocast(weights[0].device.type, enabled=False), inputs.run.backward():
            found = torch.autograd.grad(
                edges,
                inputs.edges,
                weights,
                retain_graph=makes_graph or keeps_graph,
                create_graph=makes_graph,
                allow_unused=True,
            )
    return [
        torch.zeros(shape, dtype=dtype, device=device) if x is None else x.to_dense()
        for x, (shape, dtype, device) in zip(found, inputs.types, strict=True)
    ]


def second(
    first: Sequence[Tensor], inputs: Inputs, v: Sequence[Tensor], keeps_graph: bool = True
) -> list[Tensor]:
    """The derivative of a derivative."""
    # PyTorch would leave out such a step's share, and say nothing.
    if any(type(node).__name__ == "Error" for node in backward_steps(first)):
        raise NoSecondDerivative(
            "The loss has no second derivative, because an autograd.Function in it is marked "
            "once_differentiable."
        )
    try:
        return derivative(first, inputs, v, keeps_graph=keeps_graph)
    except RuntimeError as error:  # which NotImplementedError is too
        if "not implemented" not in str(error) and "double backward" not in str(error):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise NoSecondDerivative(
            f"PyTorch has no second derivative of the loss: {cause}."
        ) from None


class _Use(NamedTuple):
    rule: Any
    args: Sequence[Any]
    needs_curvature: bool  # or else only its Jacobian


def require_differentiable(loss: Loss, batch: Sequence[Any], rules: set[Any]) -> None:
    """Raises if one of these classes, which the loss uses on a batch, would spoil a product.

    Where a backward pass leaves autograd, or reads an intermediate value that the forward pass
    saved, PyTorch drops that share of the second derivative and says nothing. Each function is
    tested alone, so the kinks and stopped gradients in the rest of the network do not disturb it.
    """
    run, uses = _uses(loss, batch, rules)
    with run.entered():
        for use in uses:
            name = use.rule.__name__
            try:
                is_wrong = _is_wrong(run, use)
            except NoSecondDerivative:
                is_wrong = True
            except Exception as error:  # noqa: BLE001  (it may need its place in the network)
                warnings.warn(
                    f"The second derivative of {name} could not be tested, and may be wrong "
                    f"({type(error).__name__}: {error}).",
                    RuntimeWarning,
                    stacklevel=caller_level(),
                )
                continue
            if is_wrong:
                raise NoSecondDerivative(
                    f"PyTorch's second derivative of the autograd.Function {name} is wrong. That "
                    "happens if its backward calls NumPy or a kernel of its own, is marked "
                    "once_differentiable, or reads a saved tensor that is neither an input nor an "
                    "output."
                )


def _uses(loss: Loss, batch: Sequence[Any], rules: set[Any]) -> tuple[Run, list[_Use]]:
    """The first of each kind. Autograd's graph does not keep a call's arguments."""
    found: dict[object, _Use] = {}
    forwards = {rule: rule.forward for rule in rules}

    def spy(rule: Any, needs_curvature: bool) -> Any:
        @functools.wraps(forwards[rule])
        def forward(*given: Any, **named: Any) -> Any:
            own = given[isinstance(given[0], FunctionCtx) :]
            kind = (rule, needs_curvature, *map(_kind_of, own))
            if kind not in found and any(map(_is_moving, own)):
                found[kind] = _Use(rule, list(map(_widened_copy, own)), needs_curvature)
            return forwards[rule](*given, **named)

        return staticmethod(forward)

    @contextlib.contextmanager
    def watch(name: str, *_: object) -> Iterator[None]:
        needs_curvature = name in ("loss", "criterion")
        with contextlib.ExitStack() as spies:
            for rule in rules:
                spies.enter_context(mock.patch.object(rule, "forward", spy(rule, needs_curvature)))
            yield

    return loss.run(batch, watch=watch), list(found.values())


def _is_moving(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _kind_of(x: Any) -> object:
    return x if isinstance(x, bool | str | None) else _is_moving(x)


def _widened_copy(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
    return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)


def _is_wrong(run: Run, use: _Use) -> bool:
    generator = torch.Generator().manual_seed(0)

    def noise(like: Sequence[Tensor]) -> list[Tensor]:
        return [torch.randn(x.shape, generator=generator).to(x) for x in like]

    def outputs(moving: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(moving)
        args = [next(remaining) if _is_moving(x) else x for x in use.args]
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]  # it may write
        with run.spelling:  # It may read a parameter that has a stand-in.
            return list(filter(_is_moving, tensors_of(use.rule.apply(*copies))))

    def backward(moving: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        return derivative(outputs(moving), Inputs(run, moving), cotangents, makes_graph=True)

    inputs = list(filter(_is_moving, use.args))
    cotangents = [x.requires_grad_() for x in noise(outputs(inputs))]
    tests = [(lambda moved: backward(inputs, moved), cotangents)]
    tests += [(lambda moved: backward(moved, cotangents), inputs)] * use.needs_curvature
    return any(_disagrees(run, function, at, noise(at)) for function, at in tests)


def _disagrees(
    run: Run, function: Gradients, at: Sequence[Tensor], noise: Sequence[Tensor]
) -> bool:
    """Whether differences over two steps agree with each other, and not with autograd."""
    direction = [x.detach() * z.sgn() for x, z in zip(at, noise, strict=True)]

    def moved(step: float) -> list[Tensor]:
        point = [
            (x.detach() + step * d).requires_grad_() for x, d in zip(at, direction, strict=True)
        ]
        return [x.detach() for x in function(point)]

    def differences(step: float) -> list[Tensor]:
        return [(a - b) / (2 * step) for a, b in zip(moved(step), moved(-step), strict=True)]

    values = function(at)
    # The pullback is linear in its cotangents, and its own pullback is the Jacobian.
    dummies = [torch.zeros_like(value, requires_grad=True) for value in values]
    pulled = derivative(values, Inputs(run, at), dummies, makes_graph=True)
    found = second(pulled, Inputs(run, dummies), direction)
    for value, slope, long, short in zip(values, found, *map(differences, _STEPS), strict=True):
        rounding = torch.finfo(value.dtype).eps * value.norm() / _STEPS[-1]
        doubt = 5 * ((long - short).norm() + rounding)
        if (slope - short).norm() > doubt + _MOST_ERROR * short.norm():
            return True
    return False
