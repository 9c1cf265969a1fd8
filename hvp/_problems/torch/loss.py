"""The caller's functions, run by PyTorch itself on a snapshot of their modules."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from hvp._compiler.options import Curvature
from hvp._problems.protocol import output_weights
from hvp._problems.torch.containers import Tensor, leaves_and_containers, tensors_of
from hvp._problems.torch.mending import has_slow_matmuls, mending
from hvp._problems.torch.operations.attention import Recomputed
from hvp._problems.torch.parameters import Parameters
from hvp._problems.torch.peers import ALONE
from hvp._problems.torch.recording import Recording
from hvp._problems.torch.settings import WithoutCudnn, exactly, lock, with_cudnn, without_autocast
from hvp._problems.torch.spellings import Respelling
from hvp._problems.torch.state import Loan, State, modules_behind
from hvp._runtime.types import Function, PyTree

Weights = Mapping[Tensor, Tensor]
"""Other values for some parameters."""

Watch = Callable[[str, list[Tensor], Loan], Any]
"""Gives the context for one function, from its name, the tensors that vary in it, and the loan."""


class Computed(Weights):
    """Weights that are computed whenever they are read, so that no model's worth is stored."""

    def __init__(self, tensors: Iterable[Tensor], compute: Callable[[Tensor], Tensor]) -> None:
        self._tensors, self._compute = dict.fromkeys(tensors), compute

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if tensor not in self._tensors:
            raise KeyError(id(tensor))
        return self._compute(tensor)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class Weighted(NamedTuple):
    batch: Sequence[Any]  # the arguments of the loss that change
    weight: float


Passes = Callable[[], Iterable[Weighted]]
"""Gives one pass over the batches."""


@dataclass
class Run:
    """One run of the functions. Autograd's graph can be used only inside `entered`."""

    loss: "Loss"
    loan: Loan
    outputs: list[Tensor]  # of the first function
    criterion_inputs: list[Tensor]  # the outputs again, cut off from the graph behind them
    result: Tensor  # of the last function, and flat for a Jacobian
    watchers: list[Any]
    spelling: Respelling
    has_hooks: bool

    @property
    def is_narrow(self) -> bool:
        """Whether it was recorded, and some step gave 16 bits."""
        return any(isinstance(x, Recording) and x.is_narrow for x in self.watchers)

    @property
    def closed_over(self) -> list[Tensor]:
        """The tensors that a recorded run read from outside its arguments and the snapshot."""
        return [x.tensor for recording in self.watchers for x in recording.closed_over]

    @property
    def tensor_hooks(self) -> list[dict[int, Any]]:
        """The tables of hooks that its backward pass reads."""
        tables = (x._backward_hooks for x in self.loss.parameters.counted)
        return list({id(x): x for x in (*tables, *self.spelling.hooks) if x}.values())

    @property
    def value(self) -> Tensor:
        """The scalar whose gradient is the operator's."""
        if self.loss.curvature is not Curvature.JACOBIAN:
            return self.result.mean()
        positions = torch.arange(len(self.result), device=self.result.device)
        return (self.result * output_weights(positions)).sum()

    @property
    def steps(self) -> set[Any]:
        return backward_steps([self.result, *self.outputs])

    @property
    def own_rules(self) -> set[Any]:
        """The subclasses of `autograd.Function` that a backward pass would call, but our own."""
        rules = {node._forward_cls for node in self.steps if isinstance(node, BackwardCFunction)}
        return rules - {Recomputed}

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return self.loss.borrowing(self.loan)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        is_slow = any(map(has_slow_matmuls, self.loan.state.tensors))
        mended = mending(is_slow or self.spelling.has_long_softmax)
        # A checkpoint runs its part of the forward pass again, which must be spelled as before.
        with with_cudnn(), WithoutCudnn(), self.spelling, mended:
            yield


class Loss:
    def __init__(
        self,
        functions: dict[str, Function],
        parameters: Parameters,
        curvature: Curvature,
        has_aux: bool,
    ) -> None:
        self.functions, self.parameters, self.curvature = functions, parameters, curvature
        self._has_aux, self.is_elementary = has_aux, False
        self._is_connected = self._has_put_back = self._is_widened = False
        self._stand_ins: dict[int, Tensor] = {}  # for 16-bit parameters, by their `id`
        self.shared_args: Sequence[Any] = ()  # which follow each batch
        self._offered: tuple[Sequence[Any], Run | None] | None = None
        self.snapshot, self.peers = State(), ALONE
        self.remember([parameters.given, modules_behind(functions.values())])
        self._devices = {x.device for x in self.snapshot.tensors}

    def remember(self, tree: PyTree) -> bool:
        """Adds to the snapshot, and says whether that gave it new tensors."""
        with lock:
            return bool(self.snapshot.add(tree).tensors)

    def weight_of(self, tensor: Tensor) -> Tensor:
        return self.snapshot.tensors[tensor].data

    def with_stand_ins(self, widens: bool = True, are_hidden: bool = False) -> "Loss":
        """If it `widens`, this is the loss as after `model.float()`, and without autocast.

        Hidden stand-ins take the parameters' places only in PyTorch's own functions. So Python
        code still meets the caller's objects, but so does an `autograd.Function`.
        """
        found = copy.copy(self)
        found.snapshot, found._stand_ins = self.snapshot.with_stand_ins(widens)
        found.parameters = self.parameters.replaced(found._stand_ins)
        if are_hidden:
            found.parameters.given = self.parameters.given
            found.snapshot.tensors = self.snapshot.tensors | found.snapshot.tensors
        else:
            found.snapshot.put_in_containers(found._stand_ins)
        found._is_widened, found._offered = widens, None
        return found

    @contextlib.contextmanager
    def borrowing(self, loan: Loan) -> Iterator[None]:
        casting = without_autocast() if self._is_widened else contextlib.nullcontext()
        with exactly(self._devices), casting, loan.entered():
            yield

    @contextlib.contextmanager
    def offering(self, batch: Sequence[Any], run: Run | None) -> Iterator[None]:
        """Meanwhile, a recorded run stands for the next one of its batch, so that none is lost."""
        self._offered = batch, run
        del run
        try:
            yield
        finally:
            self._offered = None

    def _take_offered(self, batch: Sequence[Any], is_other: object) -> Run | None:
        offered, self._offered = self._offered, None
        return offered[1] if offered and offered[0] is batch and not is_other else None

    def record(self, batch: Sequence[Any], weights: Weights | None = None) -> Run:
        """A run whose `watchers` are a finished `Recording` of each function."""
        if offered := self._take_offered(batch, weights):
            return offered
        data = tensors_of(batch)

        def watch(_: str, moving: list[Tensor], loan: Loan) -> Recording:
            # A recording may outlive its run, and must not hold the loan's copies.
            return Recording(moving, data, set(loan.state.tensors), self.is_elementary)

        run = self.run(batch, weights, watch)
        overwritten = {x: old for own in run.watchers for x, old in own.overwritten.items()}
        # Those that a second run meets anew are its own, and need not be put back.
        if overwritten and not self._has_put_back:
            for tensor, old in overwritten.items():
                tensor.data.copy_(old)
            self._has_put_back = True
            self.remember(list(overwritten))
            return self.record(batch, weights)
        if not self._is_connected:
            reached = _leaves_among(backward_steps(run.outputs)) | set(map(id, run.outputs))
            self._is_connected = any(id(x) in reached for x in self.parameters.counted)
        for recording in run.watchers:
            run.loan.require_apart(recording.written_inputs)
        first, *others = run.watchers
        outputs = run.outputs
        for criterion in others:
            criterion.finish([run.result])
            read = dict.fromkeys(x.tensor for x in criterion.inputs)
            if any(map(first.has_gradient, read)):
                raise TypeError(
                    "criterion reads a result of the forward pass that is not among the tensors "
                    "that forward returns. Return it too, alone or in a tuple or dict."
                )
            pairs = [x for x in zip(outputs, criterion.moving, strict=True) if x[1] in read]
            outputs, criterion.moving = [x for x, _ in pairs], dict.fromkeys(x for _, x in pairs)
        first.finish(outputs)
        return run

    def require_connected(self) -> None:
        """After all batches are recorded, since one of them may well have a constant loss."""
        if not self._is_connected:
            raise ValueError(
                "No gradient leads from the loss to params, so all its derivatives would be zero. "
                "Look for no_grad, detach or .item(). To put tensors into a module, use "
                "torch.func.functional_call, not vector_to_parameters or load_state_dict."
            )

    def run(
        self, batch: Sequence[Any], weights: Weights | None = None, watch: Watch | None = None
    ) -> Run:
        if offered := self._take_offered(batch, weights or watch):
            return offered
        with lock, torch.inference_mode(False):
            loan = Loan(self.snapshot, weights or {}, batch)
        spelling = Respelling(self.is_elementary, self._stand_ins)
        with self.borrowing(loan):
            run = self._run([*batch, *self.shared_args], loan, watch, spelling)
        if spelling.must_be_elementary:
            self.is_elementary = True
            return self.run(batch, weights, watch)
        if self._stand_ins and not _leaves_among(run.steps).isdisjoint(self._stand_ins):
            raise RuntimeError("The loss reaches a 16-bit parameter past its stand-in in float32.")
        return run

    def _run(self, args: list[Any], loan: Loan, watch: Watch | None, spelling: Respelling) -> Run:
        watchers: list[Any] = []

        def call(name: str, first: PyTree, moving: list[Tensor]) -> Any:
            watchers.append(watch(name, moving, loan) if watch else contextlib.nullcontext())
            with watchers[-1], spelling:
                return self.functions[name](first, *args)

        name, *others = self.functions
        returned = call(name, self.parameters.given, self.parameters.counted)
        if self._has_aux:
            if not isinstance(returned, tuple | list) or len(returned) != 2:
                raise TypeError(f"With has_aux=True, {name} must return a pair (result, aux).")
            returned = returned[0]
        cut: list[Tensor] = []
        if others:
            leaves = leaves_and_containers(returned, depth=2)[0]
            outputs = [x for x in dict.fromkeys(tensors_of(leaves)) if x.requires_grad]
            if not outputs:
                raise TypeError("forward must return tensors that depend on the parameters.")
            cut = [x.detach().requires_grad_() for x in outputs]
            given = {id(x): own.clone() for x, own in zip(outputs, cut, strict=True)}
            same = {id(leaf): leaf for leaf in leaves}
            found = call(others[0], copy.deepcopy(returned, same | given), list(given.values()))
            result = _one_tensor(found, others[0])
        elif self.curvature is Curvature.JACOBIAN:
            outputs = _differentiable_outputs(returned)
            result = torch.cat([x.flatten() for x in outputs])
        else:
            result = _one_tensor(returned, name)
            outputs = [result]
        hooked = (*self.parameters.counted, *loan.state.modules)
        has_hooks = bool(spelling.hooks) or any(x._backward_hooks for x in hooked)
        return Run(self, loan, outputs, cut, result, watchers, spelling, has_hooks)


def backward_steps(outputs: Sequence[Tensor]) -> set[Any]:
    """The nodes of autograd's graph."""
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _leaves_among(steps: set[Any]) -> set[int]:
    """The `id` of each tensor whose gradient they gather."""
    return {id(getattr(node, "variable", None)) for node in steps}


def _differentiable_outputs(returned: PyTree) -> list[Tensor]:
    outputs = [x for x in tensors_of(returned) if x.is_floating_point()]
    if not outputs or not all(x.requires_grad for x in outputs):
        raise TypeError("forward must return tensors, each of which depends on the parameters.")
    return outputs


def _one_tensor(result: object, name: str) -> Tensor:
    if not isinstance(result, torch.Tensor):
        raise TypeError(
            f"With PyTorch's params, {name} must return a tensor, but returned a "
            f"{type(result).__name__}. Of a Hugging Face model's output, return .loss."
        )
    tensor: Tensor = result
    if tensor.ndim != (name == "losses") or not tensor.is_floating_point():
        expected = "one loss for each example" if name == "losses" else "a real scalar"
        raise TypeError(
            f"{name} must return {expected}, but returned a {tensor.dtype} tensor of shape "
            f"{tuple(tensor.shape)}."
        )
    return tensor
