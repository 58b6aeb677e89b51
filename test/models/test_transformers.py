"""Pretrained models against eager PyTorch, at several sizes from one compile."""

import pytest
import torch
import transformers
from torch.export import Dim

import devir

from support.arm import needs_arm, run_on_arm

pytestmark = pytest.mark.models

BATCH, LENGTH = Dim("batch", min=1, max=64), Dim("length", min=1, max=512)


def tokens(batch, length):
    """Each row is padded at its end, by more than the row before."""
    ids = torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(length))
    kept = length - torch.arange(batch) * length // (batch + 1)
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < kept[:, None]).long()}


def uncached(batch, length):
    return {**tokens(batch, length), "use_cache": False}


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
IMAGE_SHAPES = {"pixel_values": {0: BATCH, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}}


def test_minilm():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sizes = [(1, 1), (1, 16), (3, 37), (8, 5), (2, 128)]
    compare(model, tokens(2, 16), SHAPES, [tokens(*size) for size in sizes])


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_decoder(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    example, *calls = (uncached(*size) for size in [(2, 8), (1, 5), (3, 19)])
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


def test_whisper():
    def inputs(batch, length):
        features = torch.randn(batch, 80, 3000, generator=torch.Generator().manual_seed(length)) / 2
        ids = tokens(batch, length)["input_ids"]
        return {"input_features": features, "decoder_input_ids": ids, "use_cache": False}

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    shapes = {"input_features": {0: BATCH}, "decoder_input_ids": (BATCH, Dim("length", min=1, max=448))}
    compare(model, inputs(2, 4), shapes, [inputs(1, 1), inputs(2, 13)])


def images(batch, height=224, width=224):
    generator = torch.Generator().manual_seed(batch)
    return {"pixel_values": torch.randn(batch, 3, height, width, generator=generator)}


def test_resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    compare(model, images(2), IMAGE_SHAPES, [images(1), images(3, 160, 201)])


def test_vit():
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    compare(model, images(2), {"pixel_values": {0: BATCH}}, [images(1), images(3)])


@pytest.mark.parametrize(
    ("kind", "name", "inputs", "sizes"),
    [
        ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", tokens, [(2, 16), (1, 1), (3, 37)]),
        ("AutoModelForCausalLM", "distilbert/distilgpt2", uncached, [(2, 8), (1, 3), (2, 11)]),
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", uncached, [(2, 8), (1, 3), (2, 11)]),
        ("AutoModelForImageClassification", "microsoft/resnet-50", images, [(2, 224, 224), (1, 67, 75)]),
    ],
    ids=["minilm", "distilgpt2", "smollm2", "resnet"],
)
def test_on_an_emulated_gpu(kind, name, inputs, sizes):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    example, *calls = (inputs(*size) for size in sizes)
    with devir.emulate_cuda():
        compare(model, example, SHAPES | IMAGE_SHAPES, calls, device="cuda:0")


# The GPU's error is within a few percent of eager's, above or below it by the input.
@pytest.mark.parametrize(("device", "factor"), [("cpu", 1), ("cuda:0", 1.1)])
def test_bfloat16_is_as_accurate_as_eagers(device, factor):
    model, inputs = (
        transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        tokens(4, 48),
    )
    with torch.no_grad():
        exact = model(**inputs).last_hidden_state
        eagers = model.bfloat16()(**inputs).last_hidden_state
    with devir.emulate_cuda():
        ours = devir.compile(model, kwargs=inputs, device=device)(**inputs).last_hidden_state
    assert ours.dtype == torch.bfloat16
    assert (ours - exact).norm() <= factor * (eagers - exact).norm()


@needs_arm
@pytest.mark.parametrize(("quantize", "error"), [(None, 1e-4), ("bf16", 0.02), ("int8", 0.06)])
def test_on_arm(quantize, error, tmp_path):
    class Encoder(torch.nn.Module):
        """It returns an array, since the Arm Python has no transformers."""

        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask).last_hidden_state

    model, inputs = Encoder().eval(), tuple(tokens(2, 11).values())
    program = devir.compile(model, inputs, target="armv8-a+dotprod+bf16", quantize=quantize)
    ((found,),) = run_on_arm(tmp_path, [(program, [[each.numpy() for each in inputs]])])
    with torch.no_grad():
        expected = model(*inputs)
    assert (torch.from_numpy(found) - expected).norm() <= error * expected.norm()
