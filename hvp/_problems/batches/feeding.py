"""Putting batches on a mesh, where several processes may each bring their own."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hvp._compiler.frontend.call import Call
from hvp._params.forms import LeafType
from hvp._params.layout import sharding_of, ways_of
from hvp._params.trees import is_array
from hvp._problems.batches.batch import Batch, build, with_leaves
from hvp._runtime import processes
from hvp._runtime.devices import to_device
from hvp._runtime.types import Scalar

Offer = TypeVar("Offer")


def bytes_on_a_device(batch: Batch) -> int:
    sharding = batch.sharding
    shards = 1 if sharding is None else len(_shards_of(sharding)[jax.process_index()])
    return sum(getattr(x, "nbytes", 4) // ways_of(sharding_of(x)) for x in batch.arrays) // shards


def send(batch: Batch) -> Batch:
    """The batch with its arrays on the devices."""
    sent = [send_array(array, batch.sharding) for array in batch.arrays]
    return replace(batch, leaves=with_leaves(batch.leaves, batch.positions, sent))


def stack(arrays: Sequence[Scalar], sharding: NamedSharding | None = None) -> jax.Array:
    """The same leaf of several batches as one array on the devices."""
    if not any(isinstance(array, jax.Array) for array in arrays):
        return send_array(np.stack(arrays), sharding, axis=1)
    pieces = [send_array(array, sharding) for array in arrays]
    return jnp.concatenate([jnp.stack(pieces[i : i + 64]) for i in range(0, len(pieces), 64)])


def read_sharding(sharding: object) -> NamedSharding | None:
    if sharding is None:
        return None
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        raise TypeError(
            "sharding must be a jax.NamedSharding on a mesh of devices, such as "
            f"NamedSharding(mesh, P('data')), but is {sharding!r}."
        )
    if any(sharding.spec[1:]):
        raise ValueError(
            f"sharding can split only the leading axis, but its spec is {sharding.spec}. For "
            "anything else, pass batches that are sharded already."
        )
    return sharding.update(spec=PartitionSpec(*sharding.spec[:1]))


def spread(batches: Iterable[Batch], sharding: NamedSharding | None) -> Iterator[Batch]:
    """The batches of one process. One that does not split evenly goes whole to all devices."""
    for batch in batches:
        is_even = sharding is None or _splits_evenly(batch, sharding)
        yield replace(batch, sharding=sharding if is_even else _whole(sharding))


class _Offer(NamedTuple):
    """What a process has next."""

    form: int  # a checksum of all that must be equal for batches to be joined
    splits_evenly: bool
    weight: float
    contents: int | None  # a checksum of its arrays, where another process must have the same


def join(
    batches: Iterable[Batch], sharding: NamedSharding | None, is_mean: bool
) -> Iterator[Batch]:
    """The batches of all processes, which go through this in step.

    Those at the same position become one batch, if they have the same form. Otherwise, and when
    some process has run out, each is sent to all.
    """
    sources, batch = set(leaders := _leaders(sharding)), None

    def offers() -> Iterator[_Offer]:
        nonlocal batch
        for batch in batches:
            yield _offer(batch, sharding, has_twins=len(sources) < len(leaders))
        batch = None

    for brought in in_rounds(offers(), sharding, processes.exchange):
        forms = {offer.form if offer.splits_evenly else None for offer in brought.values()}
        if batch and sharding is None:
            yield batch
        elif batch and len(brought) == len(sources) and len(forms) == 1 and None not in forms:
            weight = sum(offer.weight for offer in brought.values()) if is_mean else 1.0
            yield replace(batch, weight=weight, sharding=sharding)
        else:
            for source, offer in brought.items():
                own = batch and build(batch.structure, jax.device_get(batch.leaves))
                received = Batch.of(processes.broadcast(own, source))
                yield replace(received, weight=offer.weight, sharding=_whole(sharding))


def in_rounds(
    own: Iterable[Offer],
    sharding: NamedSharding | None,
    exchange: Callable[[Offer | None], list[Offer | None]],
) -> Iterator[dict[int, Offer]]:
    """What the processes have next, by process. Those that hold the same shards count once."""
    leaders = _leaders(sharding)
    for number, offer in enumerate(itertools.chain(own, itertools.repeat(None))):
        offers = exchange(offer)
        if any(offer != offers[leader] for offer, leader in zip(offers, leaders, strict=True)):
            raise _disagreement(number, sharding)
        if not any(offers):
            return
        yield {source: found for source in sorted(set(leaders)) if (found := offers[source])}


def _offer(batch: Batch, sharding: NamedSharding | None, has_twins: bool) -> _Offer:
    leaves, structure = batch.leaves, batch.structure
    types = zip(structure.paths, map(LeafType.of, leaves), strict=True)
    scalars = [leaf for leaf in batch.arrays if not np.ndim(leaf)]
    # The loss may read a string or a number, and would then be another program in each process.
    statics = [x.tolist() if is_array(x) else x for x in leaves if not Call.is_traced_argument(x)]
    form = repr([statics, *((path, x and (x.shape, str(x.dtype))) for path, x in types)])
    return _Offer(
        zlib.crc32(form.encode(), processes.checksum(scalars)),
        sharding is not None and _splits_evenly(batch, sharding),
        float(batch.weight),
        processes.checksum(batch.arrays) if has_twins else None,
    )


def _disagreement(number: int, sharding: NamedSharding | None) -> ValueError:
    if sharding is None:
        return ValueError(
            f"Batch {number} differs between the processes, or some have none. For each to feed "
            "its own batches, pass sharding=NamedSharding(mesh, P(the mesh's data axis))."
        )
    return ValueError(
        f"Batch {number} differs between processes that hold the same shards of {sharding.spec}. "
        "Give those the same batches, or split the batch over all axes that span processes."
    )


def _leaders(sharding: NamedSharding | None) -> list[int]:
    """For each process, the first that holds the same shards of a batch."""
    shards = [None] * jax.process_count() if sharding is None else _shards_of(sharding)
    return [shards.index(own) for own in shards]  # type: ignore[arg-type]


def _shards_of(sharding: NamedSharding) -> list[set[int | None]]:
    shards: list[set[int | None]] = [set() for _ in range(jax.process_count())]
    indices: Any = sharding.devices_indices_map((ways_of(sharding),))
    for device, index in indices.items():
        shards[device.process_index].add(index[0].start)
    return shards


def _splits_evenly(batch: Batch, sharding: NamedSharding) -> bool:
    sizes = {array.shape[0] for array in batch.arrays if np.ndim(array)}
    return len(sizes) == 1 and sizes.pop() % len(_shards_of(sharding)[jax.process_index()]) == 0


def _whole(sharding: NamedSharding | None) -> NamedSharding | None:
    return sharding and sharding.update(spec=PartitionSpec())


def send_array(array: Any, sharding: NamedSharding | None, axis: int = 0) -> jax.Array:
    """`axis` is the one along which the array holds this process's examples."""
    if sharding is None or np.ndim(array) <= axis:
        return to_device(array)
    sharding = sharding.update(spec=PartitionSpec(*[None] * axis, *sharding.spec))
    if sharding.is_fully_addressable or processes.is_global(array):
        return jax.device_put(array if isinstance(array, jax.Array) else np.array(array), sharding)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        words = jax.make_array_from_process_local_data(sharding, jax.random.key_data(array))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    return jax.make_array_from_process_local_data(sharding, np.array(jax.device_get(array), dtype))
