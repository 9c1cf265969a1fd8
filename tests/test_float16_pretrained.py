"""float16 products of pretrained networks on real inputs. Each takes minutes, and up to 16 GB."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import hvp
from tests.oracles import normal

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.usefixtures("gpu_rewrites")]

# From the introduction to Darwin's "On the Origin of Species".
TEXT = (
    "When on board H.M.S. Beagle, as naturalist, I was much struck with certain facts in the "
    "distribution of the inhabitants of South America, and in the geological relations of the "
    "present to the past inhabitants of that continent. These facts seemed to me to throw some "
    "light on the origin of species, that mystery of mysteries, as it has been called by one of "
    "our greatest philosophers."
)


def next_words(hf, torch, name):
    ids = hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return hf.AutoModelForCausalLM, {"input_ids": ids, "labels": ids}


def masked_words(hf, torch, name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    is_masked = torch.arange(ids.shape[1]) % 6 == 3
    given = torch.where(is_masked, tokenizer.mask_token_id, ids)
    return hf.AutoModelForMaskedLM, {"input_ids": given, "labels": ids.where(is_masked, -100)}


def photographs(hf, torch, name):
    images = np.stack(pytest.importorskip("sklearn.datasets").load_sample_images().images)
    pixels = torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1
    pixels = torch.nn.functional.interpolate(pixels, (224, 224), mode="area")
    labels = torch.tensor([698, 985])  # a palace and a daisy, in ImageNet
    return hf.AutoModelForImageClassification, {"pixel_values": pixels, "labels": labels}


MODELS = {
    "distilbert/distilgpt2": next_words,
    "HuggingFaceTB/SmolLM2-135M-Instruct": next_words,
    "google-bert/bert-base-uncased": masked_words,
    "google/vit-base-patch16-224": photographs,
    "microsoft/resnet-50": photographs,
}
# With a random vector, TF32 alone is 1.1e-3 off for the first and up to 5e-3 for the second.
LIMITED_BY_DIGITS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224")


@pytest.mark.parametrize("name", MODELS)
def test_float16_is_within_its_stated_error(name, torch, configure):
    configure(least_queued_work=0)
    kind, batch = MODELS[name](pytest.importorskip("transformers"), torch, name)
    model = kind.from_pretrained(name, dtype=torch.float32)

    def hessian(precision):
        options = {"precision": precision, "memory_limit": "32GiB"}
        return hvp.Hessian(lambda model, batch: model(**batch).loss, model, batch, **options)

    true = hessian("highest")
    vectors = [normal(0, true.shape[0])]
    vectors.append(true @ vectors[0])
    vectors.append(true @ vectors[1])
    del true
    fast = hessian("fast")
    assert fast.plan.arithmetic == "scaled float16"
    pairs = itertools.pairwise(vectors)
    errors = [float(jnp.linalg.norm(fast @ v - hv) / jnp.linalg.norm(hv)) for v, hv in pairs]
    print(f"{name}: errors of {errors}, and an eps of {fast.eps}")
    assert errors[1] < fast.eps  # After a step of the power method, the product is about ‖H‖·‖v‖.
    if name not in LIMITED_BY_DIGITS:
        assert max(errors) < 1.5e-3
        assert fast.eps <= 3e-3  # twice the trial's error
