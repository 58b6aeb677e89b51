// RUN: %python %S/Inputs/tied_weights.py %t.safetensors
// RUN: devir-opt %s --weights %t.safetensors --prepare-layouts --simplify --share-packed-weights | FileCheck %s

!ids = tensor<?xi64, #devir.device<"cpu">>
!table = tensor<20x6xf32, #devir.device<"cpu">>
!transposed = tensor<6x20xf32, #devir.device<"cpu">>
!rows = tensor<?x6xf32, #devir.device<"cpu">>
!scores = tensor<?x20xf32, #devir.device<"cpu">>

// CHECK-LABEL: @a_tied_table_is_read_from_the_panels
// CHECK-NOT: key = "table"
// CHECK: "devir.weight"() {key = "[[PANELS:table#[a-z_0-9]+]]"} : () -> tensor<3x6x8xf32
// CHECK: %[[TABLE:.*]] = "devir.slice"
// CHECK-NEXT: "devir.gather"(%[[TABLE]], %arg0)
// CHECK-NEXT: "devir.weight"() {key = "[[PANELS]]"}
// CHECK-NEXT: devir.packed_matmul
func.func @a_tied_table_is_read_from_the_panels(%ids: !ids) -> !scores attributes {devir.cpu = "x86-64-v2"} {
  %table = "devir.weight"() {key = "table"} : () -> !table
  %rows = "devir.gather"(%table, %ids) : (!table, !ids) -> !rows
  %output = "devir.weight"() {key = "table"} : () -> !table
  %transposed = "devir.permute"(%output) {dims = [1, 0]} : (!table) -> !transposed
  %scores = "devir.matmul"(%rows, %transposed) : (!rows, !transposed) -> !scores
  return %scores : !scores
}

// CHECK-LABEL: @other_values_keep_their_table
// CHECK: %[[OWN:.*]] = "devir.weight"() {key = "other"}
// CHECK-NEXT: "devir.gather"(%[[OWN]], %arg0)
func.func @other_values_keep_their_table(%ids: !ids) -> !scores attributes {devir.cpu = "x86-64-v2"} {
  %table = "devir.weight"() {key = "other"} : () -> !table
  %rows = "devir.gather"(%table, %ids) : (!table, !ids) -> !rows
  %output = "devir.weight"() {key = "table"} : () -> !table
  %transposed = "devir.permute"(%output) {dims = [1, 0]} : (!table) -> !transposed
  %scores = "devir.matmul"(%rows, %transposed) : (!rows, !transposed) -> !scores
  return %scores : !scores
}
