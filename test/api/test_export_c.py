"""Programs exported to C."""

import ctypes
import itertools
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import devir
from devir.c_export import tables
from devir.c_export.bundle import write_bundle
from devir.cli import main
from devir.dialect.parse import reader
from devir.runtime import plan
from devir.runtime.dtypes import DType
from devir.runtime.interop.shim import TensorStruct
from devir.runtime.plan.scalars import OPERATIONS
from devir.runtime.saved.format import Contents

from support.saved_programs import IDS, ROOT, SCORER, SCORES, TABLE, check_lookup
from support.several_entries import TALLY

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

STRICT = ["-O2", "-Wall", "-Wextra", "-Werror", "-pedantic"]
ONLY_LIBC = ["-nodefaultlibs", "-lc", "-lm", "-lpthread", "-Wl,--no-undefined,--fatal-warnings"]
INVALID_ARGUMENT, EXECUTION, WEIGHTS = 0x12, 0x01, 0x22


class Failure(Exception):
    pass


class Exported:
    """Calls the header's functions, as a C application would."""

    def __init__(self, contents, folder):
        write_bundle(contents, folder, "m")
        source = '#include "m.h"\nvoid *entries[] = {m_open, m_run, devir_release};'
        command = ["cc", "-shared", "-fPIC", "-I", folder, folder / "m.o", "-o", folder / "m.so", "-xc", "-"]
        subprocess.run([*command, *ONLY_LIBC], input=source, text=True, check=True)
        entries = (ctypes.c_void_p * 3).in_dll(ctypes.CDLL(folder / "m.so"), "entries")
        self._open, self._run = map(ctypes.CFUNCTYPE(ctypes.c_int32), entries[:2])
        self._release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entries[2])
        self.results, self.weights = contents.executable.entries[0].results, folder / "m.weights"
        self.model = self.open(self.weights)

    def checked(self, function, *arguments):
        error = ctypes.create_string_buffer(1024)
        function.argtypes = None
        if code := function(*arguments, error):
            raise Failure(code, error.value.decode())

    def open(self, path, threads=2):
        model = ctypes.c_void_p()
        self.checked(self._open, bytes(path), threads, ctypes.byref(model))
        return model

    def __call__(self, *values):
        values = [devir.from_dlpack(each) if isinstance(each, np.ndarray) else each for each in values]
        outputs = [
            TensorStruct() if result.device else np.ctypeslib.as_ctypes_type(result.dtype.numpy)()
            for result in self.results
        ]
        self.checked(self._run, self.model, *map(to_c, values), *map(ctypes.byref, outputs))
        return [self.take(each) if isinstance(each, TensorStruct) else each.value for each in outputs]

    def take(self, tensor):
        data = ctypes.string_at(tensor.storage, tensor.storage_size)
        dtype, shape, strides = DType(tensor.dtype), tensor.sizes[: tensor.dim], tensor.strides[: tensor.dim]
        self._release(ctypes.byref(tensor))
        return np.ndarray(shape, dtype.numpy, data, strides=[each * dtype.itemsize for each in strides])


def to_c(value):
    if isinstance(value, int | float):
        return (ctypes.c_double if isinstance(value, float) else ctypes.c_int64)(value)
    return ctypes.c_void_p(value.handle) if hasattr(value, "handle") else value


@pytest.fixture(scope="module")
def exported(program, tmp_path_factory):
    return Exported(program._contents(), tmp_path_factory.mktemp("c"))


def test_the_example_links_with_only_libc_beside_another_program(tmp_path, saved):
    assert main(["export-c", str(SCORER), "-o", str(tmp_path)]) == 0
    assert main(["export-c", str(saved), "-o", str(tmp_path)]) == 0
    sources = [ROOT / "examples/c/main.c", tmp_path / "scorer.o", tmp_path / "my_mod_le.o"]
    flags = [*STRICT, "-I", tmp_path, "-include", "my_mod_le.h"]
    subprocess.run(["cc", "-std=c99", *flags, *sources, *ONLY_LIBC, "-o", tmp_path / "main"], check=True)
    printed = subprocess.check_output([tmp_path / "main", tmp_path / "scorer.weights"], text=True)
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), SCORES, atol=1e-5)
    if shutil.which("c++"):
        subprocess.run(["c++", "-xc++", "-std=c++11", "-fsyntax-only", *flags, "/dev/null"], check=True)


@pytest.mark.parametrize("ids", [IDS, IDS[:0], IDS[::-1], np.arange(20)[3::4], np.arange(9000) % 20])
def test_any_size_and_strides(exported, ids):
    check_lookup(exported, ids, -0.5)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_quantized_program_checks_for_its_instructions(precision, tmp_path):
    b, data = devir.Builder(), np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    module = b.finish(b.input("x", [2, 64]) @ b.constant(data, name="w"))
    program = devir.compile(module, quantize=precision)
    np.testing.assert_array_equal(Exported(program._contents(), tmp_path)(data[:2])[0], program(data[:2]))
    write_bundle(
        devir.compile(module, quantize=precision, target="armv8-a+dotprod+bf16")._contents(), tmp_path, "a"
    )
    required = re.findall(r'devir_require\("(\w+)"', (tmp_path / "a.h").read_text())
    assert required == [{"bf16": "bf16", "int8": "dotprod"}[precision]]


def test_threads_call_at_once(exported):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda count: check_lookup(exported, np.arange(count * 50) % 20), range(100)))


@pytest.mark.parametrize(
    ("ids", "code", "message"),
    [
        (
            None,
            INVALID_ARGUMENT,
            "argument 'ids': expected a tensor of int64 with shape (?,) on cpu, got NULL",
        ),
        (TABLE[0], INVALID_ARGUMENT, "got one of rank 1 with the dtype code 6"),
        (IDS[None], INVALID_ARGUMENT, "got one of rank 2"),
        (np.array([20]), EXECUTION, "index out of range"),
    ],
)
def test_a_bad_argument_gets_a_code_and_a_message(exported, ids, code, message):
    with pytest.raises(Failure) as failure:
        exported(ids, 1.0)
    assert failure.value.args[0] == code and message in failure.value.args[1]
    check_lookup(exported)


@pytest.mark.parametrize(
    ("field", "value"),
    [("storage_size", 23), ("storage_offset", 1), ("storage_offset", -1), ("storage", None)],
)
def test_a_view_outside_its_storage_is_refused(exported, field, value):
    ids = devir.tensor(IDS)
    tensor = TensorStruct.from_buffer_copy(TensorStruct.from_address(ids.handle))
    setattr(tensor, field, value)
    with pytest.raises(Failure, match="outside its storage"):
        exported(ctypes.byref(tensor), 1.0)


def test_bad_weights_are_refused(exported, tmp_path):
    whole, path = exported.weights.read_bytes(), tmp_path / "other.weights"
    with pytest.raises(Failure, match="No such file"):
        exported.open(path)
    for content in (whole[:-1], whole + bytes(8), whole[8:16] + whole[:8] + whole[16:], b"\1" + whole[1:]):
        path.write_bytes(content)
        with pytest.raises(Failure, match=f"{WEIGHTS}, .*damaged"):
            exported.open(path)


def test_sizes_are_checked_as_in_python_and_names_stay_text(tmp_path):
    b = devir.Builder()
    program = devir.compile(b.finish(b.input("int */ %s", ("n", 8)) + b.input("int\n s", ("n", 8))))
    add = Exported(program._contents(), tmp_path)
    with pytest.raises(devir.Error) as expected:
        program(TABLE, TABLE[:2])
    with pytest.raises(Failure) as failure:
        add(TABLE, TABLE[:2])
    assert failure.value.args == (INVALID_ARGUMENT, str(expected.value))
    with pytest.raises(Failure, match=r"got the shape \(8, 20\)"):
        add(TABLE.T, TABLE)


def test_scalar_arithmetic_is_the_same_as_pythons(program, tmp_path):
    """One plan computes every operation; those that would fail are given harmless operands."""
    counts = {
        "index_cast": 1,
        "index_castui": 1,
        "extui": 1,
        "sitofp": 1,
        "fptosi": 1,
        "negf": 1,
        "select": 3,
    }
    floats = {name for name in OPERATIONS if name.endswith("f") or name == "fptosi"}
    kinds = {name: DType.float64 if name in floats else DType.int64 for name in OPERATIONS}
    arguments, bindings, results, slots = [], [], [], itertools.count(1)
    for name, kind in kinds.items():
        operands = tuple(next(slots) for _ in range(counts.get(name, 2)))
        arguments += [plan.Argument(slot, f"x{slot}", kind, (), None) for slot in operands]
        bindings.append(plan.Arithmetic(next(slots), name, operands))
        results.append(
            plan.Result(
                bindings[-1].slot, {"sitofp": DType.float64, "fptosi": DType.int64}.get(name, kind), (), None
            )
        )
    host = plan.Plan("main", next(slots), tuple(arguments), tuple(results), tuple(bindings), ())
    compute = Exported(Contents(replace(program._executor.executable, entries=(host,))), tmp_path)

    def operands(values):
        return {
            name: [(float if name in floats else int)(x) for x in values[: counts.get(name, 2)]]
            for name in kinds
        }

    for a, b in itertools.product([0, 1, -1, 7, -7, 2, 2**63 - 1, -(2**63)], repeat=2):
        given, expected = operands([a, b, 5]), []
        for name, operation in OPERATIONS.items():
            try:
                operation(*given[name])
            except devir.Error:
                with pytest.raises(Failure, match=r"overflows|by zero"):
                    compute(*itertools.chain(*(operands([1, 1, 1]) | {name: given[name]}).values()))
                given[name] = operands([1, 1, 1])[name]
            expected.append(operation(*given[name]))
        np.testing.assert_equal(compute(*itertools.chain(*given.values())), expected)


def built_and_run(program, folder, body):
    """What a C program prints that has `model` open, and `x` as a tensor of the floats 1 and 2."""
    write_bundle(program._contents(), folder, "m")
    source = """#include "m.h"
    static void show(DevirTensor *t) {
      printf("%g %g\\n", ((float *)t->storage)[0], ((float *)t->storage)[1]);
    }
    int main(void) {
      float data[4] = {1, 2, 3, 4};
      int64_t size = 2, stride = 1;
      DevirTensor x = {data, sizeof data, 0, 1, &size, &stride, 6, 0, 0}, y = x;
      DevirError error;
      m_model *model;
      if (m_open("m.weights", 1, &model, &error)) return 1;
      BODY
      m_close(model);
    }""".replace("BODY", body)
    command = ["cc", "-Wall", "-Werror", "-fsanitize=address", "-I.", "m.o", "-xc", "-", *ONLY_LIBC[-2:]]
    subprocess.run(command, input=source, text=True, check=True, cwd=folder)
    return subprocess.check_output("./a.out", cwd=folder, text=True).splitlines()


def test_entries_share_state_that_starts_as_it_was_saved_and_can_be_reset(tmp_path):
    module = reader.parse(TALLY.replace("devir.state", 'devir.state = "start"'))
    module.weights.add("start", np.array([10, 20], np.float32))
    program = devir.compile(module)
    program["add"](np.array([100, 100], np.float32))
    read = "m_run_read(model, &y, NULL); show(&y); devir_release(&y);"
    body = f"{read} m_run_add(model, &x, NULL); {read} m_reset(model); {read}"
    assert built_and_run(program, tmp_path, body) == ["110 120", "111 122", "10 20"]


def test_a_written_argument_must_be_dense_and_apart(tmp_path):
    program = devir.compile("""
    !t = tensor<2xf32>
    func.func @main(%x: !t, %y: !t) -> (!t {devir.writes = 0}) {
      %0 = "devir.add"(%x, %y) : (!t, !t) -> !t
      return %0 : !t
    }""")
    call = "if (m_run(model, &x, &y, &error)) puts(error.message); else show(&x);"
    body = (
        f"y.storage_offset = 2; {call} y.storage_offset = 1; {call} stride = 3; y = x; y.storage_offset = 0;"
    )
    body += f"float other[4] = {{0}}; y.storage = other; {call}"
    assert built_and_run(program, tmp_path, body) == [
        "4 6",
        "the program writes to 'arg0', which overlaps another argument; pass a copy",
        "the program writes to 'arg0', which is not dense and aligned; pass a copy",
    ]


def test_entries_whose_names_are_one_in_c_are_refused(tmp_path):
    program = devir.compile(TALLY.replace("@add", '@"a.b"').replace("@read", "@a_b"))
    with pytest.raises(devir.Error, match="would both be m_run_a_b"):
        write_bundle(program._contents(), tmp_path, "m")
    assert not list(tmp_path.glob("m.*"))


def test_the_opcodes_are_the_headers():
    header = Path(devir.get_include(), "devir", "runner.h").read_text()
    assert (
        tuple(re.findall(r"DEVIR_OP_(\w+)", header.partition("enum {")[2].partition("};")[0]))
        == tables.OPCODES
    )
    assert f"#define DEVIR_RUNNER_VERSION {tables.RUNNER_VERSION}\n" in header
