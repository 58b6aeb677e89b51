from __future__ import annotations

from devir.dialect import sizes
from devir.dialect.graph import Graph
from devir.dialect.mlir import arith, func, ir
from devir.dialect.module import Module
from devir.dialect.op import Requirement
from devir.dialect.sizes import Atom, Size, Symbol
from devir.dialect.writer import Writer
from devir.lowering.base import Pass


class ResolveSizes(Pass, name="resolve-sizes"):
    """Makes explicit what the ops demand of symbolic sizes, so that no later rewrite can lose it.

    Sizes of arguments that must be equal get one name in `devir.sizes`. Any other demand becomes a
    `devir.check`. Afterwards `devir.dim` reads only arguments.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        graph = Graph(function)
        if _unify(graph):
            graph = Graph(function)
        writer = Writer(graph, module.weights)
        add_checks(writer)
        detach_sizes(writer)
        writer.finish()


def _stated_equalities(graph: Graph) -> list[tuple[Size, Size]]:
    found = []
    for operation in graph.block:
        test = operation.operands[0].owner if operation.operation.name == "devir.check" else None
        is_equality = isinstance(test, arith.CmpIOp) and test.predicate.value == arith.CmpIPredicate.eq
        if test is not None and is_equality and isinstance(test.lhs.type, ir.IndexType):
            found.append((graph.size_of(test.lhs), graph.size_of(test.rhs)))
    return found


def _unify(graph: Graph) -> bool:
    """Eliminate each symbol that equals an expression of others. Calls check the new signature."""
    signature = graph.signature
    later_first = list(signature.origins())[::-1]
    solved: dict[Atom, Size] = {}

    def current(size: Size) -> Size:
        return sizes.substitute(size, lambda atom: solved.get(atom, atom.expr))

    demanded = [(r.left, r.right) for n in graph.nodes() for r in n.requirements if r.predicate == "eq"]
    for left, right in dict.fromkeys(demanded + _stated_equalities(graph)):
        difference = current(left - right)
        if not sizes.leaves(difference) <= set(later_first):
            continue
        for symbol in later_first:
            sign = sizes.coefficient(difference, symbol)
            if sign in (1, -1) and _within(value := symbol.expr - difference * sign, symbol):
                solved[symbol] = value
                solved.update({atom: current(size) for atom, size in solved.items()})
                break
    signature.types = [tensor.with_shape(map(current, tensor.shape)) for tensor in signature.types]
    if solved:
        signature.write(graph.function)
    return bool(solved)


def _within(size: Size, symbol: Symbol) -> bool:
    """Whether the symbol's declared range would still hold. No dimension is negative in any case."""
    low, high = sizes.interval(size)
    return max(low, 0) >= symbol.low and 0 <= high <= symbol.high


def add_checks(writer: Writer) -> None:
    checked: set[tuple[Size, str]] = set()
    for operation in list(writer.graph.block):
        fused = operation.operation.name == "devir.fused"
        for node in writer.graph.nodes(operation.regions[0].blocks[0] if fused else [operation]):
            writer.position, writer.location = operation.operation, node.location
            for need in node.requirements:
                if (need.left - need.right, need.predicate) not in checked:
                    checked.add((need.left - need.right, need.predicate))
                    message = f"'devir.{node.op.name}' op {need.message}"
                    writer.require(Requirement(need.left, need.predicate, need.right, message))


def detach_sizes(writer: Writer) -> None:
    """Compute every size from the arguments, so that no tensor is kept just for its shape."""
    for operation in list(writer.graph.block):
        if operation.operation.name in ("devir.dim", "tensor.dim"):
            writer.position, writer.location = operation.operation, operation.location
            size = writer.index(writer.graph.size_of(operation.result))
            if size != operation.result:  # MLIR never finishes replacing a value with itself.
                operation.result.replace_all_uses_with(size)
