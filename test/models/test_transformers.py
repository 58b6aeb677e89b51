"""Pretrained models against eager PyTorch, at several sizes from one compile."""

import pytest
import torch
import transformers
from torch.export import Dim

import devir

pytestmark = pytest.mark.models

BATCH, LENGTH = Dim("batch", min=1, max=64), Dim("length", min=1, max=512)


def tokens(batch, length):
    """Each row is padded at its end, by more than the row before."""
    ids = torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(length))
    kept = length - torch.arange(batch) * length // (batch + 1)
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < kept[:, None]).long()}


def compare(model, example, shapes, calls, **options):
    program = devir.compile(
        model, kwargs=example, dynamic_shapes={name: shapes.get(name) for name in example}, **options
    )
    for inputs in calls:
        with torch.no_grad():
            got, expected = program(**inputs), model(**inputs)
        assert type(got) is type(expected) and got.keys() == expected.keys()
        for name, wanted in expected.items():
            assert got[name].shape == wanted.shape
            assert (got[name] - wanted).norm() <= 1e-4 * wanted.norm(), name
    return program


SHAPES = dict.fromkeys(["input_ids", "attention_mask"], (BATCH, LENGTH))


def test_minilm():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sizes = [(1, 1), (1, 16), (3, 37), (8, 5), (2, 128)]
    compare(model, tokens(2, 16), SHAPES, [tokens(*size) for size in sizes])


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_decoder(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    example, *calls = ({**tokens(*size), "use_cache": False} for size in [(2, 8), (1, 5), (3, 19)])
    compare(model, example, SHAPES, calls)


def test_t5():
    def inputs(batch, length, target):
        return {
            **tokens(batch, length),
            "decoder_input_ids": tokens(batch, target)["input_ids"],
            "use_cache": False,
        }

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    shapes = {**SHAPES, "decoder_input_ids": (BATCH, Dim("target", min=1, max=512))}
    compare(model, inputs(2, 8, 5), shapes, [inputs(1, 5, 1), inputs(3, 37, 11)])


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classifier(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    generator = torch.Generator().manual_seed(0)
    example, *calls = (
        {"pixel_values": torch.randn(batch, 3, 224, 224, generator=generator)} for batch in (2, 1, 3)
    )
    compare(model, example, {"pixel_values": {0: BATCH}}, calls)


def test_minilm_on_an_emulated_gpu():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    calls = [tokens(*size) for size in [(1, 1), (1, 16), (3, 37), (2, 128)]]
    with devir.emulate_cuda(count=2):
        program = compare(model, tokens(2, 16), SHAPES, calls, device="cuda:1")
        moved = [*calls[-1].values(), *program(**calls[-1]).values()]
        profile = program.profile(**calls[-1])
    assert profile.copies == len(moved)
    assert profile.bytes_copied <= sum(tensor.nbytes for tensor in moved)  # The mask is narrowed first.
    assert not profile.peak_bytes.get("cuda:0")
