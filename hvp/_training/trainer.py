"""`sharpness_callback`, which loads `transformers` only when it is called."""

import inspect
from typing import TYPE_CHECKING, Any

from hvp._runtime.types import Function, PyTree
from hvp._solvers.core import arguments
from hvp._training.tracker import SharpnessTracker

if TYPE_CHECKING:
    import transformers


def sharpness_callback(
    batch: PyTree = None,
    *,
    every: int = 100,
    preconditioned: bool = False,
    k: int = 1,
    loss: Function | None = None,
    **options: Any,
) -> "transformers.TrainerCallback":
    """A callback for Hugging Face's `Trainer`, which logs the Hessian's largest eigenvalue.

    It logs `sharpness` and `sharpness_residual` through the `Trainer`, so they reach its history,
    TensorBoard and the like. Further eigenvalues are `sharpness_2`, `sharpness_3` and so on.

    Args:
        batch: What to measure on, as the data collator would give it. By default it is the first
            batch of the training data, before any shuffling.
        every: Measure after steps `every`, 2·`every` and so on, and after the first if the
            `Trainer` has `logging_first_step`.
        preconditioned: Whether to measure P^(−1/2)·H·P^(−1/2), with the optimizer's P.
        k: How many eigenvalues.
        loss: `loss(model, batch)`. By default it is the `Trainer`'s own `compute_loss`.
        options: For `SharpnessTracker`.
    """
    from hvp._training.callback import SharpnessCallback

    options["k"] = arguments.count(k, "k")
    inspect.signature(SharpnessTracker).bind(loss, None, None, **options)  # names a wrong option
    every = arguments.count(every, "every")
    is_preconditioned = arguments.flag(preconditioned, "preconditioned")
    return SharpnessCallback(batch, every, is_preconditioned, loss, options)
