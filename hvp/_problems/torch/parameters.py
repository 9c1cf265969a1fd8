"""PyTorch's `params`: a module, a tensor, or lists, tuples and dicts of those."""

import collections
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import torch
from torch import nn

from hvp._params.selection import ExactPath, space_of, with_dots
from hvp._params.trees import is_array, show_path, take_apart
from hvp._problems.torch.containers import Tensor, is_plain, leaves_of
from hvp._runtime.tensors import dtype_in_jax, to_arrays
from hvp._runtime.types import PyTree, Wrt


class Parameters:
    """`counted` are the tensors that can count, and `chosen` those of them that `wrt` selects."""

    def __init__(self, params: PyTree, wrt: Wrt) -> None:
        if isinstance(params, Iterator):
            raise TypeError(
                f"params is a {type(params).__name__}, which is spent after one use. Pass the "
                "module itself, or list(model.parameters())."
            )
        leaves = leaves_of(params)
        if any(map(is_array, leaves)):
            raise TypeError("params mixes PyTorch's tensors with arrays. Use one kind for all.")
        modules = [leaf for leaf in leaves if isinstance(leaf, nn.Module)]
        _refuse_sharded(modules)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        # Where nothing says which tensors count, all do, as in `torch.func`.
        is_told = bool(modules) or any(x.requires_grad or type(x) is nn.Parameter for x in tensors)
        stand_ins = {
            id(x): x.detach().requires_grad_()
            for x in tensors
            if not x.is_leaf or (not (is_told or x.requires_grad) and x.is_floating_point())
        }
        self.given = _with_tensors(params, stand_ins)

        wrt = list(wrt) if isinstance(wrt, Iterator) else wrt
        named = _named_tensors(wrt, stand_ins)
        tree = _counted_tree(self.given, set(), {id(x): i for i, x in enumerate(named or ())})
        self.counted, structure = take_apart(tree)
        self._treedef, self.paths = structure.treedef, structure.paths
        if not self.counted:
            raise ValueError(
                "No parameter of params requires a gradient, so none counts. Call "
                "model.requires_grad_() on it, or on the part that you want."
            )
        for path, tensor in zip(self.paths, self.counted, strict=True):
            _require_usable(tensor, show_path(path))
        self.wrt = with_dots(to_arrays(wrt), self.paths) if named is None else self._paths_of(named)
        kinds = [jax.ShapeDtypeStruct(x.shape, dtype_in_jax(x)) for x in self.counted]
        self.space = space_of(kinds, structure, self.wrt)
        self.chosen = [self.counted[position] for position in self.space.positions]

    def replaced(self, stand_ins: dict[int, Tensor]) -> "Parameters":
        """With other tensors for some, which are given by their `id`."""
        found = copy.copy(self)
        found.given = _with_tensors(self.given, stand_ins)
        found.counted = [stand_ins.get(id(x), x) for x in self.counted]
        found.chosen = [found.counted[position] for position in self.space.positions]
        return found

    def tree_of(self, leaves: list[Any]) -> PyTree:
        """The form that vectors have: that of `params`, with a dict by name for each module."""
        return self._treedef.unflatten(leaves)

    def _paths_of(self, named: list[Tensor]) -> list[ExactPath]:
        places = {id(x): place for place, x in enumerate(self.counted)}
        found = [places.get(id(x), -1) for x in dict.fromkeys(named)]
        if -1 in found:
            raise ValueError(
                f"Tensor {found.index(-1)} of wrt is not among the params that require a gradient. "
                "Pass the module's own Parameters, and leave the frozen ones out."
            )
        if found != sorted(found):
            raise ValueError("wrt must list its tensors in the order that they have in params.")
        return [ExactPath(self.paths[place]) for place in found]


def _named_tensors(wrt: Wrt, stand_ins: dict[int, Tensor]) -> list[Tensor] | None:
    """The parameters that `wrt` lists, or None if it holds globs or masks."""
    items = wrt if isinstance(wrt, list | tuple) else [wrt]
    found: list[Tensor] = []
    for item in items:
        if isinstance(item, nn.Module):
            found += [x for x in item.parameters() if x.requires_grad]
        elif isinstance(item, torch.Tensor) and item.dtype != torch.bool:
            found.append(stand_ins.get(id(item), item))
        else:
            return None
    return found


def _with_tensors(params: PyTree, replacements: dict[int, Tensor]) -> PyTree:
    if not any(id(leaf) in replacements for leaf in leaves_of(params)):
        return params
    if isinstance(params, Mapping):
        return {key: _with_tensors(x, replacements) for key, x in params.items()}
    if isinstance(params, list | tuple):
        make = getattr(params, "_make", type(params))
        return make(_with_tensors(x, replacements) for x in params)
    return replacements.get(id(params), params)


def _counted_tree(node: PyTree, seen: set[int], order: dict[int, int]) -> PyTree:
    """A tensor counts once, and None stands where it does not. Mappings keep their order."""
    if isinstance(node, torch.Tensor):
        is_new = id(node) not in seen
        seen.add(id(node))
        return node if is_new and node.requires_grad else None
    if isinstance(node, nn.Module):
        pairs = [x for x in node.named_parameters() if _counted_tree(x[1], seen, order) is not None]
        # A vector follows the order of a list in `wrt`, as `parameters_to_vector` of it would.
        return collections.OrderedDict(sorted(pairs, key=lambda x: order.get(id(x[1]), -1)))
    if isinstance(node, Mapping):
        return collections.OrderedDict((k, _counted_tree(x, seen, order)) for k, x in node.items())
    if isinstance(node, list | tuple):
        make = getattr(node, "_make", type(node))
        return make([_counted_tree(x, seen, order) for x in node])
    return None


def _refuse_sharded(modules: list[Any]) -> None:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    wrappers = (fsdp.FullyShardedDataParallel, fsdp.FSDPModule)
    if any(isinstance(part, wrappers) for module in modules for part in module.modules()):
        raise TypeError(
            "params is sharded by FSDP, so this process lacks whole weights. Load its full state "
            "dict into a plain copy of the module, and pass that: get_model_state_dict(model, "
            "options=StateDictOptions(full_state_dict=True)) in torch.distributed.checkpoint."
            "state_dict gives it."
        )


def _require_usable(tensor: Tensor, name: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} of params has no shape yet. Run the lazy module once first.")
    if not is_plain(tensor):
        raise TypeError(
            f"{name} of params is sparse, quantized, sharded or on the meta device. Load its "
            "values into an ordinary tensor, or freeze it with requires_grad_(False)."
        )
    if tensor.dtype == torch.float64 and dtype_in_jax(tensor) != "float64":
        raise TypeError(
            f"{name} of params is float64, which JAX would round to float32. Call "
            "jax.config.update('jax_enable_x64', True) or set JAX_ENABLE_X64=1 to keep float64, "
            "or convert with model.float()."
        )
