"""The kinds of model that a generator takes, and those that it refuses."""

import pytest
import torch
import transformers

import devir

from support.language_models import CONFIGS, PADDED, assert_generates_as, tiny

QUICK = ("t5",)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in QUICK else pytest.mark.models)
        for kind in CONFIGS
        if kind != "whisper"
    ],
)
def test_tokens_and_logits_are_eagers(kind):
    model = tiny(kind)
    generator = devir.compile_generator(model, max_length=40, max_batch=2, threads=1)
    for prompt in PADDED, PADDED[1:, :1]:
        assert_generates_as(generator, model, prompt)
    assert_generates_as(generator, model, PADDED, attention_mask=(PADDED != 0).long())


@pytest.mark.models
def test_whisper():
    model = tiny("whisper")
    tokens = {"lang_to_id": {"<|en|>": 90, "<|fr|>": 91}, "task_to_id": {"transcribe": 93, "translate": 94}}
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1,
        eos_token_id=2,
        pad_token_id=2,
        max_length=12,
        no_timestamps_token_id=96,
        is_multilingual=True,
        **tokens,
    )
    generator, features = devir.compile_generator(model, max_batch=2), torch.randn(2, 8, 20)
    stop = int(model.generate(features)[0, 3])
    for options in (
        {},
        {"language": "french"},
        {"task": "translate", "eos_token_id": stop, "pad_token_id": stop},
    ):
        assert torch.equal(generator.generate(features, **options), model.generate(features, **options))
    assert torch.equal(*(each.generate(features[:1, :, :15], language="en") for each in (generator, model)))
    assert_generates_as(generator, model, features, language=["en", "fr"])
    with pytest.raises(devir.Error, match="cut longer audio"):
        generator.generate(torch.randn(1, 8, 21))
    with pytest.raises(devir.Error, match="no token for language='xx'"):
        generator.generate(features, language="xx")


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cuda:0"},
        pytest.param({"device_map": {"model.layers.1": "cuda:0"}}, marks=pytest.mark.models),
    ],
)
def test_on_an_emulated_gpu(options):
    model = tiny("llama", vocab_size=1001)
    with devir.emulate_cuda():
        generator = devir.compile_generator(model, max_length=24, **options)
        assert_generates_as(generator, model, PADDED[1:], max_new_tokens=3)
        assert_generates_as(generator, model, PADDED[:1], max_new_tokens=2, do_sample=True, top_k=1)
        token = torch.zeros(1, 1, dtype=torch.int64)
        profile = generator["step"].profile(token, token, token[0], torch.ones(1, 24, dtype=torch.bool))
    assert "cuda:0" in profile.device_seconds
    assert profile.bytes_copied < 4 * 1001


_DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    "make, options, message",
    [
        (lambda: torch.nn.Linear(2, 2), {}, "give a Hugging Face model"),
        (lambda: tiny("llama").model, {}, "no head that predicts tokens"),
        (lambda: tiny("llama").to("meta"), {}, "has no data yet"),
        (lambda: tiny("llama"), {"max_batch": 0}, "max_batch=0 is not valid"),
        (lambda: tiny("llama"), {"max_len": 8}, "no option 'max_len'"),
        (lambda: tiny("mamba"), {}, "attention's keys and values"),
        (lambda: tiny("gpt_neo", attention_types=[[["global", "local"], 1]]), {}, "other logits"),
        (
            lambda: tiny("llama", max_position_embeddings=16, rope_parameters=_DYNAMIC_ROPE),
            {"max_length": 17},
            "pass max_length=16 or less",
        ),
    ],
)
def test_a_refusal_names_its_cause(make, options, message):
    with pytest.raises(devir.Error, match=message):
        devir.compile_generator(make(), **options)
