"""A copy of the user's model that shares its weights, and is set up for tracing."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from devir.frontend.origins import refusal
from devir.runtime.errors import ArgumentError

_ATTENTION = "devir_sdpa"


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """As transformers' "sdpa", which under a mask would repeat the keys for each head that shares them."""
    if attention_mask is None or any(options.get(name) is not None for name in ("position_bias", "softcap")):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, scale=options.get("scaling"), enable_gqa=True
    )
    return result.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(_ATTENTION, sdpa_mask)


def check_generates(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(
            f"cannot make a generator of a {name}; "
            "give a Hugging Face model, as from AutoModelForCausalLM.from_pretrained"
        )
    if not model.can_generate():
        raise ArgumentError(
            f"{name} has no head that predicts tokens; "
            "load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )
    for path, weight in model.named_parameters():
        if weight.is_meta:
            raise refusal(f"'{path}' has no data yet; load the model's weights first")


def working_copy(model: Any, max_length: int) -> Any:
    """On the CPU and in evaluation mode."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    model = copy.deepcopy(model, {id(tensor): _on_host(tensor) for tensor in tensors}).eval()
    for module in model.modules():
        _fix_rotary_frequencies(module, max_length)
    return model


def use_traceable_attention(model: Any) -> None:
    if model.config._attn_implementation != "sdpa":
        model.set_attn_implementation("eager")
    elif model._supports_attention_backend:
        model.set_attn_implementation(_ATTENTION)


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    return torch.nn.Parameter(tensor.cpu(), False) if isinstance(tensor, torch.nn.Parameter) else tensor.cpu()


def _fix_rotary_frequencies(module: Any, max_length: int) -> None:
    """Some change once a sequence passes a length, and with them every key that is already cached."""
    kind = getattr(module, "rope_type", None)
    if kind == "longrope":
        limit = module.config.rope_parameters["original_max_position_embeddings"]
    elif kind == "dynamic":
        limit = module.original_max_seq_len
    else:
        return
    if max_length > limit:
        raise refusal(
            f"the model's rotary embedding ('{kind}') changes its frequencies after {limit} tokens, "
            f"which a generator cannot follow; pass max_length={limit} or less"
        )
    module.rope_type, module.inv_freq = "default", module.original_inv_freq
