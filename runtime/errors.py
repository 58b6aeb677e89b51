"""The errors that devir raises on purpose."""


class Error(Exception):
    """Base of every error that devir raises on purpose."""


class ArgumentError(Error, ValueError, TypeError):
    """A value given to devir, or to a compiled program, is not one that it accepts."""


class DeviceError(Error, RuntimeError):
    """A device is missing, full or was misused."""


class ExecutionError(Error, RuntimeError):
    """A kernel met data that it cannot compute with, such as an index out of range."""
