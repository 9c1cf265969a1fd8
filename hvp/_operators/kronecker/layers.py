"""Deciding which entries of the parameters get Kronecker factors, and which a diagonal."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hvp._operators.kronecker.sites import Site
from hvp._operators.kronecker.views import View
from hvp._params.segments import Segment
from hvp._params.trees import show_path


@dataclass(frozen=True)
class Layer:
    view: View  # of shape (groups, inputs, outputs)
    kind: str


class ChangedLayerError(ValueError):
    """A batch does not have a layer that the first one had."""


class Use(NamedTuple):
    site: int
    is_transposed: bool  # as for an embedding that is also the last layer


@dataclass(frozen=True)
class Assignment:
    layers: tuple[Layer, ...]
    uses: tuple[tuple[Use, ...], ...]  # for each layer
    entrywise: tuple[int, ...]  # the sites that give the diagonal of their entries
    rough: tuple[View, ...]  # whose diagonal must come from the gradients of groups of examples

    @property
    def factors(self) -> dict[int, tuple[int, bool]]:
        """For each site of a layer, that layer and whether the site transposes it."""
        return {x.site: (i, x.is_transposed) for i, uses in enumerate(self.uses) for x in uses}


def assign(
    segments: Sequence[Segment],
    sites: Sequence[Site],
    escaped: Sequence[View],
    settled: Sequence[Layer] | None,
) -> Assignment:
    """A layer is entries that nothing else reads. An earlier batch may have `settled` which."""
    found: dict[Layer, list[Use]] = {layer: [] for layer in settled or ()}
    by_segment = collections.defaultdict(list)
    for layer in found:
        by_segment[layer.view.segment].append(layer)
    for number, site in enumerate(sites):
        if site.matmul is not None:
            _add_use(found, by_segment[site.origin.segment], number, site)
    others = [*escaped, *(site.origin for site in sites if site.matmul is None)]
    layers = [
        layer
        for segment, candidates in by_segment.items()
        for layer in _undisturbed(
            segments[segment], candidates, [view for view in others if view.segment == segment]
        )
    ]
    if settled is not None:
        for layer in set(settled) - set(layers):
            raise ChangedLayerError(
                f"forward uses {show_path(segments[layer.view.segment].path)} in another way on "
                "one batch than on the first, so its factors cannot be summed. Give all batches "
                "the same shapes, or leave it out with wrt."
            )
        layers = list(settled)
    taken = {use.site for layer in layers for use in found[layer]}
    rest = [(number, site) for number, site in enumerate(sites) if number not in taken]
    rough = [*escaped, *(site.origin for _, site in rest if not site.is_entrywise)]
    return Assignment(
        tuple(layers),
        tuple(tuple(found[layer]) for layer in layers),
        tuple(number for number, site in rest if site.is_entrywise),
        tuple(view for view in dict.fromkeys(rough) if _counts(segments[view.segment], view)),
    )


def _add_use(found: dict[Layer, list[Use]], known: list[Layer], number: int, site: Site) -> None:
    assert site.matmul is not None
    view = site.matmul.view
    for layer in known:
        for is_transposed in (False, True):
            if layer.view.is_same(view.transposed((0, 2, 1)) if is_transposed else view):
                found[layer].append(Use(number, is_transposed))
                return
    known.append(Layer(view, site.matmul.kind))
    found[known[-1]] = [Use(number, False)]


def _undisturbed(segment: Segment, layers: list[Layer], others: list[View]) -> list[Layer]:
    if len(layers) == 1 and not others and segment.mask is None:
        return layers
    readers = (~_mask(segment)).astype(np.int32)
    for view in [*(layer.view for layer in layers), *dict.fromkeys(others)]:
        readers[view.indices()] += 1
    return [layer for layer in layers if (readers[layer.view.indices()] == 1).all()]


def _counts(segment: Segment, view: View) -> bool:
    return segment.mask is None or bool(_mask(segment)[view.indices()].any())


def _mask(segment: Segment) -> np.ndarray:
    flags = True if segment.mask is None else segment.mask.to_array()
    return np.broadcast_to(flags, segment.shape).ravel()
