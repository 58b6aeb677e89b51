import codecs
import os
import pickle
import re

import numpy as np
import pytest

import devir
from devir.dialect.diagnostics import CompileError, Position, position_of
from devir.dialect.parse import reader
from devir.dialect.parse.limits import check_limits
from devir.dialect.parse.names import name_arguments

TEXT = """// café
!t = tensor<4xf32, #devir.device<"cuda:0">>
func.func @main(%x: !t) -> !t {
  %0 = "devir.neg"(%x) : (!t) -> !t
  return %0 : !t
}
"""
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 with a mark and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be with a mark": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
    "upper-case device": lambda text: text.replace("cuda", "CUDA").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_reads_like_the_clean_one(form):
    assert reader.parse(SAVED[form](TEXT)).text(locations=True) == reader.parse(TEXT).text(locations=True)
    with pytest.raises(CompileError) as caught:
        reader.parse(SAVED[form](TEXT.replace("(%x) ", "(%y) ")), "a.mlir")
    assert str(caught.value).split("\n") == [
        "a.mlir:4:20: error: use of undeclared SSA value name",
        '  %0 = "devir.neg"(%y) : (!t) -> !t',
        "                   ^",
    ]


def test_a_string_that_is_not_utf8_is_refused():
    with pytest.raises(CompileError, match=r"a.mlir:1:26: error: this string is not UTF-8; save the file as"):
        reader.parse('module attributes {a.b = "café"} {}'.encode("cp1252"), "a.mlir")


@pytest.mark.parametrize(
    "written",
    [
        '<{dims = [0], keepdim = true, a.b = "}> {"}>',
        '<{dims = [0]}>\n {keepdim = true, a.b = "}> {"}',
        '<{}> {dims = [0], keepdim = true, a.b = "}> {"}',
        '<{dims = [0], keepdim = true, a.b = "}> {"}> { }',
    ],
)
def test_properties_are_attributes(written):
    def text(attributes):
        return (
            '"func.func"() <{function_type = (tensor<4xf32>) -> (), sym_name = "f"}> ({\n'
            "^bb0(%x: tensor<4xf32>):\n"
            f'%0 = "devir.sum"(%x) {attributes} : (tensor<4xf32>) -> tensor<1xf32> func.return }}) : () -> ()'
        )

    assert str(reader.parse(text(written))) == str(
        reader.parse(text('{dims = [0], keepdim = true, a.b = "}> {"}'))
    )


def test_arguments_of_public_functions_get_their_written_names():
    module = reader.parse("""
        func.func @one(%x: f64, %arg1: f64, %y: f64 {devir.name = "z"}, %z: f64, %0: f64) { return }
        func.func @two(%arg0_b: f64) { return }
        func.func private @three(%hidden: f64) { return }""")
    name_arguments(module)
    assert re.findall(r'%arg(\d): f64 {devir.name = "(\w+)"', str(module)) == [
        ("0", "x"),
        ("2", "z"),
        ("0", "arg0_b"),
    ]


def test_entries_share_the_state_that_has_one_name_in_the_text():
    program = devir.compile("""
        !t = tensor<f32>
        func.func @add(%x: !t, %total: !t {devir.state}) -> (!t {devir.writes = 1}) {
          %0 = "devir.add"(%total, %x) : (!t, !t) -> !t
          return %0 : !t
        }
        func.func @read(%total: !t {devir.state}) -> !t { return %total : !t }""")
    program["add"](arg0=np.array(3, np.float32))
    assert np.asarray(program["read"]()) == 3


@pytest.mark.parametrize("name", ["two words é.mlir", 'a"b\\c:1.mlir', os.fsdecode(b"\xff.mlir")], ids=ascii)
def test_locations_name_the_file(tmp_path, name):
    (tmp_path / name).write_text(TEXT, "utf-8")
    module = reader.read_file(tmp_path / name)
    shown = str(tmp_path / name).replace("\udcff", "\\xff")
    assert module.sources == {shown: TEXT}
    for read in (module, reader.parse(module.bytecode()), reader.parse(module.text(locations=True))):
        block = read.entry().entry_block
        assert position_of(block.operations[0].location) == Position(shown, 4, 8)
        assert position_of(block.arguments[0].location) == Position(shown, 3, 17)


@pytest.mark.parametrize(
    ("name", "cause"), [("missing.mlir", "No such file"), (".", "Is a directory"), ("a\0", "null")]
)
def test_unreadable_paths(tmp_path, name, cause):
    with pytest.raises(devir.Error, match=f"cannot read .*{cause}"):
        reader.read_file(tmp_path / name)


def test_brackets_in_comments_and_strings_do_not_nest():
    many = "[{(<" * 300
    assert many in str(reader.parse(f'// {many}\nmodule attributes {{test.text = "\\"{many}"}} {{}}'))


def test_what_is_within_the_limits_reads():
    comparisons = ", ".join(["affine_set<(i) : (i <= 4, i - 1 >= 0)>"] * 300)
    reader.parse(f"module attributes {{test.sets = [{comparisons}], test.t = tensor<{'1x' * 64}f32>}} {{}}")
    reader.parse("module {" * 256 + "}" * 256)


def test_a_long_line_is_shown_only_around_the_caret():
    with pytest.raises(CompileError) as caught:
        reader.parse("module {} " * 1000 + "?" + " module {}" * 1000)
    _, line, caret = str(caught.value).split("\n")
    assert len(line) <= 2000
    assert line[len(caret) - 1 :].lstrip().startswith("?")


def test_a_location_that_names_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CompileError) as caught:
        reader.parse(f'"func.return"() : () -> () loc("{tmp_path}/pipe":1:1)')
    assert str(caught.value).startswith(f"{tmp_path}/pipe:1:1: error:")


def test_an_error_can_cross_to_another_process():
    with pytest.raises(CompileError) as caught:
        reader.parse("?")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("opening", ['"builtin.module"() ({', "other.op {", '"other-op"() ({'])
def test_an_alias_ends_where_an_op_starts(opening):
    check_limits("#a = [1]\n" + opening + "[#a] " * 1000, "a.mlir")
