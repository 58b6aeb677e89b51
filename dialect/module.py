"""A module of IR with the weights that it refers to."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from devir.dialect.constants import Weights
from devir.dialect.diagnostics import CompileError, Invalid
from devir.dialect.function.signature import Signature
from devir.dialect.function.state import check_shared
from devir.dialect.mlir import func, ir
from devir.dialect.registration import new_context
from devir.runtime.call.convention import CallingConvention
from devir.runtime.plan import default_entry


def is_private(function: func.FuncOp) -> bool:
    return "sym_visibility" in function.attributes and function.visibility.value == "private"


@dataclass(eq=False)
class Module:
    """`str` gives its MLIR text. `sources` holds the text that it was parsed from, by file name.

    `conventions` says how the functions of a PyTorch model are called, and `options` holds the arguments of
    `devir.to_ir` that the IR cannot state.
    """

    mlir: ir.Module
    weights: Weights = field(default_factory=Weights)
    sources: dict[str, str] = field(default_factory=dict)
    conventions: dict[str, CallingConvention] = field(default_factory=dict, repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    def empty() -> Module:
        return Module(ir.Module.create(ir.Location.unknown(new_context())))

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Makes the module's context current, and turns MLIR's errors into `CompileError`."""
        try:
            with self.mlir.context, ir.Location.unknown():
                try:
                    yield
                except ir.MLIRError as error:
                    raise CompileError.from_mlir(error) from None
        except CompileError as error:
            error.sources.update(self.sources)
            raise

    def functions(self) -> list[func.FuncOp]:
        """The top-level functions that have a body."""
        return [op for op in self.mlir.body if isinstance(op, func.FuncOp) and not op.is_external]

    def entries(self) -> list[func.FuncOp]:
        """The functions that a program can call: the public ones and `main`, or else the only one."""
        functions = self.functions()
        chosen = [each for each in functions if each.name.value == "main" or not is_private(each)]
        if not chosen and len(functions) != 1:
            message = (
                f"the module has {len(functions)} functions and none is public; name the one to run @main"
            )
            raise CompileError.at(self.mlir.operation.location, message)
        return chosen or functions

    def entry(self) -> func.FuncOp:
        """The function that a program runs when it is called without naming an entry."""
        entries = {function.name.value: function for function in self.entries()}
        if (name := default_entry(entries)) is None:
            message = f"the module has {len(entries)} functions and none is @main; name the one to run @main"
            raise CompileError.at(self.mlir.operation.location, message)
        return entries[name]

    def verify(self) -> None:
        with self.editing():
            self.mlir.operation.verify()
        self.verify_signatures()

    def verify_signatures(self) -> None:
        """The part of `verify` that MLIR's own verifier leaves out."""
        with self.editing():
            for function in self.functions():
                try:
                    Signature.check(function)
                except Invalid as error:
                    raise CompileError.at(function.location, str(error)) from None
            check_shared(self.functions())

    def bytecode(self) -> bytes:
        buffer = io.BytesIO()
        self.mlir.operation.write_bytecode(buffer)
        return buffer.getvalue()

    def clone(self) -> Module:
        """A copy in a context of its own. The weights' arrays are shared."""
        with self.editing():
            return replace(
                self, mlir=ir.Module.parse(self.bytecode(), new_context()), weights=Weights(self.weights)
            )

    def text(self, locations: bool = False) -> str:
        return self.mlir.operation.get_asm(enable_debug_info=locations, assume_verified=True)

    def __str__(self) -> str:
        return self.text()
