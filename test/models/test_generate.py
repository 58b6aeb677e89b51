"""Pretrained models against eager's greedy decoding."""

import re

import pytest
import torch
import transformers

import devir
from devir.cli import main

pytestmark = pytest.mark.models

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


def prompt_of(text):
    return transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt")


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def test_smollm2(model):
    generator = devir.compile_generator(model, max_length=128)
    for text in ("Once upon a time", "The three laws of motion, in the order in which Newton gave them, are"):
        prompt = prompt_of(text)
        assert torch.equal(*(each.generate(**prompt, max_new_tokens=40) for each in (generator, model)))
    token = torch.zeros(1, 1, dtype=torch.int64)
    profile = generator["step"].profile(token, token, token[0], torch.ones(1, 128, dtype=torch.bool))
    assert profile.peak_bytes["cpu"] < 1.03 * weight_bytes(model)


def test_smollm2_on_two_gpus_that_together_hold_half_of_it(model):
    prompt, budget = (
        prompt_of("Once upon a time"),
        dict.fromkeys(["cuda:0", "cuda:1"], weight_bytes(model) // 4),
    )
    with devir.emulate_cuda(count=2):
        generator = devir.compile_generator(model, max_length=128, device="auto", memory_budget=budget)
        assert torch.equal(*(each.generate(**prompt, max_new_tokens=4) for each in (generator, model)))
    assert all(gpu in str(generator.explain()) for gpu in budget)


def test_the_command_compiles_saves_and_loads(tmp_path, capsys):
    name, text, path = "distilbert/distilgpt2", "The capital of France", str(tmp_path / "gpt2.devir")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(text, return_tensors="pt")
    tokens = transformers.AutoModelForCausalLM.from_pretrained(name).generate(**prompt, max_new_tokens=10)
    for arguments in [name, text, "-o", path], [path, text]:
        assert main(["generate", *arguments, "--max-new-tokens", "10"]) == 0
        printed = capsys.readouterr()
        assert printed.out == tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]) + "\n"
        assert re.search(r"10 new tokens at [\d.]+ tokens a second\n$", printed.err)
