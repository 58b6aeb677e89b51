"""Instruments the kernels of version-1 files, which hold the plain LLVM IR that their PTX was made from.

That compiler's output is fixed, so these patterns cover all of it.
"""

from __future__ import annotations

import re

from devir.runtime.cuda.emulator.state import tagged

_DECLARATIONS = """
declare ptr @gpu.parameters()
declare ptr @gpu.access(ptr, i64, i64, i64, i64)
declare void @gpu.at(i64)
declare void @gpu.nvvm.barrier()
"""
_KERNEL = re.compile(r"^define ptx_kernel void @([\w$.]+)\((.*?)\)[^\n]*\{\n(.*?)^\}", re.M | re.S)
_SHARED = re.compile(r"^@([\w$.]+)_shared = .*addrspace\(3\) global \[(\d+) x i8\]", re.M)
_TYPE = r"(?:<(?P<lanes>\d+) x )?(?P<element>\w+)>?"
_ACCESSES = [
    re.compile(rf"(?P<head>%\S+ = load {_TYPE}, ptr )(?P<pointer>.*)(?P<tail>, align (?P<align>\d+).*)"),
    re.compile(rf"(?P<head>store {_TYPE} .*?, ptr )(?P<pointer>.*)(?P<tail>, align (?P<align>\d+).*)"),
    re.compile(
        rf"(?P<head>%\S+ = (?:atomicrmw \w+|cmpxchg) ptr )(?P<pointer>%[\w.]+)"
        rf"(?P<tail>, {_TYPE} .*, align (?P<align>\d+).*)"
    ),
]
_FLOAT_BITS = {"float": 32, "double": 64}


def instrument(module: str) -> dict[str, tuple[str, int]]:
    """Each kernel as a module of its own, and the bytes of its static shared memory."""
    shared = dict(_SHARED.findall(module))
    module = module.replace("@__nv_", "@").replace("@llvm.nvvm.", "@gpu.nvvm.")
    module = module.replace("barrier.cta.sync.aligned.all(i32 0)", "barrier()")
    module = re.sub(r"addrspacecast \(ptr addrspace\(3\) \S+ to", f"inttoptr (i64 {tagged(0)} to", module)
    declared = re.findall(r"^declare [^@]*@(?!llvm\.|gpu\.nvvm\.barrier).*\)", module, re.M)
    return {
        name: ("\n".join([_DECLARATIONS, *declared, *_function(name, *parts)]), int(shared.get(name, 0)))
        for name, *parts in _KERNEL.findall(module)
    }


def _function(name: str, parameters: str, body: str) -> list[str]:
    kinds = [part.split()[0] for part in parameters.split(",")]
    lines = [f"define void @{name}() {{", "start:", "%parameters = call ptr @gpu.parameters()"]
    for at, kind in enumerate(kinds):
        lines += [
            f"%word{at} = getelementptr i64, ptr %parameters, i64 {at}",
            f"%{at} = load {kind}, ptr %word{at}",
        ]
    # Values are numbered from the parameters on, and the entry block has the next number.
    lines += [f"br label %{len(kinds)}", f"{len(kinds)}:"]
    variables = set(re.findall(r"(%\S+) = alloca ", body))
    for site, line in enumerate(map(str.strip, body.splitlines()), 1):
        access = next(filter(None, (pattern.fullmatch(line) for pattern in _ACCESSES)), None)
        if access and access["pointer"] not in variables:
            bits = _FLOAT_BITS.get(access["element"]) or int(access["element"][1:])
            nbytes, writes = -(-bits * int(access["lanes"] or 1) // 8), int(" = load " not in line)
            arguments = (
                f"ptr {access['pointer']}, i64 {nbytes}, i64 {access['align']}, i64 {writes}, i64 {site}"
            )
            lines.append(f"%address{site} = call ptr @gpu.access({arguments})")
            line = f"{access['head']}%address{site}{access['tail']}"
        elif "@gpu.nvvm." in line:
            lines.append(f"call void @gpu.at(i64 {site})")
        lines.append(line)
    return [*lines, "}"]
