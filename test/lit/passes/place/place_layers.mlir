// RUN: devir-opt %s --place-layers=rooms=cuda:0=5MiB | FileCheck %s

!w = tensor<1024x1024xf32>
!row = tensor<1x1024xf32>
!host_row = tensor<1x1024xf32, #devir.device<"cpu">>
!host_rows = tensor<1024x1024xf32, #devir.device<"cpu">>

// There is room for one weight. For one row, the other is read where it is.
// CHECK-LABEL: @decode
// CHECK-SAME: devir.forecast
// CHECK: "devir.matmul"{{.*}} -> tensor<1x1024xf32, #devir.device<"cpu">>
// CHECK: "devir.neg"{{.*}} -> tensor<1x1024xf32>
// CHECK: "devir.matmul"{{.*}} -> tensor<1x1024xf32, #devir.device<"cuda:0">>
func.func @decode(%x: !host_row) -> !host_row {
  %a = "devir.weight"() {key = "a"} : () -> !w
  %b = "devir.weight"() {key = "b"} : () -> !w
  %0 = "devir.matmul"(%x, %a) : (!host_row, !w) -> !row
  %1 = "devir.neg"(%0) : (!row) -> !row
  %2 = "devir.matmul"(%1, %b) : (!row, !w) -> !row
  %3 = "devir.copy"(%2) : (!row) -> !host_row
  return %3 : !host_row
}

// For many rows, it is worth streaming.
// CHECK-LABEL: @prefill
// CHECK-COUNT-2: "devir.matmul"{{.*}} -> tensor<1024x1024xf32, #devir.device<"cuda:0">>
func.func @prefill(%x: !host_rows) -> !host_rows {
  %a = "devir.weight"() {key = "a"} : () -> !w
  %b = "devir.weight"() {key = "b"} : () -> !w
  %0 = "devir.matmul"(%x, %a) : (!host_rows, !w) -> !w
  %1 = "devir.matmul"(%0, %b) : (!w, !w) -> !w
  %2 = "devir.copy"(%1) : (!w) -> !host_rows
  return %2 : !host_rows
}
