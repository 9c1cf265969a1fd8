"""What can be measured. An item is one process, and a part is the start of some items' names."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.workloads import ARCHITECTURES, NAMES

JAX_MODELS = {"gpt": "gpt in JAX", "resnet18": "resnet18 in JAX"}
TORCH_MODELS = {
    "gpt2": "GPT-2",
    "bert": "BERT-base",
    "smollm2": "SmolLM2-135M",
    "qwen2": "Qwen2-0.5B",
    "resnet50": "ResNet-50",
    "convnext": "ConvNeXt-tiny",
}
WITH_A_DENSITY = ("gpt2", "resnet50", *JAX_MODELS)
WORKLOADS = (*NAMES, *ARCHITECTURES)

LANCZOS_STEPS = 60  # of a rival, for the top eigenvalues
DENSITY_PROBES, DENSITY_STEPS = 8, 80  # the defaults of `hvp.density`
DATA_SET_BATCHES = 32


@dataclass(frozen=True)
class Item:
    name: str
    function: str  # in this package; it takes a `Run` and the arguments, and yields `Reading`s
    arguments: tuple[str, ...]
    cap: float  # the seconds after which it is stopped, not counting its waits for the GPU
    is_warm: bool = False  # its compiling is not timed, so others may compile beside it


def rival_of(model: str) -> str:
    return "stock" if model in JAX_MODELS else "pytorch"


_ITEMS = [
    *(
        Item(f"headline/{model}/{side}", f"{module}.{function}", (model,), cap=120)
        for module, models in (("jax_jobs", JAX_MODELS), ("torch_jobs", TORCH_MODELS))
        for model in models
        for side, function in (("hvp", "ours"), (rival_of(model), "rival"))
    ),
    Item("data-sets/hvp", "data_sets.ours", (), cap=360),
    Item("data-sets/pytorch", "data_sets.rival", (), cap=120),
    Item("many-lengths/hvp", "many_lengths.ours", (), cap=180),
    Item("many-lengths/pytorch", "many_lengths.rival", (), cap=90),
    *(Item(f"products/{x}", "products.measure", (x,), cap=300, is_warm=True) for x in WORKLOADS),
    *(Item(f"torch-products/{x}", "torch_peers.measure", (x,), 300, is_warm=True) for x in NAMES),
    Item("long-context/llama", "long_context.measure", (), cap=360),
    *(Item(f"large-model/{x}", "large_model.measure", (x,), 300) for x in ("jax", "transformers")),
]
ITEMS = {item.name: item for item in _ITEMS}


def select(parts: Sequence[str]) -> list[Item]:
    """The items of these parts, or all of them if none is named."""
    chosen: dict[str, Item] = {}
    for part in parts:
        found = {name: x for name, x in ITEMS.items() if f"{name}/".startswith(f"{part}/")}
        if not found:
            groups = ", ".join(dict.fromkeys(name.partition("/")[0] for name in ITEMS))
            raise ValueError(f"There is no part {part!r}. Name one of {groups}, or see --list.")
        chosen |= found
    return list((chosen or ITEMS).values())
