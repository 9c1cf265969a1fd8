"""The gradients of a PyTorch module's examples: by translation, or else by PyTorch itself."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from hvp._compiler.options import Curvature
from hvp._influence.example_gradients import (
    Compiled,
    ExampleGradients,
    as_gradient,
    locate,
    require_same_losses,
)
from hvp._influence.examples import SAMPLE_SIZE, BatchStructure, Dataset, Examples
from hvp._operators.pytorch import Translator
from hvp._params import vectors
from hvp._params.space import Space, Vector
from hvp._params.trees import is_array
from hvp._problems.batches.mappings import is_tensor, open_mappings
from hvp._problems.batches.reading import Batches
from hvp._problems.options import read_options
from hvp._problems.torch.problem import Problem, Tensor, derivative, exactly, tensors_of
from hvp._problems.torch.translation import Untranslatable
from hvp._runtime.caches import jit
from hvp._runtime.frames import caller_level
from hvp._runtime.tensors import to_array, to_tensor
from hvp._runtime.types import Function, PyTree


def gradients_of_module(
    losses: Function, module: Any, train: PyTree, read_space: Callable[[PyTree], Space]
) -> "ExampleGradients | ModuleGradients":
    options = read_options(Curvature.EMPIRICAL_FISHER, None, None, False)
    translator = Translator({"losses": losses}, module, None, options)
    params, translated = translator.adapter.params, _translated(translator, train)
    space, dataset = read_space(params), Dataset(train, "train", None, False)
    one = next(iter(dataset)).first(1)
    try:
        with dataset.batches.explaining():
            jax.eval_shape(lambda arrays: translated(params, one.layout.build(arrays)), one.arrays)
    except _NoTranslationError as error:
        message = f"influence takes one gradient at a time from PyTorch, because {error.__cause__}."
        warnings.warn(f"{message} That is slower.", RuntimeWarning, stacklevel=caller_level())
        return ModuleGradients(translator.adapter.problem, params, space)
    return ExampleGradients(translated, params, space)


class _NoTranslationError(TypeError):
    pass


def _translated(translator: Translator, train: PyTree) -> Function:
    """Takes batches of any size. Each shape is recorded on values from the first batch."""
    adapter = translator.adapter
    first = jax.tree.leaves(open_mappings(Batches(train, "train", may_be_one=True).first()))
    samples = [torch.as_tensor(leaf) for leaf in first if is_tensor(leaf) or is_array(leaf)]

    def of_batch(params: PyTree, batch: PyTree) -> jax.Array:
        leaves, tree = jax.tree.flatten(open_mappings(batch))
        unused = iter(samples)
        filled = [_resized(next(unused), x.shape) if is_array(x) else x for x in leaves]
        example = [jax.tree.unflatten(tree, filled)]
        try:
            with ThreadPoolExecutor(1) as pool:  # whose thread is outside JAX's trace
                bound = pool.submit(translator.bind, example).result()
            if not adapter.holds_for_any_values(example):
                raise Untranslatable("it branches on the values in a batch, such as its padding")
        except Untranslatable as reason:
            raise _NoTranslationError(
                f"influence needs losses translated to JAX, which fails because {reason}."
            ) from reason
        arrays = dict(zip(map(id, filled), leaves, strict=True))
        bound = bound.with_data([arrays[id(tensor)] for tensor in tensors_of(example)])
        return adapter.functions["losses"](params, bound, adapter.fixed)

    return of_batch


def _resized(sample: Any, shape: tuple[int, ...]) -> Any:
    for axis, length in enumerate(shape):
        sample = sample.index_select(
            axis, torch.arange(length, device=sample.device) % sample.shape[axis]
        )
    return sample


class ModuleGradients:
    """As `ExampleGradients`, for losses that only PyTorch can run."""

    losses = None  # nothing is traced

    def __init__(self, problem: Problem, params: PyTree, space: Space) -> None:
        self._problem, self.space = problem, space
        tensors = list(problem.counted.values())
        self._point = [tensors[i] for i in locate(space, list(params.values()), list(params))]

    def check(self, examples: Examples, most: int) -> None:
        layout, arrays = examples.layout, self._tensors(examples.first(SAMPLE_SIZE).arrays)
        together = self._at(layout, arrays).tolist()
        alone = [self._at(layout, example).item() for example in _each(arrays)]
        require_same_losses(np.array(together), np.array(alone))

    def gradients(self, examples: Examples, size: int) -> Compiled:
        def block(*arrays: jax.Array) -> list[jax.Array]:
            rows = [self._of_one(examples.layout, x)[1] for x in _each(self._tensors(arrays))]
            return [jnp.stack(pieces) for pieces in zip(*rows, strict=True)]

        return block

    def overlaps(self, examples: Examples, size: int, block: Vector) -> Compiled:
        pieces = len(block)

        def rows(*given: jax.Array) -> list[jax.Array]:
            pairs = (self._of_one(examples.layout, x) for x in _each(self._tensors(given[pieces:])))
            found = [(value, _overlaps(given[:pieces], gradient)) for value, gradient in pairs]
            return [jnp.stack(column) for column in zip(*found, strict=True)]

        return rows

    def _tensors(self, arrays: Sequence[Any]) -> list[Tensor]:
        """In the widths that PyTorch's layers expect, which JAX may have halved."""
        like = self._point[0]
        wider = {torch.int32: torch.int64}
        wider |= {torch.float32: like.dtype} if like.dtype == torch.float64 else {}
        tensors = (to_tensor(array, like) for array in arrays)
        return [tensor.to(wider.get(tensor.dtype, tensor.dtype)) for tensor in tensors]

    def _at(self, layout: BatchStructure, tensors: Sequence[Tensor]) -> Tensor:
        ((values,),) = self._problem.run([layout.build(tensors)])
        if len(values) != len(tensors[0]):
            raise ValueError(
                f"losses must return one loss an example, but returned {len(values)} for a batch "
                f"of {len(tensors[0])}."
            )
        return values

    def _of_one(self, layout: BatchStructure, example: list[Tensor]) -> tuple[jax.Array, Vector]:
        with exactly():
            value = self._at(layout, example)[0]
            slopes = derivative([value], self._point, None)
        loss = to_array(value)
        return loss, _as_vector(self.space, loss, list(map(to_array, slopes)))


def _each(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[tensor[i : i + 1] for tensor in tensors] for i in range(len(tensors[0]))]


_overlaps, _as_vector = jit(vectors.overlaps), jit(as_gradient, static_argnums=0)
