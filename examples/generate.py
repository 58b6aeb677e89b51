"""Generates text with a Llama-like model whose cache of keys and values is the program's state.

python examples/generate.py "What is the capital of France?"
"""

import argparse
import sys
import time

import numpy as np
import torch
import transformers
from torch import nn

import devir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def attend_with_cache(layer, query, key, value, _mask, *, caches, slots, visible, scaling, **_):
    cache = caches[layer.layer_idx]
    keys, values = cache.keys.index_copy_(2, slots, key), cache.values.index_copy_(2, slots, value)
    result = nn.functional.scaled_dot_product_attention(
        query, keys, values, visible, scale=scaling, enable_gqa=True
    )
    return result.transpose(1, 2), None


transformers.AttentionInterface.register("with_cache", attend_with_cache)


class Cache(nn.Module):
    def __init__(self, shape, dtype):
        super().__init__()
        self.register_buffer("keys", torch.zeros(shape, dtype=dtype))
        self.register_buffer("values", torch.zeros(shape, dtype=dtype))


class Step(nn.Module):
    """Adds tokens at their positions to the cache, and gives the logits that follow the last."""

    def __init__(self, model, capacity):
        super().__init__()
        self.model, self.capacity = model, capacity
        shape = 1, model.config.num_key_value_heads, capacity, model.config.head_dim
        self.caches = nn.ModuleList(Cache(shape, model.dtype) for _ in model.model.layers)

    def forward(self, tokens, positions):
        hidden = self.model.model(
            tokens[None],
            position_ids=positions[None],
            use_cache=False,
            caches=self.caches,
            slots=positions,
            visible=torch.arange(self.capacity) <= positions[:, None],
        ).last_hidden_state
        return self.model.lm_head(hidden[0, -1])


class Decoder:
    """One program for the prompt and for each later token. It needs `model` only to compile."""

    def __init__(self, model, capacity=512, **options):
        self.capacity = capacity
        count = {0: torch.export.Dim("count", min=1, max=capacity)}
        example, attention = torch.arange(2), model.config._attn_implementation
        model.set_attn_implementation("with_cache")
        try:
            step = Step(model, capacity)
            self.program = devir.compile(step, (example, example), dynamic_shapes=(count, count), **options)
        finally:
            model.set_attn_implementation(attention)

    def logits(self, tokens, start):
        """Those that follow `tokens`, which replace whatever the cache had from position `start` on."""
        return self.program(np.array(tokens, np.int64), np.arange(start, start + len(tokens)))

    def generate(self, prompt, limit, stop=None):
        """The likeliest next token, up to `limit` times, until `stop` or until the cache is full."""
        tokens, start = list(prompt), 0
        for _ in range(limit):
            tokens, start = [int(self.logits(tokens, start).argmax())], start + len(tokens)
            yield tokens[0]
            if tokens[0] == stop or start == self.capacity:
                return


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="Explain in two sentences what a compiler does.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--device", help="where to compute, such as cuda:0")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    print("compiling", file=sys.stderr)
    decoder = Decoder(load(options.model), len(prompt) + options.tokens, device=options.device)

    streamer, times = transformers.TextStreamer(tokenizer, skip_special_tokens=True), []
    for token in decoder.generate(prompt, options.tokens, tokenizer.eos_token_id):
        times.append(time.perf_counter())
        streamer.put(np.array([token]))
    streamer.end()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
