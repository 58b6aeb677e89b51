"""A plugin: a fused op, and a pattern that makes it. It needs neither PyTorch nor a change to devir."""

import numpy as np

from devir import ext


class BiasSilu(ext.Pointwise, name="acme.bias_silu"):
    """`y * sigmoid(y)`, where `y = x + bias`."""

    arity, floating = 2, True

    def formula(self, x, bias):
        y = x + bias
        return y / (1 + np.exp(-y))

    def element(self, x, bias):
        y = x + bias
        return y / (1 + (-y).call("exp"))


class FuseBiasSilu(ext.Pattern, name="fuse-bias-silu"):
    """Turns `y * sigmoid(y)`, where `y` is a sum of floats, into one `acme.bias_silu`."""

    def rewrite(self, node):
        if node.name not in ("devir.mul", "devir.mul_tensor"):
            return None
        total, gate = node.producer(0), node.producer(1)
        if not (total and gate and total.name == "devir.add" and gate.name == "devir.sigmoid"):
            return None
        if gate.inputs[0].value != node.inputs[0].value or not total.type.dtype.is_float:
            return None
        return BiasSilu()(*total.inputs).cast(node.type.dtype)
