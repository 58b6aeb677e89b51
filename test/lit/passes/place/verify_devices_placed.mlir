// RUN: devir-opt %s --verify-diagnostics --verify-devices=placed

!gpu = tensor<4xf32, #devir.device<"cuda:0">>
!scalar_host = tensor<f32, #devir.device<"cpu">>

func.func @main(%x: !gpu, %s: !scalar_host) -> !gpu {
  // expected-error @+1 {{the result of neg has no device; run --assign-devices}}
  %0 = "devir.neg"(%x) : (!gpu) -> tensor<4xf32>
  // expected-error @+1 {{is on cuda, without an index; run --resolve-default-device}}
  %1 = "devir.neg"(%x) : (!gpu) -> tensor<4xf32, #devir.device<"cuda">>
  // expected-error @+1 {{is on cuda:0, unlike an operand; run --insert-device-copies}}
  %2 = "devir.mul"(%x, %s) : (!gpu, !scalar_host) -> !gpu
  return %2 : !gpu
}
