"""Loading a causal language model and its tokenizer, with none of the code that came with them.

Importing this file loads PyTorch and transformers.
"""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from hvp._cli.errors import InputError, blaming_input, needing_package

IGNORED = -100  # as a target
_TOKENIZER_FILES = (
    "tokenizer_config.json tokenizer.json tokenizer.model vocab.json vocab.txt spiece.model"
).split()


class Pretrained:
    """A model or an adapter, in a folder or on the hub. Its weights are read only by `load`."""

    def __init__(self, place: str) -> None:
        self._place = self._base = place
        self._is_adapter = _holds(place, "adapter_config.json")
        if self._is_adapter:
            self._base = _base_of(place)
        name = f"{self._base} (the base model of {place})" if self._is_adapter else place
        self._config = _read_config(self._base, name)
        _require_language_model(self._config, name)

    @property
    def positions(self) -> int | None:
        return getattr(self._config.get_text_config(), "max_position_embeddings", None)

    def find_tokenizer(self) -> str:
        places = [self._place]
        if re.fullmatch("checkpoint-[0-9]+", (folder := Path(self._place).absolute()).name):
            places.append(str(folder.parent))
        places += [self._base] if self._is_adapter else []
        for place in places:
            if any(_holds(place, name) for name in _TOKENIZER_FILES):
                return place
        raise InputError(
            f"there is no tokenizer in {' or '.join(places)}. Name one with --tokenizer"
        )

    def load(self) -> Any:
        transformers.logging.disable_progress_bar()
        with blaming_input(f"loading {self._base}", always=True):
            model, outcome = transformers.AutoModelForCausalLM.from_pretrained(
                self._base,
                config=self._config,
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                # A configuration may name a kernel on the hub, which is code too.
                attn_implementation="eager",
                output_loading_info=True,
            )
        if missing := sorted(outcome["missing_keys"]):
            raise InputError(
                f"{self._base} lacks {len(missing)} of the weights of {type(model).__name__}, "
                f"such as {missing[0]}, so they would be random"
            )
        if self._is_adapter:
            with blaming_input(f"loading the adapter {self._place}", always=True):
                model = _with_adapter(model, self._place)
        with blaming_input(f"running {self._place}", always=True):
            if _looks_ahead(model.eval()):
                raise InputError(
                    f"{self._place} is no causal language model: its prediction for a token "
                    "depends on the tokens after it"
                )
        return model


def load_tokenizer(place: str) -> Any:
    with blaming_input(f"loading the tokenizer of {place}", always=True):
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise InputError(f"the tokenizer of {place} has no vocabulary. Name one with --tokenizer")
    return tokenizer


def to_batches(rows: list[list[int]], shape: tuple[int, int, int], device: Any) -> list[Any]:
    """Padding follows the tokens, so a causal model needs no mask to keep it from them."""
    # Any token will do, but the model's own padding token would draw a warning about the mask.
    ids, targets = torch.full(shape, rows[0][1]), torch.full(shape, IGNORED)
    for number, row in enumerate(rows):
        batch, line = divmod(number, shape[1])
        ids[batch, line, : len(row)] = torch.tensor(row)
        targets[batch, line, : len(row) - 1] = torch.tensor(row[1:])
    return [
        (x.to(device, copy=True), y.to(device, copy=True))
        for x, y in zip(ids, targets, strict=True)
    ]


def loss(model: Any, batch: tuple[Any, Any]) -> Any:
    ids, targets = batch
    logits = model(input_ids=ids, use_cache=False).logits
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED
    )


def _holds(place: str, name: str) -> bool:
    try:
        return transformers.utils.cached_file(place, name) is not None
    except (OSError, ValueError):
        return False


def _base_of(adapter: str) -> str:
    with needing_package(f"the adapter {adapter}"):
        import peft
    with blaming_input(f"reading the adapter {adapter}", always=True):
        config = peft.PeftConfig.from_pretrained(adapter)
    if config.task_type not in (None, "CAUSAL_LM"):
        raise InputError(f"{adapter} is an adapter for {config.task_type}, and not for CAUSAL_LM")
    if not config.base_model_name_or_path:
        raise InputError(f"{adapter}/adapter_config.json gives no base_model_name_or_path")
    return config.base_model_name_or_path


def _read_config(place: str, name: str) -> Any:
    is_local = Path(place).is_dir()
    if is_local and not _holds(place, "config.json"):
        raise InputError(f"{name} holds no config.json, so it is no saved model")
    activity = f"reading {name}" if is_local else f"{name} is no folder here. Asking the hub for it"
    with blaming_input(activity, always=True):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(place)
        if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{name} needs code from its own repository, which this command never runs. "
                "If you trust that code, load the model in a problem file"
            )
        return transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)


def _require_language_model(config: Any, place: str) -> None:
    """`AutoModelForCausalLM` would give a classifier or an encoder a head that it never had."""
    names = config.architectures or [config.model_type]
    classes = [getattr(transformers, name, None) for name in config.architectures or ()]
    if (
        config.is_encoder_decoder
        or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or not all(kind.can_generate() for kind in classes if kind)
    ):
        raise InputError(f"{place} is no causal language model, but a {names[0]}")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{place} is quantized. Name a model with floating-point weights")


def _with_adapter(model: Any, adapter: str) -> Any:
    import peft

    # A run that added tokens has saved its larger embedding with the adapter.
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for key, weight in peft.load_peft_weights(adapter, device="cpu").items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")):
            model.resize_token_embeddings(len(weight), mean_resizing=False)
    return peft.PeftModel.from_pretrained(
        model, adapter, is_trainable=True, strict_adapter_check="error", torch_device="cpu"
    )


def _looks_ahead(model: Any) -> bool:
    """In a causal model, the first token's logits have a slope of exactly 0 in the second token."""
    embedded = []

    def keep(module: Any, inputs: Any, output: Any) -> Any:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(keep):
        logits = model(input_ids=torch.tensor([[3, 4]]), use_cache=False).logits
    (slopes,) = torch.autograd.grad(logits[0, 0].square().sum(), embedded[0])
    return bool((slopes.reshape(2, -1)[1].abs() > 0).any())
