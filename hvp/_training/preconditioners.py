"""The diagonal P that a PyTorch optimizer's last step divided by, from the optimizer's state."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import optim

from hvp._problems.torch.containers import Tensor
from hvp._problems.torch.vectors import widened

Entries = dict[str, Any]


def _adam(state: Entries, group: Entries) -> Tensor:
    moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
    correction = 1 - float(group["betas"][1]) ** float(state["step"])
    return (_wide(moment) / correction).sqrt() + group["eps"]


def _rmsprop(state: Entries, group: Entries) -> Tensor:
    moment = _wide(state["square_avg"])
    if group["centered"]:
        moment = (moment - _wide(state["grad_avg"]).square()).clamp(min=0)
    return moment.sqrt() + group["eps"]


def _adagrad(state: Entries, group: Entries) -> Tensor:
    return _wide(state["sum"]).sqrt() + group["eps"]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(widened(tensor.dtype))


# A subclass may step in any other way, so only these very classes are known.
_DIVISORS: dict[type, Callable[[Entries, Entries], Tensor] | None] = {
    optim.SGD: None,
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.RMSprop: _rmsprop,
    optim.Adagrad: _adagrad,
}


class Preconditioner:
    def __init__(self, optimizer: Any) -> None:
        accelerate: Any = sys.modules.get("accelerate.optimizer")
        while accelerate and isinstance(optimizer, accelerate.AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        if (kind := type(optimizer)) not in _DIVISORS:
            raise TypeError(
                f"optimizer must be torch.optim's {', '.join(x.__name__ for x in _DIVISORS)}, but "
                f"is a {kind.__module__}.{kind.__name__}, whose preconditioner is not known. Leave "
                "it out to measure the Hessian itself, or pass Hessian(...).scaled(d) to eigsh."
            )
        self._optimizer, self._divisor = optimizer, _DIVISORS[kind]

    def diagonal(self, parameters: Sequence[Tensor]) -> list[Tensor] | None:
        """It is infinite where the optimizer moves nothing, and None before its first step."""
        groups = {x: group for group in self._optimizer.param_groups for x in group["params"]}
        if not any(x in groups for x in parameters):
            raise ValueError(
                "optimizer holds none of the parameters that count. Pass the optimizer of this "
                "very model, and a wrt that selects some of its parameters."
            )
        found = {x: self._of(x, groups[x]) for x in parameters if x in groups}
        if all(x is None for x in found.values()):
            return None
        return [_filled(x, torch.inf) if (own := found.get(x)) is None else own for x in parameters]

    def _of(self, parameter: Tensor, group: Entries) -> Tensor | None:
        if self._divisor is None:
            return _filled(parameter, 1)
        # The state is a defaultdict, to which indexing would add an entry.
        state = self._optimizer.state.get(parameter, {})
        return self._divisor(state, group) if state.get("step", 0) else None


def _filled(like: Tensor, value: float) -> Tensor:
    return torch.full((), value, device=like.device).expand(like.shape)
