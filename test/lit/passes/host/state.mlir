// RUN: devir-opt %s --split-input-file --verify-diagnostics --fuse --lower-to-host | filecheck %s

// A scatter writes straight into the state, and any other new value is copied there at the end.
// CHECK-LABEL: func.func @main
// CHECK: %[[CACHE:.*]] = "devir_host.to_buffer"(%arg2)
// CHECK: %[[SUM:.*]] = "devir_host.to_buffer"(%arg3)
// CHECK: "devir_host.launch"(%[[CACHE]],
// CHECK: "devir_host.copy"(%{{[^,]*}}, %[[SUM]],
// CHECK-NEXT: return{{$}}
!row = tensor<4xf32, #devir.device<"cpu">>
!rows = tensor<8x4xf32, #devir.device<"cpu">>
!at = tensor<i64, #devir.device<"cpu">>
func.func @main(%x: !row, %at: !at, %cache: !rows {devir.state}, %sum: !row {devir.state})
    -> (!rows {devir.writes = 2}, !row {devir.writes = 3}) {
  %0 = "devir.scatter"(%cache, %at, %x) : (!rows, !at, !row) -> !rows
  %1 = "devir.add"(%sum, %x) : (!row, !row) -> !row
  return %0, %1 : !rows, !row
}

// -----

// expected-error @below {{argument 0 is state, so it must be a tensor of a static shape}}
func.func @main(%x: tensor<?xf32> {devir.state}) {
  return
}

// -----

// expected-error @below {{argument 0 is state, so it must come after all that are not}}
func.func @main(%x: tensor<4xf32> {devir.state}, %y: tensor<4xf32>) {
  return
}

// -----

// expected-error @below {{result 0 writes to argument 1, but there is no such tensor}}
func.func @main(%x: tensor<4xf32>) -> (tensor<4xf32> {devir.writes = 1}) {
  return %x : tensor<4xf32>
}

// -----

!t = tensor<4xf32>
// expected-error @below {{two results write to one argument}}
func.func @main(%x: !t) -> (!t {devir.writes = 0}, !t {devir.writes = 0}) {
  return %x, %x : !t, !t
}

// -----

!short = tensor<4xf32, #devir.device<"cpu">>
!long = tensor<8xf32, #devir.device<"cpu">>
func.func @main(%x: !short, %y: !long) -> (!long {devir.writes = 0}) {
  // expected-error @below {{result 0 is written to argument 0, so the sizes of dimension 0}}
  return %y : !long
}
