"""Amounts of memory, as users write them."""

from __future__ import annotations

import numbers
import re
from fractions import Fraction
from typing import Any

from devir.runtime.errors import ArgumentError

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(amount: Any) -> int:
    """The bytes in an integer, or in text such as "512MB" or "1.5GiB"."""
    if isinstance(amount, numbers.Integral) and not isinstance(amount, bool) and int(amount) >= 0:
        return int(amount)
    match = isinstance(amount, str) and re.fullmatch(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(\w*)\s*", amount)
    if not match or match[2].lower() not in _UNITS:
        raise ArgumentError(
            f"{amount!r} is not an amount of memory; use a number of bytes, or text like '2GiB'"
        )
    return int(Fraction(match[1]) * _UNITS[match[2].lower()])


def format_bytes(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"
