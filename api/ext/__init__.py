"""What an op, a rewrite pattern, a pass or an import rule outside devir needs."""

from devir.dialect.definition.op import Constraints
from devir.dialect.diagnostics import Invalid
from devir.dialect.mlir import ir
from devir.dialect.types import TensorType
from devir.ext.ops import Composite, Pointwise
from devir.ext.passes import Node, Pass, Pattern
from devir.ext.rules import import_rule

__all__ = [
    "Composite",
    "Constraints",
    "Invalid",
    "Node",
    "Pass",
    "Pattern",
    "Pointwise",
    "TensorType",
    "import_rule",
    "ir",
]
