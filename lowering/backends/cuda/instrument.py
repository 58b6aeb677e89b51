"""Turns GPU kernels, in the LLVM and NVVM dialects, into the host functions that the emulator runs.

A kernel fetches its own parameters, asks for the address of each load and store, and calls `gpu.NAME` in
place of each instruction that a host lacks. The emulator defines those functions in native/.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from devir.dialect.mlir import ir, llvm
from devir.lowering.backends.cuda.function import ARCHITECTURE, SHARED_ARRAY, call_declared
from devir.lowering.codegen import llvm_ir
from devir.lowering.codegen.pointers import POINTER
from devir.lowering.codegen.value import emit, vector_type
from devir.runtime.cuda.emulator.state import tagged

# For each op that accesses memory, the position of its pointer, and of the value that it writes.
_ACCESSES = {"llvm.load": (0, None), "llvm.store": (1, 0), "llvm.atomicrmw": (0, 1), "llvm.cmpxchg": (0, 2)}
# These become calls too, of which the emulator refuses those that it does not know.
_FOREIGN = ("nvvm.", "llvm.intr.masked.", "llvm.intr.mem", "llvm.inline_asm")
# libdevice has the functions of the C library, under a prefix.
_PREFIXES = {"llvm.nvvm.": "gpu.nvvm.", "__nv_": ""}


def emulated_kernels(module: ir.Operation, architecture: int) -> dict[str, bytes]:
    """The LLVM IR of each kernel, as it is for that architecture. It takes `module` apart."""
    body, instrumenter = module.regions[0].blocks[0], _Instrumenter(module, architecture)
    functions = [each for each in body if isinstance(each, llvm.LLVMFuncOp)]
    kernels = [each for each in functions if is_kernel(each)]
    for function in functions:
        with function.location:
            instrumenter.rewrite(function)
    for kernel in kernels:
        kernel.detach_from_parent()
    texts = {}
    for kernel in kernels:
        body.append(kernel)
        texts[kernel.sym_name.value] = llvm_ir.text_of(module).encode()
        kernel.erase()
    return texts


def is_kernel(function: ir.OpView) -> bool:
    return "nvvm.kernel" in function.attributes


class _Instrumenter:
    def __init__(self, module: ir.Operation, architecture: int) -> None:
        self.module, self.architecture = module, architecture
        # They tell the instructions apart, so that the emulator sees which threads run the same one.
        self.sites = itertools.count(1)

    def rewrite(self, function: llvm.LLVMFuncOp) -> None:
        function.sym_name = ir.StringAttr.get(_on_host(function.sym_name.value))
        in_kernel = is_kernel(function)
        for op in [each.operation for block in function.body for each in block]:
            name = op.name
            if name in _ACCESSES:
                self._check(op, *_ACCESSES[name])
            elif name == "llvm.call" or name.startswith(_FOREIGN):
                with ir.InsertionPoint(op):
                    self._redirect(op, in_kernel)
            elif name == "llvm.mlir.addressof" and op.attributes["global_name"].value == SHARED_ARRAY:
                with ir.InsertionPoint(op):
                    _replace(op, emit("llvm.inttoptr", op.result.type, _integer(tagged(0))))
        if in_kernel:
            self._fetch_parameters(function)

    def _check(self, op: ir.Operation, position: int, written: int | None) -> None:
        pointer = op.operands[position]
        if _is_local(pointer):
            return
        nbytes = _bytes_of((op.result if written is None else op.operands[written]).type)
        alignment = op.attributes["alignment"].value if "alignment" in op.attributes else nbytes
        with ir.InsertionPoint(op):
            numbers = map(_integer, (nbytes, alignment, int(written is not None), next(self.sites)))
            op.operands[position] = self._call("access", pointer.type, [pointer, *numbers])

    def _redirect(self, op: ir.Operation, in_kernel: bool) -> None:
        callee = op.attributes["callee"].value if op.name == "llvm.call" else ""
        if callee == ARCHITECTURE:
            _replace(op, _integer(self.architecture, "i32"))
            return
        if in_kernel and not callee.startswith("__nv_"):
            self._call("at", None, [_integer(next(self.sites))])
        if callee:
            op.attributes["callee"] = ir.FlatSymbolRefAttr.get(_on_host(callee))
        else:
            # A name has one signature, but an op with operands may have several.
            name = f"{op.name}.{next(self.sites)}" if op.operands else op.name
            _replace(op, self._call(name, op.result.type if op.results else None, list(op.operands)))

    def _fetch_parameters(self, kernel: llvm.LLVMFuncOp) -> None:
        entry, pointer = kernel.body.blocks[0], vector_type(POINTER)
        with ir.InsertionPoint.at_block_begin(entry):
            words = self._call("parameters", pointer, [])
            for at, argument in enumerate(entry.arguments):
                word = llvm.getelementptr(pointer, words, [], [at], vector_type("i64"), None)
                argument.replace_all_uses_with(llvm.load(argument.type, word))
        while entry.arguments:
            entry.erase_argument(0)
        for name in [each for each in kernel.attributes if each.startswith(("nvvm.", "gpu.", "arg_attrs"))]:
            del kernel.attributes[name]
        kernel.function_type = ir.TypeAttr.get(ir.Type.parse("!llvm.func<void ()>"))

    def _call(self, name: str, result: ir.Type | None, operands: Sequence[ir.Value]) -> ir.Value:
        return call_declared(self.module, f"gpu.{name}", result, operands)


def _on_host(symbol: str) -> str:
    for old, new in _PREFIXES.items():
        if symbol.startswith(old):
            return new + symbol.removeprefix(old)
    return symbol


def _integer(number: int, kind: str = "i64") -> ir.Value:
    return emit("llvm.mlir.constant", vector_type(kind), value=ir.IntegerAttr.get(vector_type(kind), number))


def _replace(op: ir.Operation, value: ir.Value) -> None:
    for result in op.results:
        result.replace_all_uses_with(value)
    op.erase()


def _is_local(pointer: ir.Value) -> bool:
    owner = pointer.owner
    if isinstance(owner, llvm.GEPOp):
        return _is_local(owner.base)
    return isinstance(owner, llvm.AllocaOp)


def _bytes_of(kind: ir.Type) -> int:
    if isinstance(kind, ir.VectorType):
        return math.prod(kind.shape) * _bytes_of(kind.element_type)
    return 8 if isinstance(kind, llvm.PointerType) else -(-kind.width // 8)
