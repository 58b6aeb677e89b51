import dataclasses
import inspect
import re

import pytest

from devir.dialect.definition.codec import CODECS
from devir.dialect.definition.op import OPS, Composite, fields_of
from devir.dialect.definition.structural import STRUCTURAL_OPS
from devir.dialect.ops.pointwise.base import Pointwise
from devir.dialect.registration import new_context
from devir.lowering.framework.passes import all_passes


def assert_documented(doc):
    summary = inspect.cleandoc(doc).partition("\n\n")[0]
    assert re.fullmatch(r"[A-Z0-9`].*\.", summary, re.DOTALL), "a doc starts with a whole sentence"


@pytest.mark.parametrize("name", OPS)
def test_op(name):
    op = OPS[name]
    assert re.sub(r"(?<!^)(?=[A-Z])", "_", op.__name__).lower() == op.name
    assert_documented(op.__doc__)
    required = ["infer", "reference"]
    required += ["formula", "element"] * issubclass(op, Pointwise) + ["decompose"] * issubclass(op, Composite)
    assert all(callable(getattr(op, method)) for method in required)
    for field in fields_of(op):
        assert field.name in ("shape", "dtype") or field.type in CODECS
        # An operand cannot be left out, so a default would hide it.
        assert field.type != "Size" or field.default is dataclasses.MISSING


def test_every_op_is_registered_with_mlir():
    context = new_context()
    assert all(context.is_registered_operation(name) for name in [*OPS, *STRUCTURAL_OPS])


@pytest.mark.parametrize("name", all_passes())
def test_pass(name):
    declaration = all_passes()[name]
    assert_documented(declaration.__doc__)
    module = "pipeline" if name == "lower" else rf"passes\.(\w+\.)?{name.replace('-', '_')}"
    assert re.fullmatch(rf"devir\.lowering\.{module}", declaration.__module__)
