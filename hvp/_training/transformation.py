"""What the optax transformations share: their calling convention, and control flow."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hvp._compiler.options import Curvature, Precision
from hvp._operators.curvature import Hessian
from hvp._params.selection import space_of
from hvp._params.space import Space
from hvp._params.trees import take_apart
from hvp._problems.options import read_options
from hvp._runtime import processes
from hvp._runtime.caches import jit
from hvp._runtime.tensors import is_from_pytorch
from hvp._runtime.types import Function, Key, PyTree, Wrt
from hvp._runtime.xla import is_top_level
from hvp._solvers.core import arguments

if TYPE_CHECKING:
    import optax

State = TypeVar("State")


@dataclass(frozen=True)
class Setup:
    """The options that fix an update's Hessian and its random numbers."""

    name: str
    wrt: Wrt
    precision: Precision
    memory_limit: int | str | None
    has_aux: bool
    key: Key | None

    def __post_init__(self) -> None:
        read_options(Curvature.HESSIAN, self.precision, self.memory_limit, self.has_aux)
        arguments.seed(self.key)

    def space(self, params: PyTree) -> Space:
        return space_of(*take_apart(params), self.wrt)

    def dtype(self, params: PyTree) -> np.dtype:
        if is_from_pytorch(params):
            raise TypeError(
                f"{self.name} is an optax transformation, so it cannot take PyTorch's params. To "
                "follow the sharpness in a PyTorch loop, use SharpnessTracker."
            )
        # optax.tree_map_params calls `init` with a tree that has no leaves.
        return self.space(params).dtype if jax.tree.leaves(params) else np.dtype(np.float32)

    def loss(self, params: PyTree, value_fn: Function | None, extra: dict[str, Any]) -> "Loss":
        """Check an update's arguments, and pick the keywords that are for `value_fn`."""
        if params is None:
            raise TypeError(
                f"{self.name} needs the parameters: call update(grads, state, params, "
                "value_fn=loss)."
            )
        if value_fn is None:
            raise TypeError(
                f"{self.name} needs the loss: call update(grads, state, params, value_fn=loss). "
                "TrainState.apply_gradients passes no keywords on, so call state.tx.update instead."
            )
        if not callable(value_fn):
            raise TypeError(
                f"value_fn must be a function of params, but is a {type(value_fn).__name__}. Pass "
                "the function itself, not its value."
            )
        if self.key is not None and processes.is_global(params):
            processes.require_same([self.key], "key")
        return Loss(functools.partial(_call, value_fn), _keywords_of(value_fn, extra), self)

    def key_at(self, step: jax.Array) -> jax.Array:
        return key_at(self.key, step)


@dataclass(frozen=True)
class Loss:
    function: Callable[[PyTree, dict[str, Any]], PyTree]
    keywords: dict[str, Any]
    setup: Setup

    def __call__(self, params: PyTree) -> jax.Array:
        # A copy of the keywords, since the loss may change an NNX object among them.
        leaves, structure = take_apart(self.keywords)
        result = self.function(params, structure.build(leaves))
        return result[0] if self.setup.has_aux else result

    def hessian(self, params: PyTree) -> Hessian:
        setup = self.setup
        return Hessian(
            self.function,
            params,
            self.keywords,
            wrt=setup.wrt,
            precision=setup.precision,
            memory_limit=setup.memory_limit,
            has_aux=setup.has_aux,
        )


def _call(value_fn: Function, params: PyTree, keywords: dict[str, Any]) -> PyTree:
    try:
        return value_fn(params, **keywords)
    except Exception as error:
        if not _is_masked(params):
            raise
        raise TypeError(
            "value_fn failed on params from which optax.masked or optax.partition has removed "
            "leaves. Use the transformation without that wrapper and pass it wrt=mask, or let "
            "value_fn put the other leaves back."
        ) from error


def _is_masked(params: PyTree) -> bool:
    import optax

    def is_removed(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    return any(map(is_removed, jax.tree.leaves(params, is_leaf=is_removed)))


def fixed(value: Any, name: str) -> Any:
    """An option that sets a size, though `optax.inject_hyperparams` makes an array of it."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be a Python integer, but is traced. With optax.inject_hyperparams, pass "
            f"static_args={name!r}."
        )
    return jax.device_get(value).item() if is_integer_array(value) else value


def is_integer_array(value: object) -> bool:
    is_scalar = isinstance(value, jax.Array) and value.shape == ()
    return is_scalar and bool(jnp.issubdtype(jax.typeof(value).dtype, jnp.integer))


def _keywords_of(function: Function, extra: dict[str, Any]) -> dict[str, Any]:
    """Every transformation in a chain gets every keyword, so the others' must be left out."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return extra
    return {p.name: extra[p.name] for p in parameters[1:] if p.name in extra}


def key_at(key: Key | None, step: jax.Array) -> jax.Array:
    return _key_at(arguments.on_device(arguments.seed(key)), step)


@jit
def _key_at(seed: jax.Array, step: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), step)


def transformation(
    init: Callable[[PyTree], State], update: Callable[..., tuple[PyTree, State]]
) -> "optax.GradientTransformationExtraArgs":
    import optax  # not at the top, since importing hvp must not load it

    return optax.GradientTransformationExtraArgs(init, update)


def require_match(stored: PyTree, shapes: Sequence[tuple[int, ...]]) -> None:
    """Refuse a tree of the state that `init` made for other parameters."""
    if [jnp.shape(leaf) for leaf in jax.tree.leaves(stored)] != list(shapes):
        raise ValueError(
            "state does not match params. Make it with this transformation's init(params)."
        )


def refill(tree: PyTree, leaves: Sequence[jax.Array]) -> PyTree:
    """A tree with the structure of `tree`, and other leaves.

    A new state must take its structure from the old one, because nnx.Optimizer strips a state's
    wrappers between init and update.
    """
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def branch(flag: jax.Array, taken: Callable[[], State], otherwise: Callable[[], State]) -> State:
    """`lax.cond`, but Python's `if` outside jit, where a new closure would compile anew."""
    if is_top_level():
        return taken() if jax.device_get(flag) else otherwise()
    return jax.lax.cond(flag, taken, otherwise)


def repeat(
    goes_on: Callable[[State], jax.Array], step: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, likewise."""
    if not is_top_level():
        return jax.lax.while_loop(goes_on, step, state)
    while jax.device_get(goes_on(state)):
        state = step(state)
    return state
