"""Writes a plan as the `DevirProgram` that devir/runner.h executes."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import llvmlite.binding as llvm
from llvmlite import ir

from devir.runtime import plan
from devir.runtime.call.arguments import expected
from devir.runtime.errors import ArgumentError
from devir.runtime.execute.words import to_word
from devir.runtime.interop.shim import get_include

_WORD, _BYTE = ir.IntType(64), ir.IntType(8)


@functools.cache
def _runner() -> tuple[int, dict[str, int]]:
    """The header's version and opcodes."""
    header = Path(get_include(), "devir", "runner.h").read_text()
    names = dict.fromkeys(re.findall(r"DEVIR_OP_(\w+)", header))
    (version,) = re.findall(r"#define DEVIR_RUNNER_VERSION (\d+)", header)
    return int(version), {name: number for number, name in enumerate(names)}


class Tables:
    """`code` holds numbers, and the names of kernels where their addresses go."""

    def __init__(self, host: plan.Plan, weight_offsets: Mapping[str, int]) -> None:
        self.plan = host
        self.code: list[int | str] = []
        self._text = bytearray()
        self._weight_offsets = weight_offsets
        for position, argument in enumerate(host.arguments):
            self._argument(position, argument)
        # Memory comes after every check, and after all the arithmetic that sizes it.
        for binding in sorted(host.bindings, key=lambda each: isinstance(each, plan.Arena | plan.View)):
            self._binding(binding)
        nbytes = {step.slot: step.nbytes for step in host.steps if isinstance(step, plan.Allocate)}
        for position, result in enumerate(host.results):
            if result.device is not None:
                self._emit(
                    "RESULT", result.slot, position, nbytes[result.slot], result.dtype.value, *result.shape
                )
        self._steps([step for step in host.steps if not isinstance(step, plan.Allocate)])
        for position, result in enumerate(host.results):
            if result.device is None:
                self._emit("SCALAR_RESULT", result.slot, position)
        self._emit("END")

    def _emit(self, name: str, *operands: int | str) -> None:
        opcode = _runner()[1].get(name.upper().replace(" ", "_"))
        if opcode is None:
            raise ArgumentError(f"the program has a step '{name}' that only Python can run; use devir.load")
        self.code += [opcode, len(operands), *operands]

    def _string(self, text: str) -> int:
        offset = len(self._text)
        self._text += text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"
        return offset

    def _argument(self, position: int, argument: plan.Argument) -> None:
        if argument.device is None:
            self._emit("SCALAR", argument.slot, position)
            return
        texts = self._string(argument.name), self._string(expected(argument))
        sizes = (-1 if size is None else size for size in argument.shape)
        self._emit("TENSOR", argument.slot, position, *texts, argument.dtype.value, *sizes)

    def _binding(self, binding: plan.Binding) -> None:
        match binding:
            case plan.Literal(slot, value):
                self._emit("LITERAL", slot, int(to_word(value)))
            case plan.Dim(slot, argument, dim):
                self._emit("DIM", slot, argument, dim)
            case plan.Arithmetic(slot, operation, operands):
                self._emit(operation, slot, *operands)
            case plan.Check(condition, parts, values):
                pairs = itertools.zip_longest(map(self._string, parts), values[: len(parts)])
                self._emit("CHECK", condition, *(word for pair in pairs for word in pair if word is not None))
            case plan.Weight(slot, name):
                self._emit("WEIGHT", slot, self._weight_offsets[name])
            case plan.Arena(slot, nbytes):
                if sum(isinstance(each, plan.Arena) for each in self.plan.bindings) > 1:
                    raise ArgumentError("the program has several arenas, which only Python can run")
                self._emit("ARENA", slot, nbytes)
            case plan.View(slot, arena, offset):
                self._emit("VIEW", slot, arena, offset)
            case _:
                self._emit(type(binding).__name__)

    def _steps(self, steps: Sequence[plan.Step]) -> None:
        """Launches go to the pool in runs, each of which ends with the first one that can fault."""
        commands: list[int | str] = []
        for step, following in itertools.pairwise([*steps, None]):
            if isinstance(step, plan.CpuLaunch):
                commands += [step.kernel, step.items, step.grain, len(step.arguments), *step.arguments]
                if step.faults or not isinstance(following, plan.CpuLaunch):
                    where = f"{step.location}: " if step.location else ""
                    faults = [self._string(where + fault) for fault in step.faults]
                    self._emit("LAUNCH", len(faults), *faults, *commands, 0)
                    commands = []
            elif isinstance(step, plan.Copy):
                self._emit("COPY", step.target, step.source, step.nbytes)
            else:
                self._emit(type(step).__name__)

    def object_code(self, symbol: str, triple: str, weight_facts: Sequence[int]) -> bytes:
        """`weight_facts` are the file's size and its two sums."""
        module = ir.Module()

        def address(name: str) -> ir.Value:
            found = module.globals.get(name) or ir.Function(module, ir.FunctionType(ir.VoidType(), []), name)
            return found.ptrtoint(_WORD)

        def words(values: Sequence[int | str]) -> ir.Constant:
            items = [address(value) if isinstance(value, str) else _WORD(value) for value in values]
            return ir.ArrayType(_WORD, len(items))(items)

        def define(name: str, value: ir.Constant) -> None:
            variable = ir.GlobalVariable(module, value.type, name)
            variable.initializer, variable.global_constant, variable.align = value, True, 8

        define("devir.text", ir.ArrayType(_BYTE, len(self._text) + 1)(self._text + b"\0"))
        define("devir.code", words(self.code))
        counts = self.plan.slots, len(self.plan.arguments), len(self.plan.results)
        pointers = "devir.text", "devir_pool_create", "devir_run", "devir.code"
        define(symbol, words([_runner()[0], *counts, *weight_facts, *pointers]))
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
        return machine.emit_object(llvm.parse_assembly(str(module), llvm.create_context()))
