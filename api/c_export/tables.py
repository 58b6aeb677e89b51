"""Writes a program's plans as the `DevirProgram` that devir/runner.h executes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm
from llvmlite import ir

from devir.runtime import plan
from devir.runtime.call.arguments import expected
from devir.runtime.errors import ArgumentError
from devir.runtime.execute.weights import padded
from devir.runtime.plan.records import without_folders
from devir.runtime.plan.words import to_word

_WORD, _BYTE = ir.IntType(64), ir.IntType(8)


# As in devir/runner.h, which a test compares them with.
RUNNER_VERSION = 1
OPCODES = (
    *("END", "TENSOR", "SCALAR", "LITERAL", "DIM", "CHECK", "WEIGHT", "ARENA", "VIEW", "RESULT"),
    *("SCALAR_RESULT", "COPY", "LAUNCH"),
    *("ADDI", "SUBI", "MULI", "FLOORDIVSI", "CEILDIVSI", "DIVSI", "REMSI", "MINSI", "MAXSI", "ANDI", "ORI"),
    *("XORI", "INDEX_CAST", "INDEX_CASTUI", "EXTUI", "SITOFP", "ADDF", "SUBF", "MULF", "DIVF", "NEGF"),
    *("SELECT", "CMPI_EQ", "CMPI_NE", "CMPI_SLT", "CMPI_SLE", "CMPI_SGT", "CMPI_SGE"),
    *("STATE", "SET_STATE", "WRITTEN", "FPTOSI"),
)


class Tables:
    """`code` holds numbers, and the names of kernels where their addresses go.

    `starts` says where in it each entry begins. The lists at `opening` and `resetting` fill the state with
    the values that it had when it was exported, and with its first ones.
    """

    def __init__(
        self, plans: Sequence[plan.Plan], weights: Mapping[str, int], saved: Mapping[str, int]
    ) -> None:
        """`weights` and `saved` are the offsets of the weights and of the state's values in the file."""
        self.plans = plans
        self.code: list[int | str] = []
        self._text = bytearray()
        self._weight_offsets = weights
        states = {each.name: each for host in plans for each in host.bindings if isinstance(each, plan.State)}
        *offsets, self.state_bytes = itertools.accumulate(
            (padded(max(each.nbytes, 1)) for each in states.values()), initial=0
        )
        self._state_offsets = dict(zip(states, offsets, strict=True))
        self.starts = {host.name: self._entry(host) for host in plans}
        first = {name: weights[each.initial] for name, each in states.items() if each.initial is not None}
        self.opening, self.resetting = (
            self._filling(states, values) for values in (first | dict(saved), first)
        )

    def _filling(self, states: Mapping[str, plan.State], values: Mapping[str, int]) -> int:
        start = len(self.code)
        for name, offset in values.items():
            self._emit("SET_STATE", self._state_offsets[name], offset, states[name].nbytes)
        self._emit("END")
        return start

    def _entry(self, host: plan.Plan) -> int:
        start = len(self.code)
        if sum(isinstance(each, plan.Arena) for each in host.bindings) > 1:
            raise ArgumentError("the program has several arenas, which only Python can run")
        for position, argument in enumerate(host.arguments):
            self._argument(position, argument)
        tensors = [position for position, argument in enumerate(host.arguments) if argument.device]
        for position in tensors:
            if (argument := host.arguments[position]).written:
                self._emit(
                    "WRITTEN",
                    position,
                    self._string(argument.name),
                    *(at for at in tensors if at != position),
                )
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
        return start

    def _emit(self, name: str, *operands: int | str) -> None:
        if (opcode := name.upper().replace(" ", "_")) not in OPCODES:
            raise ArgumentError(f"the program has a step '{name}' that only Python can run; use devir.load")
        self.code += [OPCODES.index(opcode), len(operands), *operands]

    def _string(self, text: str) -> int:
        offset = len(self._text)
        self._text += without_folders(text).replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"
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
                self._emit("ARENA", slot, nbytes)
            case plan.View(slot, arena, offset):
                self._emit("VIEW", slot, arena, offset)
            case plan.State(slot, name):
                self._emit("STATE", slot, self._state_offsets[name])

    def _steps(self, steps: Sequence[plan.Step]) -> None:
        """Launches go to the pool in runs, each of which ends with the first one that can fault."""
        commands: list[int | str] = []
        for step, following in itertools.pairwise([*steps, None]):
            if isinstance(step, plan.Launch):
                commands += [step.kernel, *step.geometry, len(step.arguments), *step.arguments]
                if step.faults or not isinstance(following, plan.Launch):
                    faults = [self._string(str(step.error(at))) for at, _ in enumerate(step.faults, 1)]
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
        counts = map(
            max,
            zip(*((each.slots, len(each.arguments), len(each.results)) for each in self.plans), strict=True),
        )
        pointers = "devir.text", "devir_pool_create", "devir_run", "devir.code"
        define(symbol, words([RUNNER_VERSION, *counts, *weight_facts, *pointers]))
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
        return machine.emit_object(llvm.parse_assembly(str(module), llvm.create_context()))
