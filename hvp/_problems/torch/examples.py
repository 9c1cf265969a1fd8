"""The gradients of single examples under a PyTorch loss.

The loss of one example is translated, and mapped over the others. Every chunk also runs in PyTorch,
and where its results differ, or there is no translation, PyTorch takes one gradient at a time.

A loss that looks at the values, as Hugging Face's models do at a mask, is translated by the path
of an example with padding. That usually serves the others too, and the comparison shows if not.
"""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from hvp._compiler.frontend.written import Reading
from hvp._compiler.passes.loss.experts import with_tiles
from hvp._params import vectors as arithmetic
from hvp._params.space import Space, Vector
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.examples import SAMPLE_SIZE, BatchStructure, Examples
from hvp._problems.contents import Ledger
from hvp._problems.example_gradients import (
    FOR_EACH_TOKEN,
    ExampleGradients,
    as_gradient,
    locate,
    require_one_row_each,
    require_same_losses,
)
from hvp._problems.protocol import NoSecondDerivative
from hvp._problems.torch import rounding, vectors
from hvp._problems.torch.binding import Binder, Recorded
from hvp._problems.torch.containers import Tensor, tensors_of
from hvp._problems.torch.double_backward import Inputs, derivative, second
from hvp._problems.torch.loss import Loss, Run, Weighted
from hvp._problems.torch.peers import Peers
from hvp._problems.torch.rounding import Read, Reference
from hvp._problems.torch.transcript import Transcript
from hvp._problems.torch.translation import Untranslatable
from hvp._problems.torch.widest import Widest
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.devices import to_device
from hvp._runtime.frames import caller_level
from hvp._runtime.tensors import to_array, to_tensor
from hvp._runtime.types import Function, PyTree

_WORTH_A_GUESS = 128  # examples of one shape; fewer take PyTorch less time than compiling takes


class _Flattened:
    """The caller's function with its tokens in one row, as a `Loss` takes them."""

    def __init__(self, name: str, function: Function) -> None:
        self.name, self._function = name, function
        self.shape: tuple[int, ...] = ()  # of what it returned last

    def __call__(self, *args: Any) -> Tensor:
        result = self._function(*args)
        is_tensor = torch.is_tensor(result)
        self.shape = tuple(result.shape) if is_tensor else ()
        if not (len(self.shape) in (1, 2) and result.is_floating_point()):
            kind = f"{result.dtype} tensor of shape {self.shape}" if is_tensor else None
            raise TypeError(
                f"{self.name} must return one loss for each example, as a tensor, but returned a "
                f"{kind or type(result).__name__}. {FOR_EACH_TOKEN}"
            )
        return result if result.ndim == 1 else result.flatten()


class _Path(NamedTuple):
    recorded: Recorded
    read: tuple[int, ...]  # which of the example's arrays are the recording's data
    operations: int  # of which a path that skips the mask has fewer


class TorchGradients:
    losses = None  # JAX cannot trace them for just any batch.

    def __init__(self, loss: Loss, read_space: Callable[[PyTree], Space]) -> None:
        self._function = _Flattened(*next(iter(loss.functions.items())))
        loss.functions, self.has_tokens = {"losses": self._function}, False
        self._loss, self._binder, parameters = loss, Binder(loss), loss.parameters
        params, self.is_narrow, self.widens = self._binder.params(), False, True
        self.space = read_space(params)
        self._peers = Peers(self.space.layout.sharding())
        self._params = self._peers.placed(params, "the parameters")
        self._places = locate(self.space, jax.tree.leaves(self._params), parameters.paths)
        self._point = self._point_of(loss)
        self._mapped: dict[Hashable, ExampleGradients] = {}
        self._guessed: Counter[Hashable] = Counter()  # the examples whose values the loss reads
        self._has_warned = self._has_differed = False

    @functools.cached_property
    def _widest(self) -> Widest:
        return Widest(self._loss, self.widens)

    @functools.cached_property
    def _fixed(self) -> PyTree:
        return self._peers.placed(self._binder.shared(), "the buffers")

    def _point_of(self, loss: Loss) -> list[Tensor]:
        return [loss.parameters.counted[place] for place in self._places]

    def _arrays(self, tensors: Sequence[Tensor]) -> list[jax.Array]:
        return list(self._peers.placed(list(map(to_array, tensors))))

    def check(self, examples: Examples, most: int) -> None:
        layout, tensors = examples.layout, self._tensors(examples.first(SAMPLE_SIZE).arrays)
        # Recording also refuses random numbers.
        self.is_narrow = self._loss.record([layout.build(tensors)]).is_narrow
        self._loss.require_connected()
        self.has_tokens = len(self._function.shape) == 2

        def rows(tensors: list[Tensor]) -> np.ndarray:
            return np.reshape(self._run(layout, tensors).result.tolist(), self._function.shape)

        alone = [rows(example)[0] for example in _each(tensors)]
        require_same_losses(rows(tensors), alone, self._function.name)

    def reading(self, examples: Examples, ledger: Ledger) -> Reading:
        tensors = self._tensors(list(map(to_device, examples.arrays)))
        run = self._loss.record([examples.layout.build(tensors)])
        return ledger.with_terms(Transcript(run, tensors).read)

    def gradients(self, examples: Examples, size: int) -> Function:
        translated = self._translated(examples, size, lambda own, x: own.gradients(x, size))

        def block(*arrays: jax.Array) -> Sequence[jax.Array]:
            tensors = self._tensors(arrays)
            if translated is not None:
                found = translated(*arrays)
                summed = _sum_of_rows(self._arrays([_shares(size)])[0], found)
                total = vectors.to_leaves(self.space, summed, self._point)
                if self._agrees(examples.layout, tensors, None, total, lambda leaves: leaves):
                    return found
            rows = [self._of_one(examples.layout, example)[1] for example in _each(tensors)]
            return [jnp.stack(pieces) for pieces in zip(*rows, strict=True)]

        return block

    def overlaps(self, examples: Examples, size: int, block: Vector) -> Function:
        translated = self._translated(examples, size, lambda own, x: own.overlaps(x, size, block))
        pieces = len(block)

        def rows(*given: jax.Array) -> Sequence[jax.Array]:
            solutions, tensors = given[:pieces], self._tensors(given[pieces:])

            def along(leaves: list[Tensor]) -> list[Tensor]:
                gradient = self._peers.placed(vectors.to_vector(self.space, leaves))
                found = _overlaps(solutions, gradient)
                return [to_tensor(found, leaves[0])]

            if translated is not None:
                values, slopes = found = translated(*given)
                each = to_tensor(slopes, self._point[0])
                total = [_shares(size).to(each) @ (each.sum(2) if self.has_tokens else each)]
                if self._agrees(examples.layout, tensors, values, total, along):
                    return found
            if self.has_tokens:
                to_leaves = functools.partial(vectors.to_leaves, self.space, like=self._point)
                directions = list(map(to_leaves, zip(*solutions, strict=True)))
                each = [self._of_tokens(examples.layout, x, directions) for x in _each(tensors)]
            else:
                pairs = (self._of_one(examples.layout, example) for example in _each(tensors))
                each = [(value, _overlaps(solutions, gradient)) for value, gradient in pairs]
            return [jnp.stack(column) for column in zip(*each, strict=True)]

        return rows

    def _translated(
        self,
        examples: Examples,
        size: int,
        program: Callable[[ExampleGradients, Examples], Function],
    ) -> Function | None:
        """The program for chunks of these examples, by the path that one of them takes."""
        self._require_digits(examples)
        try:
            path = self._path(examples, 0)
            if not path.recorded.serves_any_values:
                shape = examples.layout, examples.chunk_types(size)
                self._guessed[shape] += len(examples)
                if self._has_differed or self._guessed[shape] < _WORTH_A_GUESS:
                    return None
                others = (self._path(examples, row) for row in _emptiest(examples) if row)
                path = max([path, *others], key=lambda x: x.operations)
            recorded, read, _ = path
            bound = self._peers.placed(self._binder.bind(recorded))
            shared, has_tokens = (bound.others, self._fixed), self.has_tokens
            has_experts = any(step.name == "_grouped_mm" for step in bound.translations[0].steps)

            def losses(params: PyTree, arrays: PyTree, others: PyTree, fixed: PyTree) -> jax.Array:
                def of_one(example: list[jax.Array]) -> jax.Array:
                    data = [example[position][None] for position in read]
                    values = replace(bound, data=data, others=others).call(0, params, fixed)[0]
                    return values if has_tokens else values[0]

                return jax.vmap(with_tiles(of_one) if has_experts else of_one)(arrays)

            key = recorded.program, read, tuple(repr(x.tolist()) for x in recorded.others)
            if key not in self._mapped:
                own = ExampleGradients(
                    losses, self._params, self.space, self._function.name, shared
                )
                self._mapped[key], own.has_tokens, own.widens = own, has_tokens, self.widens
            return program(self._mapped[key], Examples.of(Batch.of(list(examples.arrays))))
        except Untranslatable as reason:
            self._warn(str(reason))
            return None

    def _path(self, examples: Examples, row: int) -> _Path:
        tensors = self._tensors([to_device(x[row : row + 1]) for x in examples.arrays])
        batch = [examples.layout.build(tensors)]
        run = self._loss.record(batch)
        recorded, given = self._binder.read(run, batch), tensors_of(batch)
        if run.has_hooks:
            raise Untranslatable("it has hooks")
        # A branch on an example's own loss may change a gradient too small to show in a chunk's.
        if run.watchers[0].reads_results:
            raise Untranslatable("it may branch on what it computes for an example")
        positions = {id(x): position for position, x in enumerate(tensors)}
        read = tuple(positions[id(given[place])] for place in recorded.data_places)
        return _Path(recorded, read, len(run.watchers[0].operations))

    def _require_digits(self, examples: Examples) -> None:
        """Chunks reach PyTorch by way of JAX, which may have rounded them to float32."""
        arrays, device = examples.arrays, self._point[0].device
        if jax.config.values["jax_enable_x64"] or not any(x.dtype == np.float64 for x in arrays):
            return
        for start in range(0, len(examples), SAMPLE_SIZE):
            chunk = [x[start : start + SAMPLE_SIZE] for x in arrays]
            rounded = self._tensors(list(map(to_device, chunk)))
            pairs = zip(chunk, rounded, strict=True)
            whole = [
                torch.tensor(a, device=device) if a.dtype == np.float64 else b for a, b in pairs
            ]
            own, found = (
                np.array(self._run(examples.layout, x).result.tolist()) for x in (whole, rounded)
            )
            rtol = rounding.tolerance(self.space.dtype, is_rounded=False)
            if rounding.Comparison.of_losses(found, own, 10 * rtol).first_fault() is not None:
                raise ValueError(
                    "losses needs the float64 digits of the examples, which JAX would round away. "
                    "Set JAX_ENABLE_X64=1, or do that step of the loss beforehand."
                )

    def _agrees(
        self,
        layout: BatchStructure,
        tensors: list[Tensor],
        values: jax.Array | None,
        total: list[Tensor],
        of_gradient: Callable[[list[Tensor]], list[Tensor]],
    ) -> bool:
        """Whether PyTorch has these losses, and `total` is `of_gradient` of their gradient.

        The examples have unequal `_shares` in it, so that their errors do not cancel.
        """

        def read(run: Run) -> list[Tensor]:
            shares = _shares(len(tensors[0]))
            weights = shares.repeat_interleave(len(run.result) // len(shares))
            gradient = vectors.masked(self.space, self._gradient(run, [weights]))
            return [run.result.detach(), *of_gradient(gradient)]

        batch = [layout.build(tensors)]
        reference = Reference(self._loss, lambda: [Weighted(batch, 1.0)], {}, read, is_mean=False)
        reference.add(self._run(layout, tensors), 1.0)
        rtol = rounding.tolerance(self.space.dtype, is_rounded=False)
        sums, each = rounding.Comparison(total, reference.sums.totals(), rtol), None
        if values is not None:
            own = np.array(reference.values[0].tolist())
            each = rounding.Comparison.of_losses(jax.device_get(values).ravel(), own, rtol)
        if reference.fault_in(sums, each, is_rounded=False, peers=self._peers) is None:
            return True
        self._has_differed = True
        self._warn("its translation gives other results on some examples")
        return False

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            message = f"influence takes one gradient at a time from PyTorch, because {reason}."
            warnings.warn(f"{message} That is slower.", RuntimeWarning, stacklevel=caller_level())
        self._has_warned = True

    def _tensors(self, arrays: Sequence[Any]) -> list[Tensor]:
        """In the widths that PyTorch's layers expect, which JAX may have halved."""
        tensors = (to_tensor(array, self._point[0]) for array in arrays)
        return [x.long() if x.dtype == torch.int32 else x for x in tensors]

    def _run(self, layout: BatchStructure, tensors: Sequence[Tensor]) -> Run:
        return self._checked(self._loss.run([layout.build(tensors)]), len(tensors[0]))

    def _checked(self, run: Run, count: int) -> Run:
        require_one_row_each(self._function.shape, count, self._function.name)
        return run

    def _read_one(
        self, layout: BatchStructure, example: list[Tensor], read: Read
    ) -> list[jax.Array]:
        batch = [layout.build(example)]
        return self._arrays(self._widest.use(batch, lambda x: read(self._checked(x.run(batch), 1))))

    def _gradient(self, run: Run, weights: list[Tensor] | None = None) -> list[Tensor]:
        with run.entered():
            return derivative([run.result], Inputs(run, self._point_of(run.loss)), weights)

    def _of_one(self, layout: BatchStructure, example: list[Tensor]) -> tuple[jax.Array, Vector]:
        value, *gradient = self._read_one(
            layout, example, lambda run: [run.result.sum(), *self._gradient(run)]
        )
        return value, _as_vector(self.space, value, gradient)

    def _of_tokens(
        self, layout: BatchStructure, example: list[Tensor], directions: list[list[Tensor]]
    ) -> tuple[jax.Array, jax.Array]:
        """The losses of one example's tokens, and their slopes along each direction."""

        def read(run: Run) -> list[Tensor]:
            with run.entered():
                slopes = _slopes_of_tokens(run, Inputs(run, self._point_of(run.loss)), directions)
            slopes = slopes.where(run.result.isfinite(), torch.nan)
            return [run.result, slopes.to(directions[0][0].dtype)]

        values, along = self._read_one(layout, example, read)
        return values, along


def _slopes_of_tokens(run: Run, params: Inputs, directions: list[list[Tensor]]) -> Tensor:
    """A pass for each direction where a second derivative can be trusted, or one for each token."""
    values = run.result
    if not (run.own_rules or run.has_hooks):
        # The gradient is linear in the tokens' weights, so its derivative in them is the Jacobian.
        weights = torch.ones_like(values, requires_grad=True)
        gradient = derivative([values], params, [weights], makes_graph=True)
        with contextlib.suppress(NoSecondDerivative):
            return torch.stack([second(gradient, Inputs(run, [weights]), v)[0] for v in directions])

    def of_token(weights: Tensor) -> Tensor:
        gradient = derivative([values], params, [weights], keeps_graph=True)
        terms = (zip(v, gradient, strict=True) for v in directions)
        return torch.stack([sum((a * b).sum().cpu() for a, b in pairs) for pairs in terms])

    return torch.stack(list(map(of_token, torch.eye(len(values)))), 1).to(values.device)


def _emptiest(examples: Examples) -> list[int]:
    """For each array of tokens or masks, the example with the most zeros in it."""
    masks = (x for x in examples.arrays if x.ndim == 2)
    return sorted({int((processes.to_host(x) == 0).sum(1).argmax()) for x in masks})


def _shares(count: int) -> Tensor:
    """They are exact in bfloat16 too."""
    return torch.tensor(1 + np.arange(count) * 37 % 64 / 64, dtype=torch.float32, device="cpu")


def _each(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[tensor[i : i + 1] for tensor in tensors] for i in range(len(tensors[0]))]


_overlaps, _as_vector = jit(arithmetic.overlaps), jit(as_gradient, static_argnums=0)
_sum_of_rows = jit(lambda shares, block: arithmetic.combine(shares.astype(block[0].dtype), block))
