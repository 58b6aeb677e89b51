"""Valid IR that neither the builder nor the importer would write."""

import numpy as np
import pytest

import devir

X = np.arange(4, dtype=np.float32)
NEGATE = '%r = "devir.neg"(%x) : (!t) -> !t'


def function(body, arguments="%x: !t", before="", attributes=""):
    return f"""!t = tensor<?xf32, #devir.device<"cpu">>
        {before}
        func.func @main({arguments}) -> !t {attributes} {{
          {body}
          return %r : !t
        }}"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            function("""%c = arith.constant dense<2.0> : tensor<f32>
                %r = "devir.add"(%x, %c) : (!t, tensor<f32>) -> !t"""),
            "'arith.constant' op cannot be compiled; use devir ops",
        ),
        (
            function("""%c = arith.constant 4611686018427387904 : index
                %s = arith.muli %c, %c : index
                %r = "devir.mul_tensor"(%x, %s) : (!t, index) -> !t"""),
            "overflows 64 bits",
        ),
        (function(NEGATE, before="func.func private @cpu_kernels()"), "@cpu_kernels is kept for the kernels"),
        (function("", "%r: !t", attributes="attributes {devir.lowered}"), "with 'devir_host.export'"),
        (
            function(NEGATE, '%y: !t {devir.sizes = ["n"]}, %x: !t {devir.sizes = ["(n - 8) // (n - 6)"]}'),
            "divided by n - 6, which may be negative",
        ),
    ],
)
def test_it_is_refused_with_the_cause(text, message):
    with pytest.raises(devir.Error, match=message):
        devir.compile(text)(X)


def test_a_kernel_and_the_host_agree_on_a_division_by_zero():
    builder = devir.Builder()
    n, m = (builder.input(name, (name,)).shape[0] for name in "nm")
    program = devir.compile(builder.finish(builder.arange(n // m + 1).sum()))
    assert [program(X, X[:length]) for length in (0, 1, 2)] == [0, 10, 3]
