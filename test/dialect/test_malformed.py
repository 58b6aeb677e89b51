"""Whatever the reader is given, it answers with a module or with a diagnostic."""

import random

import pytest

from devir.dialect.definition.op import OPS, fields_of
from devir.dialect.definition.structural import STRUCTURAL_OPS
from devir.dialect.diagnostics import CompileError
from devir.dialect.parse import reader

TENSORS = [
    f"tensor<{shape}{element}>"
    for shape in ("", "0x", "2x", "?x", "2x2x", "?x?x", "2x?x2x")
    for element in ("f32", "f32", "i64", "i1")
]
OTHER_TYPES = [
    *("index", "index", "index", "i1", "i64", "f64", "f32", "none", "vector<2xf32>", "tensor<*xf32>"),
    *("tensor<2xindex>", "tensor<2xcomplex<f32>>", 'tensor<2xf32, "cpu">', "tensor<2xf32, #devir.device<1>>"),
    *("memref<2xf32>", "memref<2xf32, 1>", 'memref<?xi8, #devir.device<"cpu">>', "memref<*xi8>"),
]
VALUES = [
    *("0", "0", "1", "1", "2", "-1", "9223372036854775807", "-9223372036854775808", "1 : i128", "0 : index"),
    *(
        "18446744073709551615 : ui64",
        "0 : i0",
        "true",
        "false",
        "1.5",
        "1.0 : f128",
        "0x7FF8000000000000 : f64",
    ),
    *('"{}"', '""', "unit", "f32", "@a", "[]", "[0]", "[0]", "[1, 0]", "[-1]", "[0, 0]", "[true]", "[[0]]"),
    *("loc(unknown)", '[loc("a")]', "array<bf16: 1.0>", "dense<(1, 2)> : tensor<1xcomplex<i32>>"),
    *("array<i64>", "array<i64: 0>", "array<i32: 0>", "{}", "dense<1.0> : tensor<2xf32>"),
    *("dense<1> : vector<2xi64>", "dense<[true, false]> : tensor<2xi1>", "dense<> : tensor<0xbf16>"),
    *("dense<1> : tensor<2xi4>", 'dense<1> : memref<2xi8, #devir.device<"cpu">>'),
    *('dense<1.0> : memref<2xbf16, #devir.device<"cpu">>', "sparse<[[0]], [1.0]> : tensor<2xf32>"),
]
REGIONS = [
    *("({})", "({^b:})", "({}, {})", '({"devir.yield"() : () -> ()})'),
    '({"devir.yield"() : () -> ()\n"devir.yield"() : () -> ()})',
]


def random_op(rng, name):
    def types(count):
        return [rng.choice(TENSORS if rng.random() < 0.75 else OTHER_TYPES) for _ in range(count)]

    if name in OPS:
        keys = [field.name for field in fields_of(OPS[name]) if field.name not in ("shape", "dtype")]
        arity = OPS[name].arity
    else:
        keys, arity = [field.name for field in STRUCTURAL_OPS[name].attribute_fields()], rng.randrange(3)
    arguments = types(arity) + ["index"] * rng.choice([0, 0, 1, 2]) + types(rng.random() < 0.1)
    attributes = ", ".join(f"{key} = {rng.choice(VALUES)}" for key in keys if rng.random() < 0.9)
    region = rng.choice(REGIONS) if name == "devir.fused" or rng.random() < 0.05 else ""
    results = ", ".join(types(rng.choice([1] * 10 + [0, 2])))
    return f"""
        func.func @main({", ".join(f"%{at}: {kind}" for at, kind in enumerate(arguments))}) {{
          "{name}"({", ".join(f"%{at}" for at in range(len(arguments)))}) {region} {{{attributes}}}
              : ({", ".join(arguments)}) -> ({results})
          return
        }}"""


def outcome(source):
    try:
        return str(reader.parse(source))
    except CompileError as error:
        assert all(diagnostic.position for diagnostic in error.diagnostics), source
        assert "error: internal error" not in str(error), source
        return str(error)


def test_no_verifier_raises(monkeypatch):
    context = reader.new_context()
    monkeypatch.setattr(reader, "new_context", lambda: context)
    rng = random.Random(0)
    answers = [outcome(random_op(rng, name)) for name in [*OPS, *STRUCTURAL_OPS] for _ in range(50)]
    assert sum("' op " in answer for answer in answers) > len(answers) / 2


SAMPLE = """
!t = tensor<?x2xf32, #devir.device<"cuda:0">>
func.func @main(%x: !t {devir.name = "x", devir.sizes = ["n", "2"]}) -> !t
    attributes {devir.symbols = {n = {min = 1, max = 9}}} {
  %w = "devir.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> tensor<2xf32>
  %0 = "devir.add"(%x, %w) : (!t, tensor<2xf32>) -> !t
  %1 = "devir.flip"(%0) {dims = [1]} : (!t) -> !t
  return %1 : !t
}
"""


@pytest.mark.parametrize("form", ["text", "bytecode"])
def test_damaged_files(form):
    whole = SAMPLE.encode() if form == "text" else reader.parse(SAMPLE).bytecode()
    rng = random.Random(0)
    answers = []
    for _ in range(60):
        damaged = bytearray(whole)
        at = rng.randrange(4, len(whole))
        if rng.random() < 0.1:
            del damaged[at:]
        else:
            damaged[at] = rng.choice([rng.randrange(256), rng.choice(whole)])
        answers.append(outcome(bytes(damaged)))
    assert sum("error: " in answer for answer in answers) > len(answers) / 2
