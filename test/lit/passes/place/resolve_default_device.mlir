// RUN: devir-opt %s --resolve-default-device | FileCheck %s -DN=0
// RUN: devir-opt %s --resolve-default-device=ordinal=3 | FileCheck %s -DN=3
// RUN: not devir-opt %s --resolve-default-device=ordinal=128 2>&1 | FileCheck %s --check-prefix=RANGE

// RANGE: device ordinal 128 is not valid; use an integer from 0 to 127

!bare = tensor<4xf32, #devir.device<"cuda">>
!gpu1 = tensor<4xf32, #devir.device<"cuda:1">>
!open = tensor<4xf32>

// CHECK-LABEL: @a_stated_index_wins
// CHECK-SAME: "cuda:[[N]]">>, %arg1: {{.*}}"cuda:1">>) -> {{.*}}"cuda:[[N]]"
func.func @a_stated_index_wins(%x: !bare, %y: !gpu1) -> !bare {
  // CHECK: "devir.add"{{.*}} -> {{.*}}"cuda:[[N]]"
  %0 = "devir.add"(%x, %y) : (!bare, !gpu1) -> !bare
  return %0 : !bare
}

// CHECK-LABEL: @an_open_op_stays_open
// CHECK-SAME: "cpu">>) -> {{.*}}"cpu"
func.func @an_open_op_stays_open(%x: !open) -> !open {
  // CHECK: "devir.neg"{{.*}} -> tensor<4xf32>
  // CHECK-NEXT: "devir.copy"(%0) {devir.reason = "result 0 is returned on the default device, cpu"}
  %0 = "devir.neg"(%x) : (!open) -> !open
  return %0 : !open
}

// CHECK: func.func private @declared({{.*}}"cpu">>) -> {{.*}}"cuda:[[N]]"
func.func private @declared(!open) -> !bare

// CHECK-LABEL: @other_dialects
func.func @other_dialects(%x: !open, %c: i1, %z: tensor<4xf32, "other">) -> !bare {
  // CHECK: arith.constant dense<1.000000e+00> : {{.*}}"cpu"
  // CHECK: scf.if {{.*}}"cpu"
  // CHECK: call @declared
  %one = arith.constant dense<1.0> : !open
  %0 = scf.if %c -> !open {
    %sum = arith.addf %x, %one : !open
    scf.yield %sum : !open
  } else {
    scf.yield %x : !open
  }
  %1 = func.call @declared(%0) : (!open) -> !bare
  return %1 : !bare
}
