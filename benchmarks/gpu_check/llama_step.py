"""A Llama whose cache is state, as one module that both eager PyTorch and devir can run."""

import torch
import transformers
from torch import nn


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
            visible=torch.arange(self.capacity, device=positions.device) <= positions[:, None],
        ).last_hidden_state
        return self.model.lm_head(hidden[0, -1])
