// RUN: devir-opt %s --convert-devir-to-linalg --split-input-file --verify-diagnostics | FileCheck %s
// RUN: devir-opt %s --convert-devir-to-linalg --one-shot-bufferize=bufferize-function-boundaries \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s --check-prefix=BUFFERS
// BUFFERS: @devices_and_sizes(%arg0: memref<?x4xf32{{.*}}program.sizes

!host = tensor<?x4xf32, #devir.device<"cpu">>
!gpu = tensor<?x4xf32, #devir.device<"cuda:0">>
!sums = tensor<?xf32, #devir.device<"cuda:0">>
// CHECK-LABEL: @devices_and_sizes
// CHECK-SAME: %arg0: tensor<?x4xf32> {{.*}}placement.device = "cpu"
// CHECK-SAME: -> (tensor<?xf32> {placement.device = "cuda:0"})
// CHECK: %[[N:.*]] = tensor.dim %arg0
// CHECK: cf.assert {{.*}} "dimension 0 of arg1 must be
// CHECK: tensor.empty(%[[N]])
// CHECK: %[[COPY:.*]] = linalg.copy {placement.device = "cuda:0", placement.source = "cpu"} ins(%arg0
// CHECK: linalg.generic {{.*}} ins(%[[COPY]], %arg1 {{.*}} {placement.device = "cuda:0"}
// CHECK: arith.addf
// CHECK: linalg.fill
// CHECK: iterator_types = ["parallel", "reduction"]
func.func @devices_and_sizes(%x: !host, %y: !gpu) -> !sums {
  %0 = "devir.copy"(%x) : (!host) -> !gpu
  %1 = "devir.add"(%0, %y) : (!gpu, !gpu) -> !gpu
  %2 = "devir.sum"(%1) {dims = [1]} : (!gpu) -> !sums
  return %2 : !sums
}

// -----

// CHECK-LABEL: @scalars_and_faults
// CHECK: cf.assert {{.*}} "index out of range"
// CHECK: arith.truncf %arg2 : f64 to f32
// CHECK: arith.truncf {{.*}} : f32 to f16
// CHECK: tensor.empty(%arg3)
func.func @scalars_and_faults(%x: tensor<8xf16>, %ids: tensor<2xi64>, %s: f64, %n: index) -> (tensor<?xf16>, tensor<?xi64>) {
  %0 = "devir.gather"(%x, %ids) : (tensor<8xf16>, tensor<2xi64>) -> tensor<2xf16>
  %1 = "devir.mul_tensor"(%0, %s) : (tensor<2xf16>, f64) -> tensor<?xf16>
  %2 = "devir.iota"(%n) : (index) -> tensor<?xi64>
  return %1, %2 : tensor<?xf16>, tensor<?xi64>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@+1 {{the math dialect has no 'lgamma'}}
  %0 = "devir.lgamma"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<2xi64> {
  // expected-error@+1 {{'devir.partial_argsort' op cannot be converted to linalg}}
  %0 = "devir.partial_argsort"(%x) {dim = 0, count = 2} : (tensor<4xf32>) -> tensor<2xi64>
  return %0 : tensor<2xi64>
}

// -----

func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@+1 {{'math.exp' op cannot be converted to linalg}}
  %0 = math.exp %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @main() -> tensor<4xf32> {
  // expected-error@+1 {{refers to 'w', which is not among the weights}}
  %0 = "devir.weight"() {key = "w"} : () -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
