// What MLIR's own passes report arrives as diagnostics.
// RUN: devir-opt %s --transform-interpreter --split-input-file --verify-diagnostics
// RUN: not devir-opt %s --transform-interpreter --split-input-file 2>&1 | FileCheck %s

// CHECK: upstream_diagnostics.mlir:7:1: remark: seen
// expected-remark@+1 {{seen}}
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    transform.debug.emit_remark_at %root, "seen" : !transform.any_op
    transform.yield
  }
}

// -----

// CHECK: upstream_diagnostics.mlir:18:1: error: could not find a nested named sequence
// expected-error@+1 {{could not find a nested named sequence}}
module {}
