"""NumPy's indexing, `x[...]`, in terms of views and gathers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from devir.dialect.symbolic.sizes import Expr

if TYPE_CHECKING:
    from devir.dialect.builders.array import Array


def subscript(x: Array, key: Any) -> Array:
    items = [_checked(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    taken = sum(item is not None and item is not ... for item in items)
    if taken > x.rank:
        raise x.builder.error(f"{taken} indices are too many for {x.type}")
    if sum(item is ... for item in items) > 1:
        raise x.builder.error("an index can have only one ...")
    result, dim = x, 0
    tensors: dict[int, Array] = {}
    for item in items:
        if item is ...:
            dim += x.rank - taken
        elif isinstance(item, int | Expr):
            result = result.select(dim, item)
        else:
            if item is None:
                result = result.unsqueeze(dim)
            elif isinstance(item, slice):
                result = result.slice(dim, item.start, item.stop, item.step)
            else:
                tensors[dim] = item
            dim += 1
    if not tensors:
        return result
    # The tensors' dimensions stay in place if they and the integers stand side by side, and else go first.
    picks = [
        at for at, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))
    ]
    if picks[-1] - picks[0] < len(picks):
        return result.gather(*tensors.values(), dim=min(tensors), wrap=True)
    others = [dim for dim in range(result.rank) if dim not in tensors]
    return result.permute(*tensors, *others).gather(*tensors.values(), wrap=True)


def _checked(x: Array, item: Any) -> Any:
    if item is None or item is ... or isinstance(item, type(x)):
        return item
    if isinstance(item, list | np.ndarray):
        return x.builder.constant(np.asarray(item, np.int64 if isinstance(item, list) and not item else None))
    if not isinstance(item, slice):
        return _position(x, item)
    start, stop, step = (
        None if at is None else _position(x, at) for at in (item.start, item.stop, item.step)
    )
    if step == 0 or isinstance(step, Expr):
        raise x.builder.error(f"a slice's step must be an integer other than 0, not {step}")
    return slice(start, stop, step or 1)


def _position(x: Array, item: Any) -> int | Expr:
    if isinstance(item, bool) or not isinstance(item, int | np.integer | Expr):
        raise x.builder.error(
            f"{item!r} is not an index; use an integer, a slice, None, ... or integer tensors"
        )
    return item if isinstance(item, Expr) else int(item)
