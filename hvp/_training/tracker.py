"""`SharpnessTracker`: the top of the Hessian's spectrum along a PyTorch training run."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.frontend.call import require_functions
from hvp._compiler.options import Curvature, Method, Precision
from hvp._operators.base import Operator
from hvp._operators.curvature import Hessian
from hvp._params import vectors
from hvp._params.space import Space
from hvp._problems.options import read_options
from hvp._results.status import Status, warn
from hvp._runtime.caches import jit
from hvp._runtime.devices import tied_sharding
from hvp._runtime.tensors import is_from_pytorch, share_the_gpu, to_arrays
from hvp._runtime.types import Function, Key, PyTree, Wrt
from hvp._solvers.core import arguments
from hvp._solvers.eigsh import EigshResult
from hvp._training.measurement import Last, Measuring, preconditioned
from hvp._training.transformation import key_at

_ARRAYS = ("values", "converged", "direction")


class SharpnessTracker:
    """The k largest eigenvalues of the Hessian H, or of P^(−1/2)·H·P^(−1/2), in a PyTorch loop.

    It is what `track_sharpness` is for optax. Measuring changes nothing about the training: dropout
    and autocast are off only meanwhile, and BatchNorm stays in its mode. Between measurements the
    tracker holds one vector.

    A module that draws random numbers in another way, as stochastic depth does, is put into
    evaluation mode meanwhile. Autocast stays on if the model cannot run without it. H includes
    weight decay only if `loss` adds it, and P includes no momentum. A parameter that the optimizer
    has never moved has zero rows and columns.

    Args:
        loss: `loss(model, *args)` returns a scalar tensor.
        model: A module, or any other PyTorch `params` that `Hessian` takes.
        optimizer: If given, P is what its last step divided by: √v̂ + eps for Adam and AdamW, the
            like for RMSprop and Adagrad, and 1 for SGD. P does not include the learning rate.
        k, tol, verify_every, max_products, key: As for `track_sharpness`.
        wrt, precision, memory_limit, has_aux, method: As for `Hessian`.

    Example:
        >>> import torch
        >>> w = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> tracker = SharpnessTracker(lambda w: (w**3).sum(), w)
        >>> round(float(tracker.measure().values[0]), 3)
        12.0
    """

    def __init__(
        self,
        loss: Function,
        model: PyTree,
        optimizer: Any = None,
        *,
        k: int = 1,
        tol: float | None = None,
        wrt: Wrt = None,
        verify_every: int = 1,
        max_products: int | None = None,
        precision: Precision = "mixed",
        memory_limit: int | str | None = None,
        has_aux: bool = False,
        method: Method = "autodiff",
        key: Key | None = None,
    ) -> None:
        require_functions({"loss": loss})
        if not is_from_pytorch(model):
            raise TypeError(
                f"model must be a PyTorch module or tensors, but is a {type(model).__name__}. For "
                "JAX's parameters, use track_sharpness."
            )
        # These import PyTorch.
        from hvp._problems.torch.parameters import Parameters
        from hvp._training.dropout import Dropout
        from hvp._training.preconditioners import Preconditioner

        share_the_gpu()
        read_options(Curvature.HESSIAN, precision, memory_limit, has_aux, method)
        arguments.seed(key)
        wrt = list(wrt) if hasattr(wrt, "__next__") else wrt
        self._k, self._key = arguments.count(k, "k"), key
        self._measuring = Measuring.read(k, tol, verify_every, max_products)
        self._parameters = functools.partial(Parameters, model, wrt)
        self._hessian = functools.partial(
            Hessian,
            loss,
            model,
            wrt=wrt,
            precision=precision,
            memory_limit=memory_limit,
            has_aux=has_aux,
            method=method,
        )
        self._dropout = Dropout(loss, model)
        self._preconditioner = None if optimizer is None else Preconditioner(optimizer)
        self._count, self._last = 0, dict[str, jax.Array]()

    def measure(self, *args: Any) -> EigshResult:
        """The eigenpairs at the present weights, for `loss(model, *args)`.

        Until an adaptive optimizer has taken a step there is no P, and the values are NaN.
        """
        from hvp._problems.torch.settings import without_autocast
        from hvp._problems.torch.vectors import to_vector

        parameters = self._parameters()
        space = parameters.space
        diagonal = self._preconditioner and self._preconditioner.diagonal(parameters.chosen)
        if self._preconditioner and diagonal is None:
            warn(
                "The optimizer has taken no step yet, so it has no preconditioner, and the result "
                "is NaN. Measure after optimizer.step(). A gradient scaler may skip the first ones."
            )
            return _unmeasured(space, self._k)
        build = functools.partial(self._hessian, *args)
        with contextlib.ExitStack() as stack:
            stack.enter_context(without_autocast())
            try:
                A: Operator = self._dropout.without(build, stack)
            except RuntimeError:
                stack.close()  # A model that mixes dtypes may run only under autocast.
                A = self._dropout.without(build, stack)
            if diagonal:
                A = preconditioned(A, to_vector(space, diagonal))
            del diagonal
            number = arguments.on_device(np.int32(self._count))
            # Later starts are tied to the operator's device, and JAX would compile again for that.
            last = jax.device_put(self._start(space), tied_sharding(A))
            found, _ = self._measuring.run(A, last, number, key_at(self._key, number))
        self._count, self._last = self._count + 1, _kept(found)
        return found

    def state_dict(self) -> dict[str, Any]:
        """What the next measurement starts from, for `torch.save`."""
        import torch

        tensors = {name: torch.from_numpy(np.array(x)) for name, x in self._last.items()}
        return {"measurements": self._count} | tensors

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict` of a tracker with the same `k` and the same parameters."""
        if set(state) not in ({"measurements"}, {"measurements", *_ARRAYS}):
            raise ValueError(
                f"state must be a SharpnessTracker's state_dict(), but has the keys {list(state)}."
            )
        last = {name: to_arrays(state[name]) for name in _ARRAYS if name in state}
        wanted = self._k, self._parameters().space.size
        if last and (found := (len(last["values"]), len(last["direction"]))) != wanted:
            raise ValueError(
                f"state is for k={found[0]} and {found[1]:,} parameters, but this tracker has "
                f"k={wanted[0]} and {wanted[1]:,}."
            )
        self._count, self._last = arguments.count(state["measurements"], "measurements", 0), last

    def _start(self, space: Space) -> Last:
        last = self._last
        # Layers may have been frozen or thawed since the last measurement.
        if not last or len(last["direction"]) != space.size:
            last = _kept(_unmeasured(space, self._k))
        direction = space.to_vector(last["direction"], "direction")[0]
        return Last(last["values"], last["converged"], direction)


def _unmeasured(space: Space, k: int) -> EigshResult:
    unknown = jax.device_put(np.full(k, np.nan, space.dtype))
    return EigshResult(
        ok=jax.device_put(np.False_),
        products=jax.device_put(np.int32(0)),
        values=unknown,
        residuals=unknown,
        converged=jax.device_put(np.zeros(k, bool)),
        status=jax.device_put(np.int32(Status.NON_FINITE)),
        _block=vectors.zeros(space, k),
        _space=space,
    )


@jit
def _kept(found: EigshResult) -> dict[str, jax.Array]:
    assert found.vectors is not None
    # Otherwise one measurement that met NaN would spoil all later ones.
    direction = jnp.nan_to_num(found.vectors.sum(axis=1), nan=0, posinf=0, neginf=0)
    return dict(zip(_ARRAYS, (found.values, found.converged, direction), strict=True))
