"""A PyTorch loss on a mesh, which may span several processes.

A translation is for one shape of batch, and is checked against PyTorch on that very batch. So
batches are never joined. Every process gets the batches of all and runs them in PyTorch, and JAX
splits each over the whole mesh. Whatever rounding, free memory or a cache could decide differently
goes through `gather`, so that all processes stay in step.
"""

import contextlib
import io
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import torch
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from hvp._params.layout import ways_of
from hvp._problems.batches import feeding
from hvp._problems.batches.reading import Batches
from hvp._problems.torch.containers import is_plain
from hvp._problems.torch.translation import Untranslatable
from hvp._runtime import processes
from hvp._runtime.types import PyTree

Message = TypeVar("Message")


class _Failure(NamedTuple):
    text: str
    is_untranslatable: bool


class Peers:
    """Without a sharding there is one process and one device, and it changes nothing."""

    def __init__(self, sharding: NamedSharding | None = None) -> None:
        if sharding is not None:  # A translation does not say how its results are sharded.
            devices, names = sharding.mesh.devices, sharding.mesh.axis_names  # type: ignore[union-attr]
            sharding = sharding.update(mesh=Mesh(devices, names, (AxisType.Auto,) * len(names)))
        self.sharding = sharding
        self.are_several = sharding is not None and not sharding.is_fully_addressable
        self._all_know_of_failure = False

    def gather(self, topic: str, message: Message) -> list[Message]:
        """Each process's message. It raises if another has failed, or is at another `topic`."""
        if not self.are_several:
            return [message]
        found = processes.exchange((topic, message))
        self._all_know_of_failure = any(other != topic for other, _ in found)
        if self._all_know_of_failure:
            raise _out_of_step(found)
        return [message for _, message in found]

    def require_same(self, what: str, value: object) -> None:
        if any(other != value for other in self.gather(what, value)):
            raise ValueError(
                f"The processes differ in {what}. Give all of them the same model, loss and "
                "options, and let only their batches differ."
            )

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """An error in one process ends the others' next `gather`, so that none waits forever."""
        self._all_know_of_failure = False
        try:
            yield
        except Exception as error:
            if not self.are_several or self._all_know_of_failure:
                raise
            own = _Failure(f"{type(error).__name__}: {error}", isinstance(error, Untranslatable))
            found, self._all_know_of_failure = processes.exchange(("an error", own)), True
            is_common = all(isinstance(x, _Failure) and x.is_untranslatable for _, x in found)
            if own.is_untranslatable and not is_common:  # It must not try another way alone.
                raise _out_of_step(found) from error
            raise
        self.gather("the end", None)

    def placed(self, arrays: PyTree, what: str | None = None, split: int = 0) -> PyTree:
        """On the mesh. The first `split` leaves are cut along their first axis, if that is even.

        Arrays that have a name in `what` must be equal in all processes. Others may round apart.
        """
        if (sharding := self.sharding) is None:
            return arrays
        leaves, structure = jax.tree.flatten(arrays)
        if self.are_several and what:
            self.require_same(what, processes.checksum(leaves))

        def place(number: int, x: Any) -> Any:
            if not isinstance(x, jax.Array):
                return x
            is_cut = number < split and x.ndim and len(x) % ways_of(sharding) == 0
            own = sharding if is_cut else sharding.update(spec=PartitionSpec())
            if own.is_fully_addressable:
                return jax.device_put(x, own)
            return jax.make_array_from_callback(x.shape, own, jax.device_get(x).__getitem__)

        return jax.tree.unflatten(structure, [place(*pair) for pair in enumerate(leaves)])

    def pooled(self, batches: Batches, device: torch.device) -> Batches:
        """The batches of all processes. Tensors that were on another's GPU go to `device`."""
        if not self.are_several:
            return batches
        self.require_same("whether batches is a list", batches.is_loader)
        pool = _Pool(self, batches, device)
        return Batches(pool if batches.is_loader else list(pool), batches.name, may_be_one=False)


ALONE = Peers()


def _out_of_step(found: list[tuple[str, Any]]) -> RuntimeError:
    for number, (_, message) in enumerate(found):
        if isinstance(message, _Failure):
            return RuntimeError(f"Process {number} cannot go on with the others. {message.text}")
    topics = ", ".join(topic for topic, _ in found)
    return RuntimeError(f"The processes are out of step, at: {topics}. Make the same calls in all.")


class _Pool:
    """The first batch of each process, then the second of each, and so on."""

    def __init__(self, peers: Peers, batches: Batches, device: torch.device) -> None:
        self._peers, self._batches, self._device = peers, batches, device

    def __iter__(self) -> Iterator[PyTree]:
        packed: Iterable[bytes] = map(_packed, self._batches.given())
        for offers in feeding.in_rounds(packed, self._peers.sharding, self._gather):
            for offer in offers.values():
                yield _Unpacker(offer, self._device).load()

    def _gather(self, offer: bytes | None) -> list[bytes | None]:
        return self._peers.gather("a batch", offer)


def _packed(batch: PyTree) -> bytes:
    file = io.BytesIO()
    try:
        _Packer(file).dump(batch)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"A batch goes to the other processes, so it must be picklable, but: {error}"
        ) from error
    return file.getvalue()


class _Packer(pickle.Pickler):
    """PyTorch would write all of a slice's storage, and the number of the sender's GPU."""

    def reducer_override(self, x: Any) -> Any:
        if not (isinstance(x, torch.Tensor) and is_plain(x)):
            return NotImplemented
        flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu").copy_(x.detach().flatten())
        kind = tuple(x.shape), x.dtype, x.is_cpu, x.requires_grad
        return _Unpacker.tensor, (flat.view(torch.uint8).numpy(), *kind)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.tensor if found is _Unpacker.tensor else found

    def tensor(
        self, raw: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype, is_cpu: bool, moves: bool
    ) -> torch.Tensor:
        found = torch.empty(shape, dtype=dtype, device="cpu")
        found.view(-1).view(torch.uint8).numpy()[:] = raw
        return found.to("cpu" if is_cpu else self._device).requires_grad_(moves)
