"""`devir.to_ir`, `passes=` and the types that the API gives."""

import pytest
import torch

import devir

from support.several_entries import ENTRIES, Memory, X, assert_like_eager


def scaled(x, *, factor=2.0):
    return {"y": torch.tanh(x) * factor}


def test_the_module_prints_and_compiles_to_what_the_model_would():
    module = devir.to_ir(scaled, (X,))
    text = str(module)
    assert isinstance(module, devir.Module) and "devir.tanh" in text and '#devir.device<"cpu">' in text
    program = devir.compile(module)
    torch.testing.assert_close(program(x=X, factor=2.0), scaled(X))
    assert str(module) == text
    torch.testing.assert_close(devir.compile(text)(X), scaled(X)["y"])


def test_it_has_the_weights_and_the_entries():
    module = devir.to_ir(Memory(), entries=ENTRIES)
    assert "body.weight" in module.weights and "func.func @recall" in str(module)
    assert_like_eager(devir.compile(module), Memory())


def test_a_device_shows_in_the_types_and_the_rest_goes_with_the_module():
    module = devir.to_ir(Memory(), (X,), device="cuda:1", memory_budget={1: 200_000}, threads=1)
    assert '#devir.device<"cuda:1">' in str(module) and "devir.copy" in str(module)
    program = devir.compile(module)
    assert (program.threads, program.explain().devices["cuda:1"].budget) == (1, 200_000)
    assert devir.compile(module, threads=2).threads == 2


def test_passes_run_first():
    assert "devir.mul_tensor" in str(devir.to_ir(scaled, (X,)))
    assert "devir.mul_tensor" not in str(
        devir.to_ir(scaled, (X,), passes="replace-mul-tensor-with-mul-and-full")
    )
    with pytest.raises(devir.ArgumentError, match="there is no pass 'fuze'"):
        devir.compile(scaled, (X,), passes="fuze")


def test_the_types_that_come_back_have_names():
    program = devir.compile(scaled, (X,))
    tensor = program(devir.tensor(X))["y"]
    returned = program, program.explain(), program.profile(X), tensor, tensor.device, tensor.dtype
    kinds = devir.Program, devir.Explanation, devir.Profile, devir.Tensor, devir.Device, devir.DType
    assert tuple(map(type, returned)) == kinds
    assert type(devir.Builder().input("x", (1,))) is devir.Array
    with pytest.raises(devir.CompileError):
        devir.compile("func.func @main() { nonsense }")
    assert all(hasattr(devir, name) for name in devir.__all__)
