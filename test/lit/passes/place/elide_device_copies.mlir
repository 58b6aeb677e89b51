// RUN: devir-opt %s --elide-device-copies --verify-devices=placed | FileCheck %s

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
!gpu1 = tensor<4xf32, #devir.device<"cuda:1">>
!one_host = tensor<1xf32, #devir.device<"cpu">>
!one_gpu = tensor<1xf32, #devir.device<"cuda:0">>
!scalar_host = tensor<f32, #devir.device<"cpu">>
!scalar_gpu = tensor<f32, #devir.device<"cuda:0">>
!half_host = tensor<4xf16, #devir.device<"cpu">>
!half_gpu = tensor<4xf16, #devir.device<"cuda:0">>
!any_host = tensor<?xf32, #devir.device<"cpu">>
!any_gpu = tensor<?xf32, #devir.device<"cuda:0">>

// CHECK-LABEL: @round_trip
// CHECK-NEXT: return %arg0
func.func @round_trip(%x: !gpu) -> !gpu {
  %0 = "devir.copy"(%x) : (!gpu) -> !host
  %1 = "devir.copy"(%0) : (!host) -> !gpu1
  %2 = "devir.copy"(%1) : (!gpu1) -> !gpu
  %3 = "devir.copy"(%2) : (!gpu) -> !gpu
  return %3 : !gpu
}

// CHECK-LABEL: @once_and_directly
// CHECK-NEXT: "devir.copy"(%arg0) {{.*}} -> {{.*}}"cuda:1"
// CHECK-NEXT: return %0, %0
func.func @once_and_directly(%x: !gpu) -> (!gpu1, !gpu1) {
  %0 = "devir.copy"(%x) : (!gpu) -> !host
  %1 = "devir.copy"(%0) : (!host) -> !gpu1
  %2 = "devir.copy"(%x) : (!gpu) -> !gpu1
  return %1, %2 : !gpu1, !gpu1
}

// CHECK-LABEL: @made_where_used
// CHECK-NEXT: "devir.weight"{{.*}}"cpu"
// CHECK-NEXT: "devir.weight"{{.*}}"cuda:0"
// CHECK-NEXT: "devir.full"{{.*}}"cuda:0"
// CHECK-NEXT: return %0, %1, %2
func.func @made_where_used(%s: f64) -> (!host, !gpu, !gpu) {
  %w = "devir.weight"() {key = "w"} : () -> !host
  %f = "devir.full"(%s) : (f64) -> !host
  %0 = "devir.copy"(%w) : (!host) -> !gpu
  %1 = "devir.copy"(%f) : (!host) -> !gpu
  return %w, %0, %1 : !host, !gpu, !gpu
}

// CHECK-LABEL: @only_the_size_is_read
// CHECK-NEXT: "devir.dim"(%arg0)
func.func @only_the_size_is_read(%x: !any_gpu) -> index {
  %0 = "devir.copy"(%x) : (!any_gpu) -> !any_host
  %n = "devir.dim"(%0) {dim = 0} : (!any_host) -> index
  return %n : index
}

// CHECK-LABEL: @slices_go_first
// CHECK-NEXT: "devir.flip"(%arg0)
// CHECK-NEXT: "devir.slice"(%0)
// CHECK-NEXT: "devir.copy"(%1) {devir.reason = "kept"}
// CHECK-NEXT: "devir.slice"(%arg0)
// CHECK-NEXT: "devir.copy"(%3)
// CHECK-NEXT: return %2, %4
func.func @slices_go_first(%x: !any_gpu) -> (!one_host, !one_host) {
  %0 = "devir.copy"(%x) {devir.reason = "kept"} : (!any_gpu) -> !any_host
  %1 = "devir.flip"(%0) {dims = [0]} : (!any_host) -> !any_host
  %2 = "devir.slice"(%1) {dim = 0, start = 0, length = 1} : (!any_host) -> !one_host
  %3 = "devir.slice"(%0) {dim = 0, start = 0, length = 1} : (!any_host) -> !one_host
  return %2, %3 : !one_host, !one_host
}

// CHECK-LABEL: @the_whole_is_needed_too
// CHECK-NEXT: "devir.copy"(%arg0)
// CHECK-NEXT: "devir.slice"(%0)
// CHECK-NEXT: return
func.func @the_whole_is_needed_too(%x: !gpu) -> (!host, !one_host) {
  %0 = "devir.copy"(%x) : (!gpu) -> !host
  %1 = "devir.slice"(%0) {dim = 0, start = 0, length = 1} : (!host) -> !one_host
  return %0, %1 : !host, !one_host
}

// CHECK-LABEL: @the_narrow_type_travels
// CHECK-NEXT: "devir.cast"(%arg0)
// CHECK-NEXT: "devir.copy"(%0)
// CHECK-NEXT: "devir.copy"(%arg1)
// CHECK-NEXT: "devir.cast"(%2)
// CHECK-NEXT: return %1, %3
func.func @the_narrow_type_travels(%x: !host, %y: !half_host) -> (!half_gpu, !gpu) {
  %0 = "devir.copy"(%x) : (!host) -> !gpu
  %1 = "devir.cast"(%0) : (!gpu) -> !half_gpu
  %2 = "devir.cast"(%y) : (!half_host) -> !host
  %3 = "devir.copy"(%2) : (!host) -> !gpu
  return %1, %3 : !half_gpu, !gpu
}

// CHECK-LABEL: @a_broadcast_scalar_goes_by_value
// CHECK-NEXT: "devir.copy"(%arg0) {devir.by_value}
// CHECK-NEXT: "devir.broadcast"(%0)
func.func @a_broadcast_scalar_goes_by_value(%s: !scalar_host) -> !gpu {
  %0 = "devir.broadcast"(%s) : (!scalar_host) -> !host
  %1 = "devir.copy"(%0) : (!host) -> !gpu
  return %1 : !gpu
}

// CHECK-LABEL: @a_returned_scalar_needs_memory
// CHECK-NEXT: "devir.copy"(%arg0) :
func.func @a_returned_scalar_needs_memory(%s: !scalar_host) -> !scalar_gpu {
  %0 = "devir.copy"(%s) {devir.by_value} : (!scalar_host) -> !scalar_gpu
  return %0 : !scalar_gpu
}
