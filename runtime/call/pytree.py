"""The nesting of a program's inputs and outputs, as plain data."""

from __future__ import annotations

import collections
import dataclasses
import functools
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from devir.runtime.errors import ArgumentError
from devir.runtime.plan.records import record


@record("tree")
class Tree:
    """A leaf, which is an argument or result of the plan, a constant, or a container of trees.

    Only `build` is not data. It makes a container from a dict of its children by key. Without it, as in
    a saved program, the container's class is used if its module is already imported. Failing that, a
    "namedtuple" is rebuilt as a new class of the same name, and a named "dict" as `Fields`.
    """

    kind: Literal["leaf", "constant", "tuple", "list", "dict", "namedtuple"]
    children: tuple[Tree, ...] = ()
    keys: tuple[Any, ...] = ()
    name: str = ""  # of the container's class
    value: Any = None
    build: Callable[[dict[Any, Any]], Any] | None = field(default=None, compare=False, repr=False)
    module: str = ""  # that defines the container's class

    @staticmethod
    def of(example: Any) -> Tree:
        """The tree of an example that has trees where its leaves go: `Tree.of({"a": (LEAF, None, 2)})`."""
        cls: Any = type(example)
        if isinstance(example, Tree):
            return example
        if isinstance(example, Mapping):
            return Tree.custom("", example)
        if not isinstance(example, tuple | list):
            return Tree("constant", value=example)
        children = tuple(map(Tree.of, example))
        if hasattr(cls, "_fields"):
            return Tree(
                "namedtuple",
                children,
                cls._fields,
                cls.__name__,
                None,
                lambda fields: cls(**fields),
                cls.__module__,
            )
        return Tree("list" if isinstance(example, list) else "tuple", children)

    @staticmethod
    def custom(
        name: str,
        fields: Mapping[Any, Any],
        build: Callable[[dict[Any, Any]], Any] | None = None,
        module: str = "",
    ) -> Tree:
        """A container of the class `name`, such as a ModelOutput. An input is read by key or attribute."""
        return Tree(
            "dict", tuple(map(Tree.of, fields.values())), tuple(fields), name, build=build, module=module
        )

    @property
    def leaves(self) -> int:
        return 1 if self.kind == "leaf" else sum(child.leaves for child in self.children)

    def names(self, path: str = "") -> Iterator[str]:
        """For each leaf, the keys that lead to it, as in `hidden_states.0`; nothing if none has a name."""
        if self.kind == "leaf":
            yield path if any(not key.isdigit() for key in path.split(".") if key) else ""
        for key, child in zip(self.keys or range(len(self.children)), self.children, strict=True):
            yield from child.names(f"{path}.{key}" if path else str(key))

    def flatten(self, value: Any, path: str, leaves: list[Any]) -> None:
        """Append the leaves of `value`, which errors call `path`."""
        if self.kind == "leaf":
            leaves.append(value)
        elif self.kind == "constant":
            if not _same_constant(value, self.value):
                raise ArgumentError(
                    f"argument '{path}': expected {self.value!r}, which was fixed when compiling, "
                    f"got {_describe(value)}; compile again to use another value"
                )
        else:
            for (key, item), child in zip(self._items(value, path), self.children, strict=True):
                child.flatten(item, f"{path}[{key!r}]", leaves)

    def _items(self, value: Any, path: str) -> list[tuple[Any, Any]]:
        if self.kind != "dict":
            if isinstance(value, tuple | list) and len(value) == len(self.children):
                return list(enumerate(value))
            expected = f"a {self.name or self.kind} of length {len(self.children)}"
        else:
            if isinstance(value, Mapping):
                if set(value) == set(self.keys):
                    return [(key, value[key]) for key in self.keys]
            elif self.name and all(hasattr(value, str(key)) for key in self.keys):
                return [(key, getattr(value, str(key))) for key in self.keys]
            expected = f"a {self.name or self.kind} with the keys {list(self.keys)}"
        raise ArgumentError(f"argument '{path}': expected {expected}, got {_describe(value)}")

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        """The value whose leaves come next in `leaves`."""
        if self.kind == "leaf":
            return next(leaves)
        if self.kind == "constant":
            return self.value
        items = [child.unflatten(leaves) for child in self.children]
        if self.build is not None:
            return self.build(dict(zip(self.keys or range(len(items)), items, strict=True)))
        if self.kind in ("list", "tuple"):
            return items if self.kind == "list" else tuple(items)
        cls: Any = getattr(sys.modules.get(self.module), "__dict__", {}).get(self.name)
        if self.kind == "namedtuple":
            is_same = getattr(cls, "_fields", None) == self.keys
            return (cls if is_same else _namedtuple(self.name, self.keys))(*items)
        fields = dict(zip(self.keys, items, strict=True))
        return _rebuilt(cls, fields) if self.name else fields

    def check_savable(self) -> None:
        """Raise if `unflatten` would give a constant that a file can only describe."""
        if not _is_plain((self.value, self.keys)):
            raise ArgumentError(
                f"cannot save a program whose result holds {reprlib.repr(self.keys or self.value)}; "
                "return only tensors, numbers, strings and None"
            )
        for child in self.children:
            child.check_savable()


LEAF = Tree("leaf")


class Fields(dict[Any, Any]):
    """Stands for a container whose class is not imported. It is read by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no field '{name}'; the fields are {list(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return tuple(self.values())[key]


@dataclass(frozen=True, repr=False)
class Opaque:
    """A constant argument that a file cannot hold, such as a `torch.dtype`. It is known by its `repr`."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, str) or isinstance(value, float)


def _rebuilt(cls: Any, fields: dict[Any, Any]) -> Any:
    if cls is collections.OrderedDict:
        return cls(fields)
    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
        # Fields that were None are not among the children.
        absent = {each.name: None for each in dataclasses.fields(cls) if each.init}
        if fields.keys() <= absent.keys():
            return cls(**absent | fields)
    return Fields(fields)


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _same_constant(value: Any, constant: Any) -> bool:
    """Stricter than `==`, since 2, 2.0 and True promote differently and -0.0 is not 0.0; NaN is itself."""
    if isinstance(constant, Opaque):
        return repr(value) == constant.text
    if isinstance(constant, float):
        return isinstance(value, float) and value.hex() == constant.hex()
    return value is constant or (type(value) is type(constant) and value == constant)


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of length {len(value)}"
    if getattr(value, "shape", ()):
        return f"a tensor with shape {tuple(value.shape)}"
    return reprlib.repr(value)
