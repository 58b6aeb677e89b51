from __future__ import annotations

from devir.dialect.builders.op_builder import OpBuilder
from devir.dialect.definition.op import Requirement
from devir.dialect.graph import Graph
from devir.dialect.mlir import arith, func, ir
from devir.dialect.module import Module
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Atom, Size, Symbol
from devir.lowering.framework.passes import Pass


class ResolveSizes(Pass, name="resolve-sizes"):
    """Makes explicit what the ops demand of symbolic sizes, so that no later rewrite can lose it.

    Sizes of arguments that must be equal get one name in `devir.sizes`. Any other demand becomes a
    `devir.check`. Afterwards `devir.dim` reads only arguments.
    """

    def run_on(self, function: func.FuncOp, module: Module) -> None:
        _replace_tensor_dims(function, module)
        graph = Graph(function)
        if _unify(graph):
            graph = Graph(function)
        builder = OpBuilder(graph, module.weights)
        add_checks(builder)
        detach_sizes(builder)
        builder.finish()


def _replace_tensor_dims(function: func.FuncOp, module: Module) -> None:
    """Upstream's `tensor.dim` becomes `devir.dim`, so that no later pass needs to know it."""
    found = [each.operation for each in function.entry_block if each.operation.name == "tensor.dim"]
    if not found:
        return
    builder = OpBuilder(Graph(function), module.weights)
    for operation in found:
        tensor, dim = operation.operands[0], builder.graph.constant(operation.operands[1])
        if isinstance(dim, int) and 0 <= dim < tensor.type.rank:
            builder.position, builder.location = operation, operation.location
            operation.result.replace_all_uses_with(builder.dim(tensor, dim))
            operation.erase()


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


def add_checks(builder: OpBuilder) -> None:
    checked: set[tuple[Size, str]] = set()
    for operation in list(builder.graph.block):
        fused = operation.operation.name == "devir.fused"
        for node in builder.graph.nodes(operation.regions[0].blocks[0] if fused else [operation]):
            builder.position, builder.location = operation.operation, node.location
            for need in node.requirements:
                if (need.left - need.right, need.predicate) not in checked:
                    checked.add((need.left - need.right, need.predicate))
                    message = f"'{node.op.full_name}' op {need.message}"
                    builder.require(Requirement(need.left, need.predicate, need.right, message))


def detach_sizes(builder: OpBuilder) -> None:
    """Compute every size from the arguments, so that no tensor is kept just for its shape."""
    for operation in list(builder.graph.block):
        if operation.operation.name == "devir.dim":
            builder.position, builder.location = operation.operation, operation.location
            size = builder.index(builder.graph.size_of(operation.result))
            if size != operation.result:  # MLIR never finishes replacing a value with itself.
                operation.result.replace_all_uses_with(size)
