"""The `Problem` of a caller's parameters: JAX's own, unless they are PyTorch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hvp._compiler.frontend.call import Call, require_functions
from hvp._compiler.options import Options
from hvp._params.selection import space_of
from hvp._params.space import Space
from hvp._params.trees import take_apart
from hvp._problems.batches.problem import BatchProblem, Data
from hvp._problems.example_gradients import ExampleGradients
from hvp._problems.protocol import Gradients, InJax, Problem, Result
from hvp._runtime.tensors import is_from_pytorch
from hvp._runtime.types import Function, PyTree, Wrt


def problem_of(
    functions: dict[str, Function], params: PyTree, wrt: Wrt, options: Options
) -> Problem:
    """`functions` are a loss, or a forward pass and its criterion, by their arguments' names."""
    if is_from_pytorch(params):
        from hvp._problems.torch.problem import TorchProblem  # which imports PyTorch

        require_functions(functions)
        return TorchProblem(functions, params, wrt, options)
    if options.method == "pytorch":
        raise ValueError(
            "method='pytorch' needs params that are a PyTorch module or tensors, but they are a "
            f"{type(params).__name__}. Leave it out."
        )
    return JaxProblem(functions, params, wrt, options)


@dataclass(frozen=True)
class JaxProblem:
    functions: dict[str, Function]
    params: PyTree
    wrt: Wrt
    options: Options

    @property
    def space(self) -> Space:
        return space_of(*take_apart(self.params), self.wrt)

    def on_batch(self, args: Sequence[Any], build: Callable[[Call, Options], Result]) -> Result:
        return build(Call(self.functions, self.params, args, self.wrt), self.options)

    def over_batches(self, data: Data, build: Callable[[BatchProblem, Options], Result]) -> Result:
        problem = BatchProblem(self.functions, self.params, data, self.wrt, self.options.has_aux)
        return build(problem, self.options)

    def in_jax(self, args: Sequence[Any]) -> InJax:
        function = next(iter(self.functions.values()))
        return InJax(function, self.params, tuple(args), self.wrt, self.options)

    def example_gradients(self, read_space: Callable[[PyTree], Space]) -> Gradients:
        ((name, losses),) = self.functions.items()
        return ExampleGradients(losses, self.params, read_space(self.params), name)
