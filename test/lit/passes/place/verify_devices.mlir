// RUN: devir-opt %s --split-input-file --verify-diagnostics --verify-devices

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>

// expected-note @+1 {{operand 0 is on cuda:0 because of argument 0}}
func.func @every_mismatch(%x: !gpu) -> !host {
  // expected-note @+1 {{operand 1 is on cpu because of this copy}}
  %0 = "devir.copy"(%x) : (!gpu) -> !host
  %1 = "devir.neg"(%0) : (!host) -> !host
  // expected-error @+1 {{'devir.add' op runs on cuda:0, but operand 1 is on cpu; move it with .to("cuda:0")}}
  %2 = "devir.add"(%x, %1) : (!gpu, !host) -> !gpu
  // expected-note @+1 {{operand 0 is on cuda:0 because of this iota}}
  %3 = "devir.iota"() : () -> !gpu
  // expected-error @+1 {{'devir.neg' op runs on cpu, but operand 0 is on cuda:0}}
  %4 = "devir.neg"(%3) : (!gpu) -> !host
  return %4 : !host
}

// -----

!host = tensor<4xf32, #devir.device<"cpu">>
!gpu = tensor<4xf32, #devir.device<"cuda:0">>
!scalar_host = tensor<f32, #devir.device<"cpu">>
!scalar_gpu = tensor<f32, #devir.device<"cuda:0">>

func.func @a_host_scalar_is_legal(%x: !gpu, %s: !scalar_host, %t: !scalar_gpu) -> !gpu {
  %0 = "devir.mul"(%s, %t) : (!scalar_host, !scalar_gpu) -> !scalar_gpu
  %1 = "devir.mul"(%x, %s) : (!gpu, !scalar_host) -> !gpu
  return %1 : !gpu
}

// expected-note @+1 {{operand 0 is on cuda:0 because of argument 0}}
func.func @a_device_scalar_is_not(%t: !scalar_gpu) -> !host {
  // expected-error @+1 {{runs on cpu, but operand 0 is on cuda:0}}
  %0 = "devir.broadcast"(%t) : (!scalar_gpu) -> !host
  return %0 : !host
}
