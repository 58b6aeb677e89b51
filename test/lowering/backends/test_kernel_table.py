"""An op with a kernel of its own takes one class and one line in a back end's table."""

from dataclasses import replace

import numpy as np

import devir
from devir.dialect.definition.access import Access, counting, loops_of
from devir.dialect.ops.normalization import Softmax
from devir.lowering.backends import interface
from devir.lowering.backends.cpu.kernel import CpuKernel
from devir.lowering.backends.cpu.work import WorkItems


class SoftmaxOfPairs(CpuKernel, name="softmax_of_pairs"):
    computes, takes_epilogue = (Softmax,), True

    @staticmethod
    def supports(graph, anchor):
        return anchor.op.dim == 1 and anchor.type.shape[1:] == (2,)

    @property
    def work(self):
        return WorkItems(self.anchor.type.shape[0], cost=50)

    def emit(self, emitter, begin, end):
        (row,) = loops_of(counting("row", self.anchor.type.shape[:1]))
        with emitter.code.loop(begin, end) as number:
            at = emitter.inner({row: number})
            pair = [at.element(Access(self.anchor.inputs[0], (row.expr, column))) for column in (0, 1)]
            for column in (0, 1):
                value = 1 / (1 + (pair[1 - column] - pair[column]).call("exp"))
                at.store_epilogue(self.fusion.root_access((row.expr, column)), value)


def test_a_new_kernel_is_kept_fused_scheduled_and_launched(monkeypatch):
    cpu = interface.backend_for("cpu")
    monkeypatch.setitem(interface._BACKENDS, "cpu", replace(cpu, kernels=(SoftmaxOfPairs, *cpu.kernels)))
    for columns, has_kernel in ((2, True), (3, False)):
        b, x = devir.Builder(), np.random.default_rng(0).normal(size=(9, columns)).astype(np.float32)
        program = devir.compile(b.finish(b.input("x", ["n", columns]).softmax() + 1))
        np.testing.assert_allclose(program(x), np.exp(x) / np.exp(x).sum(1, keepdims=True) + 1, rtol=1e-6)
        assert ["softmax" in launch.kernel for launch in program.profile(x).kernels] == [has_kernel]
