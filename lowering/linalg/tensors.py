"""Makes whole tensors: by a `linalg.generic`, or by loops where the order of the elements matters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from devir.dialect.definition.access import Access, Index, loops_of
from devir.dialect.definition.codec import integer_attribute
from devir.dialect.graph import Graph
from devir.dialect.mlir import ir, scf
from devir.dialect.symbolic import sizes
from devir.dialect.symbolic.sizes import Counter
from devir.dialect.types import DYNAMIC, Shape
from devir.lowering.codegen.value import Value, emit
from devir.lowering.linalg.body import Body, upstream_type
from devir.runtime.device import Device
from devir.runtime.dtypes import DType

DEVICE = "placement.device"


def tensor_type(shape: Shape, dtype: DType) -> ir.Type:
    return ir.RankedTensorType.get(
        [n if isinstance(n, int) else DYNAMIC for n in shape], upstream_type(dtype)
    )


def whole(prefix: str, shape: Shape) -> Index:
    """An index with a counter for each dimension, since a generic's result has a loop for each."""
    return tuple(Counter(f"{prefix}{dim}", size).expr for dim, size in enumerate(shape))


@dataclass
class TensorBuilder:
    """`top` is the function's own block. What is made is marked as being on `device`."""

    graph: Graph
    top: Body
    device: Device | None = None

    def create(
        self, name: str, result: ir.Type, operands: Sequence[ir.Value], regions: int = 0, **attributes: Any
    ) -> ir.Value:
        return self._marked(ir.Operation.create(name, [result], operands, attributes, regions=regions).result)

    def _marked(self, tensor: ir.Value) -> ir.Value:
        if self.device is not None:
            tensor.owner.attributes[DEVICE] = ir.StringAttr.get(str(self.device))
        return tensor

    def empty(self, shape: Shape, dtype: DType) -> ir.Value:
        dynamic = [self.top.index(size) for size in shape if not isinstance(size, int)]
        return self.create("tensor.empty", tensor_type(shape, dtype), dynamic)

    def filled(self, shape: Shape, value: Value) -> ir.Value:
        return self.moved("linalg.fill", self.top.unwrap(value), self.empty(shape, value.dtype))

    def moved(self, name: str, source: ir.Value, target: ir.Value) -> ir.Value:
        """A `linalg.fill` or a `linalg.copy`."""
        return self._structured(name, [source], target, lambda element, _: element)

    def generic(
        self,
        target: ir.Value,
        index: Index,
        reads: Sequence[Access],
        compute: Callable[..., Value],
        reduced: Sequence[Counter] = (),
    ) -> ir.Value:
        """`target` with `compute(body, old element, *elements of reads)` at each `index`.

        A read is an operand if an indexing map can say it, and else a `tensor.extract`.
        """
        loops = [*loops_of(index), *reduced]
        operands = [read for read in dict.fromkeys(reads) if self._is_projection(read, loops)]
        inputs = [(self.top.values[read.value], read.index) for read in operands]
        if not set(reduced) <= {loop for _, at in inputs for loop in loops_of(at)}:
            # A loop takes its length from an operand.
            lengths = self.empty(tuple(loop.extent for loop in reduced), DType.bool)
            inputs.append((lengths, tuple(loop.expr for loop in reduced)))

        def element(*arguments: ir.Value) -> ir.Value:
            positions = (
                emit("linalg.index", ir.IndexType.get(), dim=integer_attribute(at))
                for at in range(len(loops))
            )
            body = self.top.inner(dict(zip(loops, positions, strict=True)))
            for read, argument in zip(operands, arguments, strict=False):
                body.known[read] = body.wrap(argument, self._dtype(read))
            elements = [body.read(read, self._dtype(read)) for read in reads]
            return body.unwrap(compute(body, arguments[-1], *elements))

        return self._generic(inputs, target, index, reduced, element)

    def converted(self, tensor: ir.Value, shape: Shape, source: DType, dtype: DType) -> ir.Value:
        if source is dtype:
            return tensor
        index = whole("i", shape)

        def element(old: ir.Value, _: ir.Value) -> ir.Value:
            return self.top.unwrap(self.top.wrap(old, source).cast(dtype))

        return self._generic([(tensor, index)], self.empty(shape, dtype), index, (), element)

    def updated(
        self, tensor: ir.Value, index: Index, update: Callable[[Body, ir.Value], tuple[Index, Value]]
    ) -> ir.Value:
        """`tensor` after an insertion for each `index` in row-major order. `update` says where and what."""

        def nest(body: Body, current: ir.Value, loops: Sequence[Counter]) -> ir.Value:
            if not loops:
                position, value = update(body, current)
                return emit(
                    "tensor.insert", current.type, body.unwrap(value), current, *map(body.index, position)
                )
            loop = scf.ForOp(body.index(0), body.index(loops[0].extent), body.index(1), [current])
            with ir.InsertionPoint(loop.body):
                inner = body.inner({loops[0]: loop.induction_variable})
                scf.YieldOp([nest(inner, loop.inner_iter_args[0], loops[1:])])
            return loop.result

        return self._marked(nest(self.top.inner({}), tensor, loops_of(index)))

    def _generic(
        self,
        inputs: Sequence[tuple[ir.Value, Index]],
        target: ir.Value,
        index: Index,
        reduced: Sequence[Counter],
        element: Callable[..., ir.Value],
    ) -> ir.Value:
        loops, kinds = [*loops_of(index), *reduced], ["parallel"] * len(index) + ["reduction"] * len(reduced)
        maps = [_map(at, loops) for _, at in (*inputs, (target, index))]
        iterators = [ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]
        attributes = {"indexing_maps": ir.ArrayAttr.get(maps), "iterator_types": ir.ArrayAttr.get(iterators)}
        return self._structured("linalg.generic", [x for x, _ in inputs], target, element, **attributes)

    def _structured(
        self,
        name: str,
        inputs: Sequence[ir.Value],
        target: ir.Value,
        element: Callable[..., ir.Value],
        **attributes: Any,
    ) -> ir.Value:
        counts = ir.DenseI32ArrayAttr.get([len(inputs), 1])
        result = self.create(
            name, target.type, [*inputs, target], 1, operandSegmentSizes=counts, **attributes
        )
        scalars = [getattr(operand.type, "element_type", operand.type) for operand in (*inputs, target)]
        block = result.owner.regions[0].blocks.append(*scalars)
        with ir.InsertionPoint(block):
            ir.Operation.create("linalg.yield", [], [element(*block.arguments)])
        return result

    def _dtype(self, read: Access) -> DType:
        return self.graph.type_of(read.value).dtype

    def _is_projection(self, read: Access, loops: Sequence[Counter]) -> bool:
        """Whether each coordinate runs over the whole of its dimension."""
        covering = {(0, 1), *((loop.expr, loop.extent) for loop in loops)}
        return not read.guards and covering.issuperset(
            zip(read.index, self.graph.type_of(read.value).shape, strict=True)
        )


def _map(index: Index, loops: list[Any]) -> ir.Attribute:
    results = [
        ir.AffineConstantExpr.get(at)
        if isinstance(at, int)
        else ir.AffineDimExpr.get(loops.index(sizes.as_atom(at)))
        for at in index
    ]
    return ir.AffineMapAttr.get(ir.AffineMap.get(len(loops), 0, results))
