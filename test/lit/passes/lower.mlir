// RUN: devir-opt %s --lower | FileCheck %s
// RUN: devir-opt %s --lower | devir-opt --lower | FileCheck %s

// CHECK: devir.lowered
// CHECK: devir_host.launch
// CHECK-NOT: devir_host.launch
// CHECK: module @cpu_kernels
func.func @main(%x: tensor<?x8xf32>, %factor: f64) -> tensor<?x8xf32> {
  %0 = "devir.mul_tensor"(%x, %factor) : (tensor<?x8xf32>, f64) -> tensor<?x8xf32>
  %1 = "devir.softmax"(%0) {dim = 1} : (tensor<?x8xf32>) -> tensor<?x8xf32>
  return %1 : tensor<?x8xf32>
}
