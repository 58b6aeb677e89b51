"""A compiled graph in the form in which it is stored.

Each weight is a file of its own, named by its digest, so that all the graphs of a model share it.
"""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from devir.frontend.dynamo.calls import ProgramCall
from devir.frontend.dynamo.weights.watching import Watch
from devir.frontend.torch_internals import OpOverload
from devir.runtime.cache import Folder
from devir.runtime.program import Program
from devir.runtime.saved.format import Contents


@dataclass(frozen=True)
class _Value:
    """The result of an earlier node."""

    name: str


@dataclass(frozen=True)
class _StoredProgram:
    contents: Contents  # without its weights
    digests: dict[str, str]  # of those, by their names
    packed: list[int]


@dataclass(frozen=True)
class Entry:
    guards: str | None  # a Python condition on the graph's symbolic inputs
    nodes: list[tuple[str, str, Any, Any, Any]]  # with their names, kinds, targets, args and kwargs
    constants: dict[str, torch.Tensor]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (_op_named, (str(value),)) if isinstance(value, OpOverload) else NotImplemented


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def store(folder: Folder, key: bytes, compiled: fx.GraphModule, guards: str | None) -> None:
    nodes, constants, weights = [], {}, dict[str, Any]()
    named: Callable[[fx.Node], Any] = {node: _Value(node.name) for node in compiled.graph.nodes}.__getitem__
    for node in compiled.graph.nodes:
        target = node.target
        if isinstance(target, ProgramCall):
            program, watch = target.programs.only()
            contents, residents = program._contents(), program._executor.weights.residents()
            weights |= {each.digest: each.on_host() for each in residents.values()}
            contents = replace(contents, executable=replace(contents.executable, weights={}))
            digests = {name: each.digest for name, each in residents.items()}
            target = _StoredProgram(contents, digests, watch.positions)
        elif node.op == "get_attr":
            constants[target] = operator.attrgetter(target)(compiled)
        args, kwargs = fx.map_arg((node.args, node.kwargs), named)
        nodes.append((node.name, node.op, target, args, kwargs))
    if sum(each.nbytes for each in weights.values()) > folder.limit:
        return
    _Pickler(file := io.BytesIO()).dump(Entry(guards, nodes, constants))
    for digest, data in weights.items():
        if not folder.touch(bytes.fromhex(digest)):
            folder.write(bytes.fromhex(digest), data.data)
    folder.put(key, file.getvalue())


def find(folder: Folder, key: bytes) -> Entry | None:
    content = folder.get(key)
    return None if content is None else pickle.loads(content)


def rebuilt(
    folder: Folder, entry: Entry, inputs: Sequence[Any], build: Callable[[Mapping[int, Any]], Program]
) -> fx.GraphModule | None:
    """None if a weight is missing or damaged. `build` is called when the model's weights have changed."""
    graph, values = fx.Graph(), dict[str, fx.Node]()
    given, tensors = iter(inputs), dict[fx.Node, Any]()
    for name, op, target, *operands in entry.nodes:
        args, kwargs = fx.node.map_aggregate(
            operands, lambda x: values[x.name] if isinstance(x, _Value) else x
        )
        if isinstance(target, _StoredProgram):
            weights = [tensors[node] for node in args[1]]
            watch, program = Watch(dict(enumerate(weights))), _program(folder, target)
            if program is None or watch.positions != target.packed:
                return None
            target = ProgramCall(build, weights, watch, program)
        values[name] = node = graph.create_node(op, target, args, kwargs, name)
        if op in ("placeholder", "get_attr"):
            tensors[node] = next(given) if op == "placeholder" else entry.constants[target]
    return fx.GraphModule(dict(entry.constants), graph)


def _program(folder: Folder, stored: _StoredProgram) -> Program | None:
    arrays = {name: _mapped(folder, bytes.fromhex(digest)) for name, digest in stored.digests.items()}
    program = Program(
        replace(stored.contents, executable=replace(stored.contents.executable, weights=arrays))
    )
    residents = program._executor.weights.residents()
    damaged = [digest for name, digest in stored.digests.items() if residents[name].digest != digest]
    for digest in damaged:
        folder.remove(bytes.fromhex(digest))
    return None if damaged else program


def _mapped(folder: Folder, key: bytes) -> NDArray[np.uint8]:
    """Empty if it is missing. Python's own mappings would each keep a file descriptor."""
    folder.touch(key)
    try:
        path = folder.path_of(key)
        return torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8, device="cpu").numpy()
    except (OSError, RuntimeError):
        return np.empty(0, np.uint8)
