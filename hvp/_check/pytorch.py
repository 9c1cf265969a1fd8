"""`check` for a PyTorch module: what stands in the way of translating it."""

from collections.abc import Callable, Sequence
from typing import Any

from hvp._check import randomness
from hvp._check.findings import CheckReport, Finding
from hvp._compiler.options import Options
from hvp._operators.pytorch import Translator
from hvp._problems.torch.recording import RandomLoss
from hvp._problems.torch.translation import Untranslatable
from hvp._runtime import devices
from hvp._runtime.types import Function, Wrt

TOPIC = "translation"


def check_module(
    check: Callable[..., CheckReport],
    topics: Sequence[str],
    loss: Function,
    module: Any,
    args: Sequence[Any],
    wrt: Wrt,
    options: Options,
) -> CheckReport:
    """The report on its translation, or else on why there is none."""
    translator = Translator({"loss": loss}, module, wrt, options)
    adapter = translator.adapter
    try:
        bound = translator.bind(args)
    except RandomLoss as error:
        finding = Finding(randomness.TOPIC, True, error.problem, error.remedy)
    except Untranslatable as reason:
        finding = Finding(
            TOPIC,
            False,
            f"The loss has no translation to JAX, because {reason}.",
            "Nothing: operators then use PyTorch's own products, which are slower and unchecked.",
        )
    else:

        def translated(params: Any, *data: Any) -> Any:
            return adapter.functions["loss"](params, bound.with_data(data), adapter.fixed)

        return check(translated, adapter.params, *bound.data, wrt=translator.wrt)
    place = devices.describe(devices.devices_of(adapter.params))
    skipped = tuple(topic for topic in topics if topic != finding.topic)
    return CheckReport(place, translator.space.size, (finding,), (), skipped)
