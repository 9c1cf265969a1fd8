"""PyTorch's own gradients and products, from one run of a loss."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from hvp._compiler.options import Curvature
from hvp._problems.protocol import NoSecondDerivative
from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.loss import Run, backward_steps


class Derivatives:
    """They are in the parameters that `wrt` chose, with a tensor for each."""

    def __init__(self, run: Run, with_products: bool) -> None:
        """With products, the graph of the gradient is kept for all of them."""
        self._run, self._curvature = run, run.loss.curvature
        own: list[Tensor] = []
        with run.entered():
            self._params = Inputs(run, run.loss.parameters.chosen)
            value = run.value
            if self._curvature is Curvature.HESSIAN:
                self._gradient = derivative([value], self._params, None, with_products)
            else:
                cut = run.criterion_inputs or [run.result]
                self._cut = Inputs(run, cut)
                # A criterion may also read parameters itself, which adds to the gradient alone.
                direct = run.loss.parameters.chosen if run.criterion_inputs else []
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

    def pull_back(self, cotangents: Sequence[Tensor]) -> list[Tensor]:
        with self._run.entered():
            return derivative(self._outputs, self._params, cotangents, keeps_graph=True)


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


def second(first: Sequence[Tensor], inputs: Inputs, v: Sequence[Tensor]) -> list[Tensor]:
    """The derivative of a derivative."""
    # PyTorch would leave out such a step's share, and say nothing.
    if any(type(node).__name__ == "Error" for node in backward_steps(first)):
        raise NoSecondDerivative(
            "The loss has no second derivative, because an autograd.Function in it is marked "
            "once_differentiable."
        )
    with _naming_a_missing_derivative():
        return derivative(first, inputs, v, keeps_graph=True)


@contextlib.contextmanager
def _naming_a_missing_derivative() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # which NotImplementedError is too
        if "not implemented" not in str(error) and "double backward" not in str(error):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise NoSecondDerivative(
            f"PyTorch has no second derivative of the loss: {cause}."
        ) from None


def own_rules_in(run: Run) -> set[Any]:
    """The subclasses of `autograd.Function` that a backward pass would call."""
    steps = backward_steps([run.result, *run.outputs])
    return {node._forward_cls for node in steps if isinstance(node, BackwardCFunction)}
