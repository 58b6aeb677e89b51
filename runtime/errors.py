"""The errors that devir raises on purpose."""


class Error(Exception):
    """Base of every error that devir raises on purpose."""


class ArgumentError(Error, ValueError, TypeError):
    """A value given to devir, or to a compiled program, is not one that it accepts."""


class DeviceError(Error, RuntimeError):
    """A device is missing, full or was misused."""


class ExecutionError(Error, RuntimeError):
    """A kernel met data that it cannot compute with, such as an index out of range."""


def install_hint(extra: str) -> str:
    """The remedy for a missing extra. devir is not on PyPI, so the command names a clone."""
    return f"install devir[{extra}] (pip install '.[{extra}]' in a clone of devir)"
