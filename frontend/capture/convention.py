"""How an exported program is called, in the runtime's terms."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from torch.export import ExportedProgram

from devir.frontend.origins import refusal
from devir.frontend.torch_internals import pytree
from devir.runtime.call.convention import Parameter
from devir.runtime.call.pytree import Fields, Tree

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def tree_of(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    """PyTorch's nesting, over the trees that come next in `leaves`."""
    if spec.is_leaf():
        return next(leaves)
    children = tuple(tree_of(child, leaves) for child in spec.children())
    if spec.type in (tuple, list):
        return Tree.of(spec.type(children))
    if spec.type is collections.namedtuple:
        return Tree.of(spec.context(*children))
    fields = dict(zip(_keys(spec), children, strict=True))
    if spec.type is dict:
        return Tree.of(fields)
    if issubclass(spec.type, Fields):  # It stands for a class that is not imported.
        return Tree.custom(spec.type.__name__, fields, module=spec.type.__module__)
    unflatten, context = pytree.SUPPORTED_NODES[spec.type].unflatten_fn, spec.context
    return Tree.custom(
        spec.type.__name__,
        fields,
        lambda items: unflatten(list(items.values()), context),
        spec.type.__module__,
    )


def _keys(spec: pytree.TreeSpec) -> Sequence[Any]:
    match spec.context:
        case [list(keys), list()] | [type() | None, list(keys)] | list(keys) if (
            len(keys) == spec.num_children
        ):
            return keys  # of a dataclass, a defaultdict, and other mappings
    return getattr(spec.type, "__match_args__", range(spec.num_children))[: spec.num_children]


def parameters_of(
    program: ExportedProgram, signature: inspect.Signature | None, leaves: Sequence[Tree]
) -> tuple[list[Parameter], dict[int, str]]:
    """The parameters, and a name for each of `leaves` that is an argument, in the order of the arguments."""
    positional, keywords = program.call_spec.in_spec.children()
    signature = signature or _signature_of(program, positional.num_children, keywords.context)
    slots = [each.name for each in signature.parameters.values() if each.kind in _POSITIONAL]
    rest = next(
        (each.name for each in signature.parameters.values() if each.kind is each.VAR_POSITIONAL), "args"
    )
    slots += [f"{rest}_{at}" for at in range(positional.num_children - len(slots))]

    given: dict[str, tuple[Tree, range]] = {}
    start, remaining = 0, iter(leaves)
    names = [*slots[: positional.num_children], *keywords.context]
    for name, spec in zip(names, [*positional.children(), *keywords.children()], strict=True):
        given[name] = tree_of(spec, remaining), range(start, start + spec.num_leaves)
        start += spec.num_leaves

    parameters: list[Parameter] = []
    arguments: dict[int, str] = {}
    declared = [each.name for each in signature.parameters.values() if each.kind is each.KEYWORD_ONLY]
    for name in dict.fromkeys([*slots, *declared, *given]):
        default = (
            signature.parameters[name].default if name in signature.parameters else inspect.Parameter.empty
        )
        tree, span = given.get(name, (Tree("constant", value=default), range(0)))
        is_default = (
            tree.kind == "constant" and type(default) is type(tree.value) and _same(default, tree.value)
        )
        parameters.append(Parameter(name, tree, is_default, keyword_only=name not in slots))
        arguments.update(zip((at for at in span if leaves[at].leaves), _paths(tree, name), strict=True))
    return parameters, arguments


def _same(default: Any, value: Any) -> bool:
    return default is value or repr(default) == repr(value)


def _paths(tree: Tree, path: str) -> Iterator[str]:
    if tree.kind == "leaf":
        yield path
    if tree.kind == "dict" and tree.name and tree.keys[:1] == (0,):
        raise refusal(
            f"the input '{path}' is a {tree.name}, whose fields have no names; pass its tensors instead"
        )
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from _paths(child, f"{path}[{key!r}]")


def _signature_of(program: ExportedProgram, count: int, keywords: Sequence[str]) -> inspect.Signature:
    """An exported program remembers its arguments' names, but not the places of those that came by name."""
    recorded = program.module_call_graph[0].signature
    names = (recorded and recorded.forward_arg_names) or []
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [inspect.Parameter(name, kind) for name in names[:count] if name not in keywords]
    )
