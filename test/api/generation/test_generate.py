"""One tiny Llama's `generate` against Hugging Face's."""

import concurrent.futures
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import devir
from devir.frontend.generation import prepare

from support.language_models import PADDED, VOCABULARY, assert_generates_as, tiny

MAX_LENGTH = 160
PROMPT = PADDED[1:]


@pytest.fixture(scope="module")
def model():
    """It takes one more token than it can make, whose embedding is NaN."""
    model = tiny("llama")
    table = torch.cat([model.get_input_embeddings().weight, torch.full((1, 32), torch.nan)])
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(table))
    return model


@pytest.fixture(scope="module")
def generator(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "MAX_CHUNK", 32)
        return devir.compile_generator(model, max_length=MAX_LENGTH, max_batch=3, threads=1)


@pytest.fixture
def calls(generator, monkeypatch):
    """The number of new tokens, and of places in the cache, in each call of the model."""
    generator.reset()
    made, run = [], generator._cache._run

    def record(entry, arguments):
        made.append((arguments[0].shape[1], arguments[3].shape[1]))
        run(entry, arguments)

    monkeypatch.setattr(generator._cache, "_run", record)
    return made


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_mask": (PADDED != 0).long(), "max_length": 12},
        {"attention_mask": torch.ones_like(PADDED)},
        {"repetition_penalty": 1.7, "max_new_tokens": 40},
        {"no_repeat_ngram_size": 2, "max_new_tokens": 60},
        {"no_repeat_ngram_size": 1},
        {"eos_token_id": [70, 53]},
        {"eos_token_id": 70, "pad_token_id": None},
        {"eos_token_id": [70, 53], "min_new_tokens": 6},
        {"eos_token_id": [70, 53], "min_length": 12},
        {"suppress_tokens": [31, 70], "begin_suppress_tokens": [34], "forced_eos_token_id": 2},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_p": 0.0},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3, repetition_penalty=2.0)},
        {"num_beams": 1, "use_cache": True, "max_new_tokens": 1},
    ],
    ids=str,
)
def test_tokens_are_eagers(generator, model, options):
    assert torch.equal(generator.generate(PADDED, **options), model.generate(PADDED, **options))


def test_logits_are_eagers(generator, model):
    assert_generates_as(generator, model, PADDED)


def test_a_long_prompt_goes_in_chunks_and_reads_only_the_filled_cache(generator, model, calls):
    prompt = torch.arange(127)[None] % 90 + 3
    assert_generates_as(generator, model, prompt, max_new_tokens=3, eos_token_id=None)
    assert calls == [(32, 128), (32, 128), (32, 128), (31, 128), (1, 128), (1, MAX_LENGTH)]


def test_a_conversation_reuses_its_prefix(generator, model, calls):
    answer = generator.generate(PROMPT, max_new_tokens=4, suppress_tokens=[0])
    for prompt, fresh in (torch.cat([answer, PROMPT], 1), 8), (PROMPT, 1), (PADDED, 7):
        calls.clear()
        assert_generates_as(generator, model, prompt)
        assert calls[0][0] == fresh


def test_a_mask_is_part_of_the_prefix(generator, model):
    for hidden in 0, 2:
        assert_generates_as(generator, model, PROMPT, attention_mask=(torch.arange(7)[None] >= hidden).long())


def test_a_streamer_gets_what_eager_gives_it(generator, model):
    ours, theirs = Recorder(), Recorder()
    generator.generate(input_ids=PADDED, streamer=ours, eos_token_id=70)
    model.generate(input_ids=PADDED, streamer=theirs, eos_token_id=70)
    assert ours == theirs


def test_a_failed_call_ends_its_streamer_and_spoils_no_other(generator, model):
    streamer = Recorder()
    with pytest.raises(devir.Error, match="out of range"):
        generator.generate([[*PROMPT[0, :3].tolist(), VOCABULARY + 1, 5]], streamer=streamer)
    assert streamer[-1] == "end"
    streamer.put = lambda tokens: generator.generate(PROMPT)
    with pytest.raises(devir.Error, match="while it was running"):
        generator.generate(PROMPT, streamer=streamer)
    assert_generates_as(generator, model, PROMPT)


@pytest.mark.parametrize("do_sample", [False, True])
def test_nan_is_an_error_and_spoils_no_other_call(generator, model, do_sample):
    with pytest.raises(devir.Error, match="NaN"):
        generator.generate([[5] * 9 + [VOCABULARY]], do_sample=do_sample)
    assert_generates_as(generator, model, PROMPT)


def test_threads_take_turns(generator, model):
    prompts = [PROMPT + shift for shift in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for prompt, tokens in zip(prompts, pool.map(generator.generate, prompts), strict=True):
            assert torch.equal(tokens, model.generate(prompt))


@pytest.mark.parametrize(
    "temperature, top_k, top_p",
    [(1.0, 0, 1.0), (0.7, 5, 1.0), (1.5, 0, 0.6), (2.0, 20, 0.8), (1.0, 500, 1.0)],
)
def test_sampling_has_eagers_distribution(generator, model, temperature, top_k, top_p):
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": 1.3}
    options |= {"do_sample": True, "max_new_tokens": 1}
    scores = model.generate(PROMPT, output_scores=True, return_dict_in_generate=True, **options).scores[0]
    sums = scores[0].double().softmax(0).cumsum(0).numpy()
    for seed in range(60):
        quantile = np.random.default_rng(seed).random()
        assert generator.generate(PROMPT, seed=seed, **options)[0, -1] == np.searchsorted(sums, quantile)


def test_sampling_follows_pytorchs_seed(generator):
    def sample(seed):
        torch.manual_seed(seed)
        return generator.generate(PROMPT, do_sample=True).tolist()

    assert sample(1) == sample(1) != sample(2)


def test_a_default_limit_is_cut_to_the_cache(generator):
    assert generator.generate([[5] * (MAX_LENGTH - 2)], eos_token_id=None).shape == (1, MAX_LENGTH)


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        (PROMPT, {"num_beams": 4}, "does not support num_beams=4"),
        (PROMPT, {"temprature": 1}, "did you mean temperature"),
        (PROMPT, {"bad_words_ids": [[4]]}, "no option 'bad_words_ids'"),
        (PROMPT, {"top_p": 1.5}, "from 0 to 1"),
        (PROMPT, {"max_new_tokens": 0}, "1 or more"),
        (PROMPT, {"do_sample": True, "temperature": 0}, "do_sample=False"),
        (PROMPT, {"do_sample": True, "suppress_tokens": range(VOCABULARY)}, "every token is banned"),
        (PROMPT, {"max_new_tokens": MAX_LENGTH}, "max_length=167"),
        (PROMPT, {"max_length": 7}, "pass max_new_tokens"),
        (PROMPT, {"attention_mask": [[1, 1]]}, "attention_mask must be"),
        (PROMPT, {"streamer": print}, "put and end"),
        (PROMPT.repeat(4, 1), {}, "max_batch=4"),
        (PROMPT[0], {}, r"\[batch, length\]"),
        (PROMPT.float(), {}, "must be integers"),
        (-PROMPT, {}, "0 or more"),
        ([[1, 2], [3]], {}, "pad its rows"),
        ("Hello", {}, "use the tokenizer"),
        ([[5] * (MAX_LENGTH + 1)], {}, "greater max_length"),
    ],
)
def test_a_bad_call(generator, inputs, options, message):
    with pytest.raises(devir.Error, match=message):
        generator.generate(inputs, **options)


def test_an_option_that_the_generation_config_has_and_devir_lacks(generator, monkeypatch):
    monkeypatch.setitem(generator._defaults, "num_beams", 4)
    with pytest.raises(devir.Error, match=r"generation config has num_beams=4.*pass num_beams=1"):
        generator.generate(PROMPT)
    assert generator.generate(PROMPT, num_beams=1, max_new_tokens=1).shape == (1, 8)


def test_the_model_is_unchanged(generator, model):
    fresh = tiny("llama")
    assert vars(model).keys() >= vars(fresh).keys() and not hasattr(model, "prefill")
    assert model.config._attn_implementation == fresh.config._attn_implementation
    torch.testing.assert_close(
        model.model.layers.state_dict(), fresh.model.layers.state_dict(), rtol=0, atol=0
    )


def test_a_saved_generator_needs_neither_pytorch_nor_mlir(generator, tmp_path):
    generator.reset()
    generator.save(empty := tmp_path / "empty.devir")
    expected = generator.generate(PROMPT, do_sample=True, seed=1).tolist()
    generator.save(path := tmp_path / "llama.devir")
    assert path.read_bytes() == empty.read_bytes()
    script = f"""
import sys, devir
print(devir.load({str(path)!r}).generate({PROMPT.tolist()}, do_sample=True, seed=1).tolist())
assert not {{"torch", "torch_mlir", "transformers"}} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(expected)
    assert pickle.loads(pickle.dumps(generator)).generate(PROMPT, do_sample=True, seed=1).tolist() == expected
