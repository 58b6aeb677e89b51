"""A program that spans the CPU and a GPU: its IR before and after lowering, and a checked run."""

import contextlib
import re

import numpy as np

import devir
from devir.dialect.parse.reader import parse
from devir.lowering.framework.manager import run_passes
from devir.lowering.pipeline import pipeline
from devir.lowering.placement.phase import placement_passes
from devir.runtime.cuda.machines import machine

SOURCE = """\
!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
func.func @main(%x: !host) -> !host {
  %two = arith.constant 2.0 : f64
  %w = "devir.constant"() {value = dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>} : () -> !gpu
  %0 = "devir.mul_tensor"(%x, %two) : (!host, f64) -> !gpu
  %1 = "devir.add"(%0, %w) : (!gpu, !gpu) -> tensor<4xf32>
  %2 = "devir.copy"(%1) : (tensor<4xf32>) -> !host
  %3 = "devir.tanh"(%2) : (!host) -> !host
  return %3 : !host
}"""


def show(title: str, text: object) -> None:
    print(f"\n=== {title} ===\n{text}")


def main() -> None:
    show("The program: each tensor's device is part of its type, or left open", SOURCE)

    module = parse(SOURCE)
    run_passes(module, pipeline(module, placement_passes(None, None, "insert")))
    with module.editing():
        host_function = re.sub(r'memref<\?xi8, #devir.device<"(.*?)">>', r"buffer<\1>", str(module.entry()))
    show("Lowered: the host function's buffers, copies, events and launches (types shortened)", host_function)

    gpus: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    try:
        machine()
    except devir.Error as error:
        show("No GPU, so one is emulated", error)
        gpus = devir.emulate_cuda(count=1)

    program, x = devir.compile(module), np.array([-1.0, -0.75, -1.5, -2.25], np.float32)
    expected = np.tanh(x * 2 + [1, 2, 3, 4])
    with gpus:
        result = program(x)
        show(f"Run on the CPU and cuda:0 ({machine().driver.properties(0)})", program.profile(x))
    show("Result", f"devir: {result}\nNumPy: {expected.astype(np.float32)}")
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    print("They agree.")


if __name__ == "__main__":
    main()
