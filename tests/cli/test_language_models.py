"""`--model` and `--data`, against PyTorch's dense float64 Hessian of each text alone."""

import copy
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from hvp._cli import command
from hvp._cli.language_model import ModelOnText
from tests.cli.test_command import EXACT, ROOT, assert_refused, isolated, run, write  # noqa: F401
from tests.cli.test_sweeps import rows

# ruff: noqa: F811
need = importlib.import_module if os.environ.get("HVP_REQUIRE_TORCH") else pytest.importorskip
torch, hf, peft, tokenizers = map(need, ("torch", "transformers", "peft", "tokenizers"))

LETTERS = "?abcdefghijk"
TEXTS = ["abcdefghijk", "kja", "b", "cabbage", "hi"]
SEQUENCES = ["abcdef", "ghijk", "kja", "cabbag", "hi"]  # with --length 6
DATA = "--data", "data.jsonl", "--length", "6"
TOP = EXACT, "--stages", "top", "--top", "1", "--tol", "1e-4"
SIZES = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 12}
SIZES |= {"max_position_embeddings": 8, "initializer_range": 0.5, "intermediate_size": 4}


def tokenizer(letters=LETTERS):
    letter_by_letter = tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, [])
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letter_by_letter))


def gpt2():
    torch.manual_seed(0)
    config = hf.GPT2Config(**SIZES, n_inner=4, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(config)


def save(folder, *things):
    for thing in things:
        thing.save_pretrained(folder)
    return folder


def lora(seed=0, base=None):
    base = base or hf.AutoModelForCausalLM.from_pretrained("base")
    torch.manual_seed(seed)
    options = {"r": 1, "lora_dropout": 0.5, "init_lora_weights": False, "fan_in_fan_out": True}
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def dense(model, sequences=SEQUENCES):
    """The loss and its Hessian, with no padding and no batches."""
    model = copy.deepcopy(model).double().eval()
    model.set_attn_implementation("eager")
    params = [x for x in model.parameters() if x.requires_grad]
    loss = 0
    for ids in (torch.tensor([LETTERS.index(x) for x in text]) for text in sequences):
        log_p = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
        loss = loss - log_p.gather(1, ids[1:, None]).sum() / sum(len(x) - 1 for x in sequences)
    gradient = torch.cat([x.ravel() for x in torch.autograd.grad(loss, params, create_graph=True)])
    hessian = [torch.autograd.grad(x, params, retain_graph=True) for x in gradient]
    return loss.item(), np.array([torch.cat([x.ravel() for x in row]).numpy() for row in hessian])


def top(matrix):
    return pytest.approx(np.linalg.eigvalsh(matrix)[-1], rel=1e-4)


@pytest.fixture(autouse=True)
def files(isolated):
    write("data.jsonl", *(json.dumps({"text": text}) for text in TEXTS))
    save("base", gpt2(), tokenizer())


def test_a_saved_model_in_uneven_batches_gives_the_dense_answer(run):
    model = gpt2().bfloat16()
    save("half", model, tokenizer())
    result = run("--model", "half", *DATA, *TOP, "--batch-size", "4", "--json")
    assert result.status == 0, result.err
    report, (loss, hessian) = json.loads(result.out), dense(model)
    assert (report["parameters"], report["eigenvalues"]) == (len(hessian), [top(hessian)])
    assert report["loss"] == pytest.approx(loss, rel=1e-5)
    assert report["data"] == {
        "tokenizer": "half",
        "texts": 4,
        "whole_file": True,
        "sequences": 5,
        "tokens": 22,
        "predicted": 17,
        "left_out": 2,
        "batches": 2,
        "batch_size": 3,
        "length": 6,
    }


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_run_of_adapters_is_a_sweep_that_compiles_once_and_resumes(run, compilations):
    adapters = {step: lora(step) for step in (9, 10, 100)}
    for step, adapter in adapters.items():
        save(f"run/checkpoint-{step}", adapter)
    save("run", adapters[9])
    write("run/checkpoint-best/notes.txt")
    options = "--model", "run", *DATA, *TOP, "--by", "layer", "--checkpoint", "state"
    first = run(*options, "--arg", "step=10")
    assert first.status == 0, first.err
    assert "tokenizer: base\ntexts: 4 (the whole file)\n" in first.out
    assert "tokens: 22, of which 17 are predicted; 2 more left out" in first.out

    compilations.clear()
    assert run(*options, "--arg", "step=100").status == 0
    assert not compilations

    result = run(*options, "--csv", "table.csv", "--out", "out")
    assert result.status == 0, result.err
    assert [result.out.count(f"state/step={step}/") for step in adapters] == [0, 3, 3]
    assert [row["step"] for row in rows()[::3]] == ["9", "10", "100"]
    expected = []
    for adapter in adapters.values():
        _, hessian = dense(adapter)
        expected += [top(hessian), top(hessian[:4, :4]), top(hessian[4:, 4:])]
    assert [float(row["top_1"]) for row in rows()] == expected
    assert {x.name for x in Path("out").iterdir()} == {"step=9", "step=10", "step=100", "sweep.png"}

    final = json.loads(run("--model", "run", *DATA, *TOP, "--arg", "step=final", "--json").out)
    assert (final["args"], final["eigenvalues"]) == ({"step": "final"}, expected[:1])


def problem(*argv):
    source = ModelOnText(command.parse(["spectrum", *argv]))
    return source.data, *source.problem(source.points[0], jax.devices("cpu")[0])


def test_an_adapter_brings_the_tokens_that_its_run_added():
    base = hf.AutoModelForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(13)
    save("adapter", adapter := lora(base=base), tokenizer(LETTERS + "z"))
    _, loss, model, (batch,) = problem("--model", "adapter", "--data", write("data.txt", "abz"))
    ids = torch.tensor([[1, 2, 12]])
    assert loss(model, batch).item() == pytest.approx(adapter.eval()(ids, labels=ids).loss.item())


def test_the_tokenizer_is_looked_for_from_near_to_far():
    save("run/checkpoint-1", lora())
    for place in ("base", str(Path("run").absolute()), "run/checkpoint-1"):
        save(place, tokenizer())
        assert problem("--model", "run/checkpoint-1", *DATA)[0]["tokenizer"] == place
    assert problem("--model", "run", *DATA, "--tokenizer", "base")[0]["tokenizer"] == "base"


def test_a_text_file_is_cut_to_the_models_positions_and_to_tokens():
    used, *_, batches = problem(
        "--model", "base", "--data", write("data.txt", 9 * "abc"), "--tokens", "19"
    )
    assert (used["whole_file"], used["predicted"]) == (False, 16)
    assert (batches[0][1] >= 0).sum(1).tolist() == [7, 7, 2]


def bert(kind):
    return lambda: save("model", kind(hf.BertConfig(**SIZES)), tokenizer())


def changed(**settings):
    return lambda: edit(f"{shutil.copytree('base', 'model')}/config.json", **settings)


def changed_adapter(**settings):
    return lambda: edit(f"{save('model', lora())}/adapter_config.json", **settings)


def without_vocabulary():
    write(f"{save('model', gpt2())}/tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}')


def cut_short():
    os.truncate(f"{shutil.copytree('base', 'model')}/model.safetensors", 99)


BAD_MODELS = {
    "holds no config.json": lambda: write("model/notes.txt"),
    "is a file": lambda: write("model"),
    "no causal language model, but a BertForMaskedLM": bert(hf.BertForMaskedLM),
    "depends on the tokens after it": bert(hf.BertLMHeadModel),
    "but a GPT2ForSequenceClassification": changed(architectures=["GPT2ForSequenceClassification"]),
    "but a T5ForConditionalGeneration": lambda: save(
        "model", hf.T5Config(architectures=["T5ForConditionalGeneration"])
    ),
    "such as transformer.h.1.attn.c_attn.bias, so they would be random": changed(n_layer=2),
    "is quantized": changed(quantization_config={"quant_method": "gptq", "bits": 4}),
    "loading model: ": cut_short,
    "there is no tokenizer in model": lambda: save("model", gpt2()),
    "has no vocabulary": without_vocabulary,
    "gave the id 12, but the model has only 12": lambda: save(
        "model", gpt2(), tokenizer("!" + LETTERS)
    ),
    "prompt learning adapter": lambda: save(
        "model",
        peft.get_peft_model(
            hf.AutoModelForCausalLM.from_pretrained("base"),
            peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=1),
        ),
    ),
    "is an adapter for SEQ_CLS": changed_adapter(task_type="SEQ_CLS"),
    "missing adapter keys": changed_adapter(target_modules=["c_attn", "c_fc"]),
    "(the base model of model) is no folder": changed_adapter(base_model_name_or_path="./a/b/gone"),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_is_refused_with_the_cause(cause, run):
    BAD_MODELS[cause]()
    assert_refused(run("--model", "model", *DATA), cause)


def test_code_that_comes_with_a_model_does_not_run(run):
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    write("base/own.py", "open('ran', 'w').close()")
    edit("base/config.json", auto_map=own)
    assert type(problem("--model", "base", *DATA)[2]) is hf.GPT2LMHeadModel
    edit("base/config.json", model_type="own")
    assert_refused(run("--model", "base", *DATA), "needs code from its own repository")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("folder", "name"), [("base", "pytorch_model.bin"), ("adapter", "adapter_model.bin")]
)
def test_a_pickle_may_hold_only_weights(folder, name, run):
    class Call:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    save("adapter", lora())
    next(Path(folder).glob("*.safetensors")).unlink()
    torch.save({"weight": Call()}, f"{folder}/{name}")
    assert_refused(run("--model", folder, *DATA), "Weights only load failed")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "expected either FILE.py, or --model"),
        (["mine.py", "--model", "base", *DATA], "expected either FILE.py, or --model"),
        (["mine.py", *DATA], "--data, --length can only be used with --model"),
        (["--model", "base"], "--model needs --data"),
        (["--model", "./gone", *DATA], "./gone is no folder"),
        (["--model", "base", "--data", "gone.txt"], "cannot read --data gone.txt"),
        (["--model", "base", "--data", "one.txt"], "too few tokens"),
        (["--model", "base", *DATA, "--length", "9"], "more than the model's 8 positions"),
        (["--model", "base", *DATA, "--arg", "step=1"], "--arg only chooses the step"),
        (["--model", "run", *DATA, "--arg", "step=2"], "no checkpoint-2. Its steps: 1, 3"),
        (["--model", "run", *DATA], "run/checkpoint-3 holds no config.json"),
    ],
)
def test_bad_options_are_refused_before_any_work(argv, cause, run):
    write("one.txt", "a")
    shutil.copytree("base", "run/checkpoint-1")
    write("run/checkpoint-3/optimizer.pt")
    result = run(*argv)
    assert_refused(result, cause)
    assert result.out == ""


def test_peft_is_needed_only_for_an_adapter(run, monkeypatch):
    save("adapter", lora())
    monkeypatch.setitem(sys.modules, "peft", None)
    assert_refused(run("--model", "adapter", *DATA), "is missing", "peft")
    assert problem("--model", "base", *DATA)[0]["tokens"] == 22


def test_the_command_starts_without_pytorch_and_says_what_to_install():
    script = "import sys; sys.modules.update(torch=None, transformers=None); import hvp._cli"
    script += "; hvp._cli.main()"
    argv = sys.executable, "-c", script, "spectrum", "--model", Path("base").absolute()
    argv += "--data", Path("data.jsonl").absolute()
    result = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "--model needs a package that is missing" in result.stderr
