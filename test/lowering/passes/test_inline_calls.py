import pytest

from devir.dialect.diagnostics import CompileError, position_of
from devir.dialect.parse import reader
from devir.dialect.reference import evaluate
from devir.lowering.framework.manager import run_passes, verify_each
from devir.lowering.passes.normalize.inline_calls import InlineCalls


def tower(height, calls):
    """Each function adds 1, and calls the one below it `calls` times."""
    lines = ["func.func private @f0(%v0: i64) -> i64 { return %v0 : i64 }"]
    for level in range(1, height + 1):
        body = " ".join(f"%v{n + 1} = call @f{level - 1}(%v{n}) : (i64) -> i64" for n in range(calls))
        head = "@main" if level == height else f"private @f{level}"
        lines.append(
            f"func.func {head}(%v0: i64) -> i64 {{ {body} "
            f"%one = arith.constant 1 : i64 %sum = arith.addi %v{calls}, %one : i64 return %sum : i64 }}"
        )
    return reader.parse("\n".join(lines))


@pytest.mark.parametrize(("height", "calls", "total"), [(1500, 1, 1500), (5, 2, 31)])
def test_nested_calls(height, calls, total):
    module = tower(height, calls)
    run_passes(module, [InlineCalls()], [verify_each])
    assert evaluate(module, 0) == [total]
    assert len(module.functions()) == 1
    assert position_of(module.entry().entry_block.operations[0].location).line == 2


def test_exponential_growth_is_refused():
    with pytest.raises(CompileError, match="inlining would add over 1,000,000 ops"):
        run_passes(tower(60, 2), [InlineCalls()])
