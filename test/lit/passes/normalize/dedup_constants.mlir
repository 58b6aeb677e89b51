// RUN: devir-opt %s --dedup-constants | FileCheck %s

!host = tensor<2xf32, #devir.device<"cpu">>
!gpu0 = tensor<2xf32, #devir.device<"cuda:0">>
!gpu1 = tensor<2xf32, #devir.device<"cuda:1">>

// CHECK-LABEL: @only_on_one_device
func.func @only_on_one_device() -> (!gpu0, !gpu1, !host, tensor<2xf32>, !gpu0) {
  // CHECK: return %0, %1, %2, %3, %0 :
  %0 = "devir.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> !gpu0
  %1 = "devir.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> !gpu1
  %2 = "devir.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> !host
  %3 = "devir.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> tensor<2xf32>
  %4 = "devir.constant"() {value = dense<[1.0, 2.0]> : tensor<2xf32>} : () -> !gpu0
  return %0, %1, %2, %3, %4 : !gpu0, !gpu1, !host, tensor<2xf32>, !gpu0
}

// CHECK-LABEL: @bytes_decide
func.func @bytes_decide() -> (!host, !host, !host, !host, !host) {
  // CHECK: return %0, %1, %2, %2, %3 :
  %zero = "devir.constant"() {value = dense<0.0> : tensor<2xf32>} : () -> !host
  %minus_zero = "devir.constant"() {value = dense<-0.0> : tensor<2xf32>} : () -> !host
  %nan = "devir.constant"() {value = dense<0x7FC00000> : tensor<2xf32>} : () -> !host
  %same_nan = "devir.constant"() {value = dense<[0x7FC00000, 0x7FC00000]> : tensor<2xf32>} : () -> !host
  %other_nan = "devir.constant"() {value = dense<0x7FC00001> : tensor<2xf32>} : () -> !host
  return %zero, %minus_zero, %nan, %same_nan, %other_nan : !host, !host, !host, !host, !host
}

// CHECK-LABEL: @dtype_and_shape_differ
func.func @dtype_and_shape_differ() -> (tensor<2xf32>, tensor<2xi32>, tensor<1x2xi32>) {
  // CHECK: return %0, %1, %2 :
  %0 = "devir.constant"() {value = dense<0.0> : tensor<2xf32>} : () -> tensor<2xf32>
  %1 = "devir.constant"() {value = dense<0> : tensor<2xi32>} : () -> tensor<2xi32>
  %2 = "devir.constant"() {value = dense<0> : tensor<1x2xi32>} : () -> tensor<1x2xi32>
  return %0, %1, %2 : tensor<2xf32>, tensor<2xi32>, tensor<1x2xi32>
}

// CHECK-LABEL: @weights_without_data
func.func @weights_without_data() -> (!host, !host, !gpu0, !host) {
  // CHECK: return %0, %1, %2, %0 :
  %0 = "devir.weight"() {key = "a"} : () -> !host
  %1 = "devir.weight"() {key = "b"} : () -> !host
  %2 = "devir.weight"() {key = "a"} : () -> !gpu0
  %3 = "devir.weight"() {key = "a"} : () -> !host
  return %0, %1, %2, %3 : !host, !host, !gpu0, !host
}

!huge = tensor<100000000000xf32>

// CHECK-LABEL: @splats_are_not_expanded
func.func @splats_are_not_expanded() -> (!huge, !huge, !huge) {
  // CHECK: return %0, %1, %0 :
  %0 = "devir.constant"() {value = dense<1.0> : !huge} : () -> !huge
  %1 = "devir.constant"() {value = dense<2.0> : !huge} : () -> !huge
  %2 = "devir.constant"() {value = dense<1.0> : !huge} : () -> !huge
  return %0, %1, %2 : !huge, !huge, !huge
}
