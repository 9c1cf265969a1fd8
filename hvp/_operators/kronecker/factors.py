"""What `KFAC.factors` shows of each layer.

The factor A counts every row, masked tokens too. A tied embedding's factors are blends of its two
uses.
"""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._operators.kronecker.tasks import Bases
from hvp._operators.kronecker.views import View
from hvp._params import vectors
from hvp._params.layout import gathered
from hvp._params.space import Space, Vector
from hvp._runtime.caches import jit

Spectra = tuple[jax.Array, jax.Array]  # the eigenvalues of a layer's two factors


@dataclass(frozen=True, eq=False, repr=False)
class LayerFactors:
    """One layer, as a matrix of shape (inputs, outputs). Each array is made when it is read.

    If the layer has several blocks, as for heads or the steps of a scan, all arrays have a leading
    axis for those. A factor that is kept as its diagonal is a vector, and has no eigenvectors.
    """

    _space: Space
    _view: View
    _bases: Bases
    _spectra: Spectra | None
    _eigenvalues: Vector  # of all layers

    @property
    def path(self) -> str:
        """Of the leaf that holds the layer."""
        return self._space.segments[self._view.segment].path

    @property
    def indices(self) -> np.ndarray:
        """`leaf.ravel()[indices]` is the layer's weight, of shape (inputs, outputs)."""
        return self._shown(self._view.indices())

    @property
    def inputs(self) -> jax.Array:
        """A, the mean outer product of the layer's inputs."""
        return self._factor(0)

    @property
    def outputs(self) -> jax.Array:
        """G, the outer products of the slopes at its outputs, weighted as the loss is."""
        return self._factor(1)

    @property
    def input_vectors(self) -> jax.Array | None:
        """The eigenvectors of A, as columns."""
        return self._vectors(0)

    @property
    def output_vectors(self) -> jax.Array | None:
        """The eigenvectors of G, as columns."""
        return self._vectors(1)

    @property
    def eigenvalues(self) -> jax.Array:
        """Entry [i, j] belongs to the product of input vector i and output vector j."""
        return self._shown(_of_layer(self._space, self._view, self._eigenvalues))

    def _vectors(self, side: int) -> jax.Array | None:
        groups, *sizes = self._view.shape
        if sizes[side] == 1:
            return self._shown(jax.device_put(np.ones((groups, 1, 1), self._space.dtype)))
        return None if self._bases[side] is None else self._shown(self._bases[side])

    def _factor(self, side: int) -> jax.Array:
        if self._spectra is None:
            raise ValueError(
                "This KFAC was saved by an earlier release, which kept the factors' eigenvectors "
                "and the layers' eigenvalues, but not the factors. Build it again to get those."
            )
        values, axes = self._shown(self._spectra[side]), self._vectors(side)
        return values if axes is None else _composed(axes, values)

    def _shown(self, blocks: Any) -> Any:
        return blocks.squeeze(0) if len(blocks) == 1 else blocks

    def __repr__(self) -> str:
        groups, inputs, outputs = self._view.shape
        blocks = f", blocks={groups}" * (groups > 1)
        return f"LayerFactors(path={self.path!r}, inputs={inputs}, outputs={outputs}{blocks})"


def by_name(layers: Sequence[LayerFactors]) -> dict[str, LayerFactors]:
    """A layer is named by its leaf. Layers that share one are numbered in the order of use."""
    sharing = collections.defaultdict(list)
    for layer in layers:
        sharing[layer.path].append(layer)
    return {
        path if len(own) == 1 else f"{path}[{number}]": layer
        for path, own in sharing.items()
        for number, layer in enumerate(own)
    }


@functools.partial(jit, static_argnums=(0, 1))
def _of_layer(space: Space, view: View, vector: Vector) -> jax.Array:
    return view.of(gathered(space.to_leaves(vector)[view.segment]))


@jit
def _composed(axes: jax.Array, values: jax.Array) -> jax.Array:
    matrix = vectors.matmul(axes * jnp.expand_dims(values, -2), axes.mT)
    return (matrix + matrix.mT) / 2
