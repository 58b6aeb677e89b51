// RUN: devir-opt %s --replace-mul-tensor-with-mul-and-full | FileCheck %s

!gpu = tensor<4xf32, #devir.device<"cuda:1">>

// CHECK-LABEL: @full_has_rank_0_and_the_device_of_the_op
func.func @full_has_rank_0_and_the_device_of_the_op(%x: tensor<4xf32, #devir.device<"cpu">>) -> !gpu {
  // CHECK: %[[TWO:.*]] = arith.constant 2.0
  // CHECK-NEXT: %[[FULL:.*]] = "devir.full"(%[[TWO]]) : (f64) -> tensor<f32, #devir.device<"cuda:1">>
  // CHECK-NEXT: %[[MUL:.*]] = "devir.mul"(%arg0, %[[FULL]])
  // CHECK-NEXT: return %[[MUL]]
  %two = arith.constant 2.0 : f64
  %0 = "devir.mul_tensor"(%x, %two) : (tensor<4xf32, #devir.device<"cpu">>, f64) -> !gpu
  return %0 : !gpu
}

// CHECK-LABEL: @scalar_first_and_not_constant
func.func @scalar_first_and_not_constant(%n: index, %x: tensor<?xi8>) -> tensor<?xi8> {
  // CHECK-NEXT: %[[FULL:.*]] = "devir.full"(%arg0) : (index) -> tensor<i8>
  // CHECK-NEXT: "devir.mul"(%[[FULL]], %arg1)
  %0 = "devir.mul_tensor"(%n, %x) : (index, tensor<?xi8>) -> tensor<?xi8>
  return %0 : tensor<?xi8>
}

// CHECK-LABEL: @a_float_is_not_truncated
func.func @a_float_is_not_truncated(%x: tensor<4xi32>, %s: f64) -> tensor<4xf32> {
  // CHECK-NEXT: "devir.full"(%arg1) : (f64) -> tensor<f32>
  %0 = "devir.mul_tensor"(%x, %s) : (tensor<4xi32>, f64) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// CHECK-LABEL: @half_precision_computes_in_f32
func.func @half_precision_computes_in_f32(%x: tensor<bf16>, %s: f64) -> tensor<bf16> {
  // CHECK-NEXT: "devir.full"(%arg1) : (f64) -> tensor<f32>
  // CHECK-NEXT: "devir.mul"{{.*}} -> tensor<bf16>
  %0 = "devir.mul_tensor"(%x, %s) : (tensor<bf16>, f64) -> tensor<bf16>
  return %0 : tensor<bf16>
}

// CHECK-LABEL: @two_tensors_need_no_full
func.func @two_tensors_need_no_full(%x: !gpu) -> !gpu {
  // CHECK-NEXT: "devir.mul"(%arg0, %arg0) {user.tag = 1 : i64}
  %0 = "devir.mul_tensor"(%x, %x) {user.tag = 1} : (!gpu, !gpu) -> !gpu
  return %0 : !gpu
}
