"""PyTorch's tensors as JAX arrays and back. PyTorch is loaded only by a caller who has tensors."""

import os
import sys
from collections.abc import Generator, Iterable
from typing import Any

import jax
import numpy as np

from hvp._runtime import processes
from hvp._runtime.types import PyTree

_MOST_BORROWED_BYTES = 2**30


def is_from_pytorch(params: object) -> bool:
    """Whether the first array in them, or in their plain containers, is a tensor or in a module."""
    torch, waiting = sys.modules.get("torch"), [params]
    while torch and waiting:
        if isinstance(node := waiting.pop(), dict | list | tuple):
            waiting += node.values() if isinstance(node, dict) else node
        # A generator is taken for `model.parameters()`, to be refused with the fix.
        elif isinstance(node, torch.nn.Module | torch.Tensor | Generator):
            return True
        elif isinstance(node, jax.Array):
            break
    return False


def tensors_in(tree: PyTree) -> list[Any]:
    if "torch" not in sys.modules or isinstance(tree, jax.Array):
        return []
    return [x for x in jax.tree.leaves(tree) if isinstance(x, sys.modules["torch"].Tensor)]


def share_the_gpu() -> None:
    """Unless JAX has started, or was told otherwise, it then takes memory only as it needs it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class TooLarge(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "A tensor holds integers that do not fit in 32 bits. Set JAX_ENABLE_X64=1 to keep them."
        )


def dtype_in_jax(tensor: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jax.numpy.dtype(str(tensor.dtype).removeprefix("torch.")))


def require_fit(tensor: Any) -> None:
    """JAX would wrap 64-bit integers around in silence."""
    is_narrowed = tensor.dtype == sys.modules["torch"].int64 and dtype_in_jax(tensor) != np.int64
    if is_narrowed and not tensor.int().long().equal(tensor):
        raise TooLarge


def to_array(tensor: Any, is_own: bool = False) -> jax.Array:
    return handed_over([tensor], is_own)[0]


def handed_over(tensors: Iterable[Any], is_own: bool) -> list[jax.Array]:
    """On JAX's default device. They may share memory if `is_own` says that nothing will write."""
    torch, arrays, borrowed = sys.modules["torch"], dict[int, jax.Array](), dict[int, jax.Array]()

    def take_borrowed() -> PyTree:
        # XLA's CUDA graphs fail if an operand is now in PyTorch's memory, and now in their own.
        copies = jax.device_put(borrowed, may_alias=False) if borrowed else {}
        arrays.update(copies)
        borrowed.clear()
        return copies

    with jax.ensure_compile_time_eval():
        size = 0
        for place, given in enumerate(tensors):
            if size > _MOST_BORROWED_BYTES:  # The tensors may be made one by one, to save memory.
                size, _ = 0, jax.block_until_ready(take_borrowed())
            tensor = given.detach().resolve_conj().resolve_neg()
            require_fit(tensor)
            dtype = getattr(torch, dtype_in_jax(tensor).name)
            copy = tensor.to_dense().to(dtype, copy=not is_own).contiguous()
            if copy.is_cuda and jax.default_backend() == "gpu":
                borrowed[place], size = jax.dlpack.from_dlpack(copy), size + copy.nbytes
            else:
                arrays[place] = _from_host(copy.cpu())
        take_borrowed()
    return [arrays[place] for place in range(len(arrays))]


def _from_host(tensor: Any) -> jax.Array:
    """Not tied to a device, unlike what DLPack gives."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return jax.device_put(tensor.view(torch.int16).numpy().view(jax.dtypes.bfloat16))
    return jax.device_put(tensor.numpy())


def to_arrays(tree: PyTree) -> PyTree:
    """The tree with arrays in place of its tensors."""
    if not (found := set(map(id, tensors_in(tree)))):
        return tree
    return jax.tree.map(lambda leaf: to_array(leaf) if id(leaf) in found else leaf, tree)


def to_tensor(array: jax.Array, like: Any, copy: bool = True) -> Any:
    """JAX relies on its own arrays never changing, so only a reader may do without a `copy`."""
    torch = sys.modules["torch"]
    # DLPack takes an array on one device.
    is_whole = array.is_fully_replicated
    array = array.addressable_data(0) if is_whole else jax.device_put(processes.to_host(array))
    is_reachable = all(x.platform == "cpu" for x in array.devices()) or torch.cuda.is_available()
    source = array if is_reachable else jax.device_put(array, jax.local_devices(backend="cpu")[0])
    return torch.from_dlpack(source).to(like.device, copy=copy)


def in_the_form_of(given: PyTree, result: PyTree) -> PyTree:
    """The result with tensors for its arrays, if tensors were given."""
    found = tensors_in(given)
    return jax.tree.map(lambda array: to_tensor(array, found[0]), result) if found else result
