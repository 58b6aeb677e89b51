// RUN: devir-opt --show-dialects | FileCheck %s --check-prefix=DIALECTS
// DIALECTS: Available Dialects: {{.*}},arith,{{.*}},devir,devir_host,{{.*}},linalg,{{.*}},tensor,

// RUN: devir-opt --list-passes | FileCheck %s --check-prefix=PASSES
// PASSES: --dedup-constants
// PASSES: internal passes
// PASSES: --fuse

// RUN: devir-opt %s --verify-roundtrip --resolve-default-device=ordinal=1 -p 'func.func(cse)' --lower --dump-pass-pipeline \
// RUN:   -o %t 2>&1 | FileCheck %s --check-prefix=PIPELINE
// PIPELINE: builtin.module(resolve-default-device{ordinal=1},func.func(cse),inline-calls,{{.*}},fuse,

// RUN: devir-opt %t --verify-roundtrip -o %t.again

// RUN: not devir-opt %s --cse --replace-mul-tensor-with-mul-and-full --dedup-constants --verify-devices \
// RUN:   --mlir-print-ir-after-change 2>&1 | FileCheck %s --check-prefixes=CHANGE,FAILURE
// RUN: not devir-opt %s --replace-mul-tensor-with-mul-and-full --verify-devices --mlir-print-ir-after-failure 2>&1 \
// RUN:   | FileCheck %s --check-prefix=FAILURE
// CHANGE-NOT: (cse)
// CHANGE: IR Dump After ReplaceMulTensorWithMulAndFull (replace-mul-tensor-with-mul-and-full)
// FAILURE-NOT: {{\((replace-mul.*|dedup-constants)\)}}
// FAILURE: IR Dump After VerifyDevices Failed (verify-devices)
// FAILURE: devir.mul
// FAILURE: error:

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
func.func @main(%x: !host, %s: f64) -> !gpu {
  %0 = "devir.mul_tensor"(%x, %s) : (!host, f64) -> !gpu
  %1 = "devir.softmax"(%0) <{dim = 0}> : (!gpu) -> !gpu
  return %1 : !gpu
}
