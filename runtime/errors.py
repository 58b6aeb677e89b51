"""The errors that devir raises on purpose."""

import contextlib
from collections.abc import Iterator

# What the small install leaves out.
_COMPILER_PACKAGES = ("devir.dialect", "devir.frontend", "devir.lowering", "llvmlite", "safetensors")


class Error(Exception):
    """Base of every error that devir raises on purpose."""


class ArgumentError(Error, ValueError, TypeError):
    """A value given to devir, or to a compiled program, is not one that it accepts."""


class DeviceError(Error, RuntimeError):
    """A device is missing, full or was misused."""


class ExecutionError(Error, RuntimeError):
    """A kernel met data that it cannot compute with, such as an index out of range."""


class NotInstalledError(Error, ImportError):
    """This install of devir lacks a part that was asked for."""


@contextlib.contextmanager
def explaining_small_install() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _COMPILER_PACKAGES:
            raise
        raise NotInstalledError(
            f"this needs {error.name}, which devir-runtime leaves out, as it only runs saved programs; "
            "uninstall it and install devir (pip install . in a clone of devir)"
        ) from None


def install_hint(extra: str) -> str:
    """The remedy for a missing extra. devir is not on PyPI, so the command names a clone."""
    return f"install devir[{extra}] (pip install '.[{extra}]' in a clone of devir)"
