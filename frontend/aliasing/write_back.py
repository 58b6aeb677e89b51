"""The value of a tensor after a write to one of its views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

from devir.dialect.builders.array import Array
from devir.dialect.definition.access import flatten
from devir.dialect.definition.op import replaced
from devir.dialect.graph import Node
from devir.dialect.ops.creation import Copy
from devir.dialect.ops.indexing import CheckedIndex, Gather, Scatter
from devir.dialect.ops.views import Broadcast, Permute, Rearrangement, Reshape, Slice, View, Window
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter, Size
from devir.dialect.types import Shape
from devir.frontend.rules.data.bits import reinterpreted
from devir.runtime.dtypes import DType

# The ops that lead from a tensor to a view of it, each through its first input.
Chain = tuple[Node, ...]


class Reinterpretation(NamedTuple):
    """The step from a tensor to a view of its bytes as another dtype."""

    dtype: DType


Steps = tuple[Node | Reinterpretation, ...]


def chain_between(start: Array, end: Array) -> Chain | None:
    chain, value = [], end.value
    while value != start.value:
        node = start.builder.graph.node(value)
        if node is None or not isinstance(node.op, View | Gather | Copy):
            return None
        # A tensor that shares memory is on the same device, so such a copy only names that.
        chain += [] if isinstance(node.op, Copy) else [node]
        value = node.inputs[0]
    return tuple(reversed(chain))


def steps_to_view(start: Array, view: Array) -> Steps | None:
    if view.dtype is not start.dtype:
        return (Reinterpretation(view.dtype),)
    return chain_between(start, view)


def replayed(start: Array, chain: Steps) -> list[Array]:
    """`start`, and each view of it in turn."""
    builder, views = start.builder, [start]
    for node in chain:
        if isinstance(node, Reinterpretation):
            views.append(reinterpreted(views[-1], node.dtype))
            continue
        with builder.on(node.type.device):
            views.append(builder.emit(node.op, views[-1], *map(builder.wrap, node.inputs[1:])))
    return views


def written(base: Array, steps: Steps, old: Array, new: Array, in_place: bool) -> Array:
    """`base` once its view `old` holds `new`.

    With `in_place` that is one scatter between reshapes, which can leave the other elements where they are.
    Otherwise it is views and concatenations, which fuse.
    """
    chain = tuple(itertools.takewhile(lambda step: isinstance(step, Node), steps))
    if len(chain) < len(steps):
        *_, before, after = replayed(base, steps[: len(chain) + 1])
        new = written(after, steps[len(chain) + 1 :], old, new, in_place=False)
        old, new = before, reinterpreted(new, before.dtype)
    return _written(base, cast(Chain, chain), old, new.reshape(old.shape), in_place)


def _written(base: Array, chain: Chain, old: Array, new: Array, in_place: bool) -> Array:
    # Undoing one view at a time would write old values over new ones where a view has an element twice.
    in_place |= any(isinstance(node.op, Broadcast | Window | Gather) for node in chain)
    if in_place and (found := as_scatter(old, new)):
        there, scatter = found
        assert isinstance(scatter.op, Scatter)
        return _scattered(base, chain + there, scatter.op, *map(base.builder.wrap, scatter.inputs))
    if in_place and chain and isinstance(last := chain[-1].op, Gather):
        target, index = map(base.builder.wrap, chain[-1].inputs)
        return _scattered(base, chain[:-1], Scatter(last.dim), target, index, new)
    if in_place and not all(isinstance(node.op, Rearrangement) for node in chain):
        return _update(base, chain, new)
    for node, whole in reversed(list(zip(chain, replayed(base, chain), strict=False))):
        new = _undone(node, whole, new)
    return new


def _undone(node: Node, whole: Array, new: Array) -> Array:
    match node.op:
        case Reshape():
            return new.reshape(whole.shape)
        case Permute(dims=dims):
            return new.permute([dims.index(dim) for dim in range(new.rank)])
        case Slice(dim=dim, start=start, length=length, step=1):
            end = start + length
            parts = [whole.narrow(dim, 0, start), new, whole.narrow(dim, end, whole.shape[dim] - end)]
            return new.builder.concat([part for part in parts if part.shape[dim] != 0] or [new], dim)
    return _update(whole, (node,), new)


def as_scatter(old: Array, new: Array) -> tuple[Chain, Node] | None:
    """If `new` is `old` but for a scatter, the way from `old` to the scatter's input, and the scatter."""
    graph, value = new.builder.graph, new.value
    while (node := graph.node(value)) and isinstance(node.op, Rearrangement):
        value = node.inputs[0]
    if node is None or not isinstance(node.op, Scatter):
        return None
    there = chain_between(old, new.builder.wrap(node.inputs[0]))
    back = chain_between(new.builder.wrap(value), new)
    if there is None or back is None:
        return None
    index, offset = _offset(old, there + back, new.shape)
    return (there, node) if offset == flatten(index, new.shape) else None


def _offset(base: Array, chain: Chain, shape: Shape) -> tuple[Sequence[Size], Size | None]:
    """An index over the `shape` of the chain's end, and where it leads in `base` if that needs no data."""
    index = start = tuple(0 if size == 1 else Counter(f"i{dim}", size).expr for dim, size in enumerate(shape))
    for node in reversed(chain):
        if not isinstance(node.op, View):
            return start, None
        index = node.op.source(index, base.builder.graph.type_of(node.inputs[0]))
    return start, flatten(index, base.shape)


def _scattered(base: Array, chain: Chain, op: Scatter, target: Array, index: Array, updates: Array) -> Array:
    """`base` after `op` on `target`, which is its view through `chain`."""
    dim = op.dim
    # Checked by a kernel of its own, a bad index is found before anything has been written.
    index = base.builder.emit(CheckedIndex(target.shape[dim]), index)
    if all(isinstance(node.op, Reshape) for node in chain):
        return base.builder.emit(op, base.reshape(target.shape), index, updates).reshape(base.shape)
    updates = updates.broadcast(replaced(target.shape, dim, *index.shape))
    count = index.type.numel
    updates = updates.reshape(replaced(target.shape, dim, count))
    return _update(base, chain, updates, (op, index.reshape(count)))


def _update(base: Array, chain: Chain, new: Array, chosen: tuple[Scatter, Array] | None = None) -> Array:
    """Write `new` to the view at the end of `chain`, or to the `chosen` indices of one of its dimensions."""
    numel, shape = base.type.numel, chain[-1].type.shape
    if 0 in (numel, new.type.numel):
        return base
    outer, inner = _whole_dims(base, chain, chosen[0].dim if chosen else None)
    middle = [dim for dim in range(len(shape)) if dim not in outer + inner]
    positions = replayed(base.builder.iota([numel]).reshape(base.shape), chain)[-1]
    for dim in outer + inner:
        positions = positions.narrow(dim, 0, 1)
    if chosen:
        positions = positions.gather(chosen[1], dim=chosen[0].dim)
    blocks, line = (sizes.product(shape[dim] for dim in dims) for dims in (outer, inner))
    index = positions.reshape([new.shape[dim] for dim in middle]) // line
    rows = base.reshape(blocks, sizes.floordiv(numel, blocks * line), line)
    updates = new.permute(outer + middle + inner).reshape(blocks, *index.shape, line)
    return rows.scatter([index], updates, 1, combine=chosen[0].combine if chosen else "replace").reshape(
        base.shape
    )


def _whole_dims(base: Array, chain: Chain, indexed: int | None) -> tuple[list[int], list[int]]:
    """The view's dimensions that are the outermost of the base, and those that are its innermost.

    They need no index, so threads can share the work and vectors can run along them.
    """
    shape = chain[-1].type.shape
    index, offset = _offset(base, chain, shape)
    outer: list[int] = []
    inner: list[int] = []
    if offset is None:
        return outer, inner
    strides = {
        dim: stride
        for dim, counter in enumerate(map(sizes.as_atom, index))
        if counter is not None and dim != indexed and isinstance(shape[dim], int)
        if (stride := sizes.coefficient(offset, counter)) not in (None, 0)
    }
    block = base.type.numel
    while fitting := [dim for dim, stride in strides.items() if stride * shape[dim] == block]:
        outer.append(fitting[0])
        block = strides.pop(fitting[0])
    line: Size = 1
    while fitting := [dim for dim, stride in strides.items() if stride == line]:
        offset -= index[fitting[0]] * strides.pop(fitting[0])
        line *= shape[fitting[0]]
        if any(sizes.floordiv(each, line) * line != each for each in (offset, block)):
            break
        inner.insert(0, fitting[0])
    return outer, inner
