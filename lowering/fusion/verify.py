"""Refuses a `devir.fused` op, written by hand, that no kernel could compute."""

from __future__ import annotations

from devir.dialect.diagnostics import CompileError
from devir.dialect.graph import Node
from devir.dialect.ops.reductions import Reduction
from devir.dialect.ops.views import Pad, View
from devir.lowering.backends.interface import backend_of
from devir.lowering.fusion.access import Access, counting
from devir.lowering.fusion.fusion import Fusion, carries_over
from devir.lowering.fusion.grouping import is_anchor


def verify_fusion(fusion: Fusion) -> None:
    anchors = [node for node in fusion.nodes if is_anchor(node)]
    reductions = [node for node in fusion.nodes if isinstance(node.op, Reduction)]
    root = Access(fusion.root.result, counting("i", fusion.root.type.shape))
    if anchors:
        anchor, *others = anchors + reductions
        if others:
            raise _refusal(others[0], f"'{anchor.op.full_name}'")
        _check_inputs(fusion, anchor)
        _check_epilogue(fusion, anchor, root)
    elif reductions:
        _check_rows(fusion, {node.result for node in reductions}, root)


def _refusal(node: Node, what: str) -> CompileError:
    remedy = "give it a fusion of its own, or run --unfuse and --fuse"
    return CompileError.at(
        node.location, f"'{node.op.full_name}' op cannot share a kernel with {what}; {remedy}"
    )


def _check_inputs(fusion: Fusion, anchor: Node) -> None:
    backend = backend_of(anchor)
    for position, value in enumerate(anchor.inputs):
        in_place = fusion.member(value) is None or backend.reads_in_place(fusion.graph, anchor, position)
        while node := fusion.member(value):
            if not (in_place and isinstance(node.op, View | Pad if backend.reads_padding else View)):
                raise _refusal(anchor, f"the '{node.op.full_name}' before it")
            value = node.inputs[0]


def _check_epilogue(fusion: Fusion, anchor: Node, root: Access) -> None:
    if anchor is fusion.root:
        return
    later, fits = {anchor.result}, backend_of(anchor).takes_epilogue(anchor)
    for node in fusion.nodes:
        for value in later.intersection(node.inputs):
            fits = fits and carries_over(fusion.graph, node, value)
            later.add(node.result)
    accesses = fusion.walk(root, lambda access: access.value == anchor.result)
    if not fits or sum(access.value == anchor.result for access in accesses) != 1:
        raise _refusal(anchor, "the ops after it")


def _check_rows(fusion: Fusion, reductions: set[object], root: Access) -> None:
    rows = None
    for access in fusion.walk(root):
        if access.value in reductions:
            rows = access.counters() if rows is None else rows
            if access.guards or access.looks_up or not access.counters() == rows <= root.counters():
                node = fusion.member(access.value)
                assert node is not None
                raise _refusal(node, "ops that go over other rows")
