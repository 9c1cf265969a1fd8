"""The top eigenvalues and the trace by layer of a pretrained GPT-2 on real text.

python -m models.pretrained_spectrum --text book.txt
"""

import argparse
import collections
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import hvp
from models import gpt
from models._hub import model_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=gpt.DISTILGPT2, help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8; by default from Python's own reference")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--top", type=int, default=3)
    parser.add_argument("--trace-products", type=int, default=24)
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8-sig") if options.text else topics["objects"]
    tokenizer = Tokenizer.from_file(str(model_file(options.model, "tokenizer.json")))
    ids = tokenizer.encode(" ".join(text.split())).ids
    count = options.batch * (options.length + 1)
    if min(options.batch, options.length) < 1 or len(ids) < count:
        parser.error(f"--batch and --length must be positive and fit the text's {len(ids)} tokens")
    tokens = np.array(ids[:count], np.int32).reshape(options.batch, -1)

    model, params = gpt.pretrained(options.model)
    H = hvp.Hessian(gpt.next_token_loss(model), params, tokens)
    print(f"{H.shape[0]:,} parameters, loss {H.value:.3f}\n{H.plan}\n")
    print(hvp.eigsh(H, options.top, tol=1e-2), end="\n\n")

    trace = hvp.trace(H, rtol=0.1, max_products=options.trace_products, by="leaf")
    assert trace.parts is not None
    layers = collections.defaultdict(list)
    for path, part in trace.parts.items():
        layers[path.partition("/")[0]].append(part)
    print(f"trace {trace.value:.4g} ± {trace.stderr:.2g}")
    for layer, parts in layers.items():
        # The leaves share their probes, so the sum of their errors is only an upper bound.
        value, error = np.sum(parts, axis=0)
        print(f"  {layer:<6}{value:10.4g} ± at most {error:.2g}")


if __name__ == "__main__":
    main()
