"""A program that spans the CPU and a GPU: its IR before and after two passes, and a checked run."""

import contextlib
import re

import numpy as np

import devir
from devir.runtime.cuda.machines import machine

TYPES = {
    "!host": 'tensor<4xf32, #devir.device<"cpu">>',
    "!gpu": 'tensor<4xf32, #devir.device<"cuda:0">>',
    "!gpu_scalar": 'tensor<f32, #devir.device<"cuda:0">>',
}
FUNCTION = """\
func.func @main(%x: !host, %s: f64) -> !gpu {
  %0 = "devir.mul_tensor"(%x, %s) : (!host, f64) -> !gpu
  return %0 : !gpu
}"""
SOURCE = "".join(f"{alias} = {type_}\n" for alias, type_ in TYPES.items()) + FUNCTION
PASSES = ["replace-mul-tensor-with-mul-and-full", "insert-device-copies"]


def show(title: str, text: object) -> None:
    print(f"\n=== {title} ===\n{text}")


def abbreviated(module: devir.Module) -> str:
    """Its function, with the aliases that MLIR's printer spells out, and without the reason for each copy."""
    text = "\n".join(line.removeprefix("  ") for line in str(module).splitlines()[1:-1])
    for alias, type_ in TYPES.items():
        text = text.replace(type_, alias)
    return re.sub(r' {devir.reason = ".*?"}', "", text)


def main() -> None:
    show("The device is part of the type. This op runs on the GPU, but %x is on the CPU", SOURCE)
    module = devir.to_ir(SOURCE, passes=PASSES)
    show("mul_tensor becomes mul and full, and %x is copied to the GPU", abbreviated(module))
    print(f"\nThat is: devir-opt {' '.join(f'--{name}' for name in PASSES)}")

    program = devir.compile(module)
    show("What the compiled program does on each device", program.explain())

    gpus: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    try:
        machine()
    except devir.Error as error:
        show("No GPU, so one is emulated", error)
        gpus = devir.emulate_cuda(count=1)

    x = np.array([1, 2, 3, 4], np.float32)
    with gpus:
        result = program(x, 2.5).to("cpu").numpy()
        show(
            f"The result from cuda:0 ({machine().driver.properties(0)})", f"devir: {result}\nNumPy: {x * 2.5}"
        )
    np.testing.assert_array_equal(result, x * 2.5)
    print("They agree.")


if __name__ == "__main__":
    main()
