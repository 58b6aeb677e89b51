"""Random programs on random devices: their answers, and a check of their events by brute force."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import devir
from devir.dialect.reference import evaluate
from devir.lowering.pipeline import pipeline
from devir.lowering.placement_phase import placement_passes
from devir.runtime import plan as p
from devir.runtime.device import CPU
from devir.runtime.plan import stream_of

from support.placed_programs import THREE, after, random_program


def uses(step):
    """The buffers that a step reads, and those that it writes."""
    if isinstance(step, p.ReadScalar):
        return [step.source], []
    return getattr(step, "reads", []), getattr(step, "writes", [])


def unordered_pairs(plan):
    """In two calls in a row, the pairs of steps that conflict though neither is sure to end first."""
    literals = {each.slot: each.value for each in plan.bindings if isinstance(each, p.Literal)}
    views = [each for each in plan.bindings if isinstance(each, p.View)]
    memory = {view.slot: (view.arena, literals.get(view.offset, f"%{view.offset}")) for view in views}
    host, ended, events, seen, found = p.Stream(CPU), {}, {}, [], []
    for position, step in enumerate(plan.flat_steps() * 2):
        stream = stream_of(step)
        before = ended.get(stream, set()) | ended.get(host, set())
        if isinstance(step, p.Wait):
            before |= events[step.event]
        elif isinstance(step, p.Record):
            events[step.event] = before
        reads, writes = ({memory.get(slot, slot) for slot in slots} for slots in uses(step))
        for other, other_reads, other_writes in seen:
            if other not in before and (writes & (other_reads | other_writes) or reads & other_writes):
                found.append((other, position))
        seen.append((position, reads, writes))
        ended[stream] = before | {position}
    return found


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    module, arguments = random_program(seed, THREE, steps=20, stated=0.8)
    program = devir.compile(module)
    plan, expected = program.plan, evaluate(module, *arguments)
    assert not unordered_pairs(plan)
    assert unordered_pairs(replace(plan, steps=tuple(s for s in plan.steps if not isinstance(s, p.Wait))))
    with devir.emulate_cuda(2):
        placed = [devir.tensor(x, wanted.device) for x, wanted in zip(arguments, plan.arguments, strict=True)]
        for results in (program(*placed) for _ in range(2)):
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(result.numpy(), wanted, rtol=2e-3, atol=2e-3)

    # The caller's host memory is never copied in the background.
    callers = {each.slot for each in (*plan.arguments, *plan.results) if each.device == CPU}
    background = [
        step for step in plan.flat_steps() if isinstance(step, p.Copy) and stream_of(step).device != CPU
    ]
    assert callers.isdisjoint(itertools.chain(*((copy.source, copy.target) for copy in background)))


@pytest.mark.parametrize(
    ("second", "message"),
    [('wait"() {event = 1', "no earlier op records"), ('record"() {event = 0', "again")],
)
def test_each_event_is_recorded_once_before_it_is_awaited(second, message):
    with pytest.raises(devir.Error, match=message):
        devir.compile(f"""func.func @main() attributes {{devir.lowered}} {{
          "devir_host.record"() {{event = 0, stream = "cuda:0"}} : () -> ()
          "devir_host.{second}, stream = "cuda:0"}} : () -> ()
          return
        }}""")


def test_lowering_a_scheduled_program_again_changes_nothing():
    module, _ = random_program(0, THREE, steps=6, stated=0.8)
    lowered = after(module, pipeline(module, placement_passes(None, None, "insert")))
    assert "devir_host.wait" in str(lowered)
    assert str(after(lowered, pipeline(lowered, []))) == str(lowered)
