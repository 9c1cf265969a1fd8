"""A module with its loss, run by PyTorch itself."""

import collections
import contextlib
import fnmatch
import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from hvp._runtime.tensors import to_arrays
from hvp._runtime.types import Function, PyTree, Wrt

Tensor = Any


class OnceDifferentiable(TypeError):
    def __init__(self) -> None:
        super().__init__(
            "The loss has no second derivative, because an autograd.Function in it is marked "
            "once_differentiable. Write that step with PyTorch's own operations."
        )


class Problem:
    """`functions` are a loss, or a forward pass and its criterion, by their arguments' names."""

    def __init__(self, functions: dict[str, Function], module: Any, has_aux: bool) -> None:
        for name, function in functions.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, but is a {type(function).__name__}.")
        self.functions, self.module, self._has_aux = functions, module, has_aux
        named = list(module.named_parameters())
        self.counted = collections.OrderedDict((name, x) for name, x in named if x.requires_grad)
        self.fixed = [*(x for _, x in named if not x.requires_grad), *module.buffers()]
        if not self.counted:
            raise ValueError(
                "No parameter of the module requires a gradient, so none counts. Call "
                "model.requires_grad_() on it, or on the part that you want."
            )

    def read_wrt(self, wrt: Wrt) -> Wrt:
        """Globs as the names that they match, since dots separate the segments of those."""
        globs = [wrt] if isinstance(wrt, str) else wrt
        if not isinstance(globs, list | tuple | set | frozenset):
            return to_arrays(wrt)

        def names(pattern: str) -> list[str]:
            spellings = [start + pattern.replace("/", ".") for start in ("", "*.")]
            found = [x for x in self.counted if any(fnmatch.fnmatchcase(x, y) for y in spellings)]
            return list(map(glob.escape, found))

        # A glob that matches nothing stays, to be refused by its name.
        return [name for x in globs for name in names(x) or names(f"{x}.*") or [x]]

    def run(
        self,
        args: Sequence[Any],
        watch: Callable[[list[Tensor]], Any] = lambda _: contextlib.nullcontext(),
    ) -> list[list[Tensor]]:
        """The results of each function, which runs inside `watch(the tensors that vary in it)`."""
        (name, first), *others = self.functions.items()
        with self.borrowed():
            with watch(list(self.counted.values())):
                outputs = first(self.module, *args)
            if self._has_aux:
                if not isinstance(outputs, tuple | list) or len(outputs) != 2:
                    raise TypeError(f"With has_aux=True, {name} must return a pair (result, aux).")
                outputs = outputs[0]
            if not others:
                return [[_one_tensor(outputs, name)]]
            moving = [x for x in dict.fromkeys(tensors_of(outputs)) if x.requires_grad]
            with watch(moving):
                value = others[0][1](outputs, *args)
            return [moving, [_one_tensor(value, others[0][0])]]

    def gradient(self, value: Tensor, **options: bool) -> Sequence[Tensor]:
        """Of the mean, if there is a loss for each example."""
        with exactly():
            return derivative([value.mean()], list(self.counted.values()), None, **options)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts back the buffers that a forward pass changes, such as BatchNorm's statistics."""
        held = [
            (x, *pair) for x in self.module.modules() for pair in x.named_buffers(recurse=False)
        ]
        saved = [buffer.clone() for *_, buffer in held]
        try:
            with exactly(), mock.patch.object(CheckpointFunction, "apply", _not_reentrant):
                yield
        finally:
            for (owner, name, buffer), before in zip(held, saved, strict=True):
                buffer.data.copy_(before)
                setattr(owner, name, buffer)


def _not_reentrant(function: Function, preserves_rng: bool, *args: Any) -> Any:
    """The same checkpoint in the newer form, since `autograd.grad` refuses the older one."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserves_rng)


@contextlib.contextmanager
def exactly() -> Iterator[None]:
    """True float32, and no fused kernel, since those have no second derivative."""
    backends = torch.backends
    settings = [
        (backends.cudnn, "enabled", False),
        (backends.mkldnn, "enabled", False),
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.mkldnn.matmul, "fp32_precision", "ieee"),
    ]
    before = [getattr(owner, name) for owner, name, _ in settings]
    # PyTorch has two ways to allow TF32, and raises wherever it finds that they disagree.
    older = "highest"
    with contextlib.suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("highest")
        for setting in settings:
            setattr(*setting)
        with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.set_float32_matmul_precision(older)
        for (owner, name, _), value in zip(settings, before, strict=True):
            setattr(owner, name, value)


def derivative(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor] | None,
    **options: bool,
) -> Sequence[Tensor]:
    """`torch.autograd.grad`, with zeros where nothing depends on an input."""
    live = [i for i, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return list(map(torch.zeros_like, inputs))
    weights = cotangents and [cotangents[i] for i in live]
    chosen = [outputs[i] for i in live]
    return torch.autograd.grad(chosen, inputs, weights, materialize_grads=True, **options)


def along(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], v: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The Jacobian times v: the pullback is linear in its cotangent, and this is its pullback."""
    dummies = [torch.zeros_like(output, requires_grad=True) for output in outputs]
    return second(derivative(outputs, inputs, dummies, create_graph=True), dummies, v)


def second(
    first: Sequence[Tensor], inputs: Sequence[Tensor], v: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The derivative of a derivative."""
    # PyTorch would leave out such a step's share, and say nothing.
    if any(type(node).__name__ == "Error" for node in _backward_steps(first)):
        raise OnceDifferentiable
    return derivative(first, inputs, v, retain_graph=True)


def leaves_of(tree: PyTree) -> list[Any]:
    """Also of mappings that are no pytrees, such as Hugging Face's batches and outputs."""
    if isinstance(tree, Mapping):
        return [leaf for item in tree.items() for leaf in leaves_of(item)]
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves_of(item)]
    return [tree]


def tensors_of(tree: PyTree) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def own_rules_in(output: Tensor) -> set[Any]:
    """The subclasses of `autograd.Function` that a backward pass would call."""
    steps = _backward_steps([output])
    return {node._forward_cls for node in steps if isinstance(node, BackwardCFunction)}


def _backward_steps(outputs: Sequence[Tensor]) -> set[Any]:
    """The nodes of autograd's graph."""
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _one_tensor(result: object, name: str) -> Tensor:
    if not isinstance(result, torch.Tensor):
        raise TypeError(
            f"With a PyTorch module, {name} must return a tensor, but returned a "
            f"{type(result).__name__}. Of a Hugging Face model's output, return .loss."
        )
    tensor: Tensor = result
    if tensor.ndim != (name == "losses") or not tensor.is_floating_point():
        expected = "one loss for each example" if name == "losses" else "a real scalar"
        raise TypeError(
            f"{name} must return {expected}, but returned a {tensor.dtype} tensor of shape "
            f"{tuple(tensor.shape)}."
        )
    return tensor
