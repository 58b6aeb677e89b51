"""Files from PyTorch and from elsewhere, as `devir run` gets them."""

import collections
import dataclasses
import gzip
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import devir
from devir.cli import main

X = torch.randn(2, 3)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    states: tuple


class Net(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x), (x + 1, x + 2))


def test_results_of_a_class_that_is_not_imported_keep_their_names(tmp_path, capsys):
    model, file = Net(3, 2), str(tmp_path / "net.pt2")
    torch.export.register_dataclass(Output, serialized_type_name="some_library.Output")
    torch.export.save(torch.export.export(model, (X,)), file)
    pytree._deregister_pytree_node(Output)
    torch.testing.assert_close(devir.compile(file)(X).logits, model(X).logits)
    np.save(tmp_path / "x.npy", X)
    assert not main(["run", file, str(tmp_path / "x.npy")])
    assert "result 2 (states.1): float32[2, 3]" in capsys.readouterr().out
    assert not main(["run", file, str(tmp_path / "x.npy"), "-o", str(tmp_path / "out.npz")])
    written = np.load(tmp_path / "out.npz")
    np.testing.assert_array_equal([written["states.0"], written["arr_1"]], [X + 1] * 2)


def test_a_program_that_was_saved_on_a_gpu(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 100), nn.ReLU(inplace=True))
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        torch.export.save(torch.export.export(model, (X,)), tmp_path / "cpu.pt2")
    with zipfile.ZipFile(tmp_path / "cpu.pt2") as old, zipfile.ZipFile(tmp_path / "gpu.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"cpu", "index": null', b'"cuda", "index": 1'))
    program = devir.compile(tmp_path / "gpu.pt2")
    with devir.emulate_cuda(count=2):
        result = program(devir.tensor(X, "cuda:1"))
        assert str(result.device) == "cuda:1"
        np.testing.assert_allclose(result.numpy(), model(X).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda path: path.write_bytes(b"\x08\x08\x12\x07pytorch\x1a\x01\x00"), "an ONNX model"),
        (lambda path: path.write_bytes(b"GGUF\3\0\0\0"), "a GGUF model"),
        (lambda path: path.write_bytes(b'\x40\0\0\0\0\0\0\0{"w":'), "a safetensors file"),
        (lambda path: path.write_bytes(pickle.dumps([])), "another pickle"),
        (lambda path: path.write_bytes(gzip.compress(b"func.func")), "a compressed file"),
        (lambda path: path.write_bytes(bytes(range(1, 256))), "a binary file of an unknown kind"),
        (lambda path: torch.save({"w": X}, path), "a PyTorch checkpoint"),
    ],
)
def test_a_file_of_another_kind_is_named(write, kind, tmp_path):
    write(tmp_path / "model.bin")
    with pytest.raises(devir.Error, match=kind) as error:
        devir.compile(tmp_path / "model.bin")
    assert str(error.value).isprintable()


class Encoding(collections.UserDict):
    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.items()}
        return self


def test_a_mapping_that_pytorch_does_not_know():
    program = devir.compile(lambda batch: batch.to("cpu")["a"] - batch.data["b"], (Encoding(a=X, b=X),))
    torch.testing.assert_close(program(Encoding(b=X, a=X * 3)), X * 2)
