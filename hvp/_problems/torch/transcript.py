"""A recorded run, in the form by which a checkpoint knows a loss that PyTorch itself computes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from hvp._compiler.frontend.written import Reading
from hvp._compiler.ir.digest import Constants, Term
from hvp._problems.torch.containers import Tensor, leaves_of
from hvp._problems.torch.loss import Run
from hvp._problems.torch.recording import Slot
from hvp._runtime.checksums import digest

_ADDRESS = re.compile(r" at 0x\w+")


class Transcript:
    """It holds nothing of the run but the tensors that went in, which are mostly the snapshot's."""

    def __init__(self, run: Run, batch: Sequence[Tensor] = ()) -> None:
        loss, places = run.loss, {x: place for place, x in reversed(list(enumerate(batch)))}
        self._parameters = list(map(loss.weight_of, loss.parameters.chosen))
        chosen = {x: number for number, x in enumerate(loss.parameters.chosen)}
        self._inputs: list[Any] = []  # a name, or a tensor whose values count
        self._constants = Constants()
        read, texts = set[int](), [loss.curvature.value]
        for recording in run.watchers:
            has_data, closed_over = set[Slot](), {x.slot for x in recording.closed_over}
            for slot, x, copy in recording.inputs:
                if copy is None and x in chosen:
                    self._inputs.append(f"parameter {chosen[x]}")
                    continue
                has_data.update([slot] if x.ndim else [])
                if copy is None and x in places:
                    read.add(places[x])
                    self._inputs.append(f"batch {places[x]}")
                elif copy is None and x not in run.loan:
                    self._inputs.append("an output")
                elif copy is None:
                    self._inputs.append(run.loan.value_of(x))
                else:  # The snapshot's copy serves as well, and is kept anyway.
                    is_kept = slot in closed_over and x in loss.snapshot.tensors
                    self._inputs.append(loss.weight_of(x) if is_kept else copy)
            for function, args, kwargs, results in recording.operations:
                operands = leaves_of([args, kwargs])
                depends = any(x in has_data for x in operands if isinstance(x, Slot))
                has_data.update(results if depends else ())
                numbers = [Term("", number=x) for x in operands if isinstance(x, float)]
                name = function.overloadpacket.__name__.rstrip("_")
                self._constants.note(name, [Term("", depends), *numbers])
            texts.append(_ADDRESS.sub("", recording.description()))
        self._digest, self._batch = digest(texts), tuple(sorted(read))
        rules = sorted(run.own_rules, key=lambda rule: rule.__qualname__)
        hooks = [x._backward_hooks for x in (*loss.parameters.counted, *run.loan.state.modules)]
        self._hidden = (*rules, *(f for own in hooks if own for f in own.values()))

    def read(self, term_of: Callable[[Any], Term]) -> Reading:
        """`term_of` gives the `constant` of a tensor."""
        terms = [Term(x) if isinstance(x, str) else term_of(x) for x in self._inputs]
        constants = Constants(set(self._constants.fixed), self._constants.factors)
        for x, term in zip(self._inputs, terms, strict=True):
            # Over batches, a tensor of integers may just number the rows.
            if not isinstance(x, str) and (x.is_floating_point() or not self._batch):
                constants.note("", [term])
        parameters = digest([term_of(x).digest for x in self._parameters])
        whole = digest(self._digest, [term.digest for term in terms])
        return Reading(parameters, whole, constants, self._batch, self._hidden)
