"""Calls of a program that writes to its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from devir.runtime.call import arguments
from devir.runtime.errors import ArgumentError
from devir.runtime.interop.libraries import adapter_for
from devir.runtime.memory.overlap import Place
from devir.runtime.plan import Argument, Plan


def call_writing(
    declared: Sequence[Argument], run: Callable[[Sequence[Any]], Any], values: Sequence[Any]
) -> Any:
    """`run(values)`. A written argument that is not dense is copied in and out."""
    places = check_writes(declared, values)
    given, copies = list(values), []
    adapters = {at: adapter_for(type(values[at])) for at, each in enumerate(declared) if each.written}
    for position, adapter in adapters.items():
        with arguments.reading(declared[position]):
            _, address, given[position] = adapter.read(values[position])
        if position in places and address != places[position].address:
            copies.append(position)
    try:
        results = run(given)
    finally:
        for position, adapter in adapters.items():
            adapter.mark_written(values[position])
    for position in copies:
        adapters[position].write_back(values[position], given[position])
    return results


def mutates(plan: Plan) -> bool:
    return any(argument.written for argument in plan.arguments)


def with_copies(plan: Plan, values: Sequence[Any]) -> list[Any]:
    """`values`, with copies in place of those that a call writes to."""
    if mutates(plan):
        check_writes(plan.arguments, values)
    return [
        adapter_for(type(value)).copy(value) if each.written else value
        for each, value in zip(plan.arguments, values, strict=True)
    ]


def check_writes(declared: Sequence[Argument], values: Sequence[Any]) -> dict[int, Place]:
    """Refuse arguments that the program cannot write to as eager would. Gives those that are not empty."""
    places = {}
    for position, (argument, value) in enumerate(zip(declared, values, strict=True)):
        if argument.device is None:
            continue
        place = arguments.place_of(argument, value)
        if 0 in place.shape:
            continue
        if argument.written and not place.is_writable:
            raise ArgumentError(f"the program writes to '{argument.name}', which is read-only; pass a copy")
        if argument.written and place.repeats():
            raise ArgumentError(
                f"the program writes to '{argument.name}', whose elements overlap each other; pass a copy"
            )
        places[position] = place
    unended: list[tuple[int, int]] = []
    for (start, end), position in sorted((place.bounds(), at) for at, place in places.items()):
        unended = [each for each in unended if each[0] > start]
        for _, earlier in unended:
            other, written = sorted((declared[earlier], declared[position]), key=lambda each: each.written)
            if written.written and written.device == other.device and places[earlier].meets(places[position]):
                raise ArgumentError(
                    f"'{written.name}' and '{other.name}' overlap in memory, and the program writes to "
                    f"'{written.name}'; pass a copy of one of them"
                )
        unended.append((end, position))
    return places
