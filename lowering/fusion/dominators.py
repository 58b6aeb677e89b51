"""Where the uses of a value meet again, which is how far an epilogue can reach."""

from __future__ import annotations

from devir.dialect.definition.op import OPS, Role
from devir.dialect.graph import Graph, Node
from devir.dialect.mlir import ir

# How far the uses of a value are followed.
MAX_BRANCH_OPS = 16


class PostDominators:
    """For the ops that kernels compute, as the function is now."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = [node for node in graph.nodes() if node.op.role is not Role.BUFFER]
        self.order = {operation.operation: at for at, operation in enumerate(graph.block)}
        self.users = {node.result: {use.owner.operation for use in node.result.uses} for node in self.nodes}

    def of(self, node: Node) -> Node | None:
        """The op in which all uses of a result end up, element by element, as in `x * sigmoid(x)`."""
        waiting: dict[int, Node] = {}
        for _ in range(MAX_BRANCH_OPS):
            for operation in self.users[node.result]:
                user = self.node_of(operation)
                if user is None or not self.graph.is_one_to_one(user, node.result):
                    return None
                waiting[self.order[operation]] = user
            if len(waiting) <= 1:
                return next(iter(waiting.values()), None)
            node = waiting.pop(min(waiting))
        return None

    def node_of(self, operation: ir.Operation) -> Node | None:
        """None for an op that no kernel computes, such as a copy or the return."""
        is_computed = operation.name in OPS and operation.result in self.users
        return self.graph.node(operation.result) if is_computed else None
