// A small network that gives two scores for each row of three features.
!features = tensor<?x3xf32>
!hidden = tensor<?x4xf32>
!scores = tensor<?x2xf32>
func.func @main(%features: !features) -> !scores {
  %w1 = "devir.constant"() {
    value = dense<[[0.5, -1.0, 0.25, 0.0], [1.0, 0.5, -0.5, 2.0], [-0.25, 0.0, 1.0, -1.0]]> : tensor<3x4xf32>
  } : () -> tensor<3x4xf32>
  %w2 = "devir.constant"() {
    value = dense<[[1.0, -1.0], [0.5, 2.0], [-2.0, 1.0], [0.25, 0.5]]> : tensor<4x2xf32>
  } : () -> tensor<4x2xf32>
  %0 = "devir.matmul"(%features, %w1) : (!features, tensor<3x4xf32>) -> !hidden
  %1 = "devir.tanh"(%0) : (!hidden) -> !hidden
  %2 = "devir.matmul"(%1, %w2) : (!hidden, tensor<4x2xf32>) -> !scores
  return %2 : !scores
}
