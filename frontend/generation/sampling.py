"""From logits to a token, as tensor code that is compiled, so that the logits stay on their device."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# A float from 0 to 1 has 30 bits that may be set, and as integers they are in the floats' order.
_BITS, _BITS_OF_ONE = 30, 0x3F800000
_BITS_PER_ROUND = 3


def penalized(logits: Tensor, seen: Tensor, penalty: Tensor, banned: Tensor) -> Tensor:
    lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
    return torch.where(banned, -math.inf, torch.where(seen, lowered, logits))


def likeliest(scores: Tensor) -> Tensor:
    """The token with the greatest score in each row, or -1 if the row has a NaN."""
    return torch.where(scores.amax(-1).isnan(), -1, scores.argmax(-1))


def sampled(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """The token at the quantile `uniform` in each row, or -1 if the row is no distribution."""
    weights = ((scores - scores.amax(-1, keepdim=True)) / temperature).exp()
    keys = weights.view(torch.int32)
    weights = torch.where(keys >= _threshold(keys, 1.0, top_k), weights, 0)
    mass = top_p * weights.sum(-1, keepdim=True)
    weights = torch.where(keys >= _threshold(keys, weights[:, None], mass), weights, 0)
    sums = weights.double().cumsum(-1)
    is_past = (sums > uniform[:, None] * sums[:, -1:]) & (weights > 0)
    return torch.where(is_past.any(-1), is_past.int().argmax(-1), -1)


def _threshold(keys: Tensor, amounts: Tensor | float, needed: Tensor) -> Tensor:
    """The greatest key in each row such that the amounts from that key up come to `needed`.

    It is found a few bits at a time, which is several times faster than sorting a vocabulary.
    """
    found, keys = torch.zeros_like(keys[:, :1]), keys[:, None]
    # With their digits in tensors, all the rounds share one kernel.
    for shift in reversed(range(0, _BITS, _BITS_PER_ROUND)):
        digits = [digit << shift for digit in range(1, 1 << _BITS_PER_ROUND)]
        candidates = found + torch.tensor(digits, dtype=torch.int32)
        totals = torch.where(keys >= candidates[..., None], amounts, 0.0).sum(-1)
        found = torch.where(totals >= needed, candidates, found).amax(-1, keepdim=True)
    return found.clamp(max=_BITS_OF_ONE)
