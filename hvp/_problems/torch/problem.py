"""A PyTorch loss as a `Problem`: by translation where that is right, and else by PyTorch itself."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import torch

from hvp._compiler.frontend.call import Call
from hvp._compiler.options import Options
from hvp._params.space import Space
from hvp._problems.batches.batch import Batch
from hvp._problems.batches.problem import BatchProblem, Data
from hvp._problems.direct import OneCall
from hvp._problems.protocol import Gradients, Host, InJax, NotCompiled, Result
from hvp._problems.torch.binding import Binder, Bound
from hvp._problems.torch.examples import TorchGradients
from hvp._problems.torch.guard import Build, Guard
from hvp._problems.torch.host import TorchHost
from hvp._problems.torch.loss import Loss, Passes, Weighted
from hvp._problems.torch.padding import Padding, may_be_padded
from hvp._problems.torch.parameters import Parameters
from hvp._problems.torch.peers import Peers
from hvp._problems.torch.translation import Untranslatable
from hvp._problems.torch.weighing import WeightedBatches
from hvp._runtime.caches import Recent
from hvp._runtime.devices import default_memory_limit
from hvp._runtime.frames import caller_level
from hvp._runtime.tensors import share_the_gpu
from hvp._runtime.types import Function, PyTree, Wrt
from hvp._runtime.xla import is_top_level

_NEVER = 2**30

_limits: Recent[int] = Recent(16)  # by device


class TorchProblem:
    def __init__(
        self, functions: dict[str, Function], params: PyTree, wrt: Wrt, options: Options
    ) -> None:
        if not is_top_level():
            raise TypeError(
                "PyTorch's params cannot be read under jit, vmap or grad. Build the operator "
                "outside them, and pass that in."
            )
        share_the_gpu()
        self._parameters = Parameters(params, wrt)
        self._loss = Loss(functions, self._parameters, options.curvature, options.has_aux)
        self._given_options = replace(options, has_aux=False)
        self._options: Options | None = None

    @property
    def space(self) -> Space:
        return self._parameters.space

    def on_batch(self, args: Sequence[Any], build: Callable[[Call, Options], Result]) -> Result:
        def on_bound(binder: Binder, params: PyTree, bounds: Iterable[Bound]) -> Result:
            arguments = *bounds, binder.shared()
            call = Call(binder.functions, params, arguments, self._parameters.wrt)
            return build(call, self._options_for(params))

        return self._guarded(lambda: [Weighted(args, 1.0)], on_bound, None)

    def over_batches(self, data: Data, build: Callable[[BatchProblem, Options], Result]) -> Result:
        peers = self._loss.peers = Peers(data.sharding)
        with peers.in_step():
            data.batches = peers.pooled(data.batches, self._parameters.chosen[0].device)
        self._loss.shared_args = tuple(data.args)
        self._loss.remember(data.args)

        def on_bound(binder: Binder, params: PyTree, bounds: Iterable[Bound]) -> Result:
            options = self._options_for(params)
            limits = peers.gather("memory_limit", options.memory_limit)
            options = replace(options, memory_limit=min(filter(None, limits), default=None))
            shared = params, binder.shared()
            params, fixed = peers.placed(shared, "the parameters, buffers or args")
            own = Data(bounds, (fixed,), data.reduction)
            own.batches.left_out, own.weighting = data.batches.left_out, data.weighting
            problem = _BoundBatches(binder.functions, params, own, self._parameters.wrt, False)
            problem.peers = peers
            return build(problem, options)

        if not data.batches.is_loader:
            data.batches.freeze()
        return self._guarded(WeightedBatches(data, self._loss), on_bound, data)

    def in_jax(self, args: Sequence[Any]) -> InJax:
        call = self.on_batch(
            args, lambda x, own: OneCall(x, replace(own, precision="highest", widens=True))
        ).call
        params, bound, fixed = call.rebuild(call.arrays)
        (function,) = call.functions.values()

        def of_data(params: PyTree, *data: jax.Array) -> jax.Array:
            return function(params, replace(bound, data=list(data)), fixed)

        return InJax(of_data, params, tuple(bound.data), self._parameters.wrt, self._given_options)

    def example_gradients(self, read_space: Callable[[PyTree], Space]) -> Gradients:
        return TorchGradients(self._loss, read_space)

    def _guarded(self, passes: Passes, build: Build[Result], data: Data | None) -> Result:
        options, reason = self._given_options, None
        if options.method != "pytorch":
            try:
                with _no_full_collections():
                    return self._translated(passes, build, data)
            except Untranslatable as error:
                reason = str(error)  # Raised outside the handler, the next error holds no memory.

        cause = reason or "method is 'pytorch'"

        def host(warns: bool = True) -> Host:
            if self._loss.peers.are_several:
                raise ValueError(
                    f"Several processes can share only a loss that runs as JAX, and this one does "
                    f"not, because {cause}. Give one process all the batches, without sharding."
                )
            way = "gradient" if options.method == "finite_difference" else "double backward"
            note = reason and f"the loss runs on PyTorch's own {way}, because {reason}"
            if data and data.sharding:
                note = f"sharding is not used, since PyTorch computes the products: {cause}"
            if note and warns:
                message = f"{note[0].upper()}{note[1:]}. That is slower."
                warnings.warn(message, RuntimeWarning, stacklevel=caller_level())
            return TorchHost(self._loss, passes, options, note, data)

        raise NotCompiled(cause, host)

    def _translated(self, passes: Passes, build: Build[Result], data: Data | None) -> Result:
        # KFAC must compile, and its factors are means over all positions, padded or not.
        batches = data.batches.survey(may_be_padded) if data and not data.must_compile else ()
        loss, options = self._loss, self._given_options
        with loss.peers.in_step():
            padding = Padding(loss, batches)
        try:
            built = Guard(loss, passes, build, options, data, padding).result()
        except Untranslatable:
            if not padding.count:
                raise
        else:
            if padding.count:
                source: Any = built
                note = "batches are padded to fewer shapes, where PyTorch shows that it is harmless"
                source.plan = replace(source.plan, notes=(*source.plan.notes, note))
            return built
        padding.end_pass()  # The padding may be at fault, so the batches get a try without it.
        return Guard(loss, passes, build, options, data, Padding(loss)).result()

    def _options_for(self, params: PyTree) -> Options:
        """With a limit of the memory that PyTorch and other programs have left, found once."""
        (device,) = jax.tree.leaves(params)[0].devices()
        options = self._given_options
        if device.platform != "gpu" or not torch.cuda.is_initialized():
            return options
        torch.cuda.empty_cache()
        if options.memory_limit:
            return options
        if self._options is None:
            own = (device.memory_stats() or {}).get("pool_bytes", 0)
            left = int(0.9 * (torch.cuda.mem_get_info(device.local_hardware_id)[0] + own))
            limit = min(default_memory_limit(device)[0], left)
            # Another limit means planning again, so the last one stays while it is about right.
            if not 0.8 * limit <= (_limits.get(device) or 0) <= limit:
                _limits.put(device, limit if limit < left else int(0.95 * left))
            limit = _limits.get(device) or limit
            self._options = replace(options, memory_limit=limit)
        return self._options


@contextlib.contextmanager
def _no_full_collections() -> Iterator[None]:
    """With PyTorch and a model loaded, each takes Python a quarter of a second."""
    before = gc.get_threshold()
    if before[2] == _NEVER:  # Another thread is building too, and will put it back.
        yield
        return
    gc.set_threshold(*before[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*before)


class _BoundBatches(BatchProblem):
    peers: Peers

    def read(self) -> Iterator[Batch]:
        """A batch without weight stays, so that a trial has the same programs as the operator."""
        with self.peers.in_step():
            for bound in self.batches.given():
                count = len(bound.data)
                batch = Batch.of(self.peers.placed(bound, "a tensor that the loss reads", count))
                derived = tuple(range(count, len(batch.leaves)))
                yield replace(batch, weight=bound.weight, derived=derived)
