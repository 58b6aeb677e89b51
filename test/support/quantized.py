"""What the tests of low precision measure."""

from devir.runtime.saved import format


def error(found, expected):
    """As a part of the expected tensor's norm."""
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def weight_bytes(program, folder):
    """Those in its saved file."""
    program.save(folder / "program.devir")
    with (folder / "program.devir").open("rb") as stream:
        return sum(data.storage.nbytes for data in format.read(stream, "program").executable.weights.values())
