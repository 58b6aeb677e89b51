"""Writes the GPU check's bundle: saved programs, with inputs and eager PyTorch's results. It needs no GPU."""

import argparse
import json
import platform
from pathlib import Path

import numpy as np
import torch
from cases import CASES, OPTIONAL, Case

import devir

# Two samples share a batch, so that a graph is replayed on new data.
BATCHES = (4, 4, 3)
# The machine with the GPU may have an older CPU than this one.
TARGET = "x86-64-v2" if platform.machine() == "x86_64" else None


def write_case(folder: Path, name: str, case: Case) -> dict[str, object]:
    model, arrays = case.build(), {}
    for sample, batch in enumerate(BATCHES):
        inputs = case.inputs(batch)
        results = model(*inputs)
        for role, tensors in (("in", inputs), ("out", results if isinstance(results, tuple) else [results])):
            arrays |= {f"{role}{sample}_{position}": each.numpy() for position, each in enumerate(tensors)}
    np.savez(folder / f"{name}.npz", **arrays)

    examples = inputs if case.device_map else tuple(devir.tensor(each, "cuda:0") for each in inputs)
    shapes = ({0: torch.export.Dim("batch", min=1)},) * len(examples)
    program = devir.compile(
        model, examples, dynamic_shapes=shapes, device_map=case.device_map or {"": "cuda:0"}, target=TARGET
    )
    program.save(folder / f"{name}.devir")
    return {
        "samples": len(BATCHES),
        "tolerance": case.tolerance,
        "timed_batch": case.timed_batch,
        "is_memory_bound": case.is_memory_bound,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--also", action="append", default=[], choices=OPTIONAL, help="an optional case")
    parser.add_argument("--only", action="append", choices=CASES, help="a case to write in place of all")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    names = options.only or [name for name in CASES if name not in OPTIONAL or name in options.also]
    with devir.emulate_cuda(count=2):  # for the examples
        manifest = {name: write_case(options.folder, name, CASES[name]) for name in names}
    (options.folder / "cases.json").write_text(json.dumps(manifest, indent=1))
    print(f"wrote {len(manifest)} cases; run them with: python benchmarks/gpu_check/run.py {options.folder}")


if __name__ == "__main__":
    main()
