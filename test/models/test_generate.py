"""examples/generate.py against eager's greedy decoding."""

import pytest
import torch
import transformers
from generate import MODEL, Decoder, load

import devir


def greedy(model, prompt, count):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None)
    return tokens[0, len(prompt) :].tolist()


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_tiny_llama(device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=3001,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    with devir.emulate_cuda():
        decoder = Decoder(model, capacity=16, device=device)
        for prompt in ([5, 3000, 7, 8, 9], [11]):
            assert list(decoder.generate(prompt, 99)) == greedy(model, prompt, 17 - len(prompt))
        with pytest.raises(devir.Error, match="out of range"):
            decoder.logits([1, 2], 15)
        peak = decoder.program.profile(torch.tensor([1]), torch.tensor([0])).peak_bytes[device]
    assert peak < 1.2 * weight_bytes(model)


@pytest.mark.models
def test_smollm2():
    model = load(MODEL)
    tokenizer, decoder = transformers.AutoTokenizer.from_pretrained(MODEL), Decoder(model, capacity=128)
    for text in ("Once upon a time", "The three laws of motion, in the order in which Newton gave them, are"):
        prompt = tokenizer(text)["input_ids"]
        assert list(decoder.generate(prompt, 40)) == greedy(model, prompt, 40)
    peak = decoder.program.profile(torch.tensor([1]), torch.tensor([0])).peak_bytes["cpu"]
    assert peak < 1.03 * weight_bytes(model)
