// RUN: devir-opt %s --resolve-sizes --split-input-file | FileCheck %s

// CHECK-LABEL: @sizes_that_must_agree_share_a_name
// CHECK-SAME: devir.sizes = ["n"]
// CHECK-SAME: devir.sizes = ["n"]
// CHECK-NOT: devir.check
func.func @sizes_that_must_agree_share_a_name(%x: tensor<?xf32> {devir.sizes = ["n"]}, %y: tensor<?xf32>) -> tensor<?xf32> {
  %0 = "devir.add"(%x, %y) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}

// -----

// CHECK-LABEL: @other_demands_become_checks
// CHECK: arith.cmpi sle
// CHECK: "devir.check"{{.*}}the slice needs {} elements in dimension 0
// CHECK: "devir.slice"
func.func @other_demands_become_checks(%x: tensor<?xf32>) -> tensor<3xf32> {
  %0 = "devir.slice"(%x) {dim = 0, start = 1, length = 3} : (tensor<?xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}

// -----

// CHECK-LABEL: @no_tensor_is_kept_for_its_shape
// CHECK: "devir.dim"(%arg0)
// CHECK-NOT: devir.exp
func.func @no_tensor_is_kept_for_its_shape(%x: tensor<?xf32>) -> index {
  %0 = "devir.exp"(%x) : (tensor<?xf32>) -> tensor<?xf32>
  %n = "devir.dim"(%0) {dim = 0} : (tensor<?xf32>) -> index
  return %n : index
}
