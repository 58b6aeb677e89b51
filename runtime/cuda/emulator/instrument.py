"""Rewrites the LLVM IR of GPU kernels into host functions that `threads.ll` can run.

A kernel becomes `ptr kernel(ptr launch, ptr parameters)`, which starts one thread. Every load and store asks
for its address first. A kernel with barriers or shuffles becomes a coroutine that stops at each of them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from devir.runtime.errors import ExecutionError

TAG_SHIFT, BIAS = 48, 1 << 47

_DECLARATIONS = """
declare i32 @devir_register(ptr, i64)
declare ptr @devir_access(ptr, ptr, i64, i64, i1 zeroext)
declare ptr @devir_frame(ptr, i64)
declare void @devir_stop(ptr, i64, i32)
declare i32 @devir_received(ptr, i32)
"""
_COROUTINE_START = """\
%coroutine = call token @llvm.coro.id(i32 64, ptr null, ptr null, ptr null)
%frame_bytes = call i64 @llvm.coro.size.i64()
%frame = call ptr @devir_frame(ptr %launch, i64 %frame_bytes)
%handle = call ptr @llvm.coro.begin(token %coroutine, ptr %frame)"""
_COROUTINE_END = """\
leave:
call void @llvm.coro.end(ptr %handle, i1 false, token none)
ret ptr %handle"""
# The fields of %Launch that hold the special registers.
_REGISTERS = {"tid": 3, "ctaid": 4, "ntid": 5, "nctaid": 6}

_KERNEL = re.compile(r"^define ptx_kernel void @([\w$.]+)\((.*?)\)[^\n]*\{\n(.*?)^\}", re.M | re.S)
_SHARED = re.compile(r"^(@[\w$.]+) = .*addrspace\(3\) global \[(\d+) x i8\].*$", re.M)
_TYPE = r"(?:<(?P<lanes>\d+) x )?(?P<element>\w+)>?"
_ACCESS = [
    re.compile(rf"(?P<head>%\S+ = load {_TYPE}, ptr )(?P<pointer>.*)(?P<tail>, align (?P<align>\d+).*)"),
    re.compile(rf"(?P<head>store {_TYPE} .*?, ptr )(?P<pointer>.*)(?P<tail>, align (?P<align>\d+).*)"),
    re.compile(
        rf"(?P<head>%\S+ = (?:atomicrmw \w+|cmpxchg) ptr )(?P<pointer>%[\w.]+)"
        rf"(?P<tail>, {_TYPE} .*, align (?P<align>\d+).*)"
    ),
]
_REGISTER = re.compile(r"(%\S+) = call .*@llvm\.nvvm\.read\.ptx\.sreg\.(n?tid|n?ctaid)\.x\(\)")
_SHUFFLE = re.compile(r"(%\S+) = call i32 @llvm\.nvvm\.shfl\.sync\.bfly\.i32\(i32 \S+, (i32 \S+), (i32 \S+),")
_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}


@dataclass(frozen=True)
class HostKernel:
    source: str
    shared_bytes: int


def tagged(region: int) -> int:
    """The pointer that a kernel has for the start of a region."""
    return ((region + 1) << TAG_SHIFT) + BIAS


def instrument(module: str) -> dict[str, HostKernel]:
    """Each kernel of `module`, as a module of its own."""
    shared = {name: int(size) for name, size in _SHARED.findall(module)}
    # libdevice has the functions of the C library, under a prefix.
    module = module.replace("@__nv_", "@")
    declared = re.findall(r"^declare [^@]*@(?!llvm\.).*\)", module, re.M)
    kernels = {}
    for name, parameters, body in _KERNEL.findall(module):
        used = set(re.findall(r"ptr addrspace\(3\) (@[\w$.]+)", body))
        if len(used) > 1:
            raise ExecutionError(f"kernel {name} has several shared arrays; an emulated GPU allows it one")
        body = re.sub(r"addrspacecast \(ptr addrspace\(3\) \S+ to", f"inttoptr (i64 {tagged(0)} to", body)
        function = _Function(name).rewrite([part.split()[0] for part in parameters.split(",")], body)
        kernels[name] = HostKernel(
            "\n".join([_DECLARATIONS, *declared, function]), sum(map(shared.__getitem__, used))
        )
    return kernels


class _Function:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: list[str] = []
        self.variables: set[str] = set()
        self.block = ""
        # For each block that was split, its last piece.
        self.exits: dict[str, str] = {}

    def rewrite(self, parameters: list[str], body: str) -> str:
        # Values are numbered from the parameters on, and the entry block has the next number.
        self.block = str(len(parameters))
        for line in body.splitlines():
            self._add(line.strip())
        text = re.sub(
            r", %([\w.]+) \]", lambda edge: f", %{self.exits.get(edge[1], edge[1])} ]", "\n".join(self.lines)
        )
        start = [
            f"%word{at} = getelementptr i64, ptr %parameters, i64 {at}\n%{at} = load {kind}, ptr %word{at}"
            for at, kind in enumerate(parameters)
        ]
        waits = bool(self.exits)
        return "\n".join(
            [
                f"define ptr @{self.name}(ptr %launch, ptr %parameters) {'presplitcoroutine' * waits} {{",
                "start:",
                _COROUTINE_START * waits,
                *start,
                f"br label %{len(parameters)}\n{len(parameters)}:",
                text,
                _COROUTINE_END if waits else "leave:\nret ptr null",
                "}",
            ]
        )

    def _add(self, line: str) -> None:
        if label := re.match(r"([\w.]+):", line):
            self.block = label[1]
        elif " = alloca " in line:
            self.variables.add(line.split()[0])
        elif line == "ret void":
            line = "br label %leave"
        elif access := next(filter(None, (pattern.fullmatch(line) for pattern in _ACCESS)), None):
            line = line if access["pointer"] in self.variables else self._checked(access)
        elif register := _REGISTER.match(line):
            line = f"{register[1]} = call i32 @devir_register(ptr %launch, i64 {_REGISTERS[register[2]]})"
        elif shuffle := _SHUFFLE.match(line):
            stop = self._stop(-len(self.lines) - 1, shuffle[2])
            line = f"{stop}\n{shuffle[1]} = call i32 @devir_received(ptr %launch, {shuffle[3]})"
        elif "@llvm.nvvm.barrier" in line:
            line = self._stop(len(self.lines) + 1, "i32 0")
        elif re.search(r"@llvm\.(nvvm|mem|masked)|^store | = (load|atomicrmw|cmpxchg) | asm ", line):
            raise ExecutionError(f"an emulated GPU cannot run this instruction of kernel {self.name}: {line}")
        self.lines.append(line)

    def _checked(self, access: re.Match[str]) -> str:
        bits = _FLOAT_BITS.get(access["element"]) or int(access["element"][1:])
        nbytes, address = -(-bits * int(access["lanes"] or 1) // 8), f"%address{len(self.lines)}"
        writes = str(" = load " not in access["head"]).lower()
        arguments = f"ptr {access['pointer']}, i64 {nbytes}, i64 {access['align']}, i1 zeroext {writes}"
        check = f"{address} = call ptr @devir_access(ptr %launch, {arguments})"
        return f"{check}\n{access['head']}{address}{access['tail']}"

    def _stop(self, site: int, offered: str) -> str:
        resumed = self.exits[self.block] = f"resumed{abs(site)}"
        return (
            f"call void @devir_stop(ptr %launch, i64 {site}, {offered})\n"
            f"%{resumed}.state = call i8 @llvm.coro.suspend(token none, i1 false)\n"
            f"switch i8 %{resumed}.state, label %leave [i8 0, label %{resumed}]\n"
            f"{resumed}:"
        )
