"""From MLIR to llvmlite, which has the code generators."""

from __future__ import annotations

import functools
import re
import struct
from typing import Any

from devir.dialect.mlir import PassManager, ir, llvm, llvm_text
from devir.runtime.cpu.llvm import binding

TO_LLVM = (
    "convert-scf-to-cf,convert-vector-to-llvm,convert-math-to-llvm,convert-arith-to-llvm,"
    "convert-func-to-llvm,convert-cf-to-llvm,reconcile-unrealized-casts"
)
_FROM_INTEGERS = ("arith.bitcast", "arith.sitofp", "arith.uitofp")


@functools.cache
def target_machine(triple: str, cpu: str, features: str = "") -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")


def translate(module: ir.Operation, pipeline: str = TO_LLVM) -> Any:
    """An llvmlite module of what `pipeline` makes of `module`, which it changes."""
    module.verify()  # MLIR's passes may crash on invalid IR.
    passes = PassManager.parse(f"{module.name}({pipeline})")
    passes.enable_verifier(False)
    _hide_float_literals(module)
    passes.run(module)
    return binding.parse_assembly(text_of(module), binding.create_context())


def text_of(module: ir.Operation) -> str:
    """The LLVM IR of a module that is in the LLVM dialect, as llvmlite can read it."""
    text = llvm_text(module)
    # Intrinsics get their attributes anew, and the two LLVMs do not know the same ones.
    text = re.sub(r"^(declare .* @llvm\..*\)) #\d+$", r"\1", text, flags=re.MULTILINE)
    used = set(re.findall(r" #(\d+)", re.sub(r"^attributes .*$", "", text, flags=re.MULTILINE)))
    return re.sub(
        r"^attributes #(\d+) .*$", lambda line: line[0] if line[1] in used else "", text, flags=re.MULTILINE
    )


def optimize(module: Any, machine: Any, level: int = 2) -> None:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=level)
    # Kernels come vectorized and unrolled.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    options.loop_interleaving = False
    builder = binding.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    try:
        passes.run(module, builder)
    finally:
        # llvmlite never frees a pass manager, since the wrong base class answers for `_dispose`.
        binding.NewPassManager._dispose(passes)
        passes.detach()


def _folds(value: ir.Value) -> bool:
    """Whether translation may make a literal of it."""
    pending, seen = [value], {value}
    while pending:
        owner = pending.pop().owner
        if isinstance(owner, ir.Block) or not owner.operation.name.startswith(("arith.", "vector.")):
            return False
        pending += set(owner.operands) - seen
        seen.update(owner.operands)
    return True


def _hide_float_literals(module: ir.Operation) -> None:
    """MLIR's LLVM prints floats in a form that llvmlite's older one rejects, so they cross as frozen bits."""
    constants: list[ir.Operation] = []
    conversions: list[ir.Operation] = []

    def note(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "arith.constant" and isinstance(operation.result.type, ir.FloatType):
            constants.append(operation)
        elif operation.name in _FROM_INTEGERS and _folds(operation.operands[0]):
            conversions.append(operation)
        return ir.WalkResult.ADVANCE

    module.walk(note)
    for conversion in conversions:
        with conversion.location, ir.InsertionPoint(conversion):
            conversion.operands[0] = llvm.freeze(conversion.operands[0])
    for constant in constants:
        float_type, value = constant.result.type, constant.attributes["value"].value
        codes = {32: "fi", 64: "dq"}[float_type.width]
        (bits,) = struct.unpack(codes[1], struct.pack(codes[0], value))
        with constant.location, ir.InsertionPoint(constant):
            integer = ir.IntegerType.get_signless(float_type.width)
            frozen = llvm.freeze(llvm.ConstantOp(integer, ir.IntegerAttr.get(integer, bits)).result)
            constant.result.replace_all_uses_with(llvm.bitcast(float_type, frozen))
        constant.erase()
