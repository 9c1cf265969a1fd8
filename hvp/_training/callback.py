"""The `TrainerCallback` that `sharpness_callback` makes."""

import copy
import itertools
import random
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._pytree import tree_map
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback

from hvp._problems.torch.containers import tensors_of
from hvp._runtime.frames import nearest_caller
from hvp._runtime.types import Function, PyTree
from hvp._training.generators import generators_kept
from hvp._training.tracker import SharpnessTracker


@dataclass(eq=False, repr=False)
class SharpnessCallback(TrainerCallback):
    batch: PyTree
    every: int
    is_preconditioned: bool
    loss: Function | None
    options: dict[str, Any]
    _tracker: SharpnessTracker | None = field(default=None, init=False)
    _inputs: PyTree = field(default=None, init=False)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer = _running_trainer()
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise TypeError(
                "sharpness_callback needs whole weights, which FSDP and DeepSpeed spread over the "
                "processes. Measure the saved checkpoints instead, with hvp spectrum --model."
            )
        if args.world_size > 1 and _has_own_loss(trainer) and self.loss is None:
            raise TypeError(
                f"Only the main process measures, and {type(trainer).__name__}.compute_loss may "
                "wait for the others. Pass sharpness_callback a loss=, such as "
                "lambda model, batch: model(**batch).loss."
            )
        optimizer = given["optimizer"] if self.is_preconditioned else None
        loss = self.loss or _loss_of(trainer)
        self._tracker = SharpnessTracker(loss, given["model"], optimizer, **self.options)
        batch = self.batch
        if batch is None:
            batch = _first_batch(given["train_dataloader"], given["model"], args)
        self._inputs = trainer._prepare_inputs(batch)  # noqa: SLF001 (subclasses extend it)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        step = state.global_step
        is_due = step % self.every == 0 or (step == 1 and args.logging_first_step)
        if not (is_due and state.is_world_process_zero and self._tracker):
            return
        found = self._tracker.measure(self._inputs)
        values, residuals = (x.tolist() for x in jax.device_get((found.values, found.residuals)))
        logs = {"sharpness": values[0], "sharpness_residual": residuals[0]}
        logs |= {f"sharpness_{rank}": value for rank, value in enumerate(values[1:], 2)}
        # Logging clears this flag, and the Trainer would then skip its own entry for the step.
        should_log = control.should_log
        _running_trainer().log(logs)
        control.should_log = should_log

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._tracker = self._inputs = None


def _running_trainer() -> Any:
    """A callback is not given its Trainer, yet only that can log, and only that knows the loss."""
    if (trainer := nearest_caller(Trainer)) is None:
        raise TypeError("sharpness_callback works only among the callbacks of a Trainer.")
    return trainer


def _has_own_loss(trainer: Any) -> bool:
    return type(trainer).compute_loss is not Trainer.compute_loss


def _loss_of(trainer: Any) -> Function:
    def loss(model: Any, batch: PyTree) -> Any:
        # A subclass may count tokens or collect metrics here, and a measurement must not add any.
        stand_in = copy.copy(trainer)
        for name, value in vars(trainer).items():
            if isinstance(value, dict | list) and not name.endswith("dataset"):
                vars(stand_in)[name] = tree_map(lambda leaf: leaf, value)
        # This process runs the whole batch, on one device.
        args = stand_in.args = copy.copy(trainer.args)
        args.average_tokens_across_devices, args._n_gpu = False, min(args.n_gpu, 1)  # noqa: SLF001
        count = None  # The model then takes its own mean.
        if trainer.compute_loss_func is not None or _has_own_loss(trainer):
            count = stand_in.get_batch_samples(iter([batch]), 1, args.device)[1]
        return stand_in.compute_loss(model, copy.copy(batch), num_items_in_batch=count)

    return loss


def _first_batch(loader: Any, model: Any, args: Any) -> PyTree:
    """It is the same in a resumed run, and reading it moves no sampler and no generator."""
    size, is_stream = args.per_device_train_batch_size, isinstance(loader.dataset, IterableDataset)

    def read() -> PyTree:
        # A collator may make a generator on its first call, and may hold the model.
        collate = copy.deepcopy(loader.collate_fn, {id(x): x for x in model.modules()})
        data = copy.copy(loader.dataset)
        with generators_kept([data]), torch.random.fork_rng([]):
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(args.seed)
            examples = data if is_stream else map(data.__getitem__, range(len(data)))
            return collate(list(itertools.islice(examples, size)))

    batch = read()
    if is_stream and not all(map(torch.equal, tensors_of(batch), tensors_of(read()))):
        raise ValueError(
            "The training data give other examples each time they are read, so sharpness_callback "
            "cannot take their first batch without changing the training. Pass it a batch."
        )
    return batch
