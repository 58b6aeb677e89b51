"""`devir.check` reports no error on the architectures of transformers, small and with random weights."""

import inspect

import pytest
import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

import devir

pytestmark = pytest.mark.models

SMALL = {
    **dict.fromkeys(
        ["hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embed_dim", "embedding_size"], 64
    ),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "moe_intermediate_size"], 32),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **{"head_dim": 16, "d_kv": 16, "rotary_dim": 8, "vocab_size": 128, "image_size": 64},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
}
HEADS = {
    "causal": (
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        """
        afmoe apertus apertus1p5_text arcee aria_text axk2 beam bert-generation biogpt bitnet bloom codegen
        cohere cohere2 cohere2_moe cpmant ctrl cwm deepseek_v2 deepseek_v3 deepseek_v4 diffllama doge ergo
        ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon falcon_mamba flex_olmo flint gemma gemma2
        gemma3_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt-sw3 gpt2 gpt_bigcode gpt_neox
        gpt_neox_japanese gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared helium
        hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax inkling_text internlm3 iquestcoder jais2
        jetmoe kolibri1 laguna lara_mini lfm2 lfm3 llama llama4_text mamba mellum minicpm3 minicpm5_moe
        minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral modernbert-decoder moshi
        mpt nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt opt param2moe
        persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe rwkv sarvam_mla sarvam_moe seed_oss
        smollm3 solar_open stablelm starcoder2 trocr vaultgemma whisper xglm xlnet youtu
        """,
    ),
    "masked": (
        auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        """
        albert bert big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie
        esm esmc eurobert flaubert fnet funnel gte ibert jina_embeddings_v3 layoutlm longformer
        megatron-bert mobilebert modernbert mpnet mra neomme nomic_bert nystromformer rembert roberta
        roberta-prelayernorm roformer squeezebert tapas ultrabert xlm xlm-roberta xlm-roberta-xl yoso
        """,
    ),
    "seq2seq": (
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        """
        bart bigbird_pegasus blenderbot blenderbot-small led m2m_100 marian mbart mt5 mvp nllb-moe pegasus
        pegasus_x plbart prophetnet seamless_m4t seamless_m4t_v2 umt5
        """,
    ),
    "image": (
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        """
        beit data2vec-vision deit dinov2 dinov2_with_registers ijepa mobilenet_v1 mobilenet_v2 mobilevit
        mobilevitv2 pvt_v2 segformer swiftformer vit vit_msn
        """,
    ),
    "audio": (
        auto.MODEL_FOR_CTC_MAPPING_NAMES,
        """
        data2vec-audio hubert sew sew-d unispeech unispeech-sat wav2vec2 wav2vec2-conformer wavlm
        """,
    ),
}


def small_config(name):
    kind = hf.CONFIG_MAPPING[name]
    defaults = kind().to_dict()
    known = inspect.signature(kind).parameters
    sizes = {
        key: size for key, size in SMALL.items() if key in known and isinstance(defaults.get(key), int | None)
    }
    return kind(**sizes)


def inputs(head):
    ids = torch.randint(3, 100, (2, 8))
    if head == "image":
        return {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.tensor([0, 1])}
    if head == "audio":
        return {"input_values": torch.randn(2, 8000), "labels": ids[:, :3]}
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(8) >= torch.tensor([[0], [2]])).long(),
        "labels": ids,
    }


@pytest.mark.parametrize(
    ("head", "name"), [(head, name) for head, (_, names) in HEADS.items() for name in names.split()]
)
def test_training_and_generation(head, name):
    kind = HEADS[head][0][name]
    model = getattr(hf, kind if isinstance(kind, str) else kind[0])(small_config(name))

    def run(model, labels, **inputs):
        loss = model.train()(**inputs, labels=labels).loss
        loss.backward()
        assert loss.is_cuda
        if head in ("causal", "seq2seq"):
            assert model.eval().generate(**inputs, max_new_tokens=2).is_cuda

    report = devir.check(run, (model,), inputs(head))
    assert not report.errors, report
