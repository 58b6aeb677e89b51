"""The places in which each kind of Python object keeps values, with how to read and write them."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import dis
import functools
import itertools
import os
import pickle
import random
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from devir.frontend.origins import LIBRARY_FILES
from devir.frontend.packages import is_in_package
from devir.frontend.torch_internals import FakeTensor, FakeTensorMode, untraced

Items = dict[Any, Any]

ATTRIBUTE, ITEM, VARIABLE = "{path}.{key}", "{path}[{key!r}]", "{key}"
_FAKES_OWN = "_devir_own"
_MEMO = re.compile(r"_\w+_memo(_vc|_epoch)?")
_REGISTRIES = ("_parameters", "_buffers", "_modules")

_PLATFORM_FILES = (sysconfig.get_path("stdlib") + os.sep, *LIBRARY_FILES, "<frozen")
# Of the standard library's classes, only these hold the user's values rather than a resource.
_HOLDERS = (
    "SimpleNamespace",
    "Namespace",
    "UserDict",
    "UserList",
    "ChainMap",
    "_local",
    "Queue",
    "LifoQueue",
    "Event",
)
_DATA = {
    *(type(None), bool, int, float, str, torch.Tensor, FakeTensor, np.ndarray),
    *(dict, list, tuple, set, collections.OrderedDict, collections.defaultdict, collections.deque),
}


class Store(NamedTuple):
    """`label` spells the path of an item. `write` replaces all of the items; a tuple has none."""

    label: str
    read: Callable[[], Items]
    write: Callable[[Items], Any] | None = None
    is_registry: bool = False  # of a module's parameters, buffers or submodules


class Contents(NamedTuple):
    """What an object holds that is no Python value. `read` gives something that `==` compares."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


def stores_of(value: Any) -> Iterator[Store]:
    if isinstance(value, FakeTensor):
        yield _attribute_store(ATTRIBUTE, value, functools.partial(users_attributes, value))
        return
    if isinstance(value, dict):
        yield _dict_store(ITEM, value)
    elif isinstance(value, list | collections.deque):
        yield Store(ITEM, lambda: dict(enumerate(value)), lambda items: _refill(value, items.values()))
    elif type(value) is np.ndarray and value.dtype == object:
        yield Store(ITEM, lambda: dict(enumerate(value.flat)), lambda items: _put(value, items))
    elif isinstance(value, tuple):
        fields = getattr(value, "_fields", None)
        yield Store(
            ATTRIBUTE if fields else ITEM, lambda: dict(zip(fields or range(len(value)), value, strict=True))
        )
    elif isinstance(value, contextvars.ContextVar):
        yield Store(
            "{path}.get()",
            lambda: _filled({"value": value}, contextvars.ContextVar.get),
            lambda items: [value.set(item) for item in items.values()],
        )
    elif isinstance(value, types.FunctionType):
        yield from _function_stores(value)
    elif isinstance(value, type):
        for base in filter(_is_models_class, value.__mro__):
            read = functools.partial(_class_items if _is_users_class(base) else _data_items, base)
            yield _attribute_store(f"{base.__name__}.{{key}}", base, read)
        return
    elif isinstance(value, types.ModuleType):
        if not _is_installed(value):
            yield _attribute_store(ATTRIBUTE, value, functools.partial(_class_items, value))
        elif type(value) is types.ModuleType and _is_third_party(value.__name__):
            yield _attribute_store(f"{value.__name__}.{{key}}", value, functools.partial(_data_items, value))
        return
    if _is_holder(type(value)):
        yield from _instance_stores(value)


def companions_of(value: Any) -> list[Any]:
    """The objects that take part in a use of `value`, and cannot be replaced in it."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | staticmethod | classmethod | functools.cached_property):
        return [getattr(value, name, None) for name in ("fget", "fset", "func", "__func__")]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, value.__kwdefaults__, *_installed_home(value)]
    if isinstance(value, type):
        return [home for base in filter(_is_models_class, value.__mro__) for home in _installed_home(base)]
    return [type(value)] if _is_models_class(type(value)) else []


def contents_of(value: Any) -> Contents | None:
    if isinstance(value, set):
        return Contents(lambda: frozenset(value), lambda items: (value.clear(), value.update(items)))
    if type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        return Contents(
            value.tobytes, lambda data: np.copyto(value, np.ndarray(value.shape, value.dtype, data))
        )
    if isinstance(value, bytearray | array.array):
        return Contents(lambda: value[:], lambda items: value.__setitem__(slice(None), items))
    if value is random or type(value) is random.Random:
        return Contents(value.getstate, value.setstate)
    if isinstance(value, torch.Generator):
        return _generator_contents(value)
    if value is np or value is np.random:
        value = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if isinstance(value, np.random.Generator | np.random.RandomState):
        value = value._bit_generator  # type: ignore[union-attr]
    if isinstance(value, np.random.BitGenerator):
        return Contents(
            lambda: pickle.dumps(value.state), lambda data: setattr(value, "state", pickle.loads(data))
        )
    if isinstance(value, functools._lru_cache_wrapper):
        return Contents(lambda: value.cache_info().misses, lambda _: value.cache_clear())
    return None


def _generator_contents(generator: torch.Generator) -> Contents:
    return Contents(
        untraced()(lambda: generator.get_state().tolist()),
        untraced()(lambda data: generator.set_state(torch.tensor(data, dtype=torch.uint8))),
    )


def lend_attributes(tensor: torch.Tensor, fake: torch.Tensor) -> None:
    """The model finds its parameter's own attributes on the fake one, where changes to them then show."""
    if isinstance(fake, FakeTensor):
        vars(fake).update(vars(tensor) | vars(fake) | {_FAKES_OWN: {*vars(fake), _FAKES_OWN}})


def users_attributes(tensor: torch.Tensor) -> Items:
    """A fake tensor has attributes of its own, to which PyTorch adds memos."""
    if not isinstance(tensor, FakeTensor):
        return dict(vars(tensor))
    own = vars(tensor).get(_FAKES_OWN, _fields_of_fakes())
    return {key: item for key, item in vars(tensor).items() if key not in own and not _MEMO.fullmatch(key)}


@functools.cache
def _fields_of_fakes() -> frozenset[str]:
    with untraced():
        return frozenset(vars(FakeTensorMode().from_tensor(torch.empty(0))))


def is_users_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not _is_installed_file(value.__code__.co_filename)


def _refill(sequence: Any, items: Iterable[Any]) -> None:
    sequence.clear()
    sequence.extend(items)


def _put(objects: np.ndarray, items: Items) -> None:
    for at, item in items.items():
        objects[np.unravel_index(at, objects.shape)] = item


def _dict_store(label: str, mapping: Items, hidden: Iterable[str] = ()) -> Store:
    """It passes by whatever a subclass does when it is read or written."""
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict

    def write(items: Items) -> None:
        items = items | {key: mapping[key] for key in hidden}
        base.clear(mapping)
        for key, item in items.items():
            base.__setitem__(mapping, key, item)

    return Store(label, lambda: {key: item for key, item in base.items(mapping) if key not in hidden}, write)


def _attribute_store(label: str, owner: Any, read: Callable[[], Items]) -> Store:
    def write(items: Items) -> None:
        old = read()
        for key in old.keys() - items.keys():
            delattr(owner, key)
        for key, item in items.items():
            if key not in old or old[key] is not item:
                (setattr if isinstance(owner, type) else object.__setattr__)(owner, key, item)

    return Store(label, read, write)


def _class_items(owner: Any) -> Items:
    return {key: item for key, item in vars(owner).items() if not key.startswith("__") or key == "__call__"}


def _data_items(owner: Any) -> Items:
    """The plain values of an installed module or class. Its code would lead through the whole package."""
    return {
        key: item
        for key, item in _class_items(owner).items()
        if type(item) in _DATA
        or (type(item) is functools._lru_cache_wrapper and item.__module__ == owner.__name__)
    }


def _instance_stores(value: Any) -> Iterator[Store]:
    if isinstance(attributes := getattr(value, "__dict__", None), dict):
        is_module = isinstance(value, torch.nn.Module)
        registries = [name for name in _REGISTRIES if is_module and isinstance(attributes.get(name), dict)]
        yield from (
            _dict_store(ATTRIBUTE, attributes[name])._replace(is_registry=True) for name in registries
        )
        yield _dict_store(ATTRIBUTE, attributes, registries)
    if members := _slot_members(type(value)):
        yield _attribute_store(
            ATTRIBUTE, value, lambda: _filled(members, lambda member: member.__get__(value))
        )


def _slot_members(cls: type) -> Items:
    declared = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return {
        name: member
        for members in declared
        for name, member in members.items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _filled(places: Items, read: Callable[[Any], Any]) -> Items:
    items = {}
    for name, place in places.items():
        with contextlib.suppress(AttributeError, LookupError, ValueError):  # It is empty.
            items[name] = read(place)
    return items


def _function_stores(function: types.FunctionType) -> Iterator[Store]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def write_cells(items: Items) -> None:
        for name, item in items.items():
            cells[name].cell_contents = item

    yield Store(VARIABLE, lambda: _filled(cells, lambda cell: cell.cell_contents), write_cells)
    if not is_users_function(function):
        return
    scope, names = function.__globals__, dict.fromkeys(_names_in(function.__code__))

    def write_globals(items: Items) -> None:
        for name in names.keys() - items.keys():
            scope.pop(name, None)
        scope.update(items)

    yield Store(VARIABLE, lambda: {name: scope[name] for name in names if name in scope}, write_globals)
    yield _dict_store(f"{function.__name__}.{{key}}", vars(function))


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The global variables that it or a function inside it uses."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "_NAME")))
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(itertools.chain(own, *inner))


def _is_installed_file(file: str) -> bool:
    return file.startswith(_PLATFORM_FILES) or is_in_package(file)


def _is_installed(module: types.ModuleType) -> bool:
    return module.__name__ != "__main__" and _is_installed_file(vars(module).get("__file__") or "<frozen")


def _home(cls: type) -> types.ModuleType | None:
    """The module that defines it. One that `exec` made has none."""
    module = sys.modules.get(cls.__module__)
    is_made_by_exec = cls.__module__ == "builtins" and "__module__" in vars(cls)
    return None if is_made_by_exec else module


def _is_users_class(cls: type) -> bool:
    module = _home(cls)
    return module is None or not _is_installed(module)


def _is_models_class(cls: type) -> bool:
    return _is_users_class(cls) or (issubclass(cls, torch.nn.Module) and _is_third_party(cls.__module__))


def _installed_home(code: Any) -> list[types.ModuleType]:
    module = sys.modules.get(code.__module__)
    return [module] if module and _is_installed(module) else []


def _is_third_party(module: str) -> bool:
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("torch", "devir", "numpy", "sympy")


def _is_holder(cls: type) -> bool:
    """Whether its instances may keep a model's values. A logger, a thread or an FX graph is left alone."""
    if issubclass(cls, torch.nn.Module | torch.Tensor) or cls.__name__ in _HOLDERS or _is_users_class(cls):
        return True
    return _is_third_party(cls.__module__)
