import pytest

from devir import Builder, Error
from devir.dialect.diagnostics import CompileError
from devir.dialect.mlir import ir
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.framework.options import parse_pipeline, pipeline_text, user_passes
from devir.lowering.framework.passes import Pass
from devir.lowering.placement_phase import placement_passes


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


def test_a_users_pass_is_always_verified():
    builder = Builder()
    with pytest.raises(CompileError, match="valid before the pass 'spoil'"):
        run_passes(builder.finish(builder.input("x", (4,)).softmax()), user_passes(Spoil))


def test_the_forms_of_user_passes():
    passes = user_passes(["cse, dedup-constants", Spoil, Spoil()])
    assert [step.name for step in passes] == ["cse", "dedup-constants", "spoil", "spoil"]
    with pytest.raises(Error, match="passes= cannot take 3"):
        user_passes([3])


def test_a_pipeline_reads_back_from_its_text():
    placement = placement_passes(
        "auto", {"a.b": "cuda:1", "": "cpu"}, devices=["cpu", "cuda:0"], calibration="a b"
    )
    passes = [*placement, *parse_pipeline("func.func(cse),sccp,canonicalize{top-down=false}")]
    assert parse_pipeline(pipeline_text(passes)) == passes
