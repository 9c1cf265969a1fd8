"""Whether a loss is the same function each time that it is called."""

from collections.abc import Iterator

from hvp._check.findings import Finding
from hvp._check.outer_state import OuterState
from hvp._check.survey import Survey
from hvp._compiler.frontend.call import Call

TOPIC = "determinism"

_RETRIES = 12  # a draw as coarse as a coin's can come out the same several times running
_REMEDY = (
    "Draw outside the loss and pass the result, or a jax.random key, as an argument: one key "
    "fixes one Hessian. Pass an NNX model or Rngs as params or as an argument, where it is copied."
)


def is_nnx_mutation(error: Exception) -> bool:
    return type(error).__name__ == "TraceContextError"


def nnx_mutation(error: Exception) -> Finding:
    problem = (
        "The loss changes an NNX object that it reaches through a closure or a global, such as "
        "an Rngs that gives new randomness on each call, or BatchNorm statistics. Flax says: "
    )
    return Finding(TOPIC, True, f"{problem}{error}", _REMEDY)


def failed_repeat(error: Exception) -> Finding:
    problem = (
        "The loss ran once and failed when it was called again, so it reads state that it changes, "
        f"such as an iterator. {type(error).__name__}: {error}"
    )
    return Finding(TOPIC, True, problem, _REMEDY)


def examine(call: Call, has_aux: bool, first: Survey, state: OuterState) -> Iterator[Finding]:
    """Trace the loss again and compare. `state` is from before the first trace."""
    leaks = state.undo_leaks()
    generators = state.advanced_generators()
    differs = False
    for _ in range(_RETRIES if generators else 1):
        again = Survey(call, has_aux)
        state.undo_leaks()
        try:
            differs = not first.computes_the_same_as(again)
        except Exception as error:  # noqa: BLE001 (other libraries keep anything in their graphs)
            problem = (
                f"Two traces of the loss could not be compared. {type(error).__name__}: {error}"
            )
            yield Finding(TOPIC, False, problem, "Nothing is known to be wrong.")
            return
        if differs:
            break

    changes = [f"it draws from the generator {name}" for name in generators]
    if differs:
        changes += [f"it changes {name}" for name in state.changed_variables()]
        problem = (
            "The loss draws new randomness, or reads changing state, on each call, so it is not "
            "deterministic: every hvp() and every operator gets another Hessian."
        )
        yield Finding(TOPIC, True, problem, _REMEDY, sites=tuple(changes))
    elif leaks:
        # Only a variable that is also read, as in `key, sub = split(key)`, changes the next call.
        is_fed_back = state.holds_any(leaks, first.data)
        problem = (
            "The loss replaces a variable that it reads, such as a key that it splits for new "
            "randomness on each call. Under JAX's tracing that leaves a dead tracer there."
            if is_fed_back
            else "The loss stores a traced value outside itself, where it cannot be used."
        )
        remedy = _REMEDY if is_fed_back else "Return the value beside the loss, with has_aux=True."
        sites = tuple(f"it changes {name}" for name in leaks)
        yield Finding(TOPIC, is_fed_back, problem, remedy, sites=sites)
    elif generators:
        problem = (
            f"A random generator advanced while the loss was traced, yet {_RETRIES + 1} traces "
            "were the same. The draw is unused, rarely matters, was made by another thread, or "
            "lies in a jitted function, which keeps its first draw."
        )
        yield Finding(TOPIC, False, problem, _REMEDY, sites=tuple(changes))
    if differs:
        state.undo_all()
