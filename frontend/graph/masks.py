"""Computes on every row where a model computes on `x[mask]`, whose size depends on data.

That is possible if each row is computed by itself, and the rows are then summed, averaged, or assigned back
through the same mask, as in `h[mask] *= 2`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from devir.frontend.graph.editing import evaluated, inline, replace
from devir.frontend.rules.registry import paired
from devir.frontend.torch_internals import free_unbacked_symbols, is_mutable, name_of

aten = torch.ops.aten

_PUTS = (aten.index_put.default, aten.index_put_.default)
# Besides pointwise ops, these keep rows apart, unless their `dim` is that of the rows.
_ROW_WISE = {
    *("to", "_to_copy", "type_as", "alias", "detach", "contiguous", "dropout", "unsqueeze", "select"),
    *("linear", "matmul", "mm", "layer_norm", "rms_norm", "softmax", "log_softmax", "gelu", "floor_divide"),
    *("sum", "mean", "amax", "amin", "argmax", "linalg_vector_norm", "slice", "cat", "zeros_like"),
}
# On integers, these might fail in a row that the mask leaves out.
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


class _Rows(NamedTuple):
    """A tensor has the rows that `mask` chooses in `dim`, which counts from the end."""

    mask: fx.Node
    version: Any  # equal for masks that have the same values
    dim: int


def compute_on_all_rows(graph: fx.Graph) -> None:
    """It changes nothing unless that removes every selection. It needs `evaluating`."""
    if not any(map(_selects, graph.nodes)) or (found := _follow(graph)) is None:
        return
    rows, ends, counts = found
    for node in reversed(counts):
        graph.erase_node(node)
    for node in list(graph.nodes):
        if node in ends and node.target in _PUTS:
            replace(node, inline(node, _put_rows, *node.args, in_place=is_mutable(node.target)))
        elif node in ends:
            mask, _, dim = ends[node]
            replace(node, inline(node, _reduce_rows, node.target, mask, dim, *node.args, **node.kwargs))
        elif node in rows and node.target is aten.index.Tensor:
            replace(node, inline(node, _all_rows, *node.args))
        elif node in rows:
            node.meta["val"] = evaluated(node)


def _follow(graph: fx.Graph) -> tuple[dict[fx.Node, _Rows], dict[fx.Node, _Rows], list[fx.Node]] | None:
    """The nodes that have chosen rows, those that use them up, and what export asserts of their number."""
    rows: dict[fx.Node, _Rows] = {}
    ends: dict[fx.Node, _Rows] = {}
    counts: list[fx.Node] = []
    # Nodes get one number if they are computed in the same way, with no write in between.
    numbers: dict[fx.Node, int] = {}
    spellings: dict[str, int] = {}
    writes = 0
    for node in graph.nodes:
        sources = [rows[each] for each in node.all_input_nodes if each in rows]
        mask = _mask_of(node)
        version = mask and (numbers[mask], writes)
        if (sources and node.target is aten.sym_size.int) or any(n in counts for n in node.all_input_nodes):
            if node.op == "output" or torch.is_tensor(node.meta.get("val")):
                return None
            counts.append(node)
        elif mask and not sources and _selects(node):
            rows[node] = _Rows(mask, version, *_row_dims(node))
        elif len({each.version for each in sources}) == 1 and _is_row_wise(node, rows):
            rows[node] = sources[0]._replace(dim=_row_dims(node)[0])
        elif len(sources) == 1 and (_puts(node, sources[0], version) or _reduces(node, sources[0], writes)):
            ends[node] = sources[0]
        elif (sources or _row_dims(node)) and node.target is not aten._assert_tensor_metadata.default:
            return None
        writes += is_mutable(node.target) and node not in rows
        operands = fx.map_arg((node.args, node.kwargs), lambda each: f"%{numbers[each]}")
        numbers[node] = spellings.setdefault(repr((node.target, operands, writes)), len(spellings))
    return rows, ends, counts


def _row_dims(node: Any) -> list[int]:
    """The dimensions whose sizes depend on data, counted from the end."""
    shape = getattr(node.meta.get("val"), "shape", ())
    return [dim - len(shape) for dim, size in enumerate(shape) if free_unbacked_symbols(size)]


def _mask_of(node: Any) -> fx.Node | None:
    """Its only index, if that is a mask."""
    if node.target not in (aten.index.Tensor, *_PUTS) or any(node.args[1][:-1]):
        return None
    index = node.args[1][-1]
    return index if index and index.meta["val"].dtype is torch.bool and index.meta["val"].dim() else None


def _selects(node: fx.Node) -> bool:
    return node.target is aten.index.Tensor and bool(_mask_of(node)) and len(_row_dims(node)) == 1


def _is_row_wise(node: Any, rows: Mapping[fx.Node, _Rows]) -> bool:
    name = name_of(node.target).removesuffix("_")
    if len(_row_dims(node)) != 1 or not (name in _ROW_WISE or torch.Tag.pointwise in node.target.tags):
        return False
    if name in _DIVISIONS and not node.meta["val"].is_floating_point():
        return not isinstance(node.args[1], fx.Node)
    given = {argument.name: value for argument, value in paired(node.target, node.args, node.kwargs)}
    if name == "unsqueeze" or not isinstance(dim := given.get("dim"), int):
        return True
    return all((dim - rows[x].dim) % x.meta["val"].dim() for x in node.all_input_nodes if x in rows)


def _puts(node: Any, source: _Rows, version: Any) -> bool:
    if node.target not in _PUTS or version != source.version or not _row_dims(node.args[2]):
        return False
    after = node.meta["val"].dim() - (len(node.args[1]) - 1) - source.mask.meta["val"].dim()
    return source.dim == -after - 1


def _reduces(node: fx.Node, source: _Rows, writes: int) -> bool:
    return name_of(node.target) in ("sum", "mean") and source.version[1] == writes


def _all_rows(x: torch.Tensor, indices: list[Any]) -> torch.Tensor:
    first = len(indices) - 1
    return _dense_copy(x).flatten(first, first + indices[-1].dim() - 1)


def _dense_copy(x: torch.Tensor) -> torch.Tensor:
    """`flatten` is recorded as a view, which other strides might not allow."""
    return x.clone(memory_format=torch.contiguous_format)


def _put_rows(x: torch.Tensor, indices: list[Any], rows: Any, adds: bool = False, *, in_place: bool) -> Any:
    mask = indices[-1]
    after = x.dim() - (len(indices) - 1) - mask.dim()
    rows = rows.unflatten(-after - 1, mask.shape)
    new = torch.where(mask[(..., *[None] * after)], x + rows if adds else rows, x)
    return x.copy_(new) if in_place else new


def _reduce_rows(op: Any, mask: torch.Tensor, dim: int, rows: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    chosen = rows.masked_fill(~_dense_copy(mask).flatten()[(..., *[None] * (-dim - 1))], 0)
    if name_of(op) == "sum":
        return op(chosen, *args, **kwargs)
    dtype = kwargs.get("dtype") or rows.dtype
    mean = op(chosen, *args, dtype=torch.promote_types(dtype, torch.float32))
    return (mean * mask.numel() / mask.sum()).to(dtype)
