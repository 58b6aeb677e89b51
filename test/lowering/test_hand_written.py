"""Valid IR that neither the builder nor the importer would write."""

import numpy as np
import pytest

import devir
from devir.dialect.parse import reader
from devir.lowering.framework.manager import run_passes
from devir.lowering.passes.host.lower_to_host import LowerToHost
from devir.lowering.passes.prepare.decompose import Decompose
from devir.lowering.passes.prepare.fuse import Fuse
from devir.lowering.passes.prepare.prepare_layouts import PrepareLayouts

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
        (function("", "%r: !t", attributes="attributes {devir.lowered}"), "with 'devir_host.to_tensor'"),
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


def as_one_region(compute):
    builder = devir.Builder()
    with builder.on("cpu"):
        module = builder.finish(compute(builder.input("x", (16, 16), device="cpu")))
    with module.editing():
        run_passes(module, [Decompose(), PrepareLayouts()])
    _, header, *body, last, _, _ = str(module).strip().split("\n")
    _, value, _, kind = last.split(maxsplit=3)
    return reader.parse(
        "\n".join([header, '%r = "devir.fused"() ({', *body, f'"devir.yield"({value}) : ({kind}) -> ()'])
        + f"\n}}) : () -> {kind}\nreturn %r : {kind}\n}}"
    )


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x - x.sum(0, keepdim=True) - x.sum(1, keepdim=True),
        lambda x: x.sum(0).sum(0),
        lambda x: (x @ x).sum(0),
        lambda x: x @ x @ x,
        lambda x: x.exp() @ x,
        lambda x: (y := x @ x) + y.T,
        lambda x: (x @ x).flip(0)[1:],
        lambda x: x.scan(0).neg(),
    ],
)
def test_a_region_that_no_kernel_computes_is_refused(compute):
    module = as_one_region(compute)
    with module.editing(), pytest.raises(devir.Error, match="cannot share a kernel with"):
        run_passes(module, [LowerToHost()])


@pytest.mark.parametrize("faults", ["3", "[1]"])
def test_a_launch_needs_its_faults_as_strings(faults):
    module = reader.parse(function(NEGATE))
    with module.editing():
        run_passes(module, [Fuse(), LowerToHost()])
    with pytest.raises(devir.Error, match="list of strings"):
        devir.compile(str(module).replace("{devir.ops", f"{{faults = {faults}, devir.ops"))


@pytest.mark.parametrize(
    ("device", "old", "new", "message"),
    [
        ("cpu", "::@k0_neg", "::@k0_net", "@k0_net, which is not a kernel of @cpu_kernels; .* 'k0_neg'"),
        ("cpu", "::@k0_neg", "::@k0_neg_items", "@k0_neg_items, which is not a kernel of @cpu_kernels"),
        ("cpu", "@cpu_kernels", "@other", "@cpu_kernels; lower the source again"),
        ("cuda:0", "::@k0_neg", "::@k0_net", "@k0_net, which is not a kernel of @cuda_kernels; .* 'k0_neg'"),
    ],
)
def test_a_launch_needs_a_kernel_of_the_module(device, old, new, message):
    module = reader.parse(function(NEGATE).replace('"cpu"', f'"{device}"'))
    with module.editing():
        run_passes(module, [Fuse(), LowerToHost()])
    text = str(module).replace(old, new)
    line = text[: text.index('launch"')].count("\n") + 1
    with pytest.raises(devir.Error, match=f":{line}:.*launch' op runs .*{message}"):
        devir.compile(text)


def test_upstreams_dim_gives_a_size():
    body = """%zero = arith.constant 0 : index
        %y = "devir.neg"(%x) : (!t) -> !t
        %n = tensor.dim %y, %zero : !t
        %r = "devir.mul_tensor"(%y, %n) : (!t, index) -> !t"""
    np.testing.assert_array_equal(devir.compile(function(body))(X), -4 * X)


def test_a_further_result_must_be_one_to_one_with_the_first():
    text = function("""%r, %y = "devir.fused"() ({
          %0 = "devir.neg"(%x) : (!t) -> !t
          %1 = "devir.slice"(%0) {dim = 0, start = 0, length = 2} : (!t) -> !t
          "devir.yield"(%1, %0) : (!t, !t) -> ()
        }) : () -> (!t, !t)""")
    with pytest.raises(devir.Error, match="a first result that is not one to one with it"):
        run_passes(reader.parse(text), [LowerToHost()])
