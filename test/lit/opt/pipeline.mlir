// Passes run in the order given, whether they are devir's or MLIR's.
// RUN: devir-opt %s --replace-mul-tensor-with-mul-and-full --cse | FileCheck %s --check-prefix=MERGED
// RUN: devir-opt -cse -replace-mul-tensor-with-mul-and-full - < %s | FileCheck %s --check-prefix=APART
// RUN: devir-opt %s --pass-pipeline='builtin.module(func.func(replace-mul-tensor-with-mul-and-full, cse), \
// RUN:   resolve-default-device{ordinal=3}, canonicalize{max-iterations=1 top-down=false})' \
// RUN:   | FileCheck %s --check-prefixes=MERGED,ORDINAL
// RUN: devir-opt %s --resolve-default-device=ordinal=3 --affine-loop-tile=tile-size=4 | FileCheck %s --check-prefix=ORDINAL

// RUN: devir-opt %s --dedup-constants --cse --mlir-print-ir-after-all --mlir-print-ir-before=cse --mlir-timing \
// RUN:   -o %t 2>&1 | FileCheck %s --check-prefix=REPORTS
// RUN: devir-opt %s --mlir-print-op-generic --mlir-print-debuginfo | FileCheck %s --check-prefix=GENERIC
// RUN: devir-opt --help | FileCheck %s --check-prefix=HELP

// ORDINAL: "cuda:3"
// MERGED: devir.full
// MERGED-NOT: devir.full
// APART: devir.full
// APART: devir.full

// REPORTS: // -----// IR Dump After DedupConstants (dedup-constants) //----- //
// REPORTS: // -----// IR Dump Before cse (cse) //----- //
// REPORTS: // -----// IR Dump After cse (cse) //----- //
// REPORTS: func.func @main
// REPORTS: Execution time report
// REPORTS: Parser
// REPORTS: dedup-constants
// REPORTS: Total

// HELP: --pass-pipeline
// HELP: --resolve-default-device
// HELP: ordinal=

!t = tensor<4xf32, #devir.device<"cuda">>
// GENERIC: "func.func"()
// GENERIC: pipeline.mlir":37:8)
func.func @main(%x: !t, %s: f64) -> !t {
  %0 = "devir.mul_tensor"(%x, %s) : (!t, f64) -> !t
  %1 = "devir.mul_tensor"(%0, %s) : (!t, f64) -> !t
  return %1 : !t
}
