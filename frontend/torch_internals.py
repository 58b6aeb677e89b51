"""All that the front end uses of PyTorch's private and experimental APIs, which change between releases."""

# ruff: noqa: E402 (The version is checked before anything that another version may lack is imported.)

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from devir.runtime.errors import ArgumentError

OLDEST, NEWEST = (2, 11), (2, 16)


def check_version(version: str) -> None:
    if not OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise ArgumentError(
            f"devir supports PyTorch {oldest} to {newest}, but this is {version}; "
            f"run pip install 'torch>={oldest},<{NEWEST[0]}.{NEWEST[1] + 1}'"
        )


check_version(torch.__version__)

import torch.utils._device
from torch._C import DisableTorchFunction
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.export._trace import _compiling_state_context
from torch.export._trace import _ignore_backend_decomps as ignore_backend_decomps
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    ShapeEnv,
    SymExprPrinter,
    free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)
from torch.fx.traceback import annotate, preserve_node_meta, set_stack_trace
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

__all__ = [
    "DataDependentOutputException",
    "DisableTorchFunction",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "GuardOnDataDependentSymNode",
    "OpOverload",
    "PendingUnbackedSymbolNotFound",
    "ShapeEnv",
    "StorageWeakRef",
    "SymExprPrinter",
    "TorchDispatchMode",
    "TracingContext",
    "annotate",
    "decomposition_table",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "free_unbacked_symbols",
    "function_modes",
    "ignore_backend_decomps",
    "is_traceable_wrapper_subclass",
    "make_fx",
    "preserve_node_meta",
    "pytree",
    "statically_known_true",
    "sym_eq",
    "unset_fake_temporarily",
]


def schema_of(op: Any) -> Any:
    return op._schema


def name_of(op: Any) -> str:
    """`add` for `aten.add.Tensor`, and nothing for what is not an op."""
    return op._opname if isinstance(op, OpOverload) else ""


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write to the tensor or to a view of it."""
    return tensor._version


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def is_composite(op: OpOverload) -> bool:
    """Whether eager runs it as other ops, which `op.decompose` calls."""
    # The dispatcher does not know TorchScript's own ops, such as `aten.stride`.
    return torch._C._dispatch_has_kernel(op.name()) and op._can_decompose()


def has_autocast_rule(op: Any, device_type: str) -> bool:
    return isinstance(op, OpOverload) and op.name() in _registered_for(f"Autocast{device_type.upper()}")


@functools.cache
def _registered_for(key: str) -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_registrations_for_dispatch_key(key))


def ambient_device(function: Any) -> torch.device | None:
    """The device that `with torch.device(...)` gives to a call of `function`."""
    if function not in torch.utils._device._device_constructors():
        return None
    contexts = (mode for mode in function_modes() if isinstance(mode, torch.utils._device.DeviceContext))
    return next((context.device for context in contexts), None)


@contextlib.contextmanager
def answering_fake_devices(answer: Callable[[torch.Tensor], torch.device | None]) -> Iterator[None]:
    """A fake tensor answers `.device` itself, without asking the modes. `answer` gives None to let it."""
    original: Any = FakeTensor.device
    with _replacing(FakeTensor, "device", property(lambda x: answer(x) or original.fget(x), original.fset)):
        yield


@contextlib.contextmanager
def converting_through_data(is_suspended: Callable[[], bool]) -> Iterator[None]:
    """`module.to(...)` and its kin assign to `.data`, as in eager. PyTorch would swap fake parameters."""
    original: Any = torch.nn.Module._apply

    def apply(module: Any, fn: Any, recurse: bool = True) -> Any:
        if is_suspended():
            return original(module, fn, recurse)
        for child in module.children() if recurse else ():
            child._apply(fn)
        for parameter in module.parameters(recurse=False):
            if (converted := fn(parameter)) is not parameter:
                parameter.data = converted
        module._buffers |= {name: fn(each) for name, each in module._buffers.items() if each is not None}
        return module

    with _replacing(torch.nn.Module, "_apply", apply):
        yield


@contextlib.contextmanager
def allowing_cuda_autocast() -> Iterator[None]:
    """Without a GPU, `torch.autocast("cuda")` would turn itself off."""
    with (
        _replacing(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        _replacing(torch.cuda, "is_bf16_supported", lambda *_, **__: True),
    ):
        yield


def watching_sizes_as_text(check: Callable[[FrameType], None]) -> contextlib.AbstractContextManager[None]:
    """`f"{n}"` gives a symbol's name. `check` sees each frame that asks for it."""

    def text(size: torch.SymInt) -> str:
        check(sys._getframe(1))
        return repr(size)

    return _replacing(torch.SymInt, "__str__", text)


@contextlib.contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def skipping_unused_records() -> Iterator[None]:
    """Export need not write its graphs as Python code, nor work out each tensor's memory format."""
    describe = functools.partial(proxy_tensor._extract_tensor_metadata, include_contiguity=False)
    with _use_lazy_graph_module(True), _replacing(proxy_tensor, "_extract_tensor_metadata", describe):
        yield


@contextlib.contextmanager
def recording_origin(origin: Any) -> Iterator[None]:
    """The nodes that are made get `origin`, in place of a stack trace, which is slow to take."""
    set_stack_trace(["see the origin"])
    try:
        with annotate({"devir": origin}):
            yield
    finally:
        set_stack_trace([])


@contextlib.contextmanager
def as_in_export() -> Iterator[None]:
    """A model runs on fake tensors as it does while it is exported, but nothing is recorded."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), export=True),
        enable_python_dispatcher(),
        ignore_backend_decomps(),
        _compiling_state_context(),
        _NonStrictTorchFunctionHandler(),
    ):
        yield


# An older PyTorch would take a clamped size to depend on data.
CLAMPS_SYMBOLICALLY = torch.__version__ >= "2.13"


def clamping_symbolically() -> contextlib.AbstractContextManager[Any]:
    """The size of `x[:8]` is `min(8, n)`, rather than 8 under the assumption that `n` is at least that."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=CLAMPS_SYMBOLICALLY)  # type: ignore[attr-defined]


# How the names begin of the functions that work out a fake tensor's strides, and those of a reshape.
LAYOUT_FUNCTIONS = (
    *("is_contiguous", "check_contiguous", "is_channels_last", "are_strides_like_channels_last"),
    *("is_non_overlapping_and_dense", "_is_non_overlapping_and_dense", "compute_elementwise_output"),
)
RESHAPE_FUNCTIONS = ("_reshape_view_helper", "_collapse_view_helper")
# PyTorch asks through these where it has a way that does not need the answer.
SHORT_CUT_FUNCTIONS = ("guard_or_false", "guard_or_true")


@contextlib.contextmanager
def intercepting_guards(shape_env: Any, takes: Callable[[Any], bool]) -> Iterator[None]:
    """Offer `takes` each condition that holds for the examples' sizes. One that it takes leaves no record."""
    if shape_env is None:
        yield
        return
    evaluate = shape_env.evaluate_expr

    def intercept(expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(hint, bool) and expr.free_symbols and takes(expr if hint else ~expr):
            return hint
        return evaluate(expr, hint, *args, **kwargs)

    shape_env.evaluate_expr = intercept
    try:
        yield
    finally:
        del shape_env.evaluate_expr


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """PyTorch's calls really run, in the middle of a trace."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextlib.contextmanager
def without_guards(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Ops that tracing has seen can be evaluated again, without a record of what they assume or read."""
    with contextlib.ExitStack() as stack:
        if shape_env := fake_mode.shape_env:
            stack.enter_context(shape_env.suppress_guards())
            stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
        yield


@contextlib.contextmanager
def standing_in_for_classes(names: Iterable[str], base: type) -> Iterator[None]:
    """A saved nest may have these classes. Each that is not imported becomes a subclass of `base`, a dict."""
    missing = set(names) - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys()
    for name in missing:
        module, _, short = name.rpartition(".")
        pytree.register_pytree_node(
            type(short, (base,), {"__module__": module}),
            lambda fields: (list(fields.values()), list(fields)),
            lambda values, _: dict(enumerate(values)),
            serialized_type_name=name,
        )
    try:
        yield
    finally:
        for name in missing:
            del pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]


def saved_guards(program: torch.export.ExportedProgram) -> Any:
    """The function of its inputs in which a program from a file states its assumptions about sizes."""
    return getattr(program.module(), "_guards_fn", None) if program._guards_code else None


parse_to: Any = torch._C._nn._parse_to  # reads the arguments of `Module.to`


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode for code that Dynamo never sees, which spares each op the cost of hiding from it."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@functools.cache
def composite_kernel(op: OpOverload) -> Any:
    """The C++ function that runs an op as other ops, unless it has a kernel of its own."""
    keys, has_kernel = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(op.name()) or has_kernel(op.name(), keys.CPU):
        return None
    key = keys.CompositeImplicitAutograd
    return functools.partial(op._op_dk, key) if has_kernel(op.name(), key) else None


def is_factory(function: Any) -> bool:
    """Whether it makes a tensor on the default device."""
    return function in torch.utils._device._device_constructors()


@contextlib.contextmanager
def preserved_default_device() -> Iterator[None]:
    def current() -> Any:
        return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)

    before = current()
    try:
        yield
    finally:
        if current() is not before:
            torch.set_default_device(before and before.device)


def storage_of(tensor: torch.Tensor) -> Any:
    """The storage of a tensor's values, also of one that is sparse or inside `vmap`."""
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return storage_of(torch._C._functorch.get_unwrapped(tensor))
        with _disable_current_modes(), torch.no_grad():
            return storage_of(tensor._values() if tensor.is_sparse else tensor.values())


def storage_holders(storage: torch.UntypedStorage) -> int:
    """How many tensors have this storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def is_held_natively(tensor: torch.Tensor) -> bool:
    """Whether something other than Python, such as a DLPack capsule, holds the tensor."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def was_written(example: torch.Tensor) -> bool:
    """Whether tracing has written to this fake tensor, or to another view of its memory."""
    return example.is_inference() or example._version > 0


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """PyTorch removes the mark, and copies nothing, when it next gives out a pointer that may be written."""
    torch._lazy_clone(tensor.detach())


def compile_with_autograd(module: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**options)(module, inputs)


def boxed(function: Any) -> Any:
    """The function as AOTAutograd calls it."""
    from torch._functorch.aot_autograd import make_boxed_func

    return make_boxed_func(function)


def is_dynamo_signal(error: Exception) -> bool:
    """Whether Dynamo raises it to steer its own tracing."""
    from torch._dynamo.exc import RestartAnalysis, SkipFrame

    return isinstance(error, RestartAnalysis | SkipFrame)


def skip_frame_if_possible() -> None:
    """Have Dynamo run the function that it is tracing as Python. It still compiles those that it calls."""
    from torch._dynamo.exc import SkipFrame
    from torch._dynamo.external_utils import wrap_inline
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx()
    # All of PyTorch's own modules are traced through one wrapper, which would be skipped for good.
    if not frame.one_graph and frame.f_code is not wrap_inline(print).__code__:
        raise SkipFrame


is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Of a tensor's storage. Unlike `data_ptr`, it leaves the copy-on-write mark.
storage_address = torch._C._data_address  # type: ignore[attr-defined]
has_storage = torch._C._has_storage
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# These stand in Dynamo's graphs.
log_api_usage_once = torch._C._log_api_usage_once
get_data_attribute = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
