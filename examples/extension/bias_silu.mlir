// RUN: devir-opt %s --load-pass-plugin %S/bias_silu.py --fuse-bias-silu | FileCheck %s
// RUN: devir-opt %s --load-pass-plugin %S/bias_silu.py --fuse-bias-silu --lower | FileCheck %s --check-prefix=LOWERED

!rows = tensor<?x8xf32, #devir.device<"cuda:0">>
!bias = tensor<8xf32, #devir.device<"cuda:0">>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[FUSED:.*]] = "acme.bias_silu"(%arg0, %arg1)
// CHECK-NEXT: return %[[FUSED]]
// LOWERED: devir_host.launch{{.*}}bias_silu
func.func @main(%x: !rows, %bias: !bias) -> !rows {
  %y = "devir.add"(%x, %bias) : (!rows, !bias) -> !rows
  %gate = "devir.sigmoid"(%y) : (!rows) -> !rows
  %0 = "devir.mul"(%y, %gate) : (!rows, !rows) -> !rows
  return %0 : !rows
}

// The gate here is of another value.
// CHECK-LABEL: @other_gate
// CHECK-NOT: acme.bias_silu
func.func @other_gate(%x: !rows, %bias: !bias) -> !rows {
  %y = "devir.add"(%x, %bias) : (!rows, !bias) -> !rows
  %gate = "devir.sigmoid"(%x) : (!rows) -> !rows
  %0 = "devir.mul"(%y, %gate) : (!rows, !rows) -> !rows
  return %0 : !rows
}
