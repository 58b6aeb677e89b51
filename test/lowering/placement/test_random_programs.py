import numpy as np
import pytest

from devir.dialect.reference import evaluate
from devir.lowering.framework.manager import run_passes
from devir.lowering.passes.place.assign_devices import AssignDevices
from devir.lowering.passes.place.elide_device_copies import ElideDeviceCopies
from devir.lowering.passes.place.insert_device_copies import InsertDeviceCopies
from devir.lowering.passes.place.verify_devices import VerifyDevices
from devir.lowering.placement.copies.attributes import reason_of
from devir.lowering.placement.flow import COPY, CREATIONS
from devir.lowering.placement.solver.workload import Workload
from devir.lowering.placement_phase import placement_passes

from support.placed_programs import THREE, after, random_program, sites

OPTIONS = [{}, {"device": "cuda:1"}, {"device": "auto"}, {"device": "cpu"}]


def bytes_copied(module):
    found = sites(module)
    with module.editing():
        nbytes = Workload(module.entry(), found).nbytes
    return sum(nbytes[site] for site in found if site.name == COPY)


@pytest.mark.parametrize("seed", range(60))
def test_each_pass_keeps_values_and_stated_devices(seed):
    module, arguments = random_program(seed, THREE, steps=16)
    expected = evaluate(module, *arguments)
    for step in placement_passes(**OPTIONS[seed % len(OPTIONS)]):
        # Eliding erases ops, and MLIR reuses their memory.
        stated = {site.value: site.device for site in sites(module) if site.device}
        signature = module.entry().type
        run_passes(module, [step])
        module.verify()
        if isinstance(step, ElideDeviceCopies):
            assert module.entry().type == signature
        else:
            assert stated.items() <= {site.value: site.device for site in sites(module)}.items()
        for got, want in zip(evaluate(module, *arguments), expected, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_no_needless_copy_is_left(seed):
    module, _ = random_program(seed, THREE, steps=24, stated=0.7)
    inserted = after(module, [AssignDevices(), InsertDeviceCopies()])
    elided = after(inserted, [ElideDeviceCopies(), VerifyDevices(placed=True)])
    assert bytes_copied(elided) <= bytes_copied(inserted)
    moves = [(site.inputs[0], site.device) for site in sites(elided) if site.name == COPY]
    assert len(moves) == len(set(moves))
    for source, destination in moves:
        assert source.device != destination and source.name not in {COPY, *CREATIONS}
    assert str(after(elided, placement_passes())) == str(elided)

    def computing(module):
        kinds = ("devir.tanh", "devir.add", "devir.sub", "devir.matmul", "devir.sum")
        return [(site.name, site.device) for site in sites(module) if site.name in kinds]

    remaining = iter(computing(inserted))  # an op may die with an unused copy, but none may move
    assert all(op in remaining for op in computing(elided))


@pytest.mark.parametrize("seed", range(20))
def test_inserting_adds_one_explained_copy_per_value_and_destination(seed):
    module = after(random_program(seed, THREE, steps=24, stated=0.7)[0], [AssignDevices()])
    own = [(site.inputs[0].value, site.device) for site in sites(module) if site.name == COPY]
    own_results = {site.value for site in sites(module)}
    run_passes(module, [InsertDeviceCopies(), VerifyDevices(placed=True)])
    new = [site for site in sites(module) if site.value not in own_results]
    moves = [(site.inputs[0].value, site.device) for site in new]
    assert moves and len(moves) == len(set(moves) - set(own))
    assert all(f"runs on {site.device} and needs" in reason_of(site.value.owner.operation) for site in new)
