"""Tiny language models with random weights."""

import torch
import transformers

VOCABULARY = 97
PADDED = torch.tensor([[0, 0, 5, 6, 7, 8, 9], [11, 12, 13, 14, 15, 16, 17]])

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_DECODER = dict(
    _COMMON,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.3,
)
_WINDOWS = dict(_DECODER, head_dim=8, sliding_window=4, layer_types=["sliding_attention", "full_attention"])
_WINDOWS["tie_word_embeddings"] = False
CONFIGS = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": dict(_DECODER, head_dim=16),
    "gemma2": _WINDOWS,
    "gemma3_text": _WINDOWS,
    "phi": _DECODER,
    "phi3": _DECODER,
    "gpt2": dict(_COMMON, n_embd=32, n_layer=2, n_head=4, initializer_range=0.3),
    "mixtral": dict(_DECODER, num_local_experts=4),
    "qwen3_moe": dict(_DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "t5": dict(
        _COMMON,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        initializer_factor=1.5,
    ),
    "whisper": dict(
        _COMMON,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=24,
        decoder_start_token_id=1,
        init_std=0.3,
        **{
            f"{part}_{name}": size
            for part in ("encoder", "decoder")
            for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
        },
    ),
}


def tiny(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, _DECODER) | changes)
    if kind == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq.from_config(config).eval()
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_generates_as(generator, model, prompt, **options):
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True, **options}
    ours, eagers = generator.generate(prompt, **options), model.generate(prompt, **options)
    assert torch.equal(ours.sequences, eagers.sequences)
    running = torch.ones(len(prompt), dtype=torch.bool)
    for at, logits in enumerate(eagers.logits, -len(eagers.logits)):
        torch.testing.assert_close(ours.logits[at][running], logits[running], rtol=1e-4, atol=1e-4)
        running &= eagers.sequences[:, at] != model.generation_config.eos_token_id
