"""Published weights on real inputs, where values have ranges that random ones do not."""

import httpx
import pytest
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from skimage import data, transform

import ferrite
from against_eager import assert_values_match

pytestmark = pytest.mark.pretrained


def load(kind, name, device):
    try:
        hf_hub_download(name, "config.json")
    except (LocalEntryNotFoundError, httpx.TransportError) as error:
        pytest.skip(f"the hub is unreachable and {name} is not cached: {error}")
    return kind.from_pretrained(name).to(device).eval()


@torch.no_grad()
def logits_matching_eager(model, **inputs):
    with ferrite.explain() as report:
        logits = torch.compile(model, backend="ferrite", fullgraph=True)(**inputs).logits
    assert_values_match(logits, model(**inputs).logits, "logits", tolerance=1e-4)
    assert report.kernels
    assert report.fallbacks == []
    return logits


def test_distilgpt2_continues_a_sentence(device):
    model = load(hf.AutoModelForCausalLM, "distilbert/distilgpt2", device)
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    inputs = tokenizer("He was elected President of the United", return_tensors="pt").to(device)
    logits = logits_matching_eager(model, **inputs, use_cache=False)
    assert tokenizer.decode(logits[0, -1].argmax()) == " States"


@pytest.mark.long
def test_bert_fills_a_mask_in_a_padded_batch(device):
    model = load(hf.AutoModelForMaskedLM, "google-bert/bert-base-uncased", device)
    tokenizer = hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    texts = [
        "The capital of France is [MASK].",
        "It was the best of times, it was the worst of [MASK].",
    ]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    logits = logits_matching_eager(model, **inputs)
    guesses = logits[inputs.input_ids == tokenizer.mask_token_id].argmax(-1)
    assert tokenizer.convert_ids_to_tokens(guesses) == ["paris", "times"]


@pytest.mark.long
def test_resnet_recognises_a_cat(device):
    model = load(hf.AutoModelForImageClassification, "microsoft/resnet-50", device)
    picture = torch.from_numpy(transform.resize(data.chelsea(), (224, 224))).float()
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    pixels = ((picture - mean) / deviation).permute(2, 0, 1)[None].contiguous().to(device)
    logits = logits_matching_eager(model, pixel_values=pixels)
    assert "cat" in model.config.id2label[logits.argmax().item()]
