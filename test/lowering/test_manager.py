import pytest

from devir import Builder
from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import ir
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.framework.passes import Pass


class Spoil(Pass):
    name = "spoil"

    def run_on(self, function, module):
        function.entry_block.operations[0].attributes["dim"] = ir.Attribute.parse("7")


def test_only_verify_each_verifies_and_it_blames_the_pass():
    builder = Builder()
    result = builder.input("x", (4,)).softmax()
    run_passes(builder.finish(result), [Spoil()])
    with pytest.raises(CompileError, match=r"(?s)dimension 7 is out of range.*valid before the pass 'spoil'"):
        run_passes(builder.finish(result), [Spoil()], [verify_each])
