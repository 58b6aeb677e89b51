import llvmlite.binding as llvm

from devir.lowering.backends.cpu.target import EXTENSIONS, TARGETS
from devir.runtime.cpu import features


def test_they_agree_with_llvm_on_all_that_a_target_needs():
    needed = {name for target in TARGETS.values() for name in target.features}
    needed |= {name for names in EXTENSIONS.values() for name in names}
    present = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    assert features.host_features() & needed == present & needed
