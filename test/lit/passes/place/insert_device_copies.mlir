// RUN: devir-opt %s --insert-device-copies --verify-devices=placed | FileCheck %s

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
!gpu1 = tensor<4xf32, #devir.device<"cuda:1">>

// CHECK-LABEL: @once_per_destination
func.func @once_per_destination(%x: !host {devir.name = "x"}) -> (!gpu, !gpu1) {
  // CHECK-NEXT: %0 = "devir.copy"(%arg0) {devir.reason = "add in fc runs on cuda:0 and needs argument 'x', which is on cpu"}
  // CHECK-NEXT: %1 = "devir.add"(%0, %0)
  // CHECK-NEXT: "devir.mul"(%1, %0)
  // CHECK-NEXT: %3 = "devir.copy"(%arg0) {{.*}} -> {{.*}}"cuda:1"
  // CHECK-NEXT: "devir.neg"(%3)
  %0 = "devir.add"(%x, %x) : (!host, !host) -> !gpu loc("fc")
  %1 = "devir.mul"(%0, %x) : (!gpu, !host) -> !gpu
  %2 = "devir.neg"(%x) : (!host) -> !gpu1
  return %1, %2 : !gpu, !gpu1
}

// CHECK-LABEL: @the_programs_own_copy_serves
func.func @the_programs_own_copy_serves(%x: !host) -> (!gpu, !gpu) {
  // CHECK-NEXT: %0 = "devir.copy"(%arg0) :
  // CHECK-NEXT: %1 = "devir.neg"(%0)
  // CHECK-NEXT: return %1, %0
  %0 = "devir.neg"(%x) : (!host) -> !gpu
  %1 = "devir.copy"(%x) : (!host) -> !gpu
  return %0, %1 : !gpu, !gpu
}

// CHECK-LABEL: @a_size_needs_no_copy
// CHECK-NOT: devir.copy
func.func @a_size_needs_no_copy(%x: tensor<?xf32, #devir.device<"cuda:0">>) -> tensor<?xf32, #devir.device<"cpu">> {
  %n = "devir.dim"(%x) {dim = 0} : (tensor<?xf32, #devir.device<"cuda:0">>) -> index
  %0 = "devir.iota"(%n) : (index) -> tensor<?xf32, #devir.device<"cpu">>
  return %0 : tensor<?xf32, #devir.device<"cpu">>
}

// CHECK-LABEL: @a_branch_keeps_its_copy
func.func @a_branch_keeps_its_copy(%x: !host, %y: !gpu, %c: i1) -> !gpu {
  // CHECK: scf.if
  // CHECK-NEXT: "devir.copy"(%arg0)
  // CHECK: } else {
  // CHECK: "devir.copy"(%arg0)
  %0 = scf.if %c -> !gpu {
    %1 = "devir.neg"(%x) : (!host) -> !gpu
    scf.yield %1 : !gpu
  } else {
    scf.yield %y : !gpu
  }
  %2 = "devir.add"(%0, %x) : (!gpu, !host) -> !gpu
  return %2 : !gpu
}
