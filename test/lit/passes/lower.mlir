// RUN: devir-opt %s --lower | FileCheck %s
// RUN: devir-opt %s --lower | devir-opt --lower | FileCheck %s
// RUN: devir-opt %s --lower --mlir-print-ir-after-all --mlir-timing -o %t 2>&1 | FileCheck %s --check-prefix=STEPS
// RUN: devir-opt %s --lower --mlir-print-ir-after=lower -o %t 2>&1 | FileCheck %s

// CHECK: devir.lowered
// CHECK: devir_host.launch
// CHECK-NOT: devir_host.launch
// CHECK: module @cpu_kernels

// Printing and timing see each of its passes.
// STEPS: IR Dump After InlineCalls (inline-calls)
// STEPS: IR Dump After Fuse (fuse)
// STEPS: devir.fused
// STEPS: IR Dump After PlanMemory (plan-memory)
// STEPS-NOT: (lower)
// STEPS: Execution time report
// STEPS: assign-devices
// STEPS: lower-to-host
func.func @main(%x: tensor<?x8xf32>, %factor: f64) -> tensor<?x8xf32> {
  %0 = "devir.mul_tensor"(%x, %factor) : (tensor<?x8xf32>, f64) -> tensor<?x8xf32>
  %1 = "devir.softmax"(%0) {dim = 1} : (tensor<?x8xf32>) -> tensor<?x8xf32>
  return %1 : tensor<?x8xf32>
}
