"""Files of a pretrained model, from a folder or from the Hugging Face hub."""

import os
from pathlib import Path


def model_file(source: str | os.PathLike[str], name: str) -> Path:
    """`source` is a folder, or a name on the hub such as "distilbert/distilgpt2"."""
    folder = Path(source)
    if folder.is_dir():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"The model's folder {folder} has no {name}.")
        return folder / name
    if not isinstance(source, str) or folder.is_absolute() or source.startswith("."):
        raise FileNotFoundError(f"There is no folder {folder}.")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ImportError(
            f'{source!r} is no folder, and downloading it needs pip install ".[pretrained]".'
        ) from error
    return Path(hf_hub_download(source, name))
