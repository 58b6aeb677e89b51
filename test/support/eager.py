"""Compares imported models with eager PyTorch, through the dialect's NumPy reference."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

from devir.dialect.function import state
from devir.dialect.function.signature import Signature
from devir.dialect.reference import evaluate
from devir.frontend.model import import_model
from devir.runtime.interop.libraries import host_array
from devir.runtime.interop.torch_adapter import to_torch


def imported(model, *example, **options):
    """A function that runs the imported model and keeps its state, with its IR as `.module`."""
    module, convention = import_model(model, example, **options)
    module.verify()
    with module.editing():
        function = module.entry()
        types, writes = Signature.read(function).types, state.writes_of(function)
        kept = {
            at: np.zeros(types[at].shape, types[at].dtype.numpy) if key is None else module.weights[key]
            for at, key in state.states_of(function).items()
        }

    def run(*args, **kwargs):
        leaves = convention.flatten(args, kwargs)
        results = evaluate(
            module, *(host_array(x) if hasattr(x, "shape") else x for x in leaves), *kept.values()
        )
        kept.update({target: results[at] for at, target in writes.items() if target in kept})
        return convention.result.unflatten(x if isinstance(x, int) else to_torch(x.copy()) for x in results)

    run.module = module
    return run


def assert_same(got, expected, **tolerances):
    assert pytree.tree_structure(got) == pytree.tree_structure(expected)
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerances)


def check(model, *args, **tolerances):
    with torch.no_grad():
        assert_same(imported(model, *args)(*args), model(*args), **tolerances)


def operations(module):
    """The entry function's operations, by name."""
    found = {}
    for op in module.entry().entry_block:
        found.setdefault(op.operation.name, []).append(op.operation)
    return found
