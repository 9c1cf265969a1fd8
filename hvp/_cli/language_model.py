"""`--model`: the loss of a causal language model on text, for each checkpoint of a run."""

import argparse
import math
import re
from pathlib import Path
from typing import Any

from hvp._cli import text_file
from hvp._cli.errors import InputError, needing_package
from hvp._cli.sweep import Given, Point
from hvp._runtime.devices import Device

DEFAULT_LENGTH, DEFAULT_TOKENS, DEFAULT_BATCH_TOKENS = 512, 4096, 2048
_FINAL = "final"  # the step of the model in the run's own folder


class ModelOnText:
    def __init__(self, options: argparse.Namespace) -> None:
        """Makes every check that needs no weights, and the cheapest first."""
        tokens = options.tokens or DEFAULT_TOKENS
        places = _places(options.model, options.arg or [])
        texts = text_file.read(options.data, tokens)
        with needing_package("--model"):
            from hvp._cli import pretrained

        self._models = {step: pretrained.Pretrained(place) for step, place in places.items()}
        first = next(iter(self._models.values()))
        length = options.length or min(DEFAULT_LENGTH, first.positions or DEFAULT_LENGTH)
        if length > (first.positions or length):
            raise InputError(
                f"--length {length} is more than the model's {first.positions} positions"
            )
        source = options.tokenizer or first.find_tokenizer()
        tokenizer = pretrained.load_tokenizer(source)
        found = text_file.cut(
            texts, lambda text: tokenizer(text, verbose=False)["input_ids"], length, tokens
        )
        if not found.rows:
            raise InputError(
                f"--data {options.data} has too few tokens: a text needs two, so that one is "
                "predicted"
            )
        self._rows, width = found.rows, max(map(len, found.rows))
        most = options.batch_size or max(DEFAULT_BATCH_TOKENS // width, 1)
        batches = math.ceil(len(found.rows) / most)
        # Each shape costs a compilation, so the batches are equal, with the fewest empty rows.
        self._shape = batches, math.ceil(len(found.rows) / batches), width
        self.data = {
            "tokenizer": source,
            "texts": found.texts,
            "whole_file": found.is_whole_file,
            "sequences": len(found.rows),
            "tokens": found.tokens,
            "predicted": found.tokens - len(found.rows),
            "left_out": found.left_out,
        } | dict(zip(("batches", "batch_size", "length"), self._shape, strict=True))

    @property
    def points(self) -> list[Point]:
        if "" in self._models:
            return [Point({}, {}, ())]
        return [
            Point({"step": step}, {"step": step if step == _FINAL else int(step)}, ("step",))
            for step in self._models
        ]

    def problem(self, point: Point, device: Device) -> tuple[Any, ...]:
        """The arguments of `Hessian.from_batches`."""
        import torch

        from hvp._cli import pretrained

        model = self._models[point.texts.get("step", "")].load()
        known, largest = len(model.get_input_embeddings().weight), max(map(max, self._rows))
        if largest >= known:
            raise InputError(
                f"the tokenizer of {self.data['tokenizer']} gave the id {largest:,}, but the model "
                f"has only {known:,} tokens. Name the model's own with --tokenizer"
            )
        # PyTorch checks the translation on every batch, which would be slow on the CPU.
        if device.platform == "gpu" and torch.cuda.is_available():
            model.to(f"cuda:{device.local_hardware_id}")
        return pretrained.loss, model, pretrained.to_batches(self._rows, self._shape, model.device)


def _places(model: str, given: list[Given]) -> dict[str, str]:
    """Where each step's model is. A single model has the step ""."""
    folder = Path(model)
    if folder.is_file():
        raise InputError(f"--model {model} is a file. Name the folder that the model was saved to")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise InputError(f"--model {model} is no folder, and no id on the hub")
    steps = {
        match[1]: str(path)
        for path in folder.glob("checkpoint-*")
        if path.is_dir() and (match := re.fullmatch("checkpoint-([0-9]+)", path.name))
    }
    steps = {step: steps[step] for step in sorted(steps, key=int)}
    if not given:
        return steps or {"": model}
    if not steps or any(name != "step" for name, _ in given):
        raise InputError(
            "with --model, --arg only chooses the step of a run's checkpoint-N folders"
        )
    chosen = [step for _, values in given for step in values]
    if unknown := [step for step in chosen if step not in (*steps, _FINAL)]:
        raise InputError(f"{model} has no checkpoint-{unknown[0]}. Its steps: {', '.join(steps)}")
    return {step: steps.get(step, model) for step in chosen}
