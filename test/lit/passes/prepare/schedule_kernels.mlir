// RUN: devir-opt %s --decompose --prepare-layouts --simplify --fuse --schedule-kernels | FileCheck %s

!a = tensor<48x64xf32, #devir.device<"cpu">>
!b = tensor<64x64xf32, #devir.device<"cpu">>
!t = tensor<64x48xf32, #devir.device<"cpu">>

// CHECK-LABEL: @cpu
// CHECK: devir.packed_matmul
// CHECK: devir.schedule = {chunks_per_panel = 1 : i64, kernel = "gemm", panels_per_group = 1 : i64, row_parts = 1 : i64, tile_columns = 16 : i64, tile_rows = 6 : i64}
// CHECK: devir.schedule = {kernel = "loop_nest", reduction0_width = 32 : i64, reduction1_width = 8 : i64, vector_loop = "inner", vector_width = 8 : i64}
// CHECK: devir.schedule = {kernel = "transpose", tile = 8 : i64}
func.func @cpu(%a: !a, %b: !b) -> (!a, !t) attributes {devir.cpu = "x86-64-v3"} {
  %0 = "devir.matmul"(%a, %b) : (!a, !b) -> !a
  %1 = "devir.softmax"(%0) {dim = 1} : (!a) -> !a
  %2 = "devir.permute"(%a) {dims = [1, 0]} : (!a) -> !t
  return %1, %2 : !a, !t
}

!rows = tensor<?x768xf32, #devir.device<"cuda:0">>
!any = tensor<8x?xf32, #devir.device<"cuda:0">>

// CHECK-LABEL: @cuda
// CHECK: devir.schedule = {kernel = "reduction", parts = 1 : i64, {{.*}}team = 64 : i64, vector_loop = "inner", vector_width = 4 : i64}
// CHECK: devir.schedule = {kernel = "scan", team = "dynamic"}
func.func @cuda(%x: !rows, %y: !any) -> (!rows, !any) {
  %0 = "devir.layer_norm"(%x) {dims = [1]} : (!rows) -> !rows
  %1 = "devir.scan"(%y) {dim = 1} : (!any) -> !any
  return %0, %1 : !rows, !any
}
